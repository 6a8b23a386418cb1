import math

import ml_dtypes
import numpy as np
import pytest

from farm.graph.accuracy.compare import TOLERANCES
from tests.graph.accuracy.support import verdict

Y = np.random.default_rng(0).standard_normal((8, 100)).astype(np.float32)


def failure(got, want, precision="fp16", **tolerances):
    result = verdict({"y": got}, None if want is None else {"y": want}, precision, **tolerances)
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
    error = verdict({"y": np.array([1, -4, 2.5])}, {"y": np.array([1, -4, 2.0])}, "fp32").errors["y"]
    assert (error.max_abs, error.max_rel) == (0.5, 0.125)


def test_a_given_tolerance_replaces_the_default():
    assert failure(Y + 0.5, Y, atol=0.6) is None
    assert failure(Y * 1.5, Y, rtol=0.6) is None
    assert "tolerance of 0.0001" in failure(Y + 0.001, Y, atol=1e-4)
    assert failure(Y, Y, atol=0) is None


def test_outliers_and_masked_scores_hide_nothing():
    assert "root mean square" in failure(with_first(200, Y * 0)[:1], with_first(200)[:1])
    lowest = np.finfo(np.float32).min
    assert failure(with_first(lowest * 0.999), with_first(lowest)) is None
    assert failure(with_first(lowest, -Y), with_first(lowest))
    assert failure(Y, with_first(lowest))


def test_a_few_small_values_are_judged_by_their_own_size_or_by_their_sensitivity():
    logits = np.float32([0.015, -0.012])
    assert failure(logits * 0, logits)
    moved = {"y": np.float32(0.0005)}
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
    unsuited = verdict({"y": with_first(np.nan).astype(dtype)}, {"y": with_first(np.nan)}, "fp16")
    assert (unsuited.errors, unsuited.failure) == ({}, None)


def test_shapes_and_names_must_match():
    assert "shape [1, 100]" in failure(Y[:1], Y)
    assert 'no output "y"' in verdict({}, {"y": Y}, "fp32").failure
    assert failure(Y[:0], Y[:0]) is None
    assert failure(np.full(3, 1e308), np.full(3, -1e308))


def test_where_ties_are_unknown_a_few_integers_may_differ():
    labels = np.arange(200)
    assert failure(labels.astype(np.int32), labels) is None
    assert failure(with_first(99, labels), labels) is None
    assert failure(with_first(99, labels), labels, rtol=0)
    assert "differs in 200 of 200" in failure(labels + 1, labels)
    assert failure(labels + 1, labels, atol=1) is None
    assert failure(np.array([2**60 + 1]), np.array([2**60]))
    assert failure(labels > 50, labels > 100)


def head(*channels, rows=200):
    """By row, a column of each kind: pixels up to that size, scores, signed numbers, or scores near 0."""
    rng = np.random.default_rng(1)
    kinds = {
        "score": lambda: rng.random(rows) ** 8,
        "signed": lambda: rng.normal(size=rows),
        "absent": lambda: rng.random(rows) / 1e5,
    }
    return np.stack(
        [kinds[each]() if each in kinds else rng.uniform(0, each, rows) for each in channels], -1
    )[None]


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    "channels",
    [
        (640, 640, 200, 200, "score", *["absent"] * 40, "score"),
        (640, 640, 200, 200, "score", *["signed"] * 32),
        (640, 640, 90, 30, "score", *(640, 640, "score") * 5),
        (5000, 5000, 5000, 5000, "signed"),
    ],
    ids=["boxes and classes", "masks", "key points", "no scores"],
)
def test_each_kind_of_channel_is_judged_on_its_own_scale(channels, axis):
    want = head(*channels)
    faded, noisy = want.copy(), want * np.random.default_rng(2).normal(1, 0.02, want.shape)
    faded[..., 4] /= 3
    noisy[np.abs(want) < 1e-4] *= 3
    want, faded, noisy = (np.moveaxis(each, 2, axis) for each in (want, faded, noisy))
    assert f"of axis {axis}" in failure(faded, want, "int8")
    assert failure(noisy, want, "int8") is None


def test_a_few_faint_channels_of_features_are_no_part_of_their_own():
    want = np.maximum(np.random.default_rng(0).normal(size=(100, 256)) * 5, 0)
    want[:, :3] = np.maximum(want[:, :3] - 9, 0) / 10
    assert failure(want + np.random.default_rng(1).normal(size=want.shape) / 10, want, "int8") is None


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("width", [2, 100])
def test_a_zeroed_row_never_passes(precision, width):
    want = 3 + Y[:, :width]
    sensitive = {"sensitivity": {"y": want * 10}}
    if width > 8:
        want[1] *= 300
    for settings in ({}, sensitive, {"rtol": 0.019}, {"rtol": 0.5}):
        assert failure(want * (np.arange(8) > 0)[:, None], want, precision, **settings)


def test_a_stricter_rtol_passes_nothing_that_the_default_refuses():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        want = rng.normal(size=(40, 16)) * 10 ** rng.uniform(-1, 2, (40, 1))
        got = want * rng.normal(1, 0.002, want.shape)
        got[rng.integers(40)] *= rng.choice([0, 0.5, 0.9, -1])
        if failure(got, want):
            refused += 1
            assert failure(got, want, rtol=0.019) and failure(got, want, rtol=0.02)
    assert refused > 100


def detections(count=20):
    rng = np.random.default_rng(3)
    scores = np.linspace(0.9, 0.3, count)
    scores[1], scores[-2] = scores[0] - 1e-4, scores[-1] + 1e-4
    return np.column_stack([rng.uniform(0, 640, (count, 4)), scores, rng.integers(0, 80, count)])


LAYOUTS = {
    "joined": lambda rows: {"y": rows[None]},
    "no batch": lambda rows: {"y": rows},
    "apart": lambda rows: {
        "boxes": rows[None, :, :4],
        "labels": np.int64(rows[None, :, 5]),
        "y": rows[None, :, 4],
    },
    "padded": lambda rows: {"y": np.pad(rows, ((0, 30 - len(rows)), (0, 0)))[None]},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_ranked_rows_are_a_set(layout):
    rows = detections()

    def judged(got, ranked=("y", "boxes", "labels")):
        return verdict(layout(np.array(got)), layout(rows), ranked=ranked).failure

    swapped, newcomer = rows[[1, 0, *range(2, 20)]], [1, 2, 3, 4, 0.3001, 7]
    assert judged(swapped, ranked=()) and not judged(swapped)
    assert not judged([*rows[:-1], newcomer]) and not judged(rows[:-1])
    assert "lacks 1 of" in judged([*rows[1:], newcomer])
    assert judged([rows[0] + [0, 0, 0, 0, 0, 1], *rows[1:]])
    assert judged([[9, 9, 9, 9, 0.95, 1], *rows[:-1]])
    assert judged(rows * 0) and judged(rows[:0])


def test_a_count_follows_the_rows_of_a_padded_list():
    def padded(count, says):
        return {"n": np.array([[says]]), "y": np.pad(detections()[:count], ((0, 20 - count), (0, 0)))[None]}

    def judged(count, says):
        return verdict(padded(count, says), padded(20, 20), ranked=["n", "y"]).failure

    assert not judged(19, 19) and judged(20, 19) and judged(12, 12)


def test_one_of_many_rows_may_be_suppressed_but_not_zeroed():
    rows = detections(100)
    assert not verdict({"y": np.delete(rows, 5, 0)}, {"y": rows}, ranked=["y"]).failure
    zeroed = rows * (np.arange(100) != 5)[:, None]
    assert "an empty row" in verdict({"y": zeroed}, {"y": rows}, ranked=["y"]).failure


def test_the_only_detection_is_not_at_the_cut_off():
    rows = detections()[:1]
    assert "only 0 of" in verdict({"y": rows[:0]}, {"y": rows}, ranked=["y"]).failure
