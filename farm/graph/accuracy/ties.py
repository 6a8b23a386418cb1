"""Near ties: how far an output may move because a decision just before it could go either way.

A decision turns floats into a class, a flag or a whole number. The graph runs again with each one made as low
and as high as a small change of those floats allows.
"""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from farm.graph.accuracy.arrays import Arrays, is_float
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.parts import is_whole
from farm.graph.lazy_weights import Weights
from farm.graph.passes.mixed_precision_policy import PRODUCTS

# The changes that are tried, as shares of the largest value that a decision reads.
TIE_WIDTHS = (0.02, 0.08)
# Larger values are masks, and set no scale.
_MASKED = 1e4
_OF_VALUES: dict[str, Callable[..., NDArray[Any]]] = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Round": np.round,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sign": np.sign,
    "Cast": np.asarray,
}
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# These decide in ways that cannot be bounded.
_OPAQUE = {"NonMaxSuppression", "NonZero", "Unique", "TopK", "If", "Loop", "Scan"}
# The values of their results come from their first input alone.
_OF_FIRST_INPUT = {"Gather", "GatherElements", "GatherND", "Reshape", "Expand", "Slice", "Tile", "Resize"}
_NO_FURTHER = {*PRODUCTS, "Shape", "Size", "Range", "ConstantOfShape"}


class NearTies:
    """The last decisions of a flattened graph."""

    def __init__(self, model: onnx.ModelProto, weights: Weights) -> None:
        self._model, self._weights = model, weights
        self._makers = {name: node for node in model.graph.node for name in node.output}
        self._read = {name for node in model.graph.node for name in node.input}
        self._read |= {value.name for value in model.graph.output}
        found = {value.name: self._decisions(value.name) for value in model.graph.output}
        self._of_output = {name: nodes for name, nodes in found.items() if nodes is not None}
        self._nodes = {node.output[-1]: node for nodes in self._of_output.values() for node in nodes}
        self._fed: CpuGraph | None = None

    def of(self, inputs: Arrays, outputs: Arrays, *, flat: bool = False) -> Arrays:
        """By output, how far down and up each value may move, for each of `TIE_WIDTHS`.

        A float output that no decision reaches has no item, nor has any output whose ties are unknown.
        `flat` inputs make classes all but equal, so the change is then not scaled to their spread.
        """
        ties = {
            name: np.zeros((len(TIE_WIDTHS), 2, *array.shape), np.float32)
            for name, array in outputs.items()
            if name in self._of_output and not is_float(array.dtype)
        }
        if not self._nodes:
            return ties
        with contextlib.suppress(CannotRun), np.errstate(all="ignore"):
            seen = self._exposed.run(inputs)
            nodes = {name: node for name, node in self._nodes.items() if is_float(seen[node.input[0]].dtype)}
            for level, width in enumerate(TIE_WIDTHS if nodes else ()):
                for side in (-1, 1):
                    pushed = {name: _pushed(node, seen, side * width, flat) for name, node in nodes.items()}
                    for name, moved in self._with_decisions(pushed).run(inputs | pushed).items():
                        reached = any(node.output[-1] in nodes for node in self._of_output.get(name, ()))
                        if reached and name in outputs and moved.shape == outputs[name].shape:
                            empty = np.zeros((len(TIE_WIDTHS), 2, *moved.shape), np.float32)
                            _widen(ties.setdefault(name, empty)[level], outputs[name], moved)
            return ties
        return {}

    def _decisions(self, output: str) -> list[NodeProto] | None:
        """Those whose results reach the output as values, with no layer between; None if one is opaque."""
        found, pending, seen = [], [output], {output}
        while pending:
            if (node := self._makers.get(name := pending.pop())) is None or node.op_type in _NO_FURTHER:
                continue
            ranks = node.op_type == "TopK" and name == node.output[1]
            if (ranks and node.output[0] not in self._read) or _decides(node):
                found.append(node)
            elif node.domain or (node.op_type in _OPAQUE and (ranks or node.op_type != "TopK")):
                return None
            sources = node.input[:1] if node.op_type in _OF_FIRST_INPUT else node.input
            pending += set(filter(None, sources)) - seen
            seen.update(sources)
        return found

    @cached_property
    def _exposed(self) -> CpuGraph:
        """The graph with all that its decisions read and give as its outputs."""
        model = self._copy()
        names = dict.fromkeys(
            name for node in self._nodes.values() for name in (*node.input, node.output[-1])
        )
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return CpuGraph(model, self._weights)

    def _with_decisions(self, decided: Arrays) -> CpuGraph:
        """The graph that takes the results of these decisions as inputs."""
        if self._fed is None:
            model = self._copy()
            del model.graph.node[:]
            model.graph.node.extend(node for node in self._model.graph.node if node.output[-1] not in decided)
            model.graph.input.extend(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
                for name, array in decided.items()
            )
            self._fed = CpuGraph(model, self._weights)
        return self._fed

    def _copy(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        return model


def _attribute(node: NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _decides(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return _attribute(node, "to", 0) not in (*_FLOATS, TensorProto.BOOL)
    return not node.domain and node.op_type in (*_OF_VALUES, "ArgMax", "ArgMin")


def _pushed(node: NodeProto, seen: Arrays, share: float, flat: bool) -> NDArray[Any]:
    """The highest result that a change by `share` can give, or the lowest if that is negative."""
    values, result = seen[node.input[0]].astype(np.float64), seen[node.output[-1]]
    plain = values[np.abs(values) < _MASKED]
    # An offset that all classes share decides nothing.
    middle = np.median(plain) if plain.size and not flat and node.op_type not in _OF_VALUES else 0
    change = share * np.abs(plain - middle).max(initial=0)
    if node.op_type in _OF_VALUES:
        moved = _OF_VALUES[node.op_type](values + change, *(seen[name] for name in node.input[1:]))
        if result.dtype.kind in "iu":
            moved = np.clip(moved, np.iinfo(result.dtype).min, np.iinfo(result.dtype).max)
        return np.asarray(moved, result.dtype)
    axis = _attribute(node, "axis", -1 if node.op_type == "TopK" else 0) % values.ndim
    chosen = result if result.ndim == values.ndim else np.expand_dims(result, axis)
    picked, extremes = np.take_along_axis(values, chosen, axis), []
    for rank in range(chosen.shape[axis]):
        tied = np.abs(values - np.take(picked, [rank], axis)) <= abs(change)
        last = values.shape[axis] - 1 - np.flip(tied, axis).argmax(axis)
        extremes.append(last if share > 0 else tied.argmax(axis))
    return np.stack(extremes, axis).reshape(result.shape).astype(result.dtype)


def _widen(bounds: NDArray[Any], output: NDArray[Any], moved: NDArray[Any]) -> None:
    """Only whole numbers, and values that a decision may zero, get room: others have their tolerance."""
    before, after = output.astype(np.float64), moved.astype(np.float64)
    counted = is_whole(before) | is_whole(after) | (not is_float(output.dtype))
    change = np.nan_to_num(np.where(counted, after - before, 0), posinf=0, neginf=0)
    bounds[0], bounds[1] = np.minimum(bounds[0], change), np.maximum(bounds[1], change)
