"""The nodes and weights of a model at every depth, and the number types that they use."""

import math
from collections import Counter
from collections.abc import Iterable

import onnx
from onnx import TensorProto

_FLOATS: dict[int, str] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.DOUBLE: "fp32",
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
_QUANTISED: dict[int, str] = {
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.FLOAT8E4M3FN: "fp8",
    TensorProto.FLOAT8E4M3FNUZ: "fp8",
    TensorProto.FLOAT8E5M2: "fp8",
    TensorProto.FLOAT8E5M2FNUZ: "fp8",
    TensorProto.FLOAT4E2M1: "fp4",
}
_INT8_OPERATORS = ("DynamicQuantize", "QLinear", "MatMulInteger", "ConvInteger", "QGemm", "QAttention")
# Tensors up to this size are epsilons and resize factors, which stay fp32 in a graph of any precision.
_FEW_VALUES = 8


class Contents:
    """What one walk through a model finds. `tensors` pairs each stored tensor with its name in the graph."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.ends = [*model.graph.input, *model.graph.output]
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[tuple[str, TensorProto]] = []
        self.types: dict[str, int] = {}
        self._add_graph(model.graph)
        for function in model.functions:
            self._add_nodes(function.node)
            for default in function.attribute_proto:
                self._add_attribute(default.name, default)

    def _add_graph(self, graph: onnx.GraphProto) -> None:
        for value in (*graph.input, *graph.output, *graph.value_info):
            self.types[value.name] = value.type.tensor_type.elem_type
        for tensor in graph.initializer:
            self._add_tensor(tensor.name, tensor)
        for sparse in graph.sparse_initializer:
            self._add_sparse(sparse.values.name, sparse)
        self._add_nodes(graph.node)

    def _add_tensor(self, name: str, tensor: TensorProto) -> None:
        self.tensors.append((name, tensor))
        self.types[name] = tensor.data_type

    def _add_sparse(self, name: str, sparse: onnx.SparseTensorProto) -> None:
        self.tensors.append((name, sparse.indices))
        self._add_tensor(name, sparse.values)

    def _add_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            self.nodes.append(node)
            result = node.output[0] if node.output else node.name
            for attribute in node.attribute:
                self._add_attribute(result, attribute)
            if node.op_type == "Cast":
                self.types[result] = _integer(node, "to")
            elif node.op_type == "Identity" and node.input and node.input[0] in self.types:
                self.types[result] = self.types[node.input[0]]

    def _add_attribute(self, name: str, attribute: onnx.AttributeProto) -> None:
        for tensor in [attribute.t] if attribute.HasField("t") else attribute.tensors:
            self._add_tensor(name, tensor)
        single = attribute.HasField("sparse_tensor")
        for sparse in [attribute.sparse_tensor] if single else attribute.sparse_tensors:
            self._add_sparse(name, sparse)
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            self._add_graph(graph)

    def doubles(self) -> tuple[str, ...]:
        return tuple(str(name) for name, kind in self.types.items() if kind == TensorProto.DOUBLE)

    def float_precision(self) -> str:
        """What most weights are; without any, what most inputs and outputs are."""
        scales = {name for node in self.nodes if "uantizeLinear" in node.op_type for name in node.input[1:2]}
        votes: Counter[str] = Counter()
        for name, tensor in self.tensors:
            count = math.prod(tensor.dims)
            if tensor.data_type in _FLOATS and count > _FEW_VALUES and name not in scales:
                votes[_FLOATS[tensor.data_type]] += count
        kinds = (value.type.tensor_type.elem_type for value in self.ends)
        votes = votes or Counter(_FLOATS[kind] for kind in kinds if kind in _FLOATS)
        return votes.most_common(1)[0][0] if votes else "fp32"

    def quantised(self) -> tuple[str, ...]:
        found = {self._quantises_to(node) for node in self.nodes}
        found.update("fp4" for _, tensor in self.tensors if tensor.data_type == TensorProto.FLOAT4E2M1)
        return tuple(kind for kind in ("fp8", "fp4", "int8") if kind in found)

    def has_int4_weights(self) -> bool:
        return any(
            tensor.data_type in (TensorProto.INT4, TensorProto.UINT4) for _, tensor in self.tensors
        ) or any(node.op_type == "MatMulNBits" and _integer(node, "bits") in (0, 4) for node in self.nodes)

    def _quantises_to(self, node: onnx.NodeProto) -> str | None:
        operator = node.op_type
        if operator.startswith("TRT_"):
            return next((kind for kind in ("fp4", "fp8", "int8") if kind.upper() in operator), None)
        if operator not in ("QuantizeLinear", "DequantizeLinear"):
            return "int8" if operator.startswith(_INT8_OPERATORS) else None
        values, _, zero_point = [*node.input, "", "", ""][:3]
        kind = self.types.get(zero_point)
        if operator == "QuantizeLinear":
            return _QUANTISED.get(kind or _integer(node, "output_dtype") or TensorProto.UINT8)
        return _QUANTISED.get(kind or self.types.get(values, 0))


def _integer(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)
