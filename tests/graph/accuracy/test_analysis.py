from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from farm.errors import FarmError
from farm.graph.accuracy.analysis import analyze_graph
from farm.graph.accuracy.compare import compare_case
from farm.graph.accuracy.findings import GraphAnalysis, GraphTooLarge, UnsoundGraph
from farm.graph.info import Rewrites, SourceFile
from farm.graph.passes.mixed_precision_patterns import unmatched_patterns
from farm.graph.rewrite_cache import rewritten
from farm.util.hashing import hash_file
from tests.graph.accuracy.support import (
    FP16,
    analyze,
    evaluate,
    fp16_error,
    log_mel,
    profile_of,
    reference,
    rows,
    source_of,
    special_token,
)
from tests.support import graphs
from tests.support.networks import FLOAT, INT64, Network, behind_links, bert_like, ints, overflowing

X = {"x": np.random.default_rng(7).standard_normal((4, 64), dtype=np.float32)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph/m.onnx"


def dense(net, x="x", **options):
    return net.MatMul(x, net.random(64, 64, scale=0.125), **options)


def cancelling(net, x):
    """Nothing leaves fp16's range, but 4,000 leaves it no digits after the point."""
    return net.Sub(net.Add(x, 4000.0, name="add"), 4000.0, name="sub")


def test_a_sound_graph_keeps_nothing_although_its_mask_is_huge(path):
    result = analyze(bert_like(path), sequence=(1, 32, 64))
    assert (result.inputs, result.kept_fp32, result.note) == ("synthetic", (), "")
    assert 1e-4 < result.errors["hidden"].max_rel < 0.01


@pytest.mark.parametrize(("token", "length"), [(1, 8), (4999, 8), (3, 1), (4996, 1)])
def test_a_special_token_is_found_without_samples(path, token, length):
    kept = analyze(special_token(path, token, length)).kept_fp32
    assert "down" in kept and "head" not in kept
    sentence = {"ids": np.array([[token, 410, 77, 3021, 9, 0, 0, 0][:length]])}
    assert fp16_error(path, sentence, kept) < 0.02 < fp16_error(path, sentence)


def test_samples_reach_what_synthetic_inputs_miss(path):
    sentence = {"ids": np.array([[2500, 410, 77, 3021, 9, 0, 0, 0]])}
    assert analyze(special_token(path, 2500)).kept_fp32 == ()
    result = analyze(path, samples=sentence)
    assert result.inputs == "samples" and fp16_error(path, sentence, result.kept_fp32) < 0.02


def test_an_underflow_gets_only_half_of_the_allowance_for_sensitivity(path):
    """On a very quiet input, the stem's rounding is just within what a check allows."""
    net = Network()
    stem = net.MatMul("x", net.random(64, 64, scale=0.015), name="stem")
    normed = net.LayerNormalization(stem, np.ones(64, np.float32), epsilon=1e-12)
    net.MatMul(normed, net.random(64, 64, scale=0.1), out="y")
    assert analyze(rows(net, path)).kept_fp32 == ("stem",)


def test_quiet_sound_keeps_the_node_that_underflows(path):
    ordinary = {"x": np.random.default_rng(3).standard_normal((1, 1, 512), dtype=np.float32)}
    assert analyze(log_mel(path), samples=ordinary).kept_fp32 == ("mel",)
    quiet = {"x": np.random.default_rng(3).standard_normal((1, 1, 512), dtype=np.float32) * 4e-5}
    assert fp16_error(path, quiet, ["mel"]) < 0.02 < fp16_error(path, quiet)


def test_an_overflow_that_only_a_loud_signal_causes(path):
    net = Network()
    large = net.Relu(net.MatMul("x", net.random(64, 64, scale=400.0), name="gain"))
    dense(net, net.Tanh(net.Mul(large, 1e-3)), name="head", out="y")
    kept = analyze(rows(net, path)).kept_fp32
    assert "gain" in kept and "head" not in kept
    loud = {"x": X["x"] * 10}
    assert fp16_error(path, loud, kept) < 0.02


def test_lost_digits_widen_only_the_nodes_that_lose_them(path):
    net = Network()
    dense(net, net.Relu(cancelling(net, net.Relu(dense(net)))), out="y")
    assert analyze(rows(net, path)).kept_fp32 == ("add", "sub")
    assert fp16_error(path, X, ["add", "sub"]) < 0.02 < fp16_error(path, X)
    assert analyze(path, Rewrites("fp16", keep_fp32=("add",))).kept_fp32 == ("sub",)


def test_nodes_in_branches_and_functions_are_kept_too(path):
    branch, other, net = Network("then"), Network("else"), Network()
    dense(branch, cancelling(branch, "x"), out="a")
    dense(other, out="b")
    bodies = {
        "then_branch": branch.graph({}, {"a": (FLOAT, None)}),
        "else_branch": other.graph({}, {"b": (FLOAT, None)}),
    }
    net.If(net.Greater(net.Size("x"), np.int64(0)), out="y", **bodies)
    assert analyze(rows(net, path)).kept_fp32 == ("add", "sub")

    weight = numpy_helper.from_array(net.random(64, 64, scale=1e4))
    body = [
        helper.make_node("Constant", [], ["w"], value=weight),
        helper.make_node("MatMul", ["a", "w"], ["b"]),
    ]
    function = helper.make_function("local", "Layer", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    net = Network()
    net.Layer(dense(net), domain="local", out="y")
    (kept,) = analyze(rows(net, path, functions=[function])).kept_fp32
    assert fp16_error(path, X, [kept]) < 0.02 < fp16_error(path, X)


@pytest.mark.parametrize("name", ["", "same"])
def test_nodes_without_a_name_of_their_own_get_one_that_lasts(path, name):
    model = onnx.load(overflowing(path))
    for node in model.graph.node:
        node.name = name
    onnx.save(model, path)
    kept = analyze(path).kept_fp32
    assert kept[-1] == "MatMul->y" and fp16_error(path, X, kept) < 0.02
    with pytest.raises(FarmError, match='keeps node "gone"'):
        rewritten(path, hash_file(path), FP16, ["gone"])


def test_an_engine_with_nothing_left_in_fp16_says_so(path):
    net = Network()
    net.MatMul("x", net.random(64, 64, scale=1e4), name="only", out="y")
    result = analyze(rows(net, path))
    assert result.kept_fp32 == ("only",) and "gains nothing" in result.note and result.warns


def test_when_nothing_helps_the_first_wrong_node_is_named(path):
    net = Network()
    net.Relu(net.MatMul(dense(net), net.random(64, 64, scale=1e4), name="large"), out="y")
    with pytest.raises(UnsoundGraph, match=r'from node "large" on.*output "y" has NaN or infinity'):
        analyze(rows(net, path), Rewrites("fp16", io_types=(("y", "fp16"),)))


def test_bf16_is_measured_and_fp32_only_run(path):
    result = analyze(overflowing(path), Rewrites("bf16"))
    assert result.kept_fp32 == () and 1e-3 < result.errors["y"].max_rel < 0.04
    assert analyze(path, Rewrites()) == GraphAnalysis()
    net = Network()
    dense(net, cancelling(net, "x"), out="y")
    result = analyze(rows(net, path), Rewrites("bf16"))
    assert result.kept_fp32 == () and result.note.startswith('In bf16, for the ordinary inputs, output "y"')


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_an_overflow_that_a_rewrite_causes_fails_although_another_output_is_only_inexact(path, precision):
    net = Network()
    net.Identity(cancelling(net, "x"), out="inexact")
    net.Mul("x", 1e6, out="y")
    net.save(path, {"x": (FLOAT, [1, 64])}, dict.fromkeys(("inexact", "y"), (FLOAT, [1, 64])))
    with pytest.raises(UnsoundGraph, match='ordinary inputs, output "y" has NaN or infinity'):
        analyze(path, Rewrites(precision, io_types=(("y", "fp16"),)))


def test_bf16_that_divides_by_lost_digits_fails(path):
    net = Network()
    net.Div("x", cancelling(net, net.Add(net.Abs("x"), 1.0)), out="y")
    with pytest.raises(UnsoundGraph, match="rewritten to bf16"):
        analyze(rows(net, path), Rewrites("bf16"))


@pytest.mark.parametrize("ends", [TensorProto.FLOAT16, FLOAT])
def test_a_graph_is_run_in_its_own_16_bit_types(path, ends):
    net = Network()
    half = net.Cast("x", to=TensorProto.FLOAT16)
    square = net.Mul(half, half)
    net.Cast(net.Div(square, square), to=ends, out="y")
    result = analyze(rows(net, path, dtype=ends), Rewrites())
    assert result.warns and not result.errors and "NaN or infinity for the very quiet" in result.note
    assert "very quiet" in reference(path).note
    with pytest.raises(UnsoundGraph, match=r'its own fp16: for the samples, output "y" has NaN'):
        analyze(path, Rewrites(), samples={"x": np.full((1, 64), 300, np.float32)})


def test_a_sound_16_bit_graph_is_measured(path):
    net = Network()
    net.MatMul("x", net.random(64, 64).astype(np.float16), out="y")
    result = analyze(rows(net, path, dtype=TensorProto.FLOAT16), Rewrites())
    assert not result.warns and 0 < result.errors["y"].max_rel < 0.01


def test_external_data_behind_links(path):
    net = Network()
    dense(net, out="y")
    linked = behind_links(rows(net, path, save_as_external_data=True, location="w"), path.parent.parent)
    assert 0 < analyze(linked).errors["y"].max_rel < 0.01


def test_inputs_that_the_source_cannot_take_are_dropped(path):
    net = Network()
    net.Sqrt(net.Sub(1.0, net.Mul("x", "x")), out="y")
    result = analyze(rows(net, path), samples=X)
    assert (result.inputs, result.note) == ("synthetic", "The samples were left out: the graph gives NaN.")
    assert result.errors["y"].max_rel < 0.01
    net = Network()
    net.Sqrt(net.Sub(-1.0, net.Mul("x", "x")), out="y")
    assert analyze(rows(net, path)).note == "Not analysed: on synthetic inputs, the graph gives NaN."


def test_a_plugin_is_not_analysed_and_not_refused(path):
    note = "Not analysed: ONNX Runtime does not have the custom operator made.up.Frobnicate."
    assert analyze(graphs.unsupported(path)) == GraphAnalysis(note=note, ran=False)


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize(("dtype", "kind"), [(np.float32, FLOAT), (ml_dtypes.bfloat16, TensorProto.BFLOAT16)])
def test_a_nan_weight_is_refused(path, size, dtype, kind):
    weight = np.ones((64, size), dtype)
    weight[-1, -1] = np.nan
    net = Network()
    net.MatMul("x", weight, out="y")
    with pytest.raises(UnsoundGraph, match='the weight "weight_0" holds NaN'):
        analyze(rows(net, path, size, kind), Rewrites())


def test_nan_as_a_filler_is_no_weight(path):
    net = Network()
    net.Where(net.Less("x", 1e9), "x", float("nan"), out="y")
    assert analyze(rows(net, path), Rewrites()) == GraphAnalysis()


def test_a_batch_that_is_built_in_is_refused(path):
    net = Network()
    dense(net, net.Reshape("x", ints(1, 64), name="/Reshape"), out="y")
    assert analyze(rows(net, path), batch=(1, 1, 1)).note == ""
    with pytest.raises(UnsoundGraph, match=r'profile\'s min.*"x" \[3, 64\], node "/Reshape"'):
        analyze(path, batch=(3, 3, 8))
    for rewrites in (FP16, Rewrites()):
        with pytest.raises(UnsoundGraph, match=r'a batch within the profile.*"x" \[2, 64\], node "/Reshape"'):
            analyze(path, rewrites, batch=(1, 8, 32))


def test_a_max_beyond_a_table_of_positions_is_refused(path):
    net = Network()
    length = net.Gather(net.Shape("x"), np.int64(1))
    net.Add("x", net.Gather(net.random(512, 8), net.Range(np.int64(0), length, np.int64(1))), out="y")
    net.save(path, *({name: (FLOAT, [1, "n", 8])} for name in "xy"))
    assert analyze(path, n=(1, 8, 512)).ran
    with pytest.raises(UnsoundGraph, match="cannot take the profile's max"):
        analyze(path, n=(1, 8, 600))


def gram(path, axis="tokens"):
    """Its sums grow with the rows, and pass fp16's range at some 70,000 of them."""
    net = Network()
    features = net.MatMul("x", net.random(64, 64, scale=0.125), name="features")
    net.Tanh(net.Mul(net.MatMul(net.Transpose(features), features, name="sum"), 1e-4), out="y")
    return net.save(path, {"x": (FLOAT, [axis, 64])}, {"y": (FLOAT, [64, 64])})


@pytest.mark.parametrize("axis", ["tokens", "batch"])
@pytest.mark.parametrize(("most", "kept"), [(1000, False), (100_000, True), (100_000_000, True)])
def test_values_that_grow_with_a_size_are_measured_or_estimated_at_its_max(
    path, axis, most, kept, monkeypatch
):
    monkeypatch.setattr("farm.graph.accuracy.growth._FOR_LENGTHS", 1e7)
    monkeypatch.setattr("farm.graph.accuracy.growth._FOR_THE_BATCH", 1e7)
    result = analyze(gram(path, axis), **{axis: (2, 64, most)})
    assert ("sum" in result.kept_fp32) == kept and "features" not in result.kept_fp32
    assert ("Not run at the max, but estimated" in result.note) == (kept and axis == "tokens")


def raw_signal(path, shape, gain):
    net, kernel = Network(), (8,) * (len(shape) - 2)
    first = net.Conv("x", np.abs(net.random(4, shape[1], *kernel)) * gain, strides=kernel, name="first")
    net.Conv(
        net.Log(net.Add(net.Abs(first), 10.0 * gain)),
        net.random(4, 4, *[1] * len(kernel)),
        name="head",
        out="y",
    )
    return net.save(path, {"x": (FLOAT, shape)}, {"y": (FLOAT, None)})


@pytest.mark.parametrize(("shape", "gain", "peak"), [([1, 3, 32, 32], 4.0, 255), ([1, 1, 1024], 1.0, 30000)])
def test_a_guess_of_scale_keeps_nodes_and_samples_replace_it(path, shape, gain, peak):
    raw = {"x": np.full(shape, peak, np.float32)}
    result = analyze(raw_signal(path, shape, gain))
    assert (
        "first" in result.kept_fp32 and "head" not in result.kept_fp32 and "In case it takes" in result.note
    )
    assert fp16_error(path, raw, result.kept_fp32) < 0.02 < fp16_error(path, raw)
    assert analyze(path, samples={"x": raw["x"] / peak}).kept_fp32 == ()


def test_a_guess_of_scale_fails_no_engine(path):
    net = Network()
    net.Conv("x", np.full((2, 1, 8), 4, np.float32), out="y")
    net.save(path, {"x": (FLOAT, [1, 1, 1024])}, {"y": (FLOAT, None)})
    assert analyze(path, Rewrites("fp16", io_types=(("y", "fp16"),))).errors
    assert all(np.abs(case.inputs["x"]).max() < 100 for case in reference(path).cases)


def test_a_vector_of_features_is_not_taken_for_sound(path):
    net = Network()
    net.MatMul("x", net.random(1024, 8), out="y")
    assert analyze(net.save(path, {"x": (FLOAT, ["batch", 1024])}, {"y": (FLOAT, None)})).kept_fp32 == ()


def test_outputs_that_do_not_depend_on_the_inputs_prove_nothing(path):
    net = Network()
    net.Add(net.Relu(net.Sub(dense(net), 500.0)), 1.0, out="y")
    result, cases = analyze(rows(net, path)), reference(path)
    assert not (result.ran or result.errors or cases.tells)
    assert "do not depend on these inputs" in result.note and "do not depend" in cases.note
    real = {"x": X["x"] * 400}
    assert analyze(path, samples=real).errors and reference(path, real).tells


def test_samples_in_which_nothing_is_found_do_not_count_as_samples(path):
    net = Network()
    net.Relu(net.Sub(dense(net), 1.0), out="y")
    faint = {"x": X["x"] / 100}
    result = analyze(rows(net, path), samples=faint)
    assert result.inputs == reference(path, faint).inputs == "synthetic" and result.warns


def classes(path, offset=0.0, as_column=False):
    net = Network()
    logits = net.Add(net.MatMul("x", net.random(64, 10, scale=0.125), name="layer"), offset, name="offset")
    best = net.ArgMax(logits, axis=2, out=None if as_column else "y")
    if as_column:
        net.Concat(net.Mul("x", 300.0), net.Cast(best, to=FLOAT), axis=2, out="y")
    return net.save(path, {"x": (FLOAT, [1, 3000, 64])}, {"y": (FLOAT if as_column else INT64, None)})


@pytest.mark.parametrize("as_column", [False, True])
def test_a_class_may_change_at_a_near_tie_and_nowhere_else(path, as_column):
    assert analyze(classes(path, as_column=as_column)).kept_fp32 == ()
    (case, *_) = reference(path).cases
    noise = np.random.default_rng(0).normal(1, 0.002, case.inputs["x"].shape)
    rounded = evaluate(path, {"x": np.float32(case.inputs["x"] * noise)})
    assert (rounded[..., -1] != case.expected["y"][..., -1]).any()
    assert not compare_case(case, {"y": rounded}, "fp16").failure
    clear = np.flatnonzero(~case.ties["y"][0, :, 0, :, -1].any(axis=0))[0]
    rounded[0, clear, -1] += 1
    assert (
        "1 of 3000 whole numbers that are no near ties" in compare_case(case, {"y": rounded}, "fp16").failure
    )
    assert "offset" in analyze(classes(path, 1000.0, as_column)).kept_fp32


@pytest.mark.parametrize("rewrites", [Rewrites(), FP16])
def test_a_failure_at_guessed_shapes_is_no_verdict(path, rewrites):
    net = Network()
    net.Add(net.Reshape("x", ints(-1, 4)), "z", out="y")
    inputs = {"x": (FLOAT, ["batch", "h", "w", 4]), "z": (FLOAT, ["tokens", 4])}
    net.save(path, inputs, {"y": (FLOAT, ["tokens", 4])})
    result = analyze(path, rewrites, h=(2, 4, 8), w=(3, 4, 5), tokens=(6, 32, 160))
    assert result.ran and result.note == ""


@pytest.mark.parametrize("use", ["shape", "index"])
def test_a_failure_that_made_up_values_may_cause_is_no_verdict(path, use):
    net = Network()
    grid = net.Add("grid", ints(90, 90))
    (net.Reshape if use == "shape" else net.Gather)("x", grid, out="y")
    net.save(path, {"x": (FLOAT, [64]), "grid": (INT64, ["two"])}, {"y": (FLOAT, None)})
    assert analyze(path, two=(2, 2, 2)).note.startswith("Not analysed: on synthetic inputs")


def test_a_graph_too_large_for_this_machine(path):
    source = source_of(overflowing(path))
    huge = replace(source, files=(*source.files, SourceFile("weights", "0" * 64, 1 << 50)))
    with pytest.raises(GraphTooLarge, match="needs about"):
        analyze_graph(path, huge, FP16, [profile_of(source.info)])


def test_a_nan_weight_is_found_in_a_graph_too_large_to_run(path, monkeypatch):
    monkeypatch.setattr("farm.graph.accuracy.memory.available_memory", lambda: 0)
    net = Network()
    net.MatMul("x", np.full((64, 64), np.nan, np.float32), out="y")
    with pytest.raises(UnsoundGraph, match="holds NaN"):
        analyze(rows(net, path), Rewrites())


def test_patterns_that_match_nothing(path):
    found = unmatched_patterns(overflowing(path), ["MatMul", "/Relu_*", "Matmul"])
    assert list(found) == ["Matmul"] and 'Did you mean "MatMul"' in found["Matmul"]
