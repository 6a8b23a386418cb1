import math

import ml_dtypes
import numpy as np
import pytest

from farm.graph.accuracy.compare import TOLERANCES, compare, row_changes

Y = np.random.default_rng(0).standard_normal((8, 100)).astype(np.float32)


def failure(got, want, precision="fp16", **tolerances):
    result = compare({"y": got}, None if want is None else {"y": want}, precision, **tolerances)
    assert all(math.isfinite(e.max_abs) and math.isfinite(e.max_rel) for e in result.errors.values())
    assert "\n" not in (result.failure or "")
    return result.failure


def with_first(value, array=Y):
    changed = array.copy()
    changed.flat[0] = value
    return changed


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e12])
def test_rounding_passes_and_wrong_answers_fail_at_any_scale(precision, scale):
    want = Y * scale
    assert failure(want.astype(ml_dtypes.bfloat16), want, precision) is None
    for wrong in (want[::-1], want * 0, want * 1.5):
        assert 'output "y"' in failure(wrong, want, precision)


def test_errors_are_absolute_and_relative_to_the_largest_value():
    error = compare({"y": np.array([1, -4, 2.5])}, {"y": np.array([1, -4, 2.0])}, "fp32").errors["y"]
    assert (error.max_abs, error.max_rel) == (0.5, 0.125)


def test_a_given_tolerance_replaces_the_default():
    assert failure(Y + 0.5, Y, atol=0.6) is None
    assert failure(Y * 1.5, Y, rtol=0.6) is None
    assert "tolerance of 0.0001" in failure(Y + 0.001, Y, atol=1e-4)
    assert failure(Y, Y, atol=0) is None


def test_outliers_and_masked_scores_hide_nothing():
    assert "root mean square" in failure(with_first(200, Y * 0), with_first(200))
    lowest = np.finfo(np.float32).min
    assert failure(with_first(lowest * 0.999), with_first(lowest)) is None
    assert failure(with_first(lowest, -Y), with_first(lowest))
    assert failure(Y, with_first(lowest))


def test_a_few_small_values_are_judged_by_their_own_size_or_by_their_sensitivity():
    logits = np.float32([0.015, -0.012])
    assert failure(logits * 0, logits)
    moved = {"y": row_changes(np.float32(0.0015), np.float32(0.001))[0]}
    assert failure(np.float32(0.002), np.float32(0.001), sensitivity=moved) is None
    assert failure(np.float32(0.5), np.float32(0.001), sensitivity=moved)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_nan_and_infinity(dtype):
    for bad in (np.nan, np.inf):
        for want in (Y, None):
            assert "NaN or infinity in 1 of 800" in failure(with_first(bad).astype(dtype), want, atol=1e9)
    assert failure(Y.astype(dtype), None) is None
    assert failure(with_first(-np.inf).astype(dtype), with_first(-np.inf)) is None
    assert failure(with_first(np.inf).astype(dtype), with_first(-np.inf))
    assert "reference is infinite" in failure(Y.astype(dtype), with_first(np.inf))
    unsuited = compare({"y": with_first(np.nan).astype(dtype)}, {"y": with_first(np.nan)}, "fp16")
    assert (unsuited.errors, unsuited.failure) == ({}, None)


def test_shapes_and_names_must_match():
    assert "shape [1, 100]" in failure(Y[:1], Y)
    assert 'no output "y"' in compare({}, {"y": Y}, "fp32").failure
    assert failure(Y[:0], Y[:0]) is None
    assert failure(np.full(3, 1e308), np.full(3, -1e308))


def test_integers_are_equal_but_for_a_few_ties():
    labels = np.arange(200)
    assert failure(labels.astype(np.int32), labels) is None
    assert failure(with_first(99, labels), labels) is None
    assert failure(with_first(99, labels), labels, rtol=0)
    assert "differs in 200 of 200" in failure(labels + 1, labels)
    assert failure(labels + 1, labels, atol=1) is None
    assert failure(np.array([2**60 + 1]), np.array([2**60]))
    assert failure(labels > 50, labels > 100)
