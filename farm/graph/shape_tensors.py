"""Which inputs TensorRT reads as shapes: those whose values flow into a shape argument.

TensorRT's parser reports a shape tensor that is missed here, but a false alarm would refuse a good job.
So values are followed only through operators that TensorRT can evaluate while it plans.
"""

import math
from collections.abc import Iterable

import onnx
from onnx import TensorProto

from farm.graph.walk import default_opset

_SHAPE_ARGUMENTS = {
    "ConstantOfShape": (0,),
    "CumSum": (1,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
    "BlackmanWindow": (0,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
}
_PASS_ALL = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "Div", "Equal", "Floor", "Gather", "Greater"),
    *("GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or"),
    *("Pow", "Round", "Sqrt", "Sub", "Sum", "Where", "Xor"),
}
_PASS_FIRST = {
    *("CastLike", "Expand", "Flatten", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_TYPES = (TensorProto.INT32, TensorProto.INT64)  # TensorRT refuses any other input as a shape
_MAX_VALUES = 64


def shape_inputs(model: onnx.ModelProto) -> set[str]:
    needed = _Flow(model).needed(model.graph.node, ())
    return {value.name for value in model.graph.input if value.name in needed and _can_be_shape(value)}


def _can_be_shape(value: onnx.ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    sizes = [dim.dim_value for dim in tensor.shape.dim]
    fixed = tensor.HasField("shape") and all(size > 0 for size in sizes)
    return tensor.elem_type in _TYPES and fixed and math.prod(sizes) <= _MAX_VALUES


class _Flow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.calls: dict[tuple[object, ...], set[str]] = {}
        self.arguments = _SHAPE_ARGUMENTS | ({"Resize": (1,)} if default_opset(model) == 10 else {})

    def needed(self, nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> set[str]:
        """The names whose values decide a shape among `nodes`, or one of `outputs`."""
        nodes, needed = list(nodes), set(outputs)
        known = -1
        # One pass settles a sorted graph, but TensorRT takes unsorted ones too.
        while known != len(needed):
            known = len(needed)
            for node in reversed(nodes):
                needed.update(name for name in self._reads(node, needed) if name)
        return needed

    def _reads(self, node: onnx.NodeProto, needed: set[str]) -> list[str]:
        inputs = list(node.input)
        if (node.domain, node.op_type, node.overload) in self.functions:
            return self._call(node, needed)
        if node.domain not in ("", "ai.onnx"):
            return []
        names = [inputs[i] for i in self.arguments.get(node.op_type, ()) if i < len(inputs)]
        if not needed.isdisjoint(node.output):
            names += inputs if node.op_type in _PASS_ALL else inputs[: node.op_type in _PASS_FIRST]
        if node.op_type == "Loop" and len(node.output) > len(inputs[2:]):
            names += inputs[:1]  # the trip count is the length of the outputs that gather every step
        for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            own = {value.name for value in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            names += self.needed(graph.node, ()) - own
        return names

    def _call(self, node: onnx.NodeProto, needed: set[str]) -> list[str]:
        name = (node.domain, node.op_type, node.overload)
        function = self.functions[name]
        results = zip(function.output, node.output, strict=False)
        outputs = tuple(inner for inner, outer in results if outer in needed)
        if (key := (name, outputs)) not in self.calls:
            self.calls[key] = set()  # ends a function that calls itself
            self.calls[key] = self.needed(function.node, outputs)
        arguments = zip(function.input, node.input, strict=False)
        return [outer for inner, outer in arguments if inner in self.calls[key]]
