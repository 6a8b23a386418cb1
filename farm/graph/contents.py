"""The nodes and weights of a model at every depth, and the number types that they use."""

import math
from collections import Counter
from collections.abc import Iterator

import onnx
from onnx import TensorProto

from farm.graph.walk import all_attributes, all_graphs, all_nodes, named_tensors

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
    """A model's nodes, its stored tensors with their names, and the known types of its values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.ends = [*model.graph.input, *model.graph.output]
        self.nodes = list(all_nodes(model))
        self.tensors = [*named_tensors(model), *_sparse_tensors(model)]
        values = (v for graph in all_graphs(model) for v in (*graph.input, *graph.output, *graph.value_info))
        self.types = {value.name: value.type.tensor_type.elem_type for value in values}
        self.types |= {name: tensor.data_type for name, tensor in self.tensors}
        for node in (node for node in self.nodes if node.output):
            if node.op_type == "Cast":
                self.types[node.output[0]] = _integer(node, "to")
            elif node.op_type == "Identity" and node.input and node.input[0] in self.types:
                self.types[node.output[0]] = self.types[node.input[0]]

    def doubles(self) -> tuple[str, ...]:
        return tuple(str(name) for name, kind in self.types.items() if kind == TensorProto.DOUBLE)

    def float_precision(self) -> str:
        """The precision of most weights, or of most inputs and outputs if there are no weights."""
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


def _sparse_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, TensorProto]]:
    found = [(each.values.name, each) for graph in all_graphs(model) for each in graph.sparse_initializer]
    found += [(name, a.sparse_tensor) for name, a in all_attributes(model) if a.HasField("sparse_tensor")]
    return ((name, part) for name, sparse in found for part in (sparse.indices, sparse.values))


def _integer(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)
