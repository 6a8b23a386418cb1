"""Running operators on floats in place of uint8, which TensorRT takes only as an input or output."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from farm.graph.operators import NodeRefusal
from farm.graph.scope import Scope, attribute, constant_node, is_standard

NAME = "cast_uint8_early"
_ALL = slice(None)
# Operators that give the same numbers on floats, each with its operands that may be uint8.
_MOVERS = {
    **dict.fromkeys(("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements"), slice(1)),
    **dict.fromkeys(("GatherND", "Identity", "MaxPool", "ReduceMax", "ReduceMin", "Reshape"), slice(1)),
    **dict.fromkeys(("Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"), slice(1)),
    **dict.fromkeys(("Transpose", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("Clip", "Concat", "Max", "Min"), _ALL),
    "Pad": slice(0, 3, 2),
    "Where": slice(1, 3),
}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_READERS = ("Cast", "Shape", "Size")
_CAUSE = "TensorRT takes uint8 only as an input or output, next to a Cast."


def _casts_to_bytes(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and attribute(node, "to") == TensorProto.UINT8


def _moves(node: onnx.NodeProto) -> bool:
    return node.op_type in _MOVERS and (
        node.op_type != "Resize" or attribute(node, "mode", b"nearest") == b"nearest"
    )


def _on_bytes(scope: Scope) -> Iterator[tuple[int, onnx.NodeProto, bool]]:
    """The nodes that TensorRT refuses for their uint8, and whether each would do the same on floats."""
    graph = scope.body
    assert isinstance(graph, onnx.GraphProto)
    outputs = {value.name for value in graph.output}
    inputs = {v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.UINT8}
    values = {name for name in inputs if not scope.is_constant(name)}
    for place, node in enumerate(graph.node):
        if _casts_to_bytes(node) and not scope.is_constant(node.output[0]):
            values.add(node.output[0])
            if node.output[0] not in outputs:
                yield place, node, True
        elif not values.isdisjoint(node.input) and is_standard(node):
            if _moves(node):
                values.update(node.output)
            passes_through = (
                node.op_type == "Identity" and node.input[0] in inputs and node.output[0] in outputs
            )
            if node.op_type not in (*_READERS, "CastLike", "DequantizeLinear") and not passes_through:
                yield place, node, _moves(node) or node.op_type in _COMPARISONS


def refusals(scope: Scope) -> dict[int, NodeRefusal]:
    """By node index. Arithmetic on uint8 wraps around, unlike on floats, so it prevents the repair."""
    found = list(_on_bytes(scope))
    if all(exact for _, _, exact in found):
        return {place: NodeRefusal(_CAUSE, repair=NAME) for place, _, _ in found}
    return {
        place: NodeRefusal(f"{_CAUSE} Cast it before this node.") for place, _, exact in found if not exact
    }


def cast_uint8_early(model: onnx.ModelProto) -> None:
    graph, scope = model.graph, Scope(model.graph, None, {})
    outputs = {value.name for value in graph.output}
    floats: dict[str, str] = {}
    replacements: dict[int, list[onnx.NodeProto]] = {}

    def cast(name: str, result: str, kind: int = TensorProto.FLOAT) -> onnx.NodeProto:
        return helper.make_node("Cast", [name], [result], to=kind)

    for place, old, _ in _on_bytes(scope):
        node, new = onnx.NodeProto.FromString(old.SerializeToString()), replacements.setdefault(place, [])
        if node.op_type == "Cast":
            name = floats[node.output[0]] = node.output[0]
            new += [
                cast(node.input[0], f"{name}__whole", TensorProto.INT32),
                constant_node(f"{name}__256", np.array(256, np.int32)),
                helper.make_node("Mod", [f"{name}__whole", f"{name}__256"], [f"{name}__wrapped"]),
                cast(f"{name}__wrapped", name),
            ]
            continue
        for index in range(len(node.input))[_MOVERS.get(node.op_type, _ALL)]:
            if (name := node.input[index]) and name not in floats:
                floats[name] = f"{name}__float"
                new.append(cast(name, floats[name]))
            node.input[index] = floats.get(name, "")
        new.append(node)
        for index, name in enumerate(node.output if node.op_type in _MOVERS else ()):
            node.output[index] = floats[name] = f"{name}__float" if name in outputs else name
            if name in outputs:
                new.append(cast(floats[name], name, TensorProto.UINT8))
    scope.replace_nodes(replacements)
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in floats:
            del graph.value_info[index]
