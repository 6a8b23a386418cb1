"""A graph in the form in which ONNX Runtime's CPU can run it: all floats 32 bits wide.

That CPU has no bf16 arithmetic, and computes fp16 nodes in fp32, which hides their overflow. It does
honour a cast to 16 bits and back, so such a pair after a node gives the node's true rounding.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from farm.graph.lazy_weights import Weights, embed
from farm.graph.passes.mixed_precision_policy import MOVES, PRODUCTS
from farm.graph.walk import all_graphs, all_nodes, all_tensor_types, all_tensors, default_opset

HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "precision", "stash_type", "softmax_precision"}
_FLOAT = TensorProto.FLOAT


class Noise(NamedTuple):
    """The relative size of random changes: to looked-up embeddings, and to one side of every product."""

    embeddings: float = 0.0
    products: float = 0.0


class Product(NamedTuple):
    """The added outputs that tell the cost of a `node`: `size` sums, each over these `axes` of `shape`."""

    node: str
    size: str
    shape: str
    axes: slice


@dataclass(frozen=True)
class Emulation:
    """A model that takes its large weights as inputs, so that no copy of them is made.

    `weights` maps those inputs to their keys in `Weights`. `probes` maps a tensor to the added output
    that gives its largest magnitude.
    """

    model: onnx.ModelProto
    weights: dict[str, str]
    probes: dict[str, str]
    products: list[Product]


def emulate(
    skeleton: onnx.ModelProto,
    weights: Weights,
    *,
    rounding: bool = False,
    probed: Collection[str] = (),
    noise: Noise | None = None,
) -> Emulation:
    """`skeleton` is sorted and has no local functions. Its own casts to 16 bits round in any case."""
    model = onnx.ModelProto()
    model.CopyFrom(onnx.shape_inference.infer_shapes(skeleton) if rounding or noise else skeleton)
    if not default_opset(model):
        model.opset_import.add(domain="", version=13)
    emulator = _Emulator(weights, rounding, probed, noise or Noise(), default_opset(model))
    emulator.convert(model.graph)
    for graph in all_graphs(model):
        del graph.value_info[:]
    for declared in all_tensor_types(model):
        declared.elem_type = _FLOAT if declared.elem_type in HALF_TYPES else declared.elem_type
        # ONNX Runtime shares buffers on the strength of declared sizes, which exports get wrong.
        for dimension in declared.shape.dim:
            dimension.Clear()
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    model.graph.input.extend(emulator.inputs)
    model.graph.output.extend(
        helper.make_tensor_value_info(name, _FLOAT, None) for name in emulator.probes.values()
    )
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.INT64, None)
        for product in emulator.products
        for name in (product.size, product.shape)
    )
    return Emulation(model, emulator.keys, emulator.probes, emulator.products)


def own_half_type(model: onnx.ModelProto) -> str | None:
    """The coarsest 16-bit type that a graph has as it is written, in any input, weight or cast."""
    types = {declared.elem_type for declared in all_tensor_types(model)}
    types.update(tensor.data_type for tensor in all_tensors(model))
    types.update(a.i for node in all_nodes(model) for a in node.attribute if a.name in _TYPE_ATTRIBUTES)
    return "bf16" if TensorProto.BFLOAT16 in types else "fp16" if TensorProto.FLOAT16 in types else None


def _is_large(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _widen(tensor: TensorProto) -> None:
    if tensor.data_type in HALF_TYPES:
        embed(tensor, numpy_helper.to_array(tensor).astype(np.float32).tobytes())
        tensor.data_type = _FLOAT


def _subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in _subgraphs(node):
        yield from (name for inner in graph.node for name in _reads(inner))
        yield from (value.name for value in graph.output)


class _Emulator:
    """One conversion of a model, in place, and the inputs and outputs that it adds."""

    def __init__(
        self, weights: Weights, rounding: bool, probed: Collection[str], noise: Noise, opset: int
    ) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.keys: dict[str, str] = {}
        self.probes: dict[str, str] = {}
        self.products: list[Product] = []
        self._weights, self._rounding, self._probed = weights, rounding, probed
        self._noise, self._opset = noise, opset
        self._learned: set[str] = set()  # float weights of two or more dimensions
        self._aliases: dict[str, str] = {}
        self._count = 0

    def _name(self) -> str:
        self._count += 1
        return f"farm.{self._count}"

    def convert(self, graph: onnx.GraphProto, *, nested: bool = False) -> None:
        types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
        large = {tensor.name: tensor for tensor in graph.initializer if _is_large(tensor)}
        small = [tensor for tensor in graph.initializer if not _is_large(tensor)]
        for tensor in small:
            _widen(tensor)
        nodes: list[NodeProto] = []
        outer = dict(self._aliases), set(self._learned)
        self._learned.update(t.name for t in small if t.data_type == _FLOAT and len(t.dims) > 1)

        def probe(name: str) -> None:
            if not nested and name in self._probed and name not in self.probes:
                self.probes[name] = self._name()
                nodes.append(helper.make_node("Abs", [name], [size := self._name()]))
                nodes.append(helper.make_node("ReduceMax", [size], [self.probes[name]], keepdims=0))

        for value in graph.input:
            probe(value.name)
        for node in graph.node:
            if node.op_type == "Constant" and _is_large(node.attribute[0].t):
                large[node.output[0]] = node.attribute[0].t
                continue
            # A weight is widened just before its first use, so that few are in memory at once.
            for name in _reads(node):
                if name in large:
                    nodes += self._weight(name, large.pop(name))
            outputs = list(node.output)
            nodes += self._node(node, types)
            if node.op_type in PRODUCTS and len(node.input) > 1 and not nested:
                nodes += self._count_work(node)
            for name in outputs:
                probe(name)
        for value in graph.output:
            if value.name in large:
                nodes += self._weight(value.name, large.pop(value.name))
            if value.name in self._aliases:
                nodes.append(helper.make_node("Identity", [self._aliases[value.name]], [value.name]))
        rebuilt = onnx.GraphProto(node=nodes, initializer=small)
        del graph.node[:], graph.initializer[:]
        graph.MergeFrom(rebuilt)
        self._aliases, self._learned = outer

    def _count_work(self, node: NodeProto) -> list[NodeProto]:
        transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
        axes = slice(1, None) if transposed or node.op_type.startswith("Conv") else slice(-2, -1)
        self.products.append(product := Product(node.name, self._name(), self._name(), axes))
        counted = node.input[0] if node.op_type == "ConvTranspose" else node.output[0]
        return [
            helper.make_node("Size", [counted], [product.size]),
            helper.make_node("Shape", [node.input[1]], [product.shape]),
        ]

    def _weight(self, name: str, tensor: TensorProto) -> list[NodeProto]:
        key, given = tensor.external_data[0].value, self._name()
        stored = int(self._weights.dtype(key))
        self.keys[given] = key
        self.inputs.append(helper.make_tensor_value_info(given, stored, tensor.dims))
        wanted = _FLOAT if tensor.data_type in HALF_TYPES else tensor.data_type
        if wanted == _FLOAT and len(tensor.dims) > 1:
            self._learned.add(name)
        if stored != tensor.data_type != wanted:
            return self._round(given, name, tensor.data_type)
        if stored != wanted:
            return [helper.make_node("Cast", [given], [name], to=wanted)]
        self._aliases[name] = given
        return []

    def _round(self, source: str, result: str, dtype: int) -> list[NodeProto]:
        return [
            helper.make_node("Cast", [source], [narrow := self._name()], to=dtype),
            helper.make_node("Cast", [narrow], [result], to=_FLOAT),
        ]

    def _node(self, node: NodeProto, types: dict[str, int]) -> list[NodeProto]:
        computes = self._rounding and node.op_type not in MOVES and node.op_type != "Constant"
        rounded = {name: types.get(name, 0) for name in node.output if computes}
        for attribute in node.attribute:
            if attribute.HasField("t"):
                _widen(attribute.t)
            elif attribute.HasField("g"):
                self.convert(attribute.g, nested=True)
            elif attribute.name in _TYPE_ATTRIBUTES and attribute.i in HALF_TYPES:
                if node.op_type == "Cast":
                    rounded[node.output[0]] = attribute.i
                attribute.i = _FLOAT
            elif (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0  # It lets ONNX Runtime round the activations to int8.
        nodes = self._with_noise(node, types)
        node.input[:] = [self._aliases.get(name, name) for name in node.input]
        if (node.domain, node.op_type, len(list(filter(None, node.input)))) == ("", "RotaryEmbedding", 3):
            nodes = [*self._angles_for_each_row(node), *nodes]
        if (node.domain, node.op_type) == ("", "Attention") and any(node.input[3:4]):
            nodes = [*self._mask_for_each_query(node), *nodes]
        for name, dtype in rounded.items():
            if dtype in HALF_TYPES:
                node.output[list(node.output).index(name)] = exact = self._name()
                nodes += self._round(exact, name, dtype)
        return nodes

    def _angles_for_each_row(self, node: NodeProto) -> list[NodeProto]:
        """PyTorch exports one row of angles for the whole batch, which ONNX Runtime refuses."""
        rows, ones, shape, make = self._name(), self._name(), self._name(), helper.make_node
        nodes = [
            make("Shape", node.input[:1], [rows], end=1),
            make("Constant", [], [ones], value_ints=[1, 1]),
            make("Concat", [rows, ones], [shape], axis=0),
        ]
        for index in (1, 2):
            nodes.append(make("Expand", [node.input[index], shape], [name := self._name()]))
            node.input[index] = name
        return nodes

    def _mask_for_each_query(self, node: NodeProto) -> list[NodeProto]:
        """A padding mask has one row for all queries, which ONNX allows and ONNX Runtime refuses."""
        queries, one, shape, make = self._name(), self._name(), self._name(), helper.make_node
        mask, node.input[3] = node.input[3], self._name()
        return [
            make("Shape", node.input[:1], [queries], start=-2, end=-1),
            make("Constant", [], [one], value_ints=[1]),
            make("Concat", [queries, one], [shape], axis=0),
            make("Expand", [mask, shape], [node.input[3]]),
        ]

    def _with_noise(self, node: NodeProto, types: dict[str, int]) -> list[NodeProto]:
        first, second = ([name in self._learned for name in node.input] + [False, False])[:2]
        if first and node.op_type in ("Transpose", "Identity"):
            self._learned.add(node.output[0])
        elif first and node.op_type == "Gather" and self._noise.embeddings:
            result, node.output[0] = node.output[0], self._name()
            return [node, *self._shaken(node.output[0], result, self._noise.embeddings)]
        elif node.op_type in PRODUCTS and self._noise.products:
            # Of attention's two sides, the keys and values are the smaller ones.
            side = 0 if second or len(node.input) < 2 else 1
            if second or types.get(node.output[0]) in (_FLOAT, *HALF_TYPES):
                source, node.input[side] = node.input[side], self._name()
                return [*self._shaken(source, node.input[side], self._noise.products), node]
        return [node]

    def _shaken(self, source: str, result: str, size: float) -> list[NodeProto]:
        """`result` is `source` with relative noise of that size."""
        source, make, seed = self._aliases.get(source, source), helper.make_node, self._count
        factor, half, on, scale, dropped, signed, change = (self._name() for _ in range(7))
        if self._opset < 22:
            return [
                make("RandomNormalLike", [source], [factor], mean=1.0, scale=size, seed=float(seed)),
                make("Mul", [source, factor], [result]),
            ]
        # ONNX Runtime has no later RandomNormalLike. Dropout gives 0 or twice a value, and so a random sign.
        return [
            make("Constant", [], [half], value_float=0.5),
            make("Constant", [], [on], value=numpy_helper.from_array(np.array(True))),
            make("Constant", [], [scale], value_float=size),
            make("Dropout", [source, half, on], [dropped], seed=seed),
            make("Sub", [dropped, source], [signed]),
            make("Mul", [signed, scale], [change]),
            make("Add", [source, change], [result]),
        ]
