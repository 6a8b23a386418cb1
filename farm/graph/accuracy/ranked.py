"""Outputs that list the best rows by a score, such as detections. Rounding reorders such a list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm.graph.accuracy.parts import is_share, is_whole

_Arrays = Mapping[str, NDArray[Any]]
# Wider rows, such as masks, move with the others but do not help to pair them.
_WIDEST = 256
_CLOSE = 0.1
_PADDING = (0, -1)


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


def in_reference_order(
    answers: Sequence[Answer], rtol: float, spare: float = 0.0
) -> tuple[list[_Arrays], str | None]:
    """Each answer with its ranked rows paired to the reference's, and what is wrong with those left over.

    A row may come or go if its score is near the list's cut-off, and a `spare` share of the others may.
    A row without a partner is taken from the reference, so that the shapes agree.
    """
    ranking = _find_ranking([answer.expected for answer in answers])
    if ranking is None or not all(_fits(ranking, answer) for answer in answers):
        return [answer.actual for answer in answers], None
    axis, first = ranking.axis, ranking.names[0]
    lists = [(index, place) for index, a in enumerate(answers) for place in _places(a.expected[first], axis)]
    wanted = [ranking.table(answers[index].expected, place) for index, place in lists]
    pairing = _Pairing(np.concatenate(wanted), ranking.score, rtol)
    ordered = [
        {**a.actual, **{name: a.expected[name].astype(a.actual[name].dtype) for name in ranking.names}}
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
        rows, partners = pairing.pair(want, low, high, ranking.table(actual, place))
        for name in ranking.names:
            ordered[index][name][place][rows] = actual[name][place][partners]
    fault = pairing.fault(spare)
    return list(ordered), fault and f'output "{first}" {fault}.'


class _Pairing:
    """Pairs the rows of lists, best first, and counts those left over. `rows` are all of the reference's."""

    def __init__(self, rows: NDArray[Any], score: int, rtol: float) -> None:
        self._score, self._padded = score, bool(np.isin(rows[:, score], _PADDING).any())
        scales = np.abs(np.nan_to_num(rows, posinf=0, neginf=0)).max(axis=0, initial=0)
        # Another class number is another row, however many classes there are.
        self._near = np.where(is_whole(rows).all(axis=0), 0.5, np.maximum(rtol * scales, 1e-12))
        self._lowest = rows[self._real(rows), score].min(initial=np.inf)
        self._expected = self._paired = self._clear = self._lost = self._added = 0

    def _real(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.flatnonzero(~np.isin(rows[:, self._score], _PADDING if self._padded else ()))

    def pair(
        self, want: NDArray[Any], low: NDArray[Any], high: NDArray[Any], got: NDArray[Any]
    ) -> tuple[list[int], list[int]]:
        """The reference's rows that have a partner, and those partners."""
        wanted, free, score = self._real(want), self._real(got), self._score
        # A list of fixed length is cut off at its own last row, and any other at one threshold.
        is_full = len(wanted) == len(want) == len(got) > 0
        cut_off = want[:, score].min() if is_full else self._lowest
        rows, partners, gaps = [], [], []
        for row in wanted[np.argsort(-want[wanted, score], kind="stable")]:
            beyond = np.maximum(low[row] - got[free], got[free] - high[row]) / self._near
            distances = np.nan_to_num(beyond, nan=np.inf).max(axis=1, initial=0)
            if free.size and distances[nearest := int(distances.argmin())] <= 1:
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
        # A row at the cut-off whose partner is not close has more likely given way to a neighbour.
        sure = [n for n, row in enumerate(rows) if gaps[n] <= _CLOSE or clear(want[[row], score])]
        return [rows[n] for n in sure], [partners[n] for n in sure]

    def fault(self, spare: float) -> str | None:
        if 2 * self._paired < self._expected:
            return f"has only {self._paired} of the reference's {self._expected} ranked rows"
        if self._lost > spare * self._clear:
            return f"lacks {self._lost} of the reference's {self._clear} rows that are clear of the cut-off"
        if self._added > spare * self._clear:
            return f"has {self._added} rows clear of the cut-off that the reference lacks"
        return None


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
            if shares.any() and (shares.sum() == 1 or by_share is None):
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
