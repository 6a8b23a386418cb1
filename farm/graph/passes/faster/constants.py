"""Folding what never changes. TensorRT fuses no attention whose bias is still to be rearranged."""

import math

import numpy as np
import onnx_ir as ir

from farm.graph.lazy_weights import Weights
from farm.graph.passes.edit import Editor, constant, operator
from farm.graph.passes.inference import Inferred, Sizes
from farm.graph.scope import Array, evaluate_node

_PICKS = ("Gather", "Slice")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_FOLDED = (
    *_PICKS,
    "Transpose",
    "Concat",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Sqrt",
    "Reciprocal",
    "Sigmoid",
    "Exp",
)
# A cast to fewer bits is the graph's own rounding, which an analysis has to see.
_FOLDED_CASTS = (ir.DataType.FLOAT, ir.DataType.INT64)
# Larger tensors are weights, which a fold would read whole and perhaps store twice.
_MOST_VALUES = 1 << 20


def fold_known_values(model: ir.Model, weights: Weights) -> bool:
    """Arithmetic on stored values, and on the sizes of axes that are not dynamic, becomes a constant."""
    known, editor = Inferred(model, declared=False), Editor(model)
    shapes: dict[ir.Value | None, Sizes] = {}

    def evaluate(node: ir.Node, first: Array | None = None) -> Array | None:
        """`first` stands in for the node's first input."""
        given = {str(value.name): constant(value) for value in node.inputs[first is not None :] if value}
        small = {name: each for name, each in given.items() if each is not None and each.size <= _MOST_VALUES}
        if len(small) < len(given):
            return None
        feeds = {name: weights.values(tensor) for name, tensor in small.items()}
        proto = ir.serde.serialize_node(node)
        feeds |= {} if first is None else {proto.input[0]: first}
        with np.errstate(all="ignore"):
            return np.asarray(evaluate_node(proto, proto.output[0], feeds, model.opset_imports[""]))

    def value_of(node: ir.Node) -> Array | None:
        op, source = operator(node), node.inputs[0]
        if op == "Shape" and (shape := known.shape(source)) is not None:
            start, end = (node.attributes.get_int(name) for name in ("start", "end"))
            shapes[node.outputs[0]] = shape[start:end]
            return None if (sizes := _static(shape[start:end])) is None else np.array(sizes, np.int64)
        if op in _PICKS and source in shapes:
            axes = evaluate(node, np.arange(len(shapes[source])))
            if axes is None or (sizes := _static(tuple(shapes[source][axis] for axis in axes.flat))) is None:
                return None
            return np.array(sizes, np.int64).reshape(axes.shape)
        if (sizes := _static(known.shape(node.outputs[0]))) is None or math.prod(sizes) > _MOST_VALUES:
            return None
        if op in _RESHAPES and source and (tensor := constant(source)) is not None:
            return weights.values(tensor).reshape(sizes)
        is_cast = op == "Cast" and node.attributes.get_int("to") in _FOLDED_CASTS
        return evaluate(node) if op in _FOLDED or is_cast else None

    changed = False
    for node in [node for node in model.graph if node.inputs and not node.outputs[0].is_graph_output()]:
        if operator(node) == "Identity" and (source := node.inputs[0]) and constant(source) is not None:
            node.outputs[0].replace_all_uses_with(source)
        elif (values := value_of(node)) is not None:
            node.outputs[0].replace_all_uses_with(editor.stored(node, values, weights))
        else:
            continue
        changed = True
    return changed


def _static(shape: Sizes | None) -> list[int] | None:
    sizes = [size for size in shape or () if isinstance(size, int) and size >= 0]
    return sizes if shape is not None and len(sizes) == len(shape) else None
