"""Each faster form computes what its source does, and what only looks like its pattern stays."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import InferenceSession

from farm.graph.info import Rewrites
from farm.graph.rewrite_cache import rewritten
from farm.util.hashing import hash_file
from tests.graph.accuracy.support import evaluate
from tests.support.networks import FLOAT, Network, guarded_attention, ints

RNG = np.random.default_rng(0)


def faster(path, **keys):
    result = rewritten(path, hash_file(path), Rewrites(faster_forms=True, **keys))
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
    assert operators(faster(path)) == ["SpaceToDepth", *["Pad"] * (stride == 2), "Conv"]
    inputs = {"x": RNG.standard_normal((2, 3, 16, 24), np.float32)}
    np.testing.assert_allclose(evaluate(faster(path), inputs), evaluate(path, inputs), atol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"strides": [1, 1]},
        {"channels": 8},
        {"strides": [2, 1]},
        {"dilations": [2, 2]},
        {"auto_pad": "SAME_UPPER"},
        {"sides": (15, 16)},
        {"sides": ("height", "width")},
    ],
)
def test_other_convolutions_stay(keys):
    assert operators(faster(stem([3, 3], **{"strides": [2, 2]} | keys))) == ["Conv"]


def test_the_guard_against_a_fully_masked_row_moves_behind_the_attention():
    path = guarded_attention(Path("m.onnx"))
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
    assert operators(faster(path))[-4:] == operators(path)[-4:]


@pytest.mark.parametrize("faster_forms", [False, True])
def test_a_clamped_mask_needs_no_guard_and_one_in_fp32_keeps_it(faster_forms):
    model = onnx.load(path := guarded_attention(Path("m.onnx")))
    model.graph.node[-1].output[0] = "attended"
    model.graph.node.append(onnx.helper.make_node("Neg", ["attended"], ["y"]))
    onnx.save(model, path)

    def guards(**keys):
        rewrites = Rewrites("fp16", measured=True, faster_forms=faster_forms, **keys)
        onnx.checker.check_model(result := rewritten(path, hash_file(path), rewrites), full_check=True)
        return operators(result).count("IsNaN")

    assert (guards(), guards(keep_fp32=("Add",))) == (0, 1)


def test_the_guard_stays_behind_a_mask_that_is_not_clamped():
    net = Network()
    scores = net.Add(net.MatMul("x", net.Transpose("x", perm=[0, 2, 1])), net.Log("visible"))
    shares = net.Softmax(net.Add(scores, np.triu(np.full((4, 4), -np.inf, np.float32), 1)))
    net.MatMul(net.Where(net.IsNaN(shares), 0.0, shares), "x", out="y")
    rows = (FLOAT, [1, 4, 4])
    path = net.save(Path("m.onnx"), {"x": rows, "visible": rows}, {"y": rows})
    inputs = {"x": np.ones((1, 4, 4), np.float32), "visible": np.zeros((1, 4, 4), np.float32)}
    assert not evaluate(rewritten(path, hash_file(path), Rewrites("fp16", measured=True)), inputs).any()


def tokens(net, outputs, opset=17, shape=("batch", "length", 8)):
    ranks = {name: (FLOAT, [None] * rank) for name, rank in outputs.items()}
    return net.save(Path("m.onnx"), {"x": (FLOAT, list(shape))}, ranks, opset=opset)


def assert_equal_forms(path, *shapes, **keys):
    for shape in shapes:
        inputs = {"x": RNG.standard_normal(shape, np.float32)}
        got, expected = (InferenceSession(each).run(None, inputs) for each in (faster(path, **keys), path))
        for one, other in zip(got, expected, strict=True):
            assert one.shape == other.shape
            np.testing.assert_allclose(one, other, atol=1e-4)


def inputs_of(path, op_type):
    """The shape of the first input of each such node, for 2 x 5 tokens."""
    model = onnx.load(path)
    names = [node.input[0] for node in model.graph.node if node.op_type == op_type]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    found = InferenceSession(model.SerializeToString()).run(names, {"x": np.ones((2, 5, 8), np.float32)})
    return [array.shape for array in found]


def test_sizes_that_never_change_are_folded_and_dynamic_ones_are_not():
    net = Network()
    shape = net.Shape("x")
    width, length = net.Slice(shape, ints(-1), ints(9)), net.Gather(shape, np.array(1))
    scale = net.Div(1.0, net.Sqrt(net.Cast(width, to=FLOAT)))
    bias = net.Transpose(net.Reshape(net.Identity(net.random(8)), ints(8, 1)))
    net.Div(net.Add(net.Mul("x", scale), bias), net.Cast(length, to=FLOAT), out="y")
    path = tokens(net, {"y": 3})
    assert operators(faster(path)) == ["Shape", "Gather", "Mul", "Add", "Cast", "Div"]
    assert_equal_forms(path, (2, 5, 8), (1, 3, 8))


def test_a_size_that_the_exporter_left_behind_is_not_folded():
    net = Network()
    length = net.Gather(net.Shape(net.Relu("x", out="hidden")), np.array(1))
    net.Div("hidden", net.Cast(length, to=FLOAT), out="y")
    model = onnx.load(path := tokens(net, {"y": 3}))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("hidden", FLOAT, [1, 16, 8]))
    onnx.save(model, path)
    assert_equal_forms(path, (1, 16, 8), (1, 5, 8))


def feed_forward(net, value):
    hidden = net.Add(net.random(16), net.MatMul(value, net.random(8, 16), name="up"))
    return net.Add(value, net.MatMul(net.Mul(hidden, net.Sigmoid(hidden)), net.random(16, 8)))


@pytest.mark.parametrize(
    ("activation", "op_type", "shape"),
    [
        (lambda net, x: net.Gelu(x), "Gelu", (160,)),
        (lambda net, x: net.Mul(x, net.Add(net.Erf(net.Div(x, 1.4)), 1.0)), "Erf", (160,)),
        (lambda net, x: net.Mul(net.Sigmoid(net.Mul(x, 1.7)), x), "Sigmoid", (160,)),
        (lambda net, x: net.Relu(x), "Relu", (2, 5, 16)),
        (lambda net, x: net.Mul(net.Gelu(x), net.MatMul("x", net.random(8, 16))), "Gelu", (2, 5, 16)),
    ],
)
def test_a_costly_activation_leaves_its_product_unless_it_is_a_gate(activation, op_type, shape):
    net = Network()
    hidden = activation(net, net.Add(net.random(16), net.MatMul("x", net.random(8, 16))))
    net.MatMul(hidden, net.random(16, 8), out="y")
    path = tokens(net, {"y": 3}, opset=20)
    assert inputs_of(faster(path), op_type) == [(2, 5, 16)]
    assert inputs_of(faster(path, activations_apart=True), op_type) == [shape]
    assert_equal_forms(path, (2, 5, 8), (1, 1, 8), (2, 0, 8), activations_apart=True)


def test_layers_that_share_their_projections_still_do():
    net, hidden = Network(), "x"
    shared = [net.weight(net.random(8, 8)) for _ in range(2)]
    for _ in range(3):
        heads = (net.Reshape(net.MatMul(hidden, each), ints(0, 0, 4, 2)) for each in shared)
        hidden = net.Reshape(net.Add(*heads), ints(0, 0, 8))
    net.Identity(hidden, out="y")
    nodes = onnx.load(faster(tokens(net, {"y": 3}))).graph.node
    matrices = [node.input[1] for node in nodes if node.op_type == "MatMul"]
    assert (len(matrices), len(set(matrices))) == (3, 1)


def test_queries_keys_and_values_come_from_one_product():
    net = Network()
    for name, heads, has_bias in (("q", 4, True), ("k", 2, False), ("v", 2, True)):
        projected = net.MatMul("x", net.random(8, 2 * heads), name=f"to_{name}")
        projected = net.Add(projected, net.random(2 * heads)) if has_bias else projected
        net.Reshape(projected, ints(0, 0, heads, 2), out=name)
    path = tokens(net, dict.fromkeys("qkv", 4))
    assert operators(faster(path)).count("MatMul") == 1
    assert_equal_forms(path, (2, 5, 8), (1, 1, 8))
    assert operators(faster(path, keep_fp32=("to_k",))) == operators(path)


@pytest.mark.parametrize(
    ("keys", "op_type"), [({}, "Gemm"), ({"pads": [1] * 4}, "Conv"), ({"group": 2}, "Conv")]
)
def test_a_convolution_of_one_pixel_is_a_product(keys, op_type):
    net = Network()
    kernel = net.random(6, 8 // keys.get("group", 1), 1, 1)
    net.Conv(net.GlobalAveragePool("x"), kernel, net.random(6), out="y", **keys)
    path = tokens(net, {"y": 4}, shape=("batch", 8, "height", "width"))
    assert operators(faster(path)).count(op_type) == 1
    assert_equal_forms(path, (2, 8, 3, 5))


@pytest.mark.parametrize(
    ("place", "is_read_whole", "rows"), [(0, False, 1), (-1, False, 1), (1, False, 5), (0, True, 5)]
)
def test_the_layers_before_a_classifier_skip_the_tokens_that_nothing_reads(place, is_read_whole, rows):
    net = Network()
    mixed = net.Softmax(net.MatMul("x", net.random(8, 8)), axis=1)
    pooled = net.ReduceMean("x", axes=[1])
    states = net.LayerNormalization(net.Add(feed_forward(net, mixed), pooled), net.random(8), out="states")
    net.Gather(states, np.array(place), axis=1, out="y")
    path = tokens(net, {"y": 2} | ({"states": 3} if is_read_whole else {}))
    assert [shape[1] for shape in inputs_of(faster(path), "MatMul")] == [5, rows, rows]
    assert_equal_forms(path, (2, 5, 8), (3, 2, 8))
