import pytest

from farm.graph.consistent_shapes import consistent_shapes
from farm.records import Range


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ([(1, 8, 32), (1, 128, 256), (0, 100, 300), (1, 228, 556)], (4, 4, 3, 7)),
        ([(0, 128, 256), (1, 129, 257), (12, 12, 12)], (3, 4, 12)),
        ([(1, 8, 16), (2, 16, 32), (1, 8, 16)], (4, 8, 4)),
        ([(32, 224, 640), (4, 28, 80)], (56, 7)),
        ([(2, 9, 20), (3, 7, 30), (7, 64, 601)], (5, 6, 31)),
        ([(1, 1, 2), (1, 2, 1000)], (2, 4)),
    ],
)
def test_dependent_sizes_follow_the_picked_ones(axes, expected):
    profile = {"x": Range(**dict(zip(("min", "opt", "max"), zip(*axes, strict=True), strict=True)))}
    assert consistent_shapes(profile, lambda least, best, most: least + 3) == {"x": expected}
