"""Forms of the layers that treat each token or pixel by itself: products with weights, and what follows."""

import numpy as np
import onnx_ir as ir

from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import Editor, constant, operator
from farm.graph.passes.inference import Inferred

_POINTWISE = frozenset(
    ("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Gelu", "Relu", "LeakyRelu", "Sigmoid", "Swish", "Tanh")
)
# Before it, Reshape takes a size of 0 to mean "as it was", which would be wrong for an empty tensor.
_RESHAPE_OPSET = 14
_SLICE_OPSET = 10


def rows_as_matrices(model: ir.Model, weights: Weights) -> bool:
    """A product and the pointwise nodes after it work on a matrix of rows, where TensorRT fuses them."""
    if model.opset_imports.get("", 0) < _RESHAPE_OPSET:
        return False
    known, editor = Inferred(model), Editor(model)
    # For a tensor, its rows as a matrix, and the sizes of all its axes but the last.
    rows: dict[ir.Value | None, tuple[ir.Value, ir.Value]] = {}

    def ints(node: ir.Node, value: int) -> ir.Value:
        return editor.stored(node, np.array([value], np.int64), weights)

    def sizes(node: ir.Node, value: ir.Value | None, start: int, end: int) -> ir.Value:
        shape = editor.before(node, "Shape", value)
        return editor.before(node, "Slice", shape, ints(node, start), ints(node, end))

    for node in list(model.graph):
        computed = _computed_inputs(node)
        if _is_linear(node) and (source := node.inputs[0]) not in rows and len(known.shape(source) or ()) > 2:
            rows[source] = editor.before(node, "Flatten", source, axis=-1), sizes(node, source, 0, -1)
        leading = {rows[value][1] if value in rows else None for value in computed}
        if not (_is_linear(node) or _is_pointwise(node)) or len(leading) != 1 or not (lead := leading.pop()):
            continue
        inputs = (rows[value][0] if value in computed else value for value in node.inputs)
        matrix = editor.take_over(node, *inputs)
        shape = editor.before(node, "Concat", lead, sizes(node, matrix, 1, 2), axis=0)
        editor.become(node, "Reshape", matrix, shape, allowzero=1)
        rows[node.outputs[0]] = matrix, lead
    return bool(rows)


def only_rows_that_are_read(model: ir.Model, weights: Weights) -> bool:
    """A classifier reads only the first or the last token, so the layers before it can skip the others."""
    if model.opset_imports.get("", 0) < _SLICE_OPSET:
        return False
    known, editor, changed = Inferred(model), Editor(model), False
    for pick in [node for node in model.graph if operator(node) == "Gather"]:
        source, indices = pick.inputs
        rank, index = len(known.shape(source) or ()), constant(indices) if indices else None
        if index is None or index.size != 1 or rank < 3:
            continue
        # These two places are also right for an axis of 1, which a node may broadcast.
        axis, place = pick.attributes.get_int("axis", 0) % rank, int(index.numpy().item())
        if axis == rank - 1 or place not in (0, -1):
            continue
        before = [pick]
        for node in reversed(model.graph):
            is_private = node.successors() and not any(value.is_graph_output() for value in node.outputs)
            if is_private and _keeps_rows_apart(node) and all(user in before for user in node.successors()):
                before += [node] * all(len(known.shape(v) or ()) == rank for v in _computed_inputs(node))
        if not any(map(_is_linear, before)):
            continue
        changed, bounds = True, (place, 1 if place == 0 else np.iinfo(np.int64).max, axis)
        for node in before[1:]:
            for number, value in enumerate(node.inputs):
                if value in _computed_inputs(node) and value.producer() not in before:
                    ends = (editor.stored(node, np.array([each], np.int64), weights) for each in bounds)
                    node.replace_input_with(number, editor.before(node, "Slice", value, *ends))
            node.outputs[0].shape = None
    return changed


def _computed_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and constant(value) is None]


def _stored_ranks(node: ir.Node) -> list[int]:
    return [len(tensor.shape) for value in node.inputs if value and (tensor := constant(value)) is not None]


def _is_linear(node: ir.Node) -> bool:
    is_product = operator(node) == "MatMul" and _computed_inputs(node) == [node.inputs[0]]
    return is_product and _stored_ranks(node) == [2]


def _is_pointwise(node: ir.Node) -> bool:
    """With no stored value that tells rows apart."""
    return operator(node) in _POINTWISE and max(_stored_ranks(node), default=0) < 2


def _keeps_rows_apart(node: ir.Node) -> bool:
    is_norm = operator(node) == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1
    return _is_linear(node) or _is_pointwise(node) or (is_norm and max(_stored_ranks(node), default=0) < 2)
