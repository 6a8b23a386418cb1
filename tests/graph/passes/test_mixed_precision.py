"""fp16 and bf16. `onnx.reference` rounds after every node, while ONNX Runtime computes fp16 in fp32."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from farm.errors import BadInput, FarmError
from farm.graph.info import Rewrites
from farm.graph.inspect import inspect_graph
from farm.graph.rewrite_cache import rewritten
from farm.graph.walk import all_graphs, all_nodes
from farm.records import Range
from farm.util.hashing import hash_file
from tests.graph.accuracy.support import cases_of, verdict
from tests.support.networks import FLOAT, INT64, Network, bert_like, ints, overflowing, resnet_like

HALF = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
LOWEST = float(np.finfo(np.float32).min)
X = np.random.default_rng(1).standard_normal((4, 64), dtype=np.float32)
ROWS = (FLOAT, [4, 64])

both = pytest.mark.parametrize("precision", HALF)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def halved(path, precision="fp16", *keep):
    result = rewritten(path, hash_file(path), Rewrites(precision, keep))
    onnx.checker.check_model(result, full_check=True)
    return result


def run(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
    )


def evaluate(path, inputs):
    evaluator = ReferenceEvaluator(str(path))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def types(path, op_type):
    """The types that nodes of one operator give."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    known = {
        v.name: v.type.tensor_type.elem_type for g in all_graphs(model) for v in (*g.value_info, *g.output)
    }
    return [known[node.output[0]] for node in all_nodes(model) if node.op_type == op_type]


def assert_right(path, precision, inputs, runner=evaluate):
    result = halved(path, precision)
    assert verdict(runner(result, inputs), run(path, inputs), precision).failure is None
    return result


def seeded(path, *shape):
    info = inspect_graph(path)
    profile = {tensor.name: Range(min=shape, opt=shape, max=shape) for tensor in info.inputs}
    return cases_of(path, profile)[0].inputs


def dense(net, x="x", scale=0.125, **options):
    return net.MatMul(x, net.random(64, 64, scale=scale), **options)


@both
def test_bert(tmp_path, precision):
    path = bert_like(tmp_path / "m.onnx", layers=6)
    inputs = seeded(path, 4, 12)
    result = assert_right(path, precision, inputs)
    before, after = onnx.load(path).graph, onnx.load(result).graph
    assert (after.input, after.output) == (before.input, before.output)
    assert result.stat().st_size < 0.55 * path.stat().st_size
    assert {*types(result, "MatMul"), *types(result, "Softmax")} == {HALF[precision]}
    assert {*types(result, "ReduceMean"), *types(result, "Pow"), *types(result, "Sqrt")} == {FLOAT}
    inputs["attention_mask"][1] = 0
    assert np.isfinite(evaluate(result, inputs)["hidden"]).all()


@both
def test_resnet(tmp_path, precision):
    path = resnet_like(tmp_path / "m.onnx")
    result = assert_right(
        path, precision, seeded(path, 1, 3, 64, 64), run if precision == "fp16" else evaluate
    )
    assert {*types(result, "Conv"), *types(result, "Gemm")} == {HALF[precision]}


def test_a_real_overflow_shows_until_its_nodes_are_kept(tmp_path):
    path = overflowing(tmp_path / "m.onnx")
    inputs = seeded(path, 1, 64)
    expected = run(path, inputs)
    assert "overflows in fp16" in verdict(evaluate(halved(path), inputs), expected, "fp16").failure
    assert verdict(evaluate(halved(path, "bf16"), inputs), expected, "bf16").failure is None
    kept = halved(path, "fp16", "/MatMul_[24]", "Relu")
    assert types(kept, "MatMul") == [TensorProto.FLOAT16, FLOAT, FLOAT]
    assert verdict(evaluate(kept, inputs), expected, "fp16").failure is None
    with pytest.raises(BadInput, match=r'"Matmul" matches no .* Did you mean "MatMul"'):
        halved(path, "fp16", "Matmul")


def rms_norm(net, x):
    return net.Mul(x, net.Reciprocal(net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[-1]), 1e-6))))


def unfused_softmax(net, x):
    powers = net.Exp(net.Div(x, 30.0))
    return net.Div(powers, net.ReduceSum(powers, ints(-1)))


@pytest.mark.parametrize(
    "step",
    [
        rms_norm,
        unfused_softmax,
        lambda net, x: net.LayerNormalization(x, net.random(64)),
        lambda net, x: net.Div(x, net.Max(net.ReduceL2(x, axes=[-1]), 1e-12)),
        lambda net, x: net.Mul(net.Mul(x, 1e6), 1e-9),
    ],
)
def test_steps_that_would_overflow_stay_in_fp32(tmp_path, step):
    net = Network()
    dense(net, step(net, dense(net, scale=40.0)), out="y")
    result = assert_right(net.save(tmp_path / "m.onnx", {"x": ROWS}, {"y": ROWS}), "fp16", {"x": X})
    assert types(result, "MatMul") == [TensorProto.FLOAT16] * 2


def filled(net, value):
    return net.ConstantOfShape(net.Shape("x"), value=numpy_helper.from_array(np.float32([value])))


@both
@pytest.mark.parametrize(
    "masked",
    [
        lambda net, x: net.Where("seen", x, LOWEST),
        lambda net, x: net.Where("seen", x, net.Constant(value_float=-1e9)),
        lambda net, x: net.Add(x, net.Where("seen", 0.0, filled(net, LOWEST))),
        lambda net, x: net.Sub(x, net.Mul(net.Cast(net.Not("seen"), to=FLOAT), 1e9)),
        lambda net, x: net.Add(net.Where("seen", x, -1e9), net.Where("seen", 0.0, -1e9)),
        lambda net, x: net.Add(x, net.Identity("bias")),
        lambda net, x: net.Where("seen", x, -65504.0),
    ],
)
def test_masks_give_no_nan_even_in_a_fully_masked_row(tmp_path, precision, masked):
    net = Network()
    net.Softmax(masked(net, dense(net)), out="y")
    path = net.save(
        tmp_path / "m.onnx", {"x": ROWS, "seen": (TensorProto.BOOL, [4, 64]), "bias": ROWS}, {"y": ROWS}
    )
    seen = np.arange(64) < np.array([[64], [9], [1], [0]])
    assert_right(
        path, precision, {"x": X, "seen": seen, "bias": np.where(seen, 0, LOWEST).astype(np.float32)}
    )


@both
def test_sizes_and_positions_computed_in_floats_stay_exact(tmp_path, precision):
    net = Network()
    length = net.Cast(net.Gather(net.Shape("x"), np.int64(0)), to=FLOAT)
    net.Cast(net.Floor(net.Mul(length, net.Add(0.5, 0.499))), to=INT64, out="size")
    positions = net.Unsqueeze(net.Range(0.0, length, 1.0), ints(1))
    net.Sin(net.MatMul(positions, net.random(1, 8)), out="phase")
    net.Resize(dense(net), "", net.Concat(np.float32([1.001]), np.float32([1]), axis=0), out="y")
    outputs = {"size": (INT64, []), "phase": (FLOAT, ["n", 8]), "y": (FLOAT, ["m", 64])}
    path = net.save(tmp_path / "m.onnx", {"x": (FLOAT, ["n", 64])}, outputs)
    inputs = {"x": np.ones((3001, 64), np.float32)}
    result = halved(path, precision, *(["Resize"] if precision == "bf16" else []))
    got, want = evaluate(result, inputs), evaluate(path, inputs)
    assert (got["size"], got["y"].shape) == (want["size"], want["y"].shape)
    assert (got["phase"] == want["phase"]).all()


@both
def test_subgraphs(tmp_path, precision):
    net, then, otherwise, loop, scan = (Network(prefix) for prefix in ("", "then", "else", "loop", "scan"))
    shared = net.weight(net.random(64, 64, scale=0.125))
    outer = net.MatMul("x", shared)
    first, second = then.MatMul(outer, shared), otherwise.Identity(outer)
    branches = {
        "then_branch": then.graph({}, {first: ROWS}),
        "else_branch": otherwise.graph({}, {second: ROWS}),
    }
    flag = (TensorProto.BOOL, [])
    ends = {loop.Identity("go"): flag, loop.Tanh(dense(loop, "carried")): ROWS}
    body = loop.graph({"i": (INT64, []), "go": flag, "carried": ROWS}, ends)
    looped = net.Loop(np.int64(3), np.bool_(True), net.If("flag", **branches), body=body)
    row = scan.MatMul("row", shared)
    net.Scan(
        looped, body=scan.graph({"row": (FLOAT, [64])}, {row: (FLOAT, [64])}), num_scan_inputs=1, out="y"
    )
    path = net.save(tmp_path / "m.onnx", {"x": ROWS, "flag": flag}, {"y": ROWS})
    result = halved(path, precision)
    assert types(result, "MatMul") == [HALF[precision]] * 4
    assert [list(tensor.dims) for tensor in onnx.load(result).graph.initializer].count([64, 64]) == 1
    for value in (True, False) if precision == "fp16" else ():
        assert_right(path, precision, {"x": X, "flag": np.array(value)}, run)


@both
def test_each_call_of_a_local_function_gets_its_own_types(tmp_path, precision):
    net, inner = Network(), Network("inner")
    inner.MatMul("a", "b", out="c")
    function = helper.make_function(
        "local", "Dense", ["a", "b"], ["c"], inner.nodes, [helper.make_opsetid("", 11)]
    )
    shared = net.weight(net.random(64, 64))
    net.Dense(net.Dense("x", shared, domain="local"), shared, domain="local", name="head", out="y")
    path = net.save(tmp_path / "m.onnx", {"x": ROWS}, {"y": ROWS}, functions=[function], opset=11)
    assert_right(path, precision, {"x": X})
    assert types(halved(path, precision, "head"), "MatMul") == [HALF[precision], FLOAT]


@both
def test_old_exports_and_outputs_that_are_also_something_else(tmp_path, precision):
    net = Network()
    weight = net.weight(net.random(64, 64))
    large = net.Constant(value=numpy_helper.from_array(net.random(64, 64)))
    net.MatMul(net.Cast(net.MatMul("x", weight, out="middle"), to=FLOAT), large, out="y")
    square = (FLOAT, [64, 64])
    outputs = {"y": ROWS, "middle": ROWS, "x": ROWS, weight: square}
    path = net.save(tmp_path / "m.onnx", {"x": ROWS, weight: square}, outputs, opset=9, ir_version=3)
    result = assert_right(path, precision, {"x": X})
    assert [value.name for value in onnx.load(result).graph.input] == ["x"]
    assert types(result, "MatMul") == [HALF[precision]] * 2
    assert (evaluate(result, {"x": X})["x"] == X).all()


def test_a_kept_node_gets_its_weights_unrounded(tmp_path):
    net = Network()
    net.MatMul("x", net.Transpose(net.Identity(net.random(64, 64))), out="y")
    path = net.save(tmp_path / "m.onnx", {"x": ROWS}, {"y": ROWS})
    assert (evaluate(halved(path, "fp16", "MatMul"), {"x": X})["y"] == evaluate(path, {"x": X})["y"]).all()


def test_conversion_goes_on_after_a_plugin(tmp_path):
    net = Network()
    dense(net, dense(net, net.Warp(dense(net), domain="acme")), out="y")
    result = halved(net.save(tmp_path / "m.onnx", {"x": ROWS}, {"y": ROWS}))
    assert types(result, "MatMul") == [TensorProto.FLOAT16] * 3
    assert types(result, "Warp") == [FLOAT]


@pytest.mark.parametrize(
    ("opset", "step"),
    [
        (11, lambda net: net.Softmax("x", axis=1)),
        (9, lambda net: net.Upsample("x", np.float32([1, 1, 2, 2]), mode="linear")),
        (10, lambda net: net.Resize("x", np.float32([1, 1, 1.5, 1.5]), mode="nearest")),
        (11, lambda net: net.Resize("x", np.float32([]), np.float32([1, 1, 2, 2]), mode="linear")),
        (11, lambda net: net.ReduceMean("x", axes=[2])),
        (11, lambda net: net.Split("x", axis=2, out=["a", "b"])[1]),
    ],
)
def test_raising_the_opset_keeps_the_meaning(tmp_path, opset, step):
    net = Network()
    net.Conv(step(net), net.random(2, 1, 1, 1), out="y")
    shapes = {"x": (FLOAT, ["n", 1, 4, 64])}, {"y": (FLOAT, ["n", 2, "h", "w"])}
    path = net.save(tmp_path / "m.onnx", *shapes, opset=opset, ir_version=6)
    result = halved(path, "bf16", *{node.op_type for node in net.nodes})
    inputs = {"x": X[None, None]}
    assert onnx.load(result).opset_import[0].version == 22
    np.testing.assert_allclose(run(result, inputs)["y"], run(path, inputs)["y"], atol=1e-5)


def test_an_opset_that_cannot_be_raised(tmp_path):
    net = Network()
    net.Conv(net.ImageScaler("x"), net.random(1, 1, 1), out="y")
    path = net.save(tmp_path / "m.onnx", {"x": (FLOAT, [1, 1, 4])}, {"y": (FLOAT, [1, 1, 4])}, opset=7)
    with pytest.raises(FarmError, match="Export it with opset 22, or build fp16"):
        halved(path, "bf16")
