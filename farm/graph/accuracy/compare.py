"""Whether an engine's outputs are the reference's, within what its precision explains.

docs/verification.md gives the rule in words. A change of verdicts needs a new `COMPARE_VERSION`.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.float_tests import Rows, Tolerance, float_fault, largest, rms
from farm.graph.accuracy.parts import is_whole, parts_of
from farm.graph.accuracy.ranked import Answer, in_reference_order
from farm.graph.accuracy.ties import TIE_WIDTHS
from farm.records import Deviation

_Arrays = Mapping[str, NDArray[Any]]

# fp32 products run as TF32, which has the mantissa of fp16. bf16 has three bits fewer.
TOLERANCES = {
    "fp32": Tolerance(1e-6, 0.01, 8),
    "fp16": Tolerance(1e-6, 0.02, 16),
    "bf16": Tolerance(1e-6, 0.08, 64),
    "int8": Tolerance(1e-6, 0.15, 4),
    "fp8": Tolerance(1e-6, 0.2, 4),
    "fp4": Tolerance(1e-6, 0.4, 4),
}
# Values down here are masked-out scores when the rest are far smaller, and must not set the scale.
_MASKED, _UNMASKED = -1e8, 1e5
_LARGEST = float(np.finfo(np.float64).max)
_KEEP_FP32 = "name the nodes at fault in keep_fp32, or build a wider precision"
_GIVE_SAMPLES = "verify: {inputs: FILE.npz}"


@dataclass(frozen=True)
class Comparison:
    """The verdict on one run's outputs. `cause` says what is wrong, and is None if all is well.

    `overflow` names an output with a NaN or an infinity that the reference lacks. `errors` has the
    outputs that had a reference, but for such ones.
    """

    errors: dict[str, Deviation]
    cause: str | None = None
    advice: str = ""
    overflow: str | None = None

    @property
    def failure(self) -> str | None:
        """The cause, then the way out."""
        return self.cause and f"{self.cause} {self.advice}".rstrip()


class _Fault(NamedTuple):
    """What is wrong with one output, in words that follow its name, and what to do about it."""

    cause: str
    advice: str
    is_overflow: bool = False


def tolerance_for(precision: str, atol: float | None = None, rtol: float | None = None) -> Tolerance:
    """With either of `atol` and `rtol`, the other is 0, and sensitivity earns no allowance."""
    default = TOLERANCES[precision]
    if atol is None and rtol is None:
        return default
    looser = rtol if rtol and rtol > default.rtol else 0.0
    return Tolerance(atol or 0.0, rtol or 0.0, gain=max(looser, default.gain))


def compare_case(
    case: Case, actual: _Arrays, precision: str, *, atol: float | None = None, rtol: float | None = None
) -> Comparison:
    """The user's tolerance is for the user's kind of input: an edge case passes by the default too."""
    found = compare(actual, case, precision, tolerance_for(precision, atol, rtol))
    return compare(actual, case, precision) if found.failure and case.is_edge else found


def compare(
    actual: _Arrays, case: Case, precision: str, tolerance: Tolerance | None = None, *, spare: float = 0.0
) -> Comparison:
    """Hold outputs against what a case expects. A `spare` share of decisions may change without a tie.

    A reference with NaN is no reference, and gives neither errors nor a failure.
    """
    expected, tolerance = case.expected or {}, tolerance or TOLERANCES[precision]
    # On a flat input, rounding may tip a whole ill-conditioned row. Zeros still fail.
    tolerance = tolerance._replace(is_capped=not case.is_edge)
    if not case.judged or any(np.isnan(array).any() for array in expected.values()):
        return Comparison({})
    if missing := next((name for name in expected if name not in actual), None):
        return Comparison(
            {}, f'the engine has no output "{missing}", which the graph has.', "Build it again."
        )
    level = int(tolerance.rtol > TIE_WIDTHS[0] and not spare)
    ties = {name: bounds[level] for name, bounds in case.ties.items() if name in expected}
    ties = {name: bounds for name, bounds in ties.items() if bounds.shape[1:] == expected[name].shape}
    ordered, unpaired = actual, None
    if case.ranked and expected:
        room = dict(ties)
        for name, moved in case.sensitivity.items():
            if name in expected and moved.shape == expected[name].shape:
                allowed = tolerance.atol + tolerance.noise * moved
                room[name] = ties.get(name, 0) + np.stack([-allowed, allowed])
        (ordered,), unpaired = in_reference_order(
            [Answer(actual, expected, room)], case.ranked, tolerance.rtol
        )
    errors: dict[str, Deviation] = {}
    faults: dict[str, _Fault | None] = {}
    for name, got in actual.items():
        want, fault = expected.get(name), None
        if want is not None and ordered[name].shape != want.shape:
            advice = f"If its size depends on the data, give clear-cut samples:  {_GIVE_SAMPLES}"
            fault = _Fault(f"has shape {list(got.shape)}, and the reference {list(want.shape)}", advice)
        elif want is not None:
            output = _Errors(ordered[name], want, case.sensitivity.get(name), ties.get(name))
            errors[name], fault = output.judge(tolerance, precision, spare)
        alike = want is not None and want.shape == got.shape
        faults[name] = _not_finite(got, want if alike else None, precision) or fault
    overflows = {name: f'output "{name}" {f.cause}.' for name, f in faults.items() if f and f.is_overflow}
    errors = {name: error for name, error in errors.items() if name not in overflows}
    for name, fault in faults.items():
        if fault:
            overflow = next(iter(overflows.values()), None)
            return Comparison(errors, f'output "{name}" {fault.cause}.', fault.advice, overflow)
    return Comparison(errors, unpaired, _advice(precision) if unpaired else "")


def worst_errors(each: Iterable[Mapping[str, Deviation]]) -> dict[str, Deviation]:
    """For every output, the errors of the run in which they were the largest share."""
    worst: dict[str, Deviation] = {}
    for errors in each:
        for name, deviation in errors.items():
            worst[name] = max(deviation, worst.get(name, deviation), key=lambda found: found.max_rel)
    return worst


def rms_share(got: NDArray[Any], want: NDArray[Any], ties: NDArray[Any] | None = None) -> float:
    """The RMS error of the worst part of an output, as a share of that part's own RMS."""
    output = _Errors(got, want, None, ties)
    pairs = (
        (rms(part.of(output.error)), rms(part.of(output.reference))) for part in parts_of(output.reference)
    )
    return max(error / scale if scale else math.inf if error else 0.0 for error, scale in pairs)


class _Errors:
    """An output's reference and signed error, less what near ties explain; 0 where either is not finite."""

    def __init__(
        self,
        got: NDArray[Any],
        want: NDArray[Any],
        sensitivity: NDArray[Any] | None,
        ties: NDArray[Any] | None,
    ) -> None:
        self._is_integer, self._ties, self._differs = got.dtype.kind in "biu", ties, got != want
        self._is_zero = got == 0
        known = sensitivity is not None and sensitivity.shape == want.shape
        self._sensitivity = sensitivity if known and sensitivity is not None else np.zeros(want.shape)
        finite = np.isfinite(got) & np.isfinite(want)
        with np.errstate(all="ignore"):
            self.reference = np.where(finite, want.astype(np.float64), 0)
            error = np.where(finite, np.clip(got.astype(np.float64) - self.reference, -_LARGEST, _LARGEST), 0)
        if self._is_integer:  # float64 cannot tell large neighbours apart.
            error = np.where(self._differs & (error == 0), 1, error)
        self.error = np.asarray(error if ties is None else error - np.clip(error, ties[0], ties[1]))
        masked = self.reference < _MASKED
        if masked.any() and not masked.all() and (rest := largest(self.reference[~masked])) < _UNMASKED:
            self.error[masked] *= (rest or 1.0) / -self.reference[masked]
            self._sensitivity = np.where(masked, 0, self._sensitivity)
            self.reference[masked] = 0

    def judge(self, tolerance: Tolerance, precision: str, spare: float) -> tuple[Deviation, _Fault | None]:
        if self._is_integer:
            return _deviation(self.error, self.reference), self._changed(np.True_, tolerance, spare)
        decided = self._decided()
        reference, error = np.where(decided, 0, self.reference), np.where(decided, 0, self.error)
        deviations, fault = [], self._changed(decided, tolerance, spare) if decided.any() else None
        # A near tie may turn a value into 0, and that is not a lost row.
        lost = self._is_zero & ((self.error != 0) | (self.reference == 0))
        for part in parts_of(reference):
            rows = Rows(*map(part.of, (reference, error, self._sensitivity, lost)))
            deviations.append(_deviation(rows.error, rows.reference))
            if not fault and (cause := float_fault(rows, tolerance)):
                fault = _Fault(f"{f'{part},'.lstrip()} {cause}" if str(part) else cause, _advice(precision))
        return max(deviations, key=lambda found: found.max_rel), fault

    def _decided(self) -> NDArray[Any]:
        """The channels of a float output that hold a decision's whole numbers, such as a class column."""
        decided = np.zeros(self.reference.shape, bool)
        if self._ties is not None:
            whole = is_whole(self.reference) & is_whole(self.error)
            for axis in {min(1, whole.ndim - 1), whole.ndim - 1} if whole.ndim > 1 else ():
                others = tuple(other for other in range(whole.ndim) if other != axis)
                decided |= whole.all(others, keepdims=True) & self.reference.any(others, keepdims=True)
            decided |= whole.all()
        return decided

    def _changed(self, decided: Any, tolerance: Tolerance, spare: float) -> _Fault | None:
        """Whole numbers may differ at near ties. Where those are unknown, a share of `rtol` may."""
        decided = np.broadcast_to(decided, self.error.shape)
        count, wrong = int(decided.sum()), int(np.count_nonzero(np.abs(self.error[decided]) > tolerance.atol))
        advice = f"If that is acceptable, raise atol under verify; if not, {_KEEP_FP32}."
        if self._ties is not None and wrong > spare * count:
            return _Fault(f"differs in {wrong} of {count} whole numbers that are no near ties", advice)
        if self._ties is not None:
            wrong = int(self._differs[decided].sum()) if not tolerance.noise and tolerance.atol < 1 else 0
        if wrong <= (allowed := int(tolerance.rtol * count)):
            return None
        return _Fault(
            f"differs in {wrong} of {count} values, over the tolerance of {allowed} "
            f"(a share of rtol {tolerance.rtol:g})",
            f"If near ties explain that, raise rtol under verify or give clear-cut samples:  {_GIVE_SAMPLES}",
        )


def _advice(precision: str) -> str:
    other = "the engine is at fault, or else your expected outputs are" if precision == "fp32" else _KEEP_FP32
    return f"If that is acceptable, raise atol or rtol under verify; if not, {other}."


def _not_finite(got: NDArray[Any], want: NDArray[Any] | None, precision: str) -> _Fault | None:
    wrong = ~np.isfinite(got)
    if want is not None:
        wrong = (wrong | np.isinf(want)) & (got.astype(np.float64) != want.astype(np.float64))
    if not wrong.any():
        return None
    count = f"{np.count_nonzero(wrong)} of {got.size} values"
    if np.isfinite(got[wrong]).all():
        return _Fault(f"is finite in {count} where the reference is infinite", f"To mend that, {_KEEP_FP32}.")
    advice = (
        f"If the inputs do not suit the graph, give real ones:  {_GIVE_SAMPLES}"
        if precision == "fp32"
        else f"The graph overflows in {precision}: {_KEEP_FP32}."
    )
    return _Fault(f"has NaN or infinity in {count}", advice, is_overflow=True)


def _deviation(error: NDArray[Any], reference: NDArray[Any]) -> Deviation:
    most = largest(error)
    return Deviation(max_abs=most, max_rel=min(most / (largest(reference) or 1.0), _LARGEST))
