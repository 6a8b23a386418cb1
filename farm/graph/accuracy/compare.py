"""Whether an engine's outputs are the reference's, within what its precision explains."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farm.records import Deviation

# Raise this whenever the same outputs could get another verdict: it is in the keys of checks.
COMPARE_VERSION = 1


class Tolerance(NamedTuple):
    """An output may be off by `atol` plus `rtol` times its scale.

    That must hold for the largest error against the largest magnitude, and for the root mean squares
    of both, so that a few large values cannot hide errors in all the others. Of integers and booleans,
    a share of `rtol` may be off by more than `atol`: rounding decides near ties in an ArgMax.
    """

    atol: float
    rtol: float


# fp32 products run as TF32, which has the mantissa of fp16.
TOLERANCES = {
    "fp32": Tolerance(1e-6, 0.01),
    "fp16": Tolerance(1e-6, 0.02),
    "bf16": Tolerance(1e-6, 0.08),
    "int8": Tolerance(1e-6, 0.15),
    "fp8": Tolerance(1e-6, 0.2),
    "fp4": Tolerance(1e-6, 0.4),
}
# A lone score or a pair of logits can be near zero by chance, and so tells nothing of its scale.
_FEW_VALUES = 2
# Values down here are masked-out scores when the rest are far smaller, and must not set the scale.
_MASKED, _UNMASKED = -1e8, 1e5
_LARGEST = float(np.finfo(np.float64).max)
_KEEP_FP32 = "name the nodes at fault in keep_fp32, or build a wider precision"


@dataclass(frozen=True)
class Comparison:
    """`errors` covers the places where both sides are finite. `failure` is None if all is well."""

    errors: dict[str, Deviation]
    failure: str | None


def compare(
    actual: Mapping[str, NDArray[Any]],
    expected: Mapping[str, NDArray[Any]] | None,
    precision: str,
    *,
    atol: float | None = None,
    rtol: float | None = None,
) -> Comparison:
    """Either of `atol` and `rtol` replaces the default whole: the one left out is then 0."""
    default = atol is None and rtol is None
    tolerance = TOLERANCES[precision] if default else Tolerance(atol or 0.0, rtol or 0.0)
    errors: dict[str, Deviation] = {}
    failures: list[str | None] = []
    for name in dict.fromkeys([*(expected or ()), *actual]):
        if name not in actual:
            failures.append(f'the engine has no output "{name}", which the graph has. Build it again.')
            continue
        got = np.asarray(actual[name])
        if expected is None or name not in expected:
            failures.append(_not_finite(name, got, None, precision))
            continue
        want = np.asarray(expected[name])
        if got.shape != want.shape:
            failures.append(
                f'output "{name}" has shape {list(got.shape)}, and the reference {list(want.shape)}. '
                "If its size depends on the data, give clear-cut samples:  verify: {inputs: FILE.npz}"
            )
            continue
        with np.errstate(all="ignore"):
            if got.dtype.kind in "biu":
                errors[name], failure = _compare_integers(name, got, want, tolerance)
            else:
                floor = 1.0 if default and want.size <= _FEW_VALUES else 0.0
                errors[name], failure = _compare_floats(name, got, want, tolerance, floor, precision)
        failures += [_not_finite(name, got, want, precision), failure]
    return Comparison(errors, next(filter(None, failures), None))


def _not_finite(name: str, got: NDArray[Any], want: NDArray[Any] | None, precision: str) -> str | None:
    wrong = ~np.isfinite(got)
    if want is not None:
        if np.isnan(want).any():
            return (
                f'output "{name}" has NaN in the reference, so these inputs do not suit the graph. '
                "Give real ones:  verify: {inputs: FILE.npz}"
            )
        wrong = (wrong | np.isinf(want)) & (got.astype(np.float64) != want.astype(np.float64))
    if not wrong.any():
        return None
    count = f"{np.count_nonzero(wrong)} of {got.size} values"
    if np.isfinite(got[wrong]).all():
        return f'output "{name}" is finite in {count} where the reference is infinite: {_KEEP_FP32}.'
    advice = (
        "If the inputs do not suit the graph, give real ones:  verify: {inputs: FILE.npz}"
        if precision == "fp32"
        else f"The graph overflows in {precision}: {_KEEP_FP32}."
    )
    return f'output "{name}" has NaN or infinity in {count}. {advice}'


def _compare_floats(
    name: str, got: NDArray[Any], want: NDArray[Any], tolerance: Tolerance, floor: float, precision: str
) -> tuple[Deviation, str | None]:
    finite = np.isfinite(got) & np.isfinite(want)
    reference = want[finite].astype(np.float64)
    error = np.abs(got[finite].astype(np.float64) - reference)
    masked = reference < _MASKED
    if masked.any() and not masked.all() and (rest := _largest(reference[~masked])) < _UNMASKED:
        error[masked] *= (rest or 1.0) / -reference[masked]
        reference[masked] = 0
    for label, measure in (("is off by up to", _largest), ("has a root mean square error of", _rms)):
        found, scale = measure(error), max(measure(reference), floor)
        allowed = tolerance.atol + tolerance.rtol * scale
        if found > allowed:
            other = "check the expected outputs" if precision == "fp32" else _KEEP_FP32
            return _deviation(error, reference), (
                f'output "{name}" {label} {found:.3g}, over the tolerance of {allowed:.3g} '
                f"(atol {tolerance.atol:g} + rtol {tolerance.rtol:g} x scale {scale:.3g}). "
                f"If that is acceptable, raise atol or rtol under verify; if not, {other}."
            )
    return _deviation(error, reference), None


def _compare_integers(
    name: str, got: NDArray[Any], want: NDArray[Any], tolerance: Tolerance
) -> tuple[Deviation, str | None]:
    reference = want.astype(np.float64)
    # float64 cannot tell large neighbours apart.
    error = np.maximum(np.abs(got.astype(np.float64) - reference), got != want)
    wrong, allowed = int(np.count_nonzero(error > tolerance.atol)), int(tolerance.rtol * got.size)
    failure = (
        f'output "{name}" differs in {wrong} of {got.size} values, over the tolerance of {allowed} '
        f"(a share of rtol {tolerance.rtol:g}). If near ties explain that, raise rtol under verify "
        "or give clear-cut samples:  verify: {inputs: FILE.npz}"
    )
    return _deviation(error, reference), failure if wrong > allowed else None


def _largest(values: NDArray[Any]) -> float:
    return float(np.nan_to_num(np.abs(values).max(initial=0.0)))


def _rms(values: NDArray[Any]) -> float:
    scale = _largest(values)
    return scale * float(np.sqrt(np.mean(np.square(values / scale)))) if scale else 0.0


def _deviation(error: NDArray[Any], reference: NDArray[Any]) -> Deviation:
    largest = _largest(error)
    return Deviation(max_abs=largest, max_rel=min(largest / (_largest(reference) or 1.0), _LARGEST))
