"""Folding the constants that TensorRT cannot compute, or needs to see as plain values."""

from collections.abc import Iterator
from contextlib import suppress

import onnx

from farm.graph.operators import NodeRefusal, unsupported_operator
from farm.graph.scope import ReadTensor, Scope, constant_node, is_standard, operand, scopes
from farm.graph.walk import all_nodes, default_opset
from farm.records import CLASSIC, RTX

NAME = "fold_constants"
# Later releases look through these operators by themselves.
_TRANSPARENT, _SINCE = ("Cast", "CastLike", "Identity"), {CLASSIC: "10.16", RTX: "1.6"}
_NO_TENSORS = ("Optional", "Sequence", "SplitToSequence", "String")


def _plain_operand(node: onnx.NodeProto) -> int | None:
    """The operand that TensorRT takes only as a stored value."""
    index = 1 if node.op_type.startswith("Reduce") else 2 if node.op_type == "Dropout" else None
    return index if index and operand(node, index) and is_standard(node) else None


def _is_stored(name: str, scope: Scope) -> bool:
    producer = scope.producer(name)
    return scope.is_constant(name) and (producer is None or producer.op_type == "Constant")


def _is_foldable(node: onnx.NodeProto, scope: Scope) -> bool:
    gives_tensors = bool(node.output) and not node.op_type.startswith(_NO_TENSORS)
    return gives_tensors and scope.is_constant(node.output[0]) and unsupported_operator(node) is not None


def scopes_for_folding(model: onnx.ModelProto) -> Iterator[Scope]:
    """Exporters compute axes from shapes. Inferring shapes is slow, so it is done only for computed axes."""
    nodes = list(all_nodes(model))
    needed = {node.input[index] for node in nodes if (index := _plain_operand(node))}
    shapes = {}
    if any(node.op_type != "Constant" and not needed.isdisjoint(node.output) for node in nodes):
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
            graph = onnx.shape_inference.infer_shapes(model).graph
            for value in (*graph.input, *graph.value_info):
                declared = value.type.tensor_type
                if declared.HasField("shape") and all(dim.dim_value > 0 for dim in declared.shape.dim):
                    shapes[value.name] = [dim.dim_value for dim in declared.shape.dim]
    return scopes(model, shapes)


def refusal(node: onnx.NodeProto, scope: Scope) -> NodeRefusal | None:
    if _is_foldable(node, scope) and (lack := unsupported_operator(node)):
        return NodeRefusal("TensorRT lacks the operator, but its result is a constant.", lack.runtimes, NAME)
    if (index := _plain_operand(node)) is None or _is_stored(name := node.input[index], scope):
        return None
    cause = f"TensorRT takes its {'axes' if index == 1 else 'training mode'} only as a stored constant."
    if not scope.is_constant(name):
        # A function's caller may well pass a stored one.
        return None if isinstance(scope.body, onnx.FunctionProto) else NodeRefusal(cause)
    seen = set()
    while name not in seen and (producer := scope.producer(name)) and producer.op_type in _TRANSPARENT:
        seen.add(name)
        name = producer.input[0]
    return NodeRefusal(cause, _SINCE, NAME) if _is_stored(name, scope) else NodeRefusal(cause, repair=NAME)


def fold_constants(model: onnx.ModelProto, read: ReadTensor) -> None:
    planned, opset = [], default_opset(model)
    for depth, scope in enumerate(scopes_for_folding(model)):
        replacements = {}
        for place, node in enumerate(scope.body.node):
            index = _plain_operand(node)
            if _is_foldable(node, scope):
                names = filter(None, node.output)
                replacements[place] = [constant_node(n, scope.evaluate(n, opset, read)) for n in names]
            elif index and scope.is_constant(name := node.input[index]) and not _is_stored(name, scope):
                reader = onnx.NodeProto.FromString(node.SerializeToString())
                reader.input[index] = f"{name}__folded_{depth}_{place}"
                values = scope.evaluate(name, opset, read)
                replacements[place] = [constant_node(reader.input[index], values), reader]
        planned.append((scope, replacements))
    for scope, replacements in reversed(planned):
        scope.replace_nodes(replacements)
