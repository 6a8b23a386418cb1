"""Whether an engine's outputs are the reference's, within what its precision explains.

docs/verification.md gives the rule in words. A change of verdicts needs a new `COMPARE_VERSION`.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm.records import Deviation

if TYPE_CHECKING:
    from farm.graph.accuracy.cases import Case

_Arrays = Mapping[str, NDArray[Any]]


class Tolerance(NamedTuple):
    """How far an output may be off: by `atol` plus `rtol` times its scale.

    That must hold for the largest error against the largest magnitude, and for the root mean squares
    of both, so that a few large values cannot hide errors in all the others. Of integers and booleans,
    a share of `rtol` may be off by more than `atol`: rounding decides near ties in an ArgMax.
    A row may instead be off by `noise` times its sensitivity.
    """

    atol: float
    rtol: float
    noise: float = 0.0


# fp32 products run as TF32, which has the mantissa of fp16. bf16 has three bits fewer.
TOLERANCES = {
    "fp32": Tolerance(1e-6, 0.01, 8),
    "fp16": Tolerance(1e-6, 0.02, 16),
    "bf16": Tolerance(1e-6, 0.08, 64),
    "int8": Tolerance(1e-6, 0.15, 4),
    "fp8": Tolerance(1e-6, 0.2, 4),
    "fp4": Tolerance(1e-6, 0.4, 4),
}
# Up to this many values can all be near zero by chance. Beyond it, statistics hold.
_FEW_VALUES = 8
# However sensitive an output is, its RMS error stays within this many times `rtol`.
_MOST_FOR_NOISE = 2
# One row's RMS error may be this many times `rtol`, but never so large that another row would pass.
_ROW_FACTOR, _MOST_FOR_A_ROW = 4, 0.7
# Rounding errs both ways, so in any precision it scales a whole output by less than this.
_GAIN = 0.05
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


def compare_case(
    case: "Case", actual: _Arrays, precision: str, *, atol: float | None = None, rtol: float | None = None
) -> Comparison:
    """The user's tolerance is for the user's kind of input: an edge case passes by the default too."""
    if not case.judged:
        return Comparison({})
    found = compare(actual, case.expected, precision, atol=atol, rtol=rtol, sensitivity=case.sensitivity)
    if found.failure and case.is_edge and (atol, rtol) != (None, None):
        return compare(actual, case.expected, precision, sensitivity=case.sensitivity)
    return found


def compare(
    actual: _Arrays,
    expected: _Arrays | None,
    precision: str,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    sensitivity: _Arrays | None = None,
    margin: float = 1.0,
) -> Comparison:
    """Either of `atol` and `rtol` replaces the default rule whole: the one left out is then 0.

    `sensitivity` has the `row_changes` of each output under noise. `margin` scales the default `rtol`.
    A reference with NaN is no reference, and gives neither errors nor a failure.
    """
    if any(np.isnan(array).any() for array in (expected or {}).values()):
        return Comparison({})
    default = atol is None and rtol is None
    tolerance = TOLERANCES[precision] if default else Tolerance(atol or 0.0, rtol or 0.0)
    tolerance = tolerance._replace(rtol=tolerance.rtol * margin) if default else tolerance
    errors: dict[str, Deviation] = {}
    faults: dict[str, _Fault | None] = {}
    for name in dict.fromkeys([*(expected or ()), *actual]):
        if name not in actual:
            return Comparison(
                errors, f'the engine has no output "{name}", which the graph has.', "Build it again."
            )
        got = np.asarray(actual[name])
        if expected is None or name not in expected:
            faults[name] = _not_finite(got, None, precision)
            continue
        want = np.asarray(expected[name])
        if got.shape != want.shape:
            faults[name] = _Fault(
                f"has shape {list(got.shape)}, and the reference {list(want.shape)}",
                f"If its size depends on the data, give clear-cut samples:  {_GIVE_SAMPLES}",
            )
            continue
        with np.errstate(all="ignore"):
            if got.dtype.kind in "biu":
                errors[name], fault = _compare_integers(got, want, tolerance)
            else:
                rows = _Rows(got, want)
                errors[name] = _deviation(rows.error, rows.reference)
                fault = _compare_floats(rows, tolerance, (sensitivity or {}).get(name), precision)
        faults[name] = _not_finite(got, want, precision) or fault
    overflows = {name: f'output "{name}" {f.cause}.' for name, f in faults.items() if f and f.is_overflow}
    errors = {name: error for name, error in errors.items() if name not in overflows}
    for name, fault in faults.items():
        if fault:
            overflow = next(iter(overflows.values()), None)
            return Comparison(errors, f'output "{name}" {fault.cause}.', fault.advice, overflow)
    return Comparison(errors)


def worst_errors(each: Iterable[Mapping[str, Deviation]]) -> dict[str, Deviation]:
    """For every output, the errors of the run in which they were largest."""
    worst: dict[str, Deviation] = {}
    for errors in each:
        for name, deviation in errors.items():
            worst[name] = max(deviation, worst.get(name, deviation), key=lambda found: found.max_abs)
    return worst


def row_changes(moved: NDArray[Any], want: NDArray[Any]) -> tuple[NDArray[Any], float]:
    """Each row's largest and RMS change, stacked; and the whole change as a share of the RMS of `want`."""
    with np.errstate(all="ignore"):
        rows = _Rows(moved, want)
        change, scale = _rms(rows.error), _rms(rows.reference)
        stacked = np.stack([_row_largest(rows.error), _row_rms(rows.error)]).astype(np.float32)
    return stacked, change / scale if scale else math.inf if change else 0.0


class _Rows:
    """An output's reference and signed error as rows along the last axis; 0 where either is not finite."""

    def __init__(self, got: NDArray[Any], want: NDArray[Any]) -> None:
        self.shape = want.shape
        rows = (math.prod(want.shape[:-1]), want.shape[-1] if want.shape else 1)
        self.reference = want.astype(np.float64).reshape(rows)
        self.error = got.astype(np.float64).reshape(rows) - self.reference
        left_out = ~(np.isfinite(got) & np.isfinite(want)).reshape(rows)
        self.reference[left_out] = self.error[left_out] = 0
        masked = self.reference < _MASKED
        if masked.any() and not masked.all() and (rest := _largest(self.reference[~masked])) < _UNMASKED:
            self.error[masked] *= (rest or 1.0) / -self.reference[masked]
            self.reference[masked] = 0
        np.clip(self.error, -_LARGEST, _LARGEST, out=self.error)

    def place(self, row: int) -> str:
        index = [int(each) for each in np.unravel_index(row, self.shape[:-1])] if len(self.error) > 1 else []
        return f" in row {index}" if index else ""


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


def _compare_floats(
    rows: _Rows, tolerance: Tolerance, sensitivity: NDArray[Any] | None, precision: str
) -> _Fault | None:
    if not rows.error.any():
        return None
    if sensitivity is None or sensitivity.shape != (2, len(rows.error)):
        sensitivity = np.zeros((2, len(rows.error)))
    largest, rms = tolerance.noise * sensitivity.astype(np.float64)
    cause = _largest_error(rows, tolerance, largest) or _rms_error(rows, tolerance, rms)
    if tolerance.noise:  # The default rule also looks for what no rounding would do.
        cause = (
            cause or _wrong_row(rows, tolerance, rms) or _wrong_gain(rows, tolerance, _rms(sensitivity[1]))
        )
    other = "the engine is at fault, or else your expected outputs are" if precision == "fp32" else _KEEP_FP32
    advice = f"If that is acceptable, raise atol or rtol under verify; if not, {other}."
    return _Fault(cause, advice) if cause else None


def _over(allowed: float, tolerance: Tolerance, scale: float) -> str:
    plain = tolerance.atol + tolerance.rtol * scale
    how = f"atol {tolerance.atol:g} + rtol {tolerance.rtol:g} x scale {scale:.3g}"
    return f"over the tolerance of {allowed:.3g} ({'from its sensitivity' if allowed > plain else how})"


def _largest_error(rows: _Rows, tolerance: Tolerance, noise: NDArray[Any]) -> str | None:
    found, scale = _row_largest(rows.error), _largest(rows.reference)
    allowed = tolerance.atol + np.maximum(tolerance.rtol * scale, noise)
    row = int(np.argmax(found - allowed))
    if found[row] <= allowed[row]:
        return None
    return f"is off by up to {found[row]:.3g}{rows.place(row)}, {_over(allowed[row], tolerance, scale)}"


def _rms_error(rows: _Rows, tolerance: Tolerance, noise: NDArray[Any]) -> str | None:
    found, scale = _rms(rows.error), _rms(rows.reference)
    plain, raised = tolerance.rtol * scale, _rms(noise)
    if rows.error.size > _FEW_VALUES:
        raised = min(raised, _MOST_FOR_NOISE * plain)
    allowed = tolerance.atol + max(plain, raised)
    if found <= allowed:
        return None
    return f"has a root mean square error of {found:.3g}, {_over(allowed, tolerance, scale)}"


def _wrong_row(rows: _Rows, tolerance: Tolerance, noise: NDArray[Any]) -> str | None:
    if rows.error.shape[1] <= _FEW_VALUES:
        return None
    found, scale = _row_rms(rows.error), np.maximum(_row_rms(rows.reference), _rms(rows.reference))
    allowed = tolerance.atol + np.maximum(min(_ROW_FACTOR * tolerance.rtol, _MOST_FOR_A_ROW) * scale, noise)
    row = int(np.argmax(found - allowed))
    if found[row] <= allowed[row]:
        return None
    return (
        f"has a root mean square error of {found[row]:.3g}{rows.place(row)}, "
        f"over the tolerance of {allowed[row]:.3g} for a row of scale {scale[row]:.3g}"
    )


def _wrong_gain(rows: _Rows, tolerance: Tolerance, sensitivity: float) -> str | None:
    """The least-squares factor between the two sides, against what the rest of the error explains."""
    scale, count = _rms(rows.reference), rows.error.size
    if _rms(rows.error) <= tolerance.atol or not scale:
        return None
    reference, error = rows.reference / scale, rows.error / scale
    gain = float(np.mean(reference * error))
    scatter = _rms(error - gain * reference)
    # A few large values may carry the whole fit, and then it averages over only those.
    effective = count / float(np.mean(np.square(np.square(reference))))
    chance = 3 * scatter / math.sqrt(effective) + scatter**2
    if count <= _FEW_VALUES:
        chance = max(chance, tolerance.noise * sensitivity / scale)
    return f"is {1 + gain:.3g} times the reference throughout" if abs(gain) > _GAIN + chance else None


def _compare_integers(
    got: NDArray[Any], want: NDArray[Any], tolerance: Tolerance
) -> tuple[Deviation, _Fault | None]:
    reference = want.astype(np.float64)
    # float64 cannot tell large neighbours apart.
    error = np.maximum(np.abs(got.astype(np.float64) - reference), got != want)
    wrong, allowed = int(np.count_nonzero(error > tolerance.atol)), int(tolerance.rtol * got.size)
    fault = _Fault(
        f"differs in {wrong} of {got.size} values, over the tolerance of {allowed} "
        f"(a share of rtol {tolerance.rtol:g})",
        f"If near ties explain that, raise rtol under verify or give clear-cut samples:  {_GIVE_SAMPLES}",
    )
    return _deviation(error, reference), fault if wrong > allowed else None


def _largest(values: NDArray[Any]) -> float:
    return float(np.nan_to_num(np.abs(values).max(initial=0.0)))


def _rms(values: NDArray[Any]) -> float:
    scale = _largest(values)
    return scale * float(np.sqrt(np.mean(np.square(values / scale)))) if scale else 0.0


def _row_largest(rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.abs(rows).max(axis=1, initial=0.0))


def _row_rms(rows: NDArray[Any]) -> NDArray[Any]:
    scale = _largest(rows) or 1.0
    return np.asarray(scale * np.sqrt(np.square(rows / scale).sum(axis=1) / max(rows.shape[1], 1)))


def _deviation(error: NDArray[Any], reference: NDArray[Any]) -> Deviation:
    largest = _largest(error)
    return Deviation(max_abs=largest, max_rel=min(largest / (_largest(reference) or 1.0), _LARGEST))
