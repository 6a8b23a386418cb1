"""Forms of products with weights, and of the nodes around them."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from farm.graph.info import COSTLY_ACTIVATIONS
from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import Editor, constant, operator
from farm.graph.passes.inference import Inferred
from farm.graph.scope import Array

_POINTWISE = COSTLY_ACTIVATIONS | {"Add", "Sub", "Mul", "Div", "Pow", "Relu", "LeakyRelu"}
# Slice takes its bounds as inputs, and Reshape can make an empty tensor, since these opsets.
_SLICE_OPSET, _RESHAPE_OPSET = 10, 14


def one_projection(model: ir.Model, weights: Weights) -> bool:
    """Queries, keys and values come from one product, so that one kernel puts all their heads in order."""
    if model.opset_imports.get("", 0) < _SLICE_OPSET:
        return False
    known, editor = Inferred(model, declared=False), Editor(model)
    # By their input and the size of a head: each product, and the Reshape that parts its heads.
    found: dict[tuple[ir.Value | None, int], list[tuple[ir.Node, ir.Node]]] = defaultdict(list)
    for product in filter(_is_linear, model.graph):
        result, source = _with_bias(product).outputs[0], product.inputs[0]
        for user in (use.node for use in result.uses() if operator(use.node) == "Reshape"):
            shape, width = known.shape(user.outputs[0]) or (), _stored(product)[0].shape.numpy()[1]
            size = shape[3] if (len(known.shape(source) or ()), len(shape)) == (3, 4) else None
            if isinstance(size, int) and size > 1 and width % size == 0:
                found[source, size].append((product, user))
    merged = {key: group for key, group in found.items() if len(group) > 1}
    joined: dict[tuple[ir.Value | None, ...], ir.Value] = {}  # Layers may share their weights.
    for (source, size), group in merged.items():
        products = [product for product, _ in group]
        first, key = products[0], tuple(product.inputs[1] for product in products)
        if key not in joined:
            matrix = np.concatenate([weights.values(*_stored(product)) for product in products], axis=1)
            joined[key] = editor.stored(first, matrix, weights)
        # With no bias at all, TensorRT would part the product again.
        biases = [_bias(product, weights) for product in products]
        ends = np.cumsum([0, *map(len, biases)]) // size
        heads = editor.before(first, "MatMul", source, joined[key])
        heads = editor.before(first, "Add", heads, editor.stored(first, np.concatenate(biases), weights))
        heads = editor.before(first, "Reshape", heads, editor.ints(first, 0, 0, ends[-1], size))
        for (_, reshape), start, end in zip(group, ends, ends[1:], strict=False):
            bounds = (editor.ints(reshape, each) for each in (start, end, 2))
            reshape.replace_input_with(0, editor.before(reshape, "Slice", heads, *bounds))
    return bool(merged)


def only_rows_that_are_read(model: ir.Model, weights: Weights) -> bool:
    """A classifier reads only the first or the last token, so the layers before it can skip the others."""
    if model.opset_imports.get("", 0) < _SLICE_OPSET:
        return False
    known, editor, changed = Inferred(model, declared=False), Editor(model), False
    for pick in [node for node in model.graph if operator(node) == "Gather"]:
        source, indices = pick.inputs
        rank, index = len(known.shape(source) or ()), constant(indices) if indices else None
        if index is None or index.size != 1 or rank < 3:
            continue
        # These two places are also right for an axis of 1, which a node may broadcast.
        axis, place = pick.attributes.get_int("axis", 0) % rank, int(index.numpy().item())
        if axis == rank - 1 or place not in (0, -1):
            continue
        narrow = [pick]
        for node in filter(_keeps_rows_apart, reversed(model.graph)):
            users = [None] if any(value.is_graph_output() for value in node.outputs) else node.successors()
            ranks = {len(known.shape(value) or ()) for value in _computed(node)}
            if users and all(user in narrow for user in users) and ranks == {rank}:
                narrow.append(node)
        if not any(map(_is_linear, narrow)):
            continue
        changed, bounds = True, (place, 1 if place == 0 else np.iinfo(np.int64).max, axis)
        for node in narrow[1:]:
            for number, value in enumerate(node.inputs):
                if value in _computed(node) and value.producer() not in narrow:
                    row = editor.before(node, "Slice", value, *(editor.ints(node, each) for each in bounds))
                    node.replace_input_with(number, row)
            for value in node.outputs:
                value.shape = None
    return changed


def activations_apart(model: ir.Model, weights: Weights) -> bool:
    """A costly activation of a product works on a flat vector, so that TensorRT does not fuse the two.

    Within the product's kernel, the tensor cores wait for it. That can cost more than a pass over memory.
    """
    if model.opset_imports.get("", 0) < _RESHAPE_OPSET:
        return False
    editor, changed, nodes = Editor(model), False, list(model.graph)
    elementwise = [n for n in nodes if _is_pointwise(n) and all(each.size == 1 for each in _stored(n))]
    for product in [node for node in nodes if _is_linear(node)]:
        source, activation = _with_bias(product).outputs[0], list[ir.Node]()
        for node in elementwise:
            if (given := _computed(node)) and all(v is source or v.producer() in activation for v in given):
                activation.append(node)
        # A gate, which also reads another product, is not fused in any case.
        users = {
            user for node in activation if operator(node) in COSTLY_ACTIVATIONS for user in node.successors()
        }
        if not users or any(_is_pointwise(user) and user not in activation for user in users):
            continue
        first, changed = activation[0], True
        flat: dict[ir.Value | None, ir.Value] = {
            source: editor.before(first, "Reshape", source, editor.ints(first, -1))
        }
        shape = editor.before(first, "Shape", source)
        for node in activation:
            flat[node.outputs[0]] = editor.take_over(node, *(flat.get(each, each) for each in node.inputs))
            editor.become(node, "Reshape", flat[node.outputs[0]], shape, allowzero=1)
    return changed


def _computed(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and constant(value) is None]


def _stored(node: ir.Node) -> list[ir.TensorProtocol]:
    return [tensor for value in node.inputs if value and (tensor := constant(value)) is not None]


def _is_linear(node: ir.Node) -> bool:
    is_product = operator(node) == "MatMul" and _computed(node) == [node.inputs[0]]
    return is_product and len(_stored(node)[0].shape) == 2


def _with_bias(product: ir.Node) -> ir.Node:
    """The Add of its bias; the product itself if it has none."""
    width = _stored(product)[0].shape.numpy()[1:]
    adds = (user for user in product.successors() if operator(user) == "Add")
    return next((add for add in adds if [each.shape.numpy() for each in _stored(add)] == [width]), product)


def _bias(product: ir.Node, weights: Weights) -> Array:
    matrix, add = _stored(product)[0], _with_bias(product)
    zeros = np.zeros(matrix.shape.numpy()[1], matrix.dtype.numpy())
    return zeros if add is product else weights.values(*_stored(add))


def _is_pointwise(node: ir.Node) -> bool:
    """With no stored value that tells rows apart."""
    return operator(node) in _POINTWISE and all(len(tensor.shape) < 2 for tensor in _stored(node))


def _keeps_rows_apart(node: ir.Node) -> bool:
    is_norm = operator(node) == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1
    return (
        _is_linear(node) or _is_pointwise(node) or (is_norm and all(len(t.shape) < 2 for t in _stored(node)))
    )
