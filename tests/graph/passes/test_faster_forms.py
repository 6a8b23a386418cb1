"""Each faster form computes what its source does, and tuning tries it only where there is one."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from farm.graph.info import Rewrites
from farm.graph.inspect import inspect_graph
from farm.graph.rewrite_cache import rewritten
from farm.util.hashing import hash_file
from tests.graph.accuracy.support import evaluate
from tests.support.networks import FLOAT, Network, guarded_attention

RNG = np.random.default_rng(0)


def faster(path):
    result = rewritten(path, hash_file(path), Rewrites(faster_forms=True))
    onnx.checker.check_model(result, full_check=True)
    return result


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Constant"]


def stem(kernel, channels=3, sides=(16, 24), **attributes):
    net = Network()
    weights = net.random(40, channels // attributes.get("group", 1), *kernel)
    net.Conv("x", weights, net.random(40), out="y", kernel_shape=kernel, **attributes)
    return net.save(Path("m.onnx"), {"x": (FLOAT, ["n", channels, *sides])}, {"y": (FLOAT, list("nchw"))})


@pytest.mark.parametrize(
    ("kernel", "stride", "pads"),
    [
        ([7, 7], 2, [3, 3, 3, 3]),
        ([3, 3], 2, [1, 1, 1, 1]),
        ([3, 3], 2, [0, 0, 1, 1]),
        ([6, 6], 2, [2, 2, 2, 2]),
        ([8, 8], 8, [0, 0, 0, 0]),
        ([7, 3], 4, [2, 1, 2, 0]),
        ([1, 1], 2, [0, 0, 0, 0]),
    ],
)
def test_a_strided_first_convolution_works_on_blocks_of_pixels(kernel, stride, pads):
    path = stem(kernel, strides=[stride] * 2, pads=pads)
    assert inspect_graph(path).has_faster_forms and operators(faster(path)) == ["SpaceToDepth", "Conv"]
    inputs = {"x": RNG.standard_normal((2, 3, 16, 24), np.float32)}
    np.testing.assert_allclose(evaluate(faster(path), inputs), evaluate(path, inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "is_tried"),
    [
        ({"strides": [1, 1]}, False),
        ({"channels": 8}, False),
        ({"channels": 4, "group": 4}, False),
        ({"strides": [2, 1]}, True),
        ({"dilations": [2, 2]}, True),
        ({"auto_pad": "SAME_UPPER"}, True),
        ({"sides": (15, 16)}, True),
        ({"sides": ("height", "width")}, True),
    ],
)
def test_other_convolutions_stay(keys, is_tried):
    path = stem([3, 3], **{"strides": [2, 2]} | keys)
    assert (operators(faster(path)), inspect_graph(path).has_faster_forms) == (["Conv"], is_tried)


def test_the_guard_against_a_fully_masked_row_moves_behind_the_attention():
    path = guarded_attention(Path("m.onnx"))
    assert inspect_graph(path).has_faster_forms
    assert operators(faster(path))[-4:] == ["Softmax", "MatMul", "IsNaN", "Where"]
    assert onnx.load(faster(path)).graph.node[-3].name == onnx.load(path).graph.node[-1].name
    inputs = {"x": RNG.standard_normal((2, 4, 64, 32), np.float32), "visible": np.ones((2, 1, 64, 64), bool)}
    inputs["visible"][0, :, 5] = False
    answer = evaluate(faster(path), inputs)
    assert not answer[0, :, 5].any() and answer[0, :, 4].all()
    np.testing.assert_allclose(answer, evaluate(path, inputs), atol=1e-6)


@pytest.mark.parametrize("keys", [{"axis": -2}, {"filler": 1.0}])
def test_a_guard_that_would_give_other_answers_stays(keys):
    path = guarded_attention(Path("m.onnx"), **keys)
    assert operators(faster(path)) == operators(path)
