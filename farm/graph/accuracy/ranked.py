"""Outputs that list the best rows by a score, such as detections. Rounding reorders such a list."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from farm.graph.accuracy.parts import is_share, is_whole
from farm.graph.walk import nodes_within

_Arrays = Mapping[str, NDArray[Any]]
# Wider rows, such as masks, move with the others but do not help to pair them.
_WIDEST = 256
_CLOSE = 0.1
# Which of two overlapping boxes NMS keeps is a tie that no score shows. It gets `rtol`, up to this share.
_MOST_SPARE = 0.05
_PADDING = (0, -1)
_SELECTORS = ("TopK", "NonMaxSuppression", "NonZero", "Unique")


class Answer(NamedTuple):
    """The outputs of one run, the reference's, and how far near ties may move each value down and up."""

    actual: _Arrays
    expected: _Arrays
    ties: _Arrays


@dataclass(frozen=True)
class _Ranking:
    """The outputs that have a row for each item of a list along `axis`. `score` is a column of one."""

    names: tuple[str, ...]
    axis: int
    score: int

    def table(self, arrays: _Arrays, place: tuple[int, ...]) -> NDArray[Any]:
        """The narrow outputs of one list, side by side. The first of `names` is always among them."""
        rows = (arrays[name][place] for name in self.names)
        flat = (each.reshape(len(each), int(np.prod(each.shape[1:]))) for each in rows)
        return np.hstack([each for each in flat if each.shape[1] <= _WIDEST], dtype=np.float64)


def selected_outputs(model: onnx.ModelProto) -> tuple[str, ...]:
    """The outputs that depend on a choice of rows. Only those can be ranked."""
    selected = selected_tensors(model)
    return tuple(value.name for value in model.graph.output if value.name in selected)


def selected_tensors(model: onnx.ModelProto) -> set[str]:
    functions = {(function.domain, function.name): function.node for function in model.functions}

    def selects(node: onnx.NodeProto) -> bool:
        body = functions.get((node.domain, node.op_type), ())
        return node.op_type in _SELECTORS or "NMS" in node.op_type or any(map(selects, nodes_within(body)))

    reached: set[str] = set()
    for node in model.graph.node:
        if any(selects(each) or not reached.isdisjoint(each.input) for each in nodes_within([node])):
            reached.update(filter(None, node.output))
    return reached


def in_reference_order(
    answers: Sequence[Answer], ranked: Collection[str], rtol: float
) -> tuple[list[_Arrays], str | None]:
    """Each answer with its `ranked` rows paired to the reference's, and what is wrong with those left over.

    A row may come or go if its score is near the list's cut-off, and so may a few of the others.
    A row without a partner is taken from the reference, so that the shapes agree.
    """
    ranking = _find_ranking([{n: a for n, a in each.expected.items() if n in ranked} for each in answers])
    if ranking is None or not all(_fits(ranking, answer) for answer in answers):
        return [answer.actual for answer in answers], None
    axis, first = ranking.axis, ranking.names[0]
    lists = [(index, place) for index, a in enumerate(answers) for place in _places(a.expected[first], axis)]
    wanted = [ranking.table(answers[index].expected, place) for index, place in lists]
    pairing = _Pairing(np.concatenate(wanted), ranking.score, rtol)
    counts = [name for name in ranked if all(_is_count(name, ranking, pairing, a) for a in answers)]
    ordered = [
        {**a.actual, **{name: a.expected[name].astype(a.actual[name].dtype) for name in ranking.names}}
        | {name: a.actual[name].copy() for name in counts}
        for a in answers
    ]
    for (index, place), want in zip(lists, wanted, strict=True):
        actual, expected, ties = answers[index]
        down, up = (
            {
                name: ties[name][side] if name in ties else np.zeros(expected[name].shape)
                for name in ranking.names
            }
            for side in (0, 1)
        )
        low, high = want + ranking.table(down, place), want + ranking.table(up, place)
        rows, partners = pairing.pair(want, low, high, got := ranking.table(actual, place))
        for name in ranking.names:
            ordered[index][name][place][rows] = actual[name][place][partners]
        for name in counts:  # One that is right for the engine's own list follows its rows.
            if actual[name].flat[at := sum(place)] == len(pairing.real(got)):
                ordered[index][name].flat[at] = len(pairing.real(want))
    fault = pairing.fault(min(rtol, _MOST_SPARE))
    return list(ordered), fault and f'output "{first}" {fault}.'


class _Pairing:
    """Pairs the rows of lists, best first, and counts those left over. `rows` are all of the reference's."""

    def __init__(self, rows: NDArray[Any], score: int, rtol: float) -> None:
        self._score = score
        scales = np.abs(np.nan_to_num(rows, posinf=0, neginf=0)).max(axis=0, initial=0)
        # Another class number is another row, however many classes there are.
        self._whole = is_whole(rows).all(axis=0)
        self._near = np.where(self._whole, 0.5, np.maximum(rtol * scales, 1e-12))
        self._lowest = rows[self.real(rows), score].min(initial=np.inf)
        self._expected = self._paired = self._clear = self._lost = self._added = self._blank = 0

    def real(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The rows that are no padding."""
        return np.flatnonzero(~np.isin(rows[:, self._score], _PADDING))

    def pair(
        self, want: NDArray[Any], low: NDArray[Any], high: NDArray[Any], got: NDArray[Any]
    ) -> tuple[list[int], list[int]]:
        """The reference's rows that have a partner, and those partners."""
        wanted, free, score = self.real(want), self.real(got), self._score
        self._blank += _has_gap(free) and not _has_gap(wanted)
        # A list of fixed length is cut off at its own last row, and any other at one threshold.
        is_full = len(wanted) == len(want) == len(got) > 0
        cut_off = want[:, score].min() if is_full else self._lowest
        rows, partners, gaps = [], [], []
        for row in wanted[np.argsort(-want[wanted, score], kind="stable")]:
            beyond = np.maximum(low[row] - got[free], got[free] - high[row]) / self._near
            beyond = np.nan_to_num(beyond, nan=np.inf, posinf=np.inf)
            distances = beyond.max(axis=1, initial=0)
            if (within := np.flatnonzero(distances <= 1)).size:
                # Neighbours have like scores, so the other columns tell more about which row it is.
                others = np.delete(beyond[within], score, axis=1).max(axis=1, initial=0)
                nearest = within[np.argmin(others + _CLOSE * distances[within])]
                rows.append(int(row))
                partners.append(int(free[nearest]))
                gaps.append(distances[nearest])
                free = np.delete(free, nearest)

        def clear(scores: NDArray[Any]) -> int:
            return int(np.count_nonzero(~(np.abs(scores - cut_off) <= self._near[score])))

        self._expected, self._paired = self._expected + len(wanted), self._paired + len(rows)
        self._clear += clear(want[wanted, score])
        self._lost += clear(want[np.setdiff1d(wanted, rows), score])
        self._added += clear(got[free, score])
        # A row at the cut-off whose partner is not close has more likely given way to a neighbour,
        # unless a class number is all that there is to a row beside its score.
        named = np.delete(self._whole, score).all() and len(np.unique(want[:, self._whole])) == len(want)
        sure = [n for n, row in enumerate(rows) if named or gaps[n] <= _CLOSE or clear(want[[row], score])]
        return [rows[n] for n in sure], [partners[n] for n in sure]

    def fault(self, spare: float) -> str | None:
        if 2 * self._paired < self._expected:
            return f"has only {self._paired} of the reference's {self._expected} ranked rows"
        if self._blank:
            return "has an empty row among its ranked ones"
        if self._lost > spare * self._clear:
            return f"lacks {self._lost} of the reference's {self._clear} rows that are clear of the cut-off"
        if self._added > spare * self._clear:
            return f"has {self._added} rows clear of the cut-off that the reference lacks"
        return None


def _has_gap(rows: NDArray[Any]) -> bool:
    return bool(rows.size and rows[-1] >= rows.size)


def _is_count(name: str, ranking: _Ranking, pairing: _Pairing, answer: Answer) -> bool:
    """Whether an output says how many rows of each list are no padding."""
    actual, expected, _ = answer
    if name in ranking.names or name not in expected.keys() & actual.keys():
        return False
    places = _places(expected[ranking.names[0]], ranking.axis)
    lengths = [len(pairing.real(ranking.table(expected, place))) for place in places]
    return actual[name].shape == expected[name].shape and expected[name].ravel().tolist() == lengths


def _places(array: NDArray[Any], axis: int) -> list[tuple[int, ...]]:
    return list(np.ndindex(array.shape[:axis]))


def _find_ranking(runs: Sequence[_Arrays]) -> _Ranking | None:
    """By a column that falls along every list. After an NMS for each class, by the first of scores."""
    by_share = None
    for name, array in runs[0].items():
        for axis in range(min(array.ndim, 2))[::-1] if "float" in array.dtype.name else ():
            alike = (
                n for n in runs[0] if all(r[n].shape[: axis + 1] == r[name].shape[: axis + 1] for r in runs)
            )
            names, alone = (name, *(other for other in alike if other != name)), _Ranking((name,), axis, 0)
            if array.ndim > axis + 2 or np.prod(array.shape[axis + 1 :]) > _WIDEST:
                continue
            if any(run[name].shape[axis + 1 :] != array.shape[axis + 1 :] for run in runs):
                continue
            if not (tables := [alone.table(r, place) for r in runs for place in _places(r[name], axis)]):
                continue
            rows, steps = np.concatenate(tables), np.concatenate([np.diff(each, axis=0) for each in tables])
            measured = ~is_whole(rows).all(axis=0)
            falls = measured & (steps <= 0).all(axis=0) & (steps < 0).any(axis=0)
            shares = measured & is_share(rows, axis=0)
            if falls.any():
                return _Ranking(names, axis, int(np.argmax(falls * (1 + shares))))
            # Unsorted scores with nothing beside them are known only by their place, as classes are.
            has_more = len(names) > 1 or len(shares) > 1
            if has_more and shares.any() and (shares.sum() == 1 or by_share is None):
                by_share = _Ranking(names, axis, int(np.flatnonzero(shares)[-1]))
    return by_share


def _fits(ranking: _Ranking, answer: Answer) -> bool:
    """Whether the answer has the reference's shapes, but for the number of rows."""
    axis, actual, expected = ranking.axis, answer.actual, answer.expected
    if not all(name in actual and actual[name].ndim > axis for name in ranking.names):
        return False
    count = actual[ranking.names[0]].shape[axis]
    return all(
        actual[name].shape == (*expected[name].shape[:axis], count, *expected[name].shape[axis + 1 :])
        for name in ranking.names
    )
