"""The tests that each part of a float output has to pass."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Up to this many values can all be near zero by chance. Beyond it, statistics hold.
_FEW_VALUES = 8
# However sensitive an output is, its RMS error stays within this many times `rtol`.
_MOST_FOR_NOISE = 2
# One row's RMS error may be this many times `rtol`. No allowance is so large that zeros would pass.
_ROW_FACTOR, _MOST_FOR_A_ROW = 4, 0.7
# A full row of zeros is no underflow, unless the reference's row is under this share of the whole.
_NEGLIGIBLE = 1e-3


class Tolerance(NamedTuple):
    """How far values may be off: by `atol` plus `rtol` times their scale.

    A row may instead be off by `noise` times its sensitivity, which `is_capped` below the row's own size.
    Rounding errs both ways, so in any precision it
    scales a whole output by less than `gain`. No limit falls as one of these rises.
    """

    atol: float
    rtol: float
    noise: float = 0.0
    gain: float = 0.05
    is_capped: bool = True


class Rows:
    """The values of one part as rows along the last axis. `zeros` are where the engine gave 0."""

    def __init__(
        self, reference: NDArray[Any], error: NDArray[Any], sensitivity: NDArray[Any], zeros: NDArray[Any]
    ) -> None:
        self._shape = reference.shape
        rows = (math.prod(reference.shape[:-1]), reference.shape[-1] if reference.shape else 1)
        self.reference, self.error, self.zeros = (each.reshape(rows) for each in (reference, error, zeros))
        self.sensitivity = sensitivity.astype(np.float64).reshape(rows)
        self.are_few, self.are_wide = reference.size <= _FEW_VALUES, rows[1] > _FEW_VALUES

    def place(self, row: int) -> str:
        index = [int(each) for each in np.unravel_index(row, self._shape[:-1])] if len(self.error) > 1 else []
        return f" in row {index}" if index else ""


def float_fault(rows: Rows, tolerance: Tolerance) -> str | None:
    """What is wrong, in words that follow the output's name."""
    tests = (_largest_error, _rms_error, _wrong_row, _lost_row, _wrong_gain) if rows.error.any() else ()
    with np.errstate(all="ignore"):
        return next(filter(None, (test(rows, tolerance) for test in tests)), None)


def largest(values: NDArray[Any]) -> float:
    return float(np.nan_to_num(np.abs(values).max(initial=0.0)))


def rms(values: NDArray[Any]) -> float:
    scale = largest(values)
    return scale * float(np.sqrt(np.mean(np.square(values / scale)))) if scale else 0.0


def _row_largest(rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.abs(rows).max(axis=1, initial=0.0))


def _row_rms(rows: NDArray[Any]) -> NDArray[Any]:
    scale = largest(rows) or 1.0
    return np.asarray(scale * np.sqrt(np.square(rows / scale).sum(axis=1) / max(rows.shape[1], 1)))


def _over(allowed: float, tolerance: Tolerance, scale: float) -> str:
    plain = tolerance.atol + tolerance.rtol * scale
    how = f"atol {tolerance.atol:g} + rtol {tolerance.rtol:g} x scale {scale:.3g}"
    return f"over the tolerance of {allowed:.3g} ({'from its sensitivity' if allowed > plain else how})"


def _largest_error(rows: Rows, tolerance: Tolerance) -> str | None:
    found, scale = _row_largest(rows.error), largest(rows.reference)
    raised = tolerance.noise * _row_largest(rows.sensitivity)
    if tolerance.is_capped and not (rows.are_few or rows.are_wide):  # A wide row has its cap in RMS.
        raised = np.minimum(raised, _MOST_FOR_A_ROW * _row_largest(rows.reference))
    allowed = tolerance.atol + np.maximum(tolerance.rtol * scale, raised)
    row = int(np.argmax(found - allowed))
    if found[row] <= allowed[row]:
        return None
    return f"is off by up to {found[row]:.3g}{rows.place(row)}, {_over(allowed[row], tolerance, scale)}"


def _rms_error(rows: Rows, tolerance: Tolerance) -> str | None:
    found, scale = rms(rows.error), rms(rows.reference)
    plain, raised = tolerance.rtol * scale, tolerance.noise * rms(rows.sensitivity)
    allowed = tolerance.atol + max(plain, raised if rows.are_few else min(raised, _MOST_FOR_NOISE * plain))
    if found <= allowed:
        return None
    return f"has a root mean square error of {found:.3g}, {_over(allowed, tolerance, scale)}"


def _wrong_row(rows: Rows, tolerance: Tolerance) -> str | None:
    if not rows.are_wide:
        return None
    found, own = _row_rms(rows.error), _row_rms(rows.reference)
    scale = np.maximum(own, rms(rows.reference))
    plain = max(min(_ROW_FACTOR * tolerance.rtol, _MOST_FOR_A_ROW), tolerance.rtol) * scale
    raised = tolerance.noise * _row_rms(rows.sensitivity)
    raised = np.minimum(raised, _MOST_FOR_A_ROW * own) if tolerance.is_capped else raised
    allowed = tolerance.atol + np.maximum(plain, raised)
    row = int(np.argmax(found - allowed))
    if found[row] <= allowed[row]:
        return None
    return (
        f"has a root mean square error of {found[row]:.3g}{rows.place(row)}, "
        f"over the tolerance of {allowed[row]:.3g} for a row of scale {scale[row]:.3g}"
    )


def _lost_row(rows: Rows, tolerance: Tolerance) -> str | None:
    """A row of zeros gets no allowance, and a full row none for being faint beside the others."""
    share = min(tolerance.rtol, _MOST_FOR_A_ROW)
    matters = _row_largest(rows.reference) > tolerance.atol + share * largest(rows.reference)
    if rows.are_wide:
        full = 2 * np.count_nonzero(rows.reference, axis=1) > np.size(rows.reference, 1)
        matters |= full & (_row_rms(rows.reference) > tolerance.atol + _NEGLIGIBLE * rms(rows.reference))
    lost = np.flatnonzero(matters & rows.zeros.all(axis=1))
    return f"is all zeros{rows.place(int(lost[0]))}, which the reference is not" if lost.size else None


def _wrong_gain(rows: Rows, tolerance: Tolerance) -> str | None:
    """The least-squares factor between the two sides, against what the rest of the error explains."""
    scale = rms(rows.reference)
    if rms(rows.error) <= tolerance.atol or not scale:
        return None
    reference, error = rows.reference / scale, rows.error / scale
    gain = float(np.mean(reference * error))
    scatter = rms(error - gain * reference)
    # A few large values may carry the whole fit, and then it averages over only those.
    effective = error.size / float(np.mean(np.square(np.square(reference))))
    chance = 3 * scatter / math.sqrt(effective) + scatter**2
    if rows.are_few:
        chance = max(chance, tolerance.noise * rms(rows.sensitivity) / scale)
    allowed = tolerance.gain + tolerance.atol / scale + chance
    return f"is {1 + gain:.3g} times the reference throughout" if abs(gain) > allowed else None
