"""`farm init` writes shapes that the graph runs at, or says that it found none."""

from pathlib import Path

import pytest
from onnx import TensorProto

import farm
from tests.support import exports, graphs
from tests.support.cli import farm_cli
from tests.support.exports import ints, node, noise
from tests.support.graphs import FLOAT, save, tensor


def written(path):
    config = farm.get_config(farm.init(path).stem)
    assert farm.plan().ok
    return config


@pytest.mark.parametrize(
    ("shape", "dtype", "guess"),
    [
        (("batch", "num_channels", "height"), FLOAT, {"num_channels": (3, 3, 3)}),
        (("batch", "phonemes"), TensorProto.INT32, {"phonemes": (1, 128, 256)}),
        (("2*batch", 4), FLOAT, {"batch": (1, 8, 32)}),
    ],
)
def test_it_guesses_by_what_a_dimension_holds(shape, dtype, guess):
    graphs.relu(Path("m.onnx"), shape=shape, dtype=dtype)
    ran = farm_cli("init", "m.onnx", "--jobs", "other")
    assert "farm submit --jobs other --models all" in ran.out and not ran.err
    assert guess.items() <= farm.get_config("m", jobs="other").dims.items()


@pytest.mark.parametrize("total", ["total_sequence", "past_sequence + 1"])
def test_a_decoders_mask_is_the_sum_and_its_past_starts_empty(total):
    dims = written(exports.decoder(Path("m.onnx"), total)).dims
    assert (dims["past_sequence"][0], dims[total]) == (0, "sequence + past_sequence")


@pytest.mark.parametrize("total", [None, "past_sequence + sequence"])
def test_a_mask_with_no_name_or_the_right_one(total):
    written(exports.decoder(Path("m.onnx"), total))
    assert "attention_mask:[32,512]" in farm.plan().builds[0].command


def test_a_recurrent_state_has_its_batch_second_and_a_window_is_searched_for():
    nodes = [node("MatMul", "input w", "projected"), node("Add", "state projected", "y")]
    inputs = [tensor("input", FLOAT, [None, None]), tensor("state", FLOAT, [2, None, 8])]
    shapes = written(save("m.onnx", nodes, inputs, [tensor("y", FLOAT, None)], {"w": noise(512, 8)})).shapes
    assert shapes == {"input": ((1, 512), (8, 512), (32, 512)), "state": ((2, 1, 8), (2, 8, 8), (2, 32, 8))}


def test_a_batch_that_the_graph_bakes_in_stays_at_one():
    graph = exports.batch_of_one(Path("m.onnx"), node("Reshape", "h flat", "y"), "batch")
    assert written(graph).dims == {"batch": (1, 1, 1)}


def test_it_says_when_no_guess_runs():
    ends = [tensor("x", FLOAT, ["n"])], [tensor("y", FLOAT, [7, 11])]
    save("m.onnx", [node("Reshape", "x s", "y", name="/odd")], *ends, {"s": ints(7, 11)})
    said = farm_cli("init", "m.onnx").err
    assert "No guess at the shapes ran on the CPU" in said and "/odd" in said
    assert "# No guess" in Path("jobs/m.yaml").read_text() and farm.get_config("m").dims
    assert "could not be tried" in farm_cli("init", graphs.unsupported(Path("plugin.onnx"))).err


def test_init_and_a_submit_give_a_graph_one_name():
    path = graphs.relu(Path("detector/onnx/model.onnx"))
    assert written(path).name == farm.plan(path, dims=["n=1"]).builds[0].model == "detector"
