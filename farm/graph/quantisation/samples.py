"""The samples that a quantised graph is calibrated and judged on, and the judging itself."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.graph.accuracy.arrays import Arrays, is_float
from farm.graph.accuracy.cases import Case, read_cases, write_cases
from farm.graph.accuracy.compare import Comparison, compare, rms_share, worst_errors
from farm.graph.accuracy.float_tests import Tolerance
from farm.graph.accuracy.parts import class_axis, is_share, parts_of
from farm.graph.accuracy.ranked import Answer, in_reference_order

# Outputs are judged together in groups of up to this size. Alone, one may be near 0 by chance.
_GROUP_BYTES = 64 << 20
# The share of decisions that may change although they are no near ties.
_SPARE_DECISIONS = 0.01
# Two classes are nearly tied within this share of the lead that a top class usually has over the mean.
_NEAR_TIE = 0.05
# A classifier with few classes seldom has near ties, so with those too only this share may change.
_FEW_CLASSES, _SPARE_WITH_TIES = 32, 0.03
# Up to so many channels over a picture are colours or directions, and no classes.
_COLOURS = 4


class Spool:
    """Cases in files of a folder, as they may not fit in memory together."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.count, self._bytes = folder, 0, 0

    def add(self, case: Case) -> None:
        write_cases(self._folder / f"{self.count}.npz", [case])
        self.count += 1
        self._bytes += sum(array.nbytes for array in (case.expected or {}).values())

    def __getitem__(self, index: int) -> Case:
        return read_cases(self._folder / f"{index}.npz")[0][0]

    def groups(self) -> list[Iterator[Case]]:
        """Each has cases from all over, since data is often sorted."""
        step = min(math.ceil(self._bytes / _GROUP_BYTES) or 1, self.count)
        return [map(self.__getitem__, range(start, self.count, step)) for start in range(step)]


@dataclass(frozen=True)
class Judgement:
    """How a graph did on `samples`. `rms` is each output's RMS error, as a share of its own."""

    comparison: Comparison
    rms: dict[str, float]
    samples: int

    def __str__(self) -> str:
        errors = self.comparison.errors.items()
        each = (
            f'"{name}" is off by {e.max_rel:.2%} at most and {self.rms[name]:.2%} in RMS'
            for name, e in errors
        )
        return f"on {self.samples} samples, {'; '.join(each) or self.comparison.cause}"

    def and_also(self, other: "Judgement") -> "Judgement":
        errors = worst_errors([self.comparison.errors, other.comparison.errors])
        verdict = self.comparison if self.comparison.cause else other.comparison
        rms = {name: max(self.rms.get(name, 0), share) for name, share in other.rms.items()}
        return Judgement(replace(verdict, errors=errors), rms, self.samples + other.samples)


def judge(
    run: Callable[[Arrays], Arrays],
    cases: Iterable[Case],
    precision: str,
    tolerance: Tolerance,
    exempt: Collection[str] = (),
) -> Judgement:
    """The rule of a check on the outputs of all cases together, and whether they keep their top classes.

    The outputs that are `exempt` have another measure, and need only be finite.
    """
    answers, samples, ranked = [], 0, set[str]()
    unbatched: set[str] = set()
    for case in cases:
        ties = {name: bounds[0] for name, bounds in case.ties.items()}
        answers.append(Answer(run(case.inputs), case.expected or {}, ties))
        samples, ranked = samples + case.rows, set(case.ranked)
        batch = {array.shape[:1] for array in case.inputs.values()}
        unbatched |= {name for name, array in answers[-1].expected.items() if array.shape[:1] not in batch}
    ordered, cause = in_reference_order(answers, ranked, tolerance.rtol)
    names = list(answers[0].expected)

    def pool(name: str, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        """Without a batch, the first axis may be that of the channels."""
        is_table = name in unbatched - ranked and len({a.shape for a in arrays}) == 1 and arrays[0].ndim == 2
        return np.stack(arrays) if is_table else _pooled(arrays)

    actual, expected = (
        {name: pool(name, [a[name] for a in side]) for name in names}
        for side in (ordered, [a.expected for a in answers])
    )
    ties = {
        name: np.stack([pool(name, [answer.ties[name][side] for answer in answers]) for side in (0, 1)])
        for name in names
        if all(name in answer.ties for answer in answers)
    }
    pooled = Case("", 0, {}, expected, ties={name: bounds[None] for name, bounds in ties.items()})
    found = compare(actual, pooled, precision, tolerance, spare=_SPARE_DECISIONS)
    judged = {name: array for name, array in expected.items() if name not in exempt}
    if exempt and not found.overflow:
        rest = compare(
            {name: actual[name] for name in judged},
            replace(pooled, expected=judged),
            precision,
            tolerance,
            spare=_SPARE_DECISIONS,
        )
        found, cause = replace(rest, errors=found.errors), cause if ranked & set(judged) else None
    spare = _SPARE_DECISIONS if tolerance.noise else max(_SPARE_DECISIONS, tolerance.rtol - 0.15)
    # Among ranked outputs, only a classifier's best few scores have a top class.
    lists = {
        n for n in ranked if n in unbatched or expected[n].ndim != 2 or expected[n].shape[1] > _FEW_CLASSES
    }
    changed = (_changed_classes(n, actual[n], want, spare) for n, want in judged.items() if n not in lists)
    cause = found.cause or cause or next(filter(None, changed), None)
    shares = {name: _share(actual[name], want, ties.get(name)) for name, want in expected.items()}
    return Judgement(replace(found, cause=cause), shares, samples)


def _pooled(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One array for all runs. If their sizes differ, it keeps the axis of the channels, as its last."""
    arrays = [np.atleast_1d(array) for array in arrays]
    if len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    for axis in (1, -1) if arrays[0].ndim > 3 else (-1, 1):
        if len({array.shape[axis] for array in arrays}) == 1 and arrays[0].shape[axis]:
            return np.concatenate([np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis]) for a in arrays])
    return np.concatenate([array.ravel() for array in arrays])


def _share(got: NDArray[Any], want: NDArray[Any], ties: NDArray[Any] | None) -> float:
    """An output of another shape, or one that should be all zeros and is not, counts as wholly off."""
    share = rms_share(got, want, ties) if got.shape == want.shape else math.inf
    return share if math.isfinite(share) else 1.0


def _changed_classes(name: str, got: NDArray[Any], want: NDArray[Any], spare: float) -> str | None:
    if not want.size or not is_float(want.dtype):
        return None
    got, want = (np.nan_to_num(each.astype(np.float32), posinf=0, neginf=0) for each in (got, want))
    if want.shape[1:] in ((), (1,)):  # A single score decides between yes and no.
        middle = 0.5 if is_share(want) else 0
        got, want = ((each.reshape(-1, 1) - middle) * [1, -1] for each in (got, want))
    for part in parts_of(want):
        axis = class_axis(want) if part.indices is None else part.axis
        ours, theirs = (np.moveaxis(part.of(each), axis, -1) for each in (got, want))
        if theirs.shape[-1] <= (_COLOURS if want.ndim > 3 else 1):
            continue
        best = theirs.max(axis=-1)
        lead = best - np.median(theirs, axis=-1) if theirs.shape[-1] > 2 else best - theirs.mean(axis=-1)
        margins = best - np.take_along_axis(theirs, ours.argmax(axis=-1)[..., None], axis=-1)[..., 0]
        tests = [(_NEAR_TIE * np.sqrt(np.square(lead).mean()), spare, " that are no near ties")]
        if want.ndim == 2 and want.shape[1] <= _FEW_CLASSES:
            tests.append((0, spare - _SPARE_DECISIONS + _SPARE_WITH_TIES, ""))
        for width, share, which in tests:
            changed = int(np.count_nonzero(margins > width))
            # Among few rows, chance alone brings some more than their share.
            if changed > round(share * margins.size + 2 * math.sqrt(share * margins.size)):
                return (
                    f'output "{name}"{part} has another top class in {changed} of {margins.size} rows{which}.'
                )
    return None
