"""The batch and the profiles of a config, held against every request that Triton could make."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.deploy.formats.triton_profiles import max_batch_size, picked_profiles
from tests.support.deploy import classic, ranged, tensor


def engine(*profiles, batch_axis=True):
    tensors = {"inputs": (tensor("x", -1, -1),), "outputs": (tensor("y", -1, 8),)}
    return classic(fields=tensors | {"profiles": profiles, "batch_axis": batch_axis})


def pick(profiles, shape, batched):
    """Triton's choice among profiles by index, as its source has it."""
    distances = [
        (abs(p["x"].opt[0] - (shape[0] if batched else 1)) + abs(p["x"].opt[1] - shape[0]), index)
        for index, p in profiles.items()
        if p["x"].holds(shape)
    ]
    return min(distances)[1] if distances else None


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([((1, 32), (1, 128)), ((1, 4), (1, 512))], 4),
        ([((1, 4), (1, 128)), ((1, 32), (1, 512))], 32),
        ([((1, 4), (1, 128)), ((5, 32), (1, 128))], 32),
        ([((1, 4), (1, 128)), ((8, 32), (1, 128))], 4),
        ([((1, 32), (1, 128)), ((1, 1), (64, 64))], 32),
        ([((1, 32), (1, 128)), ((8, 8), (512, 512))], 8),
        ([((1, 4), (1, 128)), ((8, 32), (1, 512))], 0),
        ([((2, 8), (1, 128))], 0),
    ],
)
def test_the_batch_is_one_that_every_shape_takes(spans, expected):
    assert max_batch_size(engine(*(ranged("x", *each) for each in spans))) == expected


def test_exact_profiles_that_lose_to_their_range_are_left_out():
    wide = ranged("x", (1, 8, 32), (1, 128, 512))
    hot = [ranged("x", (batch,), (length,)) for batch, length in ((8, 128), (1, 32), (1, 384), (16, 128))]
    assert list(picked_profiles(engine(wide, *hot), 32)) == [0, 2, 4]
    assert list(picked_profiles(engine(wide, *hot), 8)) == [0, 2]


spans = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(sorted)


@given(st.lists(st.tuples(spans, spans), min_size=1, max_size=4), st.booleans())
def test_merged_requests_fit_and_go_where_they_would_with_all_profiles(ranges, batch_axis):
    entry = engine(*(ranged("x", *each) for each in ranges), batch_axis=batch_axis)
    batch, every = max_batch_size(entry), dict(enumerate(entry.profiles))
    listed = {index: every[index] for index in picked_profiles(entry, batch)}
    shapes = list(itertools.product(range(1, (batch or 6) + 1), range(1, 7)))
    picks = {shape: pick(every, shape, batch > 0) for shape in shapes}
    assert picks == {shape: pick(listed, shape, batch > 0) for shape in shapes}
    assert {i for i, p in listed.items() if p["x"].min == p["x"].max} <= {*picks.values()}
    for (size, length), index in picks.items():
        assert index is None or size >= batch or picks[size + 1, length] is not None
