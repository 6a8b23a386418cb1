"""Which values a graph's inputs may hold, as far as the operators that read them tell."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import inliner

from farm.graph.read_structure import read_structure
from farm.graph.walk import all_graphs, all_nodes

# Operators whose results hold values of these inputs, unchanged.
_CARRIERS = {
    **dict.fromkeys(("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), (0,)),
    **dict.fromkeys(("Transpose", "Expand", "Tile", "Slice", "Split", "Pad", "Gather", "Clip"), (0,)),
    "Where": (1, 2),
}
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Floor", "Ceil", "CumSum", "ReduceSum")
_INDEXERS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_NEEDS_POSITIVE = {("Log", 0), ("Sqrt", 0), ("Reciprocal", 0), ("Pow", 0), ("Div", 1), ("Mod", 1)}
_BOUNDING = {
    *((name, side) for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual") for side in (0, 1)),
    *(("Range", 1), ("Slice", 2), ("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1)),
}
_FRAMING = {("Conv", 0), ("STFT", 0), ("DFT", 0)}


@dataclass(frozen=True)
class Domain:
    """The values that an input may hold. One with a `limit` is an index, and must be in `range(limit)`.

    One that `bounds` other values, as a length does with positions, is compared with them or ends a range.
    One that is `framed` goes into a convolution or a Fourier transform.
    """

    limit: int | None = None
    positive: bool = False
    bounds: bool = False
    framed: bool = False


def input_domains(graph: Path) -> dict[str, Domain]:
    model = read_structure(graph)
    # Both steps only sharpen the answer: the index into a table of unknown size is 0.
    with contextlib.suppress(RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        model = inliner.inline_local_functions(model) if model.functions else model
        model = onnx.shape_inference.infer_shapes(model)
    shapes: dict[str, list[int]] = {}
    for part in all_graphs(model):
        for value in (*part.input, *part.value_info, *part.output):
            shapes[value.name] = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        shapes.update((tensor.name, list(tensor.dims)) for tensor in part.initializer)
    readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
    for node in all_nodes(model):
        for index, name in enumerate(node.input):
            readers[name].append((node, index))
    return {value.name: _follow(value.name, readers, shapes) for value in model.graph.input}


def _follow(
    start: str, readers: dict[str, list[tuple[onnx.NodeProto, int]]], shapes: dict[str, list[int]]
) -> Domain:
    limits, positive, uses = [], False, set()
    pending, seen = [(start, False)], set()
    while pending:
        name, changed = state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        for node, index in readers.get(name, ()):
            uses.add((node.op_type, index))
            if node.op_type in _INDEXERS and index == 1:
                limits.append(1 if changed else _table_size(node, shapes.get(node.input[0], [])))
            elif (node.op_type, index) in _NEEDS_POSITIVE:
                positive |= not changed
            elif node.op_type == "Concat" or index in _CARRIERS.get(node.op_type, ()):
                pending += [(output, changed) for output in node.output]
            elif node.op_type in _ARITHMETIC:
                pending += [(output, True) for output in node.output]
    return Domain(min(limits, default=None), positive, bool(uses & _BOUNDING), bool(uses & _FRAMING))


def _table_size(node: onnx.NodeProto, shape: list[int]) -> int:
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
    if not -len(shape) <= axis < len(shape):
        return 1
    return max(1, min(shape) if node.op_type.endswith("ND") else shape[axis])
