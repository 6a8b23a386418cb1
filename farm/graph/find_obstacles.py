"""Finding every node that TensorRT would refuse. Its parser stops at the first."""

from contextlib import suppress

import onnx

from farm.graph.info import Obstacle
from farm.graph.operators import Refusal, lacking, unsupported_use
from farm.graph.passes import cast_uint8_early, fold_constants, fold_int32_bias
from farm.graph.scope import Scope


def find_obstacles(model: onnx.ModelProto) -> tuple[Obstacle, ...]:
    """A node with no name is called by its place in its graph, like "#3"."""
    functions = {(function.domain, function.name) for function in model.functions}
    groups: dict[tuple[str, str], tuple[Refusal, list[str]]] = {}
    for depth, scope in enumerate(fold_constants.scopes_for_folding(model)):
        on_bytes = {} if depth else cast_uint8_early.refusals(scope)
        for place, node in enumerate(scope.body.node):
            if (node.domain, node.op_type) in functions:
                continue
            if refusal := _refusal(node, scope) or on_bytes.get(place):
                name = node.name if isinstance(node.name, str) and node.name else f"#{place}"
                groups.setdefault((node.op_type, repr(refusal)), (refusal, []))[1].append(name)
    return tuple(
        Obstacle(operator, tuple(nodes), refusal.cause, dict(refusal.runtimes), refusal.repair)
        for (operator, _), (refusal, nodes) in groups.items()
    )


def _refusal(node: onnx.NodeProto, scope: Scope) -> Refusal | None:
    with suppress(TypeError, ValueError, IndexError):  # a malformed node is left to TensorRT
        return (
            fold_constants.refusal(node, scope)
            or fold_int32_bias.refusal(node, scope)
            or lacking(node)
            or unsupported_use(node, scope)
        )
    return None
