import pytest

from farm.compat.profiles import tightest_profile
from farm.records import Range


def profiles(*spans):
    return [{"x": Range(min=(low,), opt=(opt,), max=(high,))} for low, opt, high in spans]


@pytest.mark.parametrize(("size", "index"), [(1, 1), (2, 3), (7, 3), (8, 2), (9, 0), (32, 0), (33, None)])
def test_a_profile_gives_way_to_one_inside_it_even_at_its_own_opt(size, index):
    assert tightest_profile(profiles((1, 8, 32), (1, 1, 1), (8, 8, 8), (1, 1, 8)), {"x": (size,)}) == index


def test_of_equal_ranges_the_nearest_opt_wins():
    equal = profiles((1, 2, 32), (1, 24, 32))
    assert [tightest_profile(equal, {"x": (size,)}) for size in (3, 20)] == [0, 1]
