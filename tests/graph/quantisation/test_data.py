"""How calibration files are cut into samples, and which are held out."""

from pathlib import Path

import numpy as np
import pytest

from farm.errors import BadInput
from farm.graph.info import GraphInfo, GraphTensor
from farm.graph.quantisation.data import held_out, samples_in


def shapes_of_samples(**inputs):
    """Each input is its shape in the graph and that of its array."""
    info = GraphInfo(tuple(GraphTensor(name, "float32", shape) for name, (shape, _) in inputs.items()), ())
    np.savez("c.npz", labels=np.arange(3), **{name: np.ones(saved) for name, (_, saved) in inputs.items()})
    return [[array.shape for array in sample.values()] for sample in samples_in(info, Path("c.npz"))]


@pytest.mark.parametrize(
    ("inputs", "count", "shapes"),
    [
        ({"x": (("n", 4), (6, 4))}, 6, [(1, 4)]),
        ({"x": ((1, 4), (6, 4))}, 6, [(1, 4)]),
        ({"x": ((4, 4), (9, 4))}, 2, [(4, 4)]),
        ({"x": (("x_0", "x_1"), (3, 7)), "mask": (("mask_0", None), (3, 7))}, 3, [(1, 7), (1, 7)]),
        ({"k": ((1,), (1,)), "x": (("batch", 4), (3, 4)), "t": ((), ())}, 3, [(1,), (1, 4), ()]),
        ({"x": (("length", "batch", 4), (9, 2, 4))}, 1, [(9, 2, 4)]),
    ],
)
def test_a_sample_is_as_many_rows_as_the_graph_takes(inputs, count, shapes):
    assert shapes_of_samples(**inputs) == [shapes] * count


def test_rows_that_make_no_sample_are_refused():
    with pytest.raises(BadInput, match='3 of "x", 2 of "y"'):
        shapes_of_samples(x=(("n", 4), (3, 4)), y=(("n",), (2,)))
    with pytest.raises(BadInput, match="has 3 rows, and the graph takes 4 at a time"):
        shapes_of_samples(x=((4, 4), (3, 4)))


def test_held_out_samples_are_few_and_come_from_all_over():
    assert (held_out(2), held_out(10)) == ({1}, {2, 7})
    many = held_out(10_000)
    assert len(many) == 32 and min(many) < 200 and 9_800 < max(many) < 10_000
