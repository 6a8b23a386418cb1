"""Faults of the graph itself, which no precision or GPU would mend."""

import math
import re
from collections.abc import Collection

import onnx
import onnx_ir as ir

from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.findings import UnsoundGraph, UnsoundWeights
from farm.graph.accuracy.shapes import Shapes
from farm.graph.info import GraphInfo
from farm.graph.lazy_weights import Weights
from farm.graph.walk import all_graphs, all_nodes

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "MatMul", "Gemm", "Conv")
# The operators whose results have a shape that the values of these inputs decide.
_SHAPED_BY = {
    **dict.fromkeys(("Reshape", "Expand", "Slice", "Tile", "Pad", "Split", "TopK", "Resize"), slice(1, None)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "OneHot", "Compress", "SplitToSequence"), slice(1, None)),
    **dict.fromkeys(("Range", "ConstantOfShape", "NonZero", "NonMaxSuppression", "Unique"), slice(None)),
}
# These also fail on a wrong value: an index, a divisor or a length.
_PICKY = re.compile(
    r"Gather.*|Scatter.*|Sequence.*|Mod|LSTM|GRU|RNN|ReverseSequence|RoiAlign|RotaryEmbedding"
)


def refuse_nan_weights(model: onnx.ModelProto, weights: Weights) -> None:
    """A single NaN that is only used as a filler, as in a Where, is meant."""
    readers: dict[str, set[str]] = {}
    tensors = [(tensor.name, tensor) for graph in all_graphs(model) for tensor in graph.initializer]
    for node in all_nodes(model):
        for name in node.input:
            readers.setdefault(name, set()).add(node.op_type)
        if node.op_type == "Constant":
            tensors += [(node.output[0], each.t) for each in node.attribute if each.HasField("t")]
    for name, proto in tensors:
        dtype = ir.DataType(proto.data_type)
        if name not in readers or not dtype.is_floating_point() or dtype.bitwidth < 8:
            continue
        tensor = ir.serde.deserialize_tensor(proto)
        if math.isnan(weights.largest(tensor)) and (tensor.size > 1 or readers[name] & {*_ARITHMETIC}):
            raise UnsoundWeights(
                f'the weight "{name}" holds NaN. Export the model again, from a checkpoint that is whole.'
            )


def refuse_shapes(
    model: onnx.ModelProto, info: GraphInfo, what: str, sizes: Shapes, failure: CannotRun
) -> None:
    """Raise if `sizes`, which are `what` a profile asks for, are why the run failed."""
    if _blames_shapes(model, [tensor.name for tensor in info.inputs if not tensor.shape_tensor], failure):
        given = ", ".join(f'"{name}" {shape}' for name, shape in sizes.items())
        raise UnsoundGraph(
            f"the graph cannot take {what}: with {given}, "
            f'node "{failure.node}" fails: {failure}.\n'
            "Give shapes that the graph takes, or export it without that size built in."
        )


def _blames_shapes(model: onnx.ModelProto, data_inputs: Collection[str], failure: CannotRun) -> bool:
    """Whether a run would have failed with any values in `data_inputs`, and on any runtime."""
    if re.search("support|implement", str(failure), re.IGNORECASE):
        return False
    valued, shaped = set(data_inputs), set[str]()
    for node in model.graph.node:
        opaque = bool(node.domain) or any(attribute.HasField("g") for attribute in node.attribute)
        deciding = node.input[_SHAPED_BY.get(node.op_type, slice(0))]
        unsure = opaque or not shaped.isdisjoint(node.input) or not valued.isdisjoint(deciding)
        if node.name == failure.node:
            picky = _PICKY.fullmatch(node.op_type) or "zero" in str(failure).lower()
            return not unsure and not (picky and not valued.isdisjoint(node.input[1:]))
        if unsure:
            shaped.update(filter(None, node.output))
        if node.op_type not in ("Shape", "Size") and not valued.isdisjoint(node.input):
            valued.update(filter(None, node.output))
    return False
