"""What an analysis shows to be right in fp16 runs in fp16, and what stays in fp32 is the cheapest."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from tests.graph.accuracy.support import analyze, evaluate, fp16_error, rows
from tests.support.cli import farm_cli
from tests.support.jobs import write_jobs
from tests.support.networks import FLOAT, Network, bert_like, ints

PATH = Path("m.onnx")
X = {"x": np.random.default_rng(7).standard_normal((4, 64), dtype=np.float32)}


def dense(net, x="x", **options):
    return net.MatMul(x, net.random(64, 64, scale=0.125), **options)


def pooling(net):
    x = dense(net)
    gate = net.MatMul(net.ReduceMean(x, axes=[1], name="lifted"), net.random(1, 64))
    return net.Mul(x, net.Sigmoid(gate))


def scale_from_a_shape(net):
    x = dense(net)
    width = net.Cast(net.Slice(net.Shape(x), ints(-1), ints(2)), to=FLOAT)
    return net.Mul(x, net.Div(1.0, net.Sqrt(width)), name="lifted")


def tiny_bias(net):
    return net.Gemm("x", net.random(64, 64, scale=0.125), net.random(64, scale=1e-9), name="lifted")


def negligible_branch(net):
    x = dense(net)
    return net.Add(x, net.Mul(dense(net, x), net.random(64, scale=1e-6)), name="lifted")


def move_after_a_norm(net):
    normed = net.LayerNormalization(dense(net), np.ones(64, np.float32))
    return net.Gather(normed, np.roll(np.arange(64), 3), axis=1, name="lifted")


def converted(graph, **keys):
    """The graph that TensorRT gets."""
    write_jobs({"m": {"onnx": str(graph), "precision": "fp16", "dims": {"batch": [1, 2, 4]}, **keys}})
    farm.analyze(out="out")
    return "out/m/fp16/model.onnx"


def type_of(name, graph, **keys):
    """Of a node's result, once it is converted."""
    model = onnx.shape_inference.infer_shapes(onnx.load(converted(graph, **keys)))
    (result,) = next(node.output for node in model.graph.node if node.name == name)
    return next(value.type.tensor_type.elem_type for value in model.graph.value_info if value.name == result)


@pytest.mark.parametrize(
    "part", [pooling, scale_from_a_shape, tiny_bias, negligible_branch, move_after_a_norm]
)
def test_a_rule_is_lifted_only_where_an_analysis_has_compared_the_result(part):
    net = Network()
    dense(net, part(net), out="y")
    assert type_of("lifted", rows(net, PATH)) == onnx.TensorProto.FLOAT16
    assert fp16_error(PATH, X) < 0.005
    net.nodes.pop()
    net.Mul(dense(net, net.nodes[-1].output[0]), 0.0, out="y")
    assert type_of("lifted", rows(net, PATH)) == FLOAT


def test_tiny_weights_that_matter_stay():
    net = Network()
    small = net.MatMul("x", net.random(64, 64, scale=1e-7), name="tiny")
    dense(net, net.Mul(net.Mul(small, 1e3), 1e3), out="y")
    kept = analyze(rows(net, PATH)).kept_fp32
    assert "tiny" in kept and fp16_error(PATH, X, kept) < 0.02 < fp16_error(PATH, X)


def tiny_weights(net):
    return net.Mul(net.Mul(net.MatMul("x", net.random(64, 64, scale=3e-8)), 3e3), 3e3)


def underflow(net):
    return net.Mul(net.Mul(dense(net, net.Mul(net.Mul("x", 1e-4), 3e-4)), 3e3), 3e3)


@pytest.mark.parametrize("part", [tiny_weights, underflow])
@pytest.mark.parametrize("hidden_in", ["the only output", "one output", "a branch"])
def test_no_rule_is_lifted_if_made_up_inputs_leave_a_part_unseen(part, hidden_in):
    net, row, real = Network(), (FLOAT, ["batch", 64]), {"x": X["x"][:1]}
    is_real = net.Less(net.ReduceMax(net.Abs(net.Sub("x", real["x"])), keepdims=0), 0.5)
    outputs = {"y": row}
    if hidden_in == "a branch":
        rare, usual = Network("rare"), Network("usual")
        rare_graph = rare.graph({}, {rare.Identity(part(net)): row})
        net.If(is_real, then_branch=rare_graph, else_branch=usual.graph({}, {dense(usual): row}), out="y")
    else:
        net.Where(is_real, part(net), 0.0, out="y")
    if hidden_in == "one output":
        outputs[dense(net)] = row
    assert fp16_error(net.save(PATH, {"x": row}, outputs), real) > 0.2
    want, got = evaluate(PATH, real), evaluate(converted(PATH), real)
    assert np.abs(got - want).max() < 0.005 * np.abs(want).max()


def test_a_mean_that_centres_an_input_stays():
    net = Network()
    mean = net.Unsqueeze(net.ReduceMean("x", axes=[1], keepdims=0), ints(1))
    dense(net, net.Sub("x", mean), out="y")
    assert fp16_error(rows(net, PATH), {"x": X["x"] + 1000}) < 0.005


def test_a_size_beyond_fp16_stays():
    net = Network()
    count = net.Cast(net.Size("x"), to=FLOAT)
    net.Div(net.Relu(dense(net)), net.Mul(count, 0.5), name="share", out="y")
    assert "share" in analyze(rows(net, PATH), batch=(1, 2, 4000)).kept_fp32


def test_a_table_that_is_cut_to_a_size_is_no_scale():
    net = Network()
    positions = net.Slice(np.arange(8), ints(0), net.Slice(net.Shape("x"), ints(0), ints(1)))
    net.Add(dense(net), net.Gather(net.random(8, 64), positions, name="table"), out="y")
    assert type_of("table", rows(net, PATH)) == onnx.TensorProto.FLOAT16


def test_the_mean_of_an_unfused_norm_stays_with_it():
    graph = bert_like(PATH)
    mean = next(node.name for node in onnx.load(graph).graph.node if node.op_type == "ReduceMean")
    assert type_of(mean, graph, dims={"batch": 2, "sequence": 8}) == FLOAT


@pytest.mark.parametrize(("peak", "is_kept"), [(30_000, False), (60_000, True)])
def test_a_loud_input_needs_no_further_margin(peak, is_kept):
    net = Network()
    large = net.Mul(net.Clip(net.Abs("x"), 0.0, 20.0), peak / 20, name="gain")
    dense(net, net.Mul(large, 1e-3), out="y")
    assert ("gain" in analyze(rows(net, PATH)).kept_fp32) == is_kept


@pytest.mark.parametrize("wide_first", [True, False])
def test_of_two_nodes_that_would_do_the_cheaper_stays(wide_first):
    """Each rounds its weights down by 0.7%, and the two together are too much."""
    net = Network()
    x, faint = net.Sigmoid("x"), np.eye(64, dtype=np.float32) * 70.49 * 2.0**-24
    for name in ("wide", "narrow") if wide_first else ("narrow", "wide"):
        x = net.Tile(net.Mul(x, 512.0), ints(64 if name == "wide" else 1, 1))
        x = net.Mul(net.MatMul(x, faint, name=name), 512.0)
        x = net.Slice(x, ints(0), ints(1))
    net.Identity(x, out="y")
    assert analyze(net.save(PATH, {"x": (FLOAT, [1, 64])}, {"y": (FLOAT, [1, 64])})).kept_fp32 == ("narrow",)


def test_analyze_gives_the_share_of_the_work_that_stays_in_fp32():
    net = Network()
    dense(net, dense(net, dense(net, dense(net, name="first"))), out="y")
    model = {"onnx": str(rows(net, PATH)), "precision": "fp16", "dims": {"batch": [1, 2, 4]}}
    write_jobs(
        {"some": model | {"keep_fp32": ["first"]}, "none": model, "plain": model | {"precision": "fp32"}}
    )
    shares = {each.model: each.analysis.fp32_share for each in farm.analyze().analyses}
    assert shares == {"some": 0.25, "none": 0, "plain": None}
    assert " 25% " in farm_cli("analyze", "-m", "some").out


def test_tiny_weights_stay_on_the_side_of_a_choice_that_no_input_takes():
    net = Network()
    tiny = net.MatMul("x", net.random(64, 64, scale=1e-7), name="tiny")
    hidden = net.Mul(net.Mul(tiny, 1e3), 1e3)
    dense(net, net.Where(net.Greater("x", 1e3), hidden, dense(net)), out="y")
    assert type_of("tiny", rows(net, PATH)) == FLOAT
