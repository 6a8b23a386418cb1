"""Runs at a profile's opt and max or, if those cost too much, at smaller sizes that show how values grow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.findings import GraphTooLarge
from farm.graph.accuracy.shapes import Shapes, doubled
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo
from farm.records import Profile

# The multiplications of one run. A batch seldom changes a value, so it gets less than the other sizes.
_FOR_LENGTHS, _FOR_THE_BATCH, _AT_MOST = 1e10, 1e9, 1e11
# A graph with few products still has to hold its tensors.
_WORK_OF_A_VALUE = 100
# The largest of more values is larger by chance. Growth is a power of the size between these.
_LEAST_POWER, _MOST_POWER = 0.35, 2.0


class _Step(NamedTuple):
    shapes: Shapes
    run: SourceRun


class Growth:
    """The runs of a graph from small shapes, which it takes, up to those of one profile.

    Sizes double: first all but the batch, then the batch. `doublings` of each are made even if they are
    costly.
    """

    def __init__(
        self, original: SourceGraph, maker: InputMaker, info: GraphInfo, profile: Profile, doublings: int
    ) -> None:
        self._original, self._maker, self._info, self._profile = original, maker, info, profile
        self._doublings = doublings
        self._runs: dict[str, SourceRun | None] = {}
        self.estimated: list[str] = []

    def runs(self, shapes: Shapes, small: SourceRun) -> Iterator[SourceRun]:
        """One for the opt and one for the max, unless it would be a run that there is already."""
        lengths, last = [_Step(shapes, small)], small
        for bound in ("opt", "max"):
            lengths, short_by = self._climb(lengths, bound, batch=False)
            # A costly graph shows on its small shapes what a batch does.
            is_cheap = 2**self._doublings * self._cost(lengths[-1].shapes) <= _FOR_THE_BATCH
            rows, rows_short_by = self._climb(lengths[-1:] if is_cheap else lengths[:1], bound, batch=True)
            run, factors = self._runs.get(repr(self._point(bound))), {}
            if run is None:
                run = (rows if is_cheap else lengths)[-1].run
                rows_short_by *= 1 if is_cheap else _size(rows[-1].run) / _size(small)
                by_length, by_rows = _factors(lengths, short_by), _factors(rows, rows_short_by)
                factors = {
                    name: by_length.get(name, 1) * by_rows.get(name, 1) for name in by_length | by_rows
                }
                self.estimated += [bound] if short_by > 1 else []
            if run is not last or factors:
                yield replace(run, name=bound, growth=factors)
            last = run

    def _climb(self, steps: list[_Step], bound: str, *, batch: bool) -> tuple[list[_Step], float]:
        """The steps so far and those that follow, and how many times larger the goal is than the last."""
        steps, limit = list(steps), _FOR_THE_BATCH if batch else _FOR_LENGTHS
        ahead = list(doubled(self._info, self._profile, steps[-1].shapes, bound, batch=batch))
        for shapes in ahead:
            if self._cost(shapes) > (limit if len(steps) > self._doublings else _AT_MOST):
                break
            if run := self._run(shapes, bound, is_last=shapes is ahead[-1], batch=batch):
                steps.append(_Step(shapes, run))
        return steps, self._values(ahead[-1]) / self._values(steps[-1].shapes) if ahead else 1

    def _run(self, shapes: Shapes, bound: str, *, is_last: bool, batch: bool) -> SourceRun | None:
        if (key := repr(shapes)) not in self._runs:
            self._runs[key] = None
            try:
                if self._original.budget.allows("larger shapes", self._maker.ordinary(shapes), 1):
                    self._runs[key] = self._original.run("larger", self._maker.attempts(shapes))
            except GraphTooLarge:
                return None
            except CannotRun as failure:
                # Sizes on the way are guesses, but any batch within the profile has to work.
                if batch or is_last:
                    self._refuse(shapes, bound, "a batch within the profile" if batch else None, failure)
        return self._runs[key]

    def _refuse(self, shapes: Shapes, bound: str, what: str | None, failure: CannotRun) -> None:
        """Where inputs have unlike ranges, one may follow from the others, so only the bound counts."""
        profile, point = self._profile, self._point(bound)
        ranges = {
            frozenset(s for s in zip(r.min, r.max, strict=True) if s[0] != s[1]) for r in profile.values()
        }
        is_within = all(allowed.holds(shapes[name]) for name, allowed in profile.items())
        if shapes == point or (is_within and len(ranges - {frozenset()}) == 1):
            self._original.refuse_shapes(what or f"the profile's {bound}", shapes, failure)
        elif self._cost(point) <= _AT_MOST:
            self._run(point, bound, is_last=True, batch=False)

    def _point(self, bound: str) -> Shapes:
        return {name: [*getattr(allowed, bound)] for name, allowed in self._profile.items()}

    def _values(self, shapes: Shapes) -> int:
        """The size of the largest input, or of the tensor that a shape input describes."""
        return max((math.prod(max(size, 1) for size in shape) for shape in shapes.values()), default=1)

    def _cost(self, shapes: Shapes) -> float:
        data = {t.name: math.prod(shapes[t.name]) for t in self._info.inputs if not t.shape_tensor}
        return max(self._original.budget.estimate(data), _WORK_OF_A_VALUE * self._values(shapes))


def _size(run: SourceRun) -> int:
    return max((array.size for array in run.inputs.values()), default=1) or 1


def _factors(steps: Sequence[_Step], times: float) -> dict[str, float]:
    """For the tensors that grew or shrank in each of the last two doublings, by how much they will go on."""
    pairs = [(a.run, b.run) for a, b in pairwise(steps) if _size(b.run) >= 1.5 * _size(a.run)][-2:]
    factors = {}
    for name in pairs[0][0].largest if pairs and times > 1 else ():
        if all(0 < run.largest[name] < math.inf for pair in pairs for run in pair):
            powers = [math.log(b.largest[name] / a.largest[name], _size(b) / _size(a)) for a, b in pairs]
            if min(powers) > _LEAST_POWER or max(powers) < -_LEAST_POWER:
                factors[name] = times ** math.copysign(min(*map(abs, powers), _MOST_POWER), powers[0])
    return factors
