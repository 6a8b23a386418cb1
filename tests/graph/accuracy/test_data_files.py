"""How the user's files are cut into batches, and which of those are held out."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from farm.errors import BadInput
from farm.graph.accuracy.data_files import DataFile, batch_inputs
from farm.graph.info import GraphInfo, GraphTensor
from farm.graph.quantisation.search import held_out


def shapes_of_samples(**inputs):
    """Each input is its shape in the graph and that of its array."""
    info = GraphInfo(tuple(GraphTensor(name, "float32", shape) for name, (shape, _) in inputs.items()), ())
    np.savez("c.npz", labels=np.arange(3), **{name: np.ones(saved) for name, (_, saved) in inputs.items()})
    rows = max(batch_inputs(info).values(), default=1)
    return [[a.shape for a in b.inputs.values()] for b in DataFile(info, Path("c.npz")).batches(rows, rows)]


@pytest.mark.parametrize(
    ("inputs", "count", "shapes"),
    [
        ({"x": (("n", 4), (6, 4))}, 6, [(1, 4)]),
        ({"x": ((1, 4), (6, 4))}, 6, [(1, 4)]),
        ({"x": ((4, 4), (9, 4))}, 3, [(4, 4)]),
        ({"x": (("x_0", "x_1"), (3, 7)), "mask": (("mask_0", None), (3, 7))}, 3, [(1, 7), (1, 7)]),
        ({"k": ((1,), (1,)), "x": (("batch", 4), (3, 4)), "t": ((), ())}, 3, [(1,), (1, 4), ()]),
        ({"x": (("length", "batch", 4), (9, 2, 4))}, 1, [(9, 2, 4)]),
        ({"x": (("batch", 4), (3, 4)), "y": (("batch_size",), (3,))}, 3, [(1, 4), (1,)]),
        ({"x": ((1, 4), (6, 4)), "gain": ((1,), (1,))}, 6, [(1, 4), (1,)]),
        ({"nodes": (("n", 4), (6, 4)), "edges": (("e", 2), (9, 2))}, 1, [(6, 4), (9, 2)]),
    ],
)
def test_a_sample_is_as_many_rows_as_the_graph_takes(inputs, count, shapes):
    assert shapes_of_samples(**inputs) == [shapes] * count


def test_rows_that_make_no_sample_are_refused():
    with pytest.raises(BadInput, match='3 of "x", 2 of "y"'):
        shapes_of_samples(x=(("n", 4), (3, 4)), y=(("n",), (2,)))
    with pytest.raises(BadInput, match="has no rows"):
        shapes_of_samples(x=((4, 4), (0, 4)))


ROWS = GraphInfo((GraphTensor("x", "float32", ("n", 1000)),), ())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_every_row_comes_once_with_its_label(save, order):
    x = np.asarray(np.arange(7)[:, None] * np.ones(1000), order=order)
    save("c.npz", x=x, label=np.arange(7), names=list("abcdefg"), notes={"pickled": 1})
    batches = list(DataFile(ROWS, Path("c.npz")).batches(2, 3, extras=True))
    assert [batch.inputs["x"][:, 0].tolist() for batch in batches] == [[0, 1, 2], [3, 4, 5], [6, 6]]
    assert [batch.extras["names"].tolist() for batch in batches][1:] == [list("def"), list("gg")]
    assert (batches[1].place, batches[2].rows) == ("c.npz, rows 3 to 5", 1)


def test_a_file_is_not_read_whole():
    np.savez("c.npz", x=np.zeros((8000, 1000), np.float32))
    tracemalloc.start()
    try:
        assert sum(batch.rows for batch in DataFile(ROWS, Path("c.npz")).batches(1, 16)) == 8000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.inf, np.float32, 'c.npz: "x" holds infinity in row 21'),
        (np.nan, np.float64, 'c.npz: "x" holds NaN in row 21'),
        (255, np.uint8, "is uint8, and the input is float32, so its scale is ambiguous"),
        (9000, np.int16, "is int16, and the input is float32, so its scale is ambiguous"),
    ],
)
def test_a_bad_sample_is_named(value, dtype, message):
    x = np.zeros((30, 1000), dtype)
    x[21, 5] = value
    np.savez("c.npz", x=x)
    with pytest.raises(BadInput, match=message):
        list(DataFile(ROWS, Path("c.npz")).batches(1, 16))


def test_held_out_samples_are_few_and_come_from_all_over():
    assert (held_out(2), held_out(10)) == ({1}, {2, 7})
    many = held_out(10_000)
    assert len(many) == 32 and min(many) < 200 and 9_800 < max(many) < 10_000
