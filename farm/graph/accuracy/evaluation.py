"""The user's own measures of an engine against the fp32 graph, on their data."""

import inspect
import runpy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import BadInput
from farm.graph.accuracy.arrays import Arrays, is_float
from farm.graph.accuracy.boxes import box_outputs, matched_boxes
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.parts import class_axis, is_share, is_whole
from farm.records import Evaluation, Score

# A GPU rounds in other places than the CPU does, so a search leaves this share of the permitted loss unused.
_RESERVE = 0.25
_NOTHING_TO_MEASURE = {
    "boxes": "the fp32 graph finds no box with a score over 0.25",
    "top1": "the fp32 graph gets no label right",
}


@dataclass(frozen=True)
class Evaluated:
    """The score of each measure. There are none if an output is not finite for the batch `overflow`."""

    scores: tuple[Score, ...]
    overflow: Case | None = None

    @property
    def cause(self) -> str | None:
        """Why it fails, if it does."""
        if self.overflow:
            return f"an output has NaN or infinity for {self.overflow.name}."
        low = next((score for score in self.scores if not score.value >= score.limit), None)
        return f"{low.describe()} is below the limit of {low.limit:g}." if low else None

    @property
    def has_reserve(self) -> bool:
        goals = (score.value >= score.limit + _RESERVE * max(1 - score.limit, 0) for score in self.scores)
        return not self.overflow and all(goals)


class Evaluator:
    """The measures of one model.

    `batches` gives the data with the fp32 graph's outputs, anew for each pass. `code` has the function.
    """

    def __init__(self, asked: Evaluation, batches: Callable[[], Iterator[Case]], code: Path | None) -> None:
        self._asked, self.batches = asked, batches
        self._function = _load_function(code, asked.function) if code and asked.function else None

    def reads(self, outputs: Arrays) -> set[str]:
        """The outputs that the measures look at."""
        asked = self._asked
        if self._function:
            return set(outputs)
        if asked.output:
            return {asked.output}
        boxes = box_outputs(outputs) if "boxes" in asked.limits else set()
        return boxes if asked.limits.keys() == {"boxes"} else boxes | {next(iter(outputs))}

    def run(self, graph: Callable[[Arrays], Arrays]) -> Evaluated:
        return self.judge((batch, graph(batch.inputs)) for batch in self.batches())

    def judge(self, answers: Iterable[tuple[Case, Arrays]]) -> Evaluated:
        """Each measure is one sum over all batches, as a share of another."""
        sums, samples = {name: np.zeros(2) for name in self._asked.limits}, 0
        classes: set[float] = set()
        for batch, outputs in answers:
            assert batch.expected is not None
            actual = {name: outputs[name].astype(want.dtype) for name, want in batch.expected.items()}
            if any(_spoilt(actual[name]) > _spoilt(want) for name, want in batch.expected.items()):
                return Evaluated((), batch)
            arrays = [
                _without_repeats(batch, each)
                for each in (actual, batch.expected, batch.inputs | batch.extras)
            ]
            for name in sums:
                sums[name] += self._measure(name, batch, *arrays)
            if "top1" in sums and len(classes) < 2:
                want = arrays[1][self._output(batch.expected)]
                classes.update(np.unique(_top_classes(want, want, batch.rows)).tolist())
            samples += batch.rows
        if len(classes) == 1 < samples:
            raise BadInput(
                f"evaluate: top1 tells nothing, as the fp32 graph gives all {samples} samples one class.\n"
                "Check the data, or name the output that has the classes:  output: NAME"
            )
        for name in (name for name, (_, whole) in sums.items() if not whole):
            cause = _NOTHING_TO_MEASURE.get(name, "there are no values")
            raise BadInput(
                f"evaluate: {name} tells nothing, as {cause} in these {samples} samples.\nCheck the data."
            )
        scores = (
            Score(measure=name, value=float(part / whole), limit=self._asked.limits[name], samples=samples)
            for name, (part, whole) in sums.items()
        )
        return Evaluated(tuple(scores))

    def _output(self, outputs: Arrays) -> str:
        return self._asked.output or next(iter(outputs))

    def _measure(
        self, name: str, batch: Case, actual: Arrays, expected: Arrays, data: Arrays
    ) -> tuple[float, float]:
        asked = self._asked
        if self._function and name == asked.function:
            return _call(self._function, batch, actual, expected, data) * batch.rows, batch.rows
        output = self._output(expected)
        if name == "boxes":
            return matched_boxes(actual, {output: expected[output]} if asked.output else expected)
        got, want = actual[output], expected[output]
        if got.shape != want.shape:
            return 0, batch.rows
        if name == "cosine":
            return _cosine(got, want, batch.rows)
        return _top1(got, want, data.get(asked.labels or ""), batch)


def _spoilt(array: NDArray[Any]) -> int:
    return int(np.count_nonzero(~np.isfinite(array)))


def _without_repeats(batch: Case, arrays: Arrays) -> Arrays:
    filled = max((len(array) for array in batch.inputs.values() if array.ndim), default=0)
    cut = {name: array[: batch.rows] for name, array in arrays.items() if array.shape[:1] == (filled,)}
    return arrays | cut if batch.is_filled_up else arrays


def _cosine(got: NDArray[Any], want: NDArray[Any], rows: int) -> tuple[float, float]:
    """Pooling leaves axes of size 1 at the end, along which any two positive numbers would be alike."""
    while want.ndim > 1 and want.shape[-1] == 1:
        got, want = got[..., 0], want[..., 0]
    if want.size == rows:
        raise BadInput(
            "evaluate: cosine tells nothing of an output that has one number for each sample.\n"
            "Measure it with top1, or with:  function: FILE.py:NAME"
        )
    a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (got, want))
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    cosines = np.where(lengths > 0, (a * b).sum(-1) / np.where(lengths > 0, lengths, 1), (a == b).all(-1))
    return float(np.minimum(cosines, 1).sum()), cosines.size


def _top_classes(array: NDArray[Any], want: NDArray[Any], rows: int) -> NDArray[Any]:
    """The reference, `want`, tells whether these are class numbers, scores by class, or single scores."""
    if not is_float(want.dtype):
        return array.ravel()
    if want.ndim and want.shape[axis := class_axis(want)] > 1 and (want.ndim > 1 or rows == 1):
        return np.ravel(array.argmax(axis))
    return np.ravel(np.round(array) if is_share(want) or _are_classes(want) else array > 0)


def _are_classes(values: NDArray[Any]) -> bool:
    return bool(is_whole(values).all() and (values >= 0).all())


def _top1(
    got: NDArray[Any], want: NDArray[Any], labels: NDArray[Any] | None, batch: Case
) -> tuple[float, float]:
    ours, theirs = (_top_classes(each, want, batch.rows) for each in (got, want))
    if labels is None:
        return int((ours == theirs).sum()), theirs.size
    if labels.size != theirs.size or labels.dtype.kind not in "biuf":
        raise BadInput(
            f"evaluate: {batch.name} has labels of {labels.dtype} {list(labels.shape)}, and the output has "
            f"{theirs.size} top classes.\nSave the number of the right class for each."
        )
    return int((ours == labels.ravel()).sum()), int((theirs == labels.ravel()).sum())


def _load_function(code: Path, name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = runpy.run_path(str(code))[name]
    except (Exception, SystemExit) as error:
        raise BadInput(f"evaluate: the function {name} cannot be loaded: {error!r}") from error
    return function


def _call(function: Callable[..., Any], batch: Case, *arrays: Arrays) -> float:
    """The function may leave out its last parameter, and may give a number for each row."""
    try:
        places = [p for p in inspect.signature(function).parameters.values() if p.kind <= p.VAR_POSITIONAL]
        given = function(*arrays[: max(len(places), 2)])
        value = None if given is None else float(np.mean(given))
    except (Exception, SystemExit) as error:
        raise BadInput(f"evaluate: the function fails for {batch.name}: {error!r}") from error
    if value is None or not np.isfinite(value):
        raise BadInput(f"evaluate: the function gives {value} for {batch.name}. It has to give a number.")
    return value
