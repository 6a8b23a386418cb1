"""An opened batch is built only where a run on the CPU shows that its rows stay apart."""

from pathlib import Path

import numpy as np
import pytest

from farm.errors import FarmError
from farm.graph.equivalence import confirm_rewrites
from farm.graph.info import Rewrites, Source, SourceFile
from farm.graph.inspect import inspect_graph
from farm.records import Range
from farm.util.hashing import hash_file
from tests.support.exports import ints, node, noise
from tests.support.graphs import FLOAT, save, tensor

WEIGHTS = {"w": noise(4, 6), "large": np.float32(5000), "zero": ints(0), "one": ints(1)}
NOTHING_FOUND = [node("Sub", "h large", "low"), node("Relu", "low", "found")]


def confirm(outputs, *nodes):
    ends = [tensor("x", FLOAT, [1, 4])], [tensor(name, FLOAT, None) for name in outputs.split()]
    path = save(Path("m.onnx"), [node("MatMul", "x w", "h"), *nodes], *ends, WEIGHTS)
    file = SourceFile(path.name, hash_file(path), path.stat().st_size)
    source = Source(str(path), None, file.sha256, (file,), inspect_graph(path))
    profile = {"x": Range(min=(1, 4), opt=(2, 4), max=(8, 4))}
    return confirm_rewrites(path, source, Rewrites(open_batch=("x",)), profile)


def scores_beside_boxes(axis):
    scores = [node("Softmax", "h", "p", axis=axis), node("Mul", "h large", "boxes")]
    return [*scores, node("Concat", "boxes p", "y", axis=1)]


def test_large_values_in_an_output_do_not_hide_that_its_small_ones_mix_rows():
    assert confirm("y", *scores_beside_boxes(axis=1)) is None
    with pytest.raises(FarmError, match='output "y" differs'):
        confirm("y", *scores_beside_boxes(axis=0))


def test_an_output_for_the_first_row_alone_is_refused_though_every_row_gives_the_same():
    with pytest.raises(FarmError, match='output "y" differs'):
        confirm("h y", *NOTHING_FOUND, node("Slice", "found zero one zero", "y"))


def test_a_run_in_which_no_output_moves_shows_nothing():
    with pytest.raises(FarmError, match="made-up inputs all give the same outputs"):
        confirm("y", *NOTHING_FOUND, node("CumSum", "found zero", "y"))


def test_a_constant_output_and_one_that_happens_not_to_move_may_stand_beside_others():
    assert confirm("h found anchors", *NOTHING_FOUND, node("Relu", "w", "anchors")) is None
