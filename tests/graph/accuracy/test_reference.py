from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from farm.errors import IntegrityError
from farm.graph.accuracy.compare import TOLERANCES, compare_case
from farm.graph.accuracy.reference import read_reference
from tests.graph.accuracy.support import analyze, evaluate, log_mel, reference, rows, special_token
from tests.support import graphs
from tests.support.networks import FLOAT, INT64, Network, behind_links, ints

X = np.random.default_rng(7).standard_normal((4, 64), dtype=np.float32)
SIGNAL_EDGES = ["loud", "very quiet", "quiet", "pause", "zeros", "constant"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph/m.onnx"


def doubling(path, dtype=np.float32, kind=FLOAT, **options):
    net = Network()
    net.MatMul("x", (2 * np.eye(64)).astype(dtype), out="y")
    return rows(net, path, dtype=kind, **options)


def ill_conditioned(path):
    """Like Whisper's encoder, it has a few rows that a little noise moves far: here those near zero."""
    net = Network()
    gate = net.Tanh(net.Mul(net.Sub(net.ReduceMean("x", axes=[2]), 1.0), 3000.0))
    net.Add(net.MatMul("x", net.random(64, 64, scale=0.125)), net.Mul(gate, 2.0), out="y")
    return net.save(path, {"x": (FLOAT, [1, 1000, 64])}, {"y": (FLOAT, [1, 1000, 64])})


def planted_faults(y):
    flat = y.reshape(-1, y.shape[-1])
    swapped, wrong_row, with_nan = flat.copy(), flat.copy(), flat.copy()
    classes = [flat[0].argmax(), flat[0].argmin()]
    swapped[:, classes] = flat[:, classes[::-1]]
    wrong_row[-1], with_nan[-1, -1] = flat[-2], np.nan
    faults = {"zeros": flat * 0, "swapped": swapped, "row": wrong_row, "NaN": with_nan, "scale": flat * 1.1}
    return {name: array.reshape(y.shape) for name, array in faults.items()}


def passing(case, outputs, precision):
    return [name for name, y in outputs.items() if not compare_case(case, {"y": y}, precision).failure]


def test_the_cases_of_a_check(path):
    found = reference(doubling(path), {"x": X})
    assert [case.name for case in found.cases] == ["samples", "min", "opt", "max", *SIGNAL_EDGES]
    assert (found.inputs, found.note) == ("samples", "")
    assert all((case.expected["y"] == 2 * case.inputs["x"]).all() for case in found.cases if case.expected)
    pause = found.cases[-3].inputs["x"]
    assert pause[:, :32].all() and not pause[:, 32:].any()
    found = reference(special_token(path, 1))
    first, last, padding = (case.inputs["ids"][0] for case in found.cases[3:])
    assert found.inputs == "synthetic" and {0, 1, 2, 3} <= set(first) and {4996, 4999} <= set(last)
    assert padding[:2].all() and not padding[2:].any()


def test_the_users_outputs_are_the_reference_for_their_samples(path):
    samples, other, *_ = reference(doubling(path), {"x": X, "y": -X}).cases
    assert (samples.expected["y"] == -X).all() and (other.expected["y"] == 2 * X[:1]).all()


def test_a_folder_of_the_hubs_cache(path):
    linked = behind_links(doubling(path, save_as_external_data=True, location="w"), path.parent.parent)
    assert (reference(linked, {"x": X}).cases[0].expected["y"] == 2 * X).all()


@pytest.mark.parametrize(
    ("dtype", "kind"), [(np.float16, TensorProto.FLOAT16), (ml_dtypes.bfloat16, TensorProto.BFLOAT16)]
)
def test_a_16_bit_graph_is_widened(path, dtype, kind):
    net = Network()
    weight, bias = net.random(64, 64).astype(dtype), net.random(64).astype(dtype)
    net.Add(net.MatMul("x", weight), bias, out="y")
    case = reference(rows(net, path, dtype=kind), {"x": X}).cases[0]
    x, weight, bias = (array.astype(np.float32) for array in (case.inputs["x"], weight, bias))
    assert case.inputs["x"].dtype == dtype
    np.testing.assert_allclose(case.expected["y"], x @ weight + bias, atol=1e-4)


def test_an_edge_that_overflows_the_sources_own_types_is_dropped(path):
    net = Network()
    net.MatMul("x", net.random(64, 64, scale=1000.0).astype(np.float16), out="y")
    found = reference(rows(net, path, dtype=TensorProto.FLOAT16))
    names = [case.name for case in found.cases]
    assert "constant" in names and "loud" not in names
    assert found.note.startswith("Left out, as the graph goes wrong on them in its own fp16: the loud")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_an_fp8_graph_has_a_reference(path, dtype):
    net, fp8 = Network(), ml_dtypes.float8_e4m3fn
    weight, scale, zero = net.random(64, 64).astype(fp8), np.array(0.5, dtype), np.zeros((), fp8)
    rounded = net.DequantizeLinear(net.QuantizeLinear("x", scale, zero), scale, zero)
    net.MatMul(rounded, net.DequantizeLinear(weight, scale, zero), out="y")
    kind = {np.float32: FLOAT, np.float16: TensorProto.FLOAT16}.get(dtype, TensorProto.BFLOAT16)
    case = reference(rows(net, path, dtype=kind, opset=21, ir_version=10), {"x": X}).cases[0]
    x = (case.inputs["x"].astype(np.float32) * 2).astype(fp8).astype(np.float32)
    np.testing.assert_allclose(case.expected["y"], x @ weight.astype(np.float32) / 4, atol=1e-4)


@pytest.mark.parametrize("opset", [7, 13, 21, 22, 24])
def test_noise_and_probes_work_in_every_opset(path, opset):
    case = reference(doubling(path, opset=opset, ir_version=10)).cases[0]
    assert 1e-3 < case.sensitivity["y"].mean() < 4e-3 and analyze(path).errors["y"].max_rel < 2e-3
    special_token(path, 1, opset=max(opset, 17))
    assert 0 < reference(path).cases[0].sensitivity["y"].max() < 0.05


def test_doubles_inside_a_graph(path):
    net = Network()
    wide = net.Mul(net.Cast("x", to=TensorProto.DOUBLE), np.linspace(0, 1, 64))
    net.Cast(net.Add(net.Cos(wide), net.Atan(wide)), to=FLOAT, out="y")
    phase = X * np.linspace(0, 1, 64)
    found = reference(rows(net, path), {"x": X}).cases[0].expected["y"]
    np.testing.assert_allclose(found, np.cos(phase) + np.arctan(phase), atol=1e-5)


def test_a_narrow_domain_gets_other_inputs_or_no_verdict(path):
    net = Network()
    net.Sqrt(net.Sub(1.0, net.Mul("x", "x")), out="y")
    found = reference(rows(net, path))
    assert found.note == "" and "loud" not in [case.name for case in found.cases]
    assert all(
        compare_case(case, {"y": evaluate(path, case.inputs)}, "fp32").errors for case in found.cases[:3]
    )
    net = Network()
    net.Sqrt(net.Sub("x", 1000.0), out="y")
    found = reference(rows(net, path))
    assert found.note == "Not compared: on the CPU, the graph gives NaN."
    for case in found.cases:
        verdict = compare_case(case, {"y": evaluate(path, case.inputs)}, "fp32")
        assert (verdict.errors, verdict.failure) == ({}, None)


def test_without_a_reference_outputs_need_only_be_finite(path):
    found = reference(graphs.unsupported(path))
    assert found.note == "Not compared: ONNX Runtime does not have the custom operator made.up.Frobnicate"
    assert [case.name for case in found.cases] == ["min", "opt", "max"]
    assert passing(found.cases[0], {"finite": X, "NaN": X * np.nan}, "fp32") == ["finite"]


@pytest.mark.parametrize("precision", [name for name in TOLERANCES if name != "fp4"])
@pytest.mark.parametrize(("classes", "scale"), [(2, 1e-3), (10, 1.0), (1000, 100.0)])
def test_no_planted_fault_passes(path, precision, classes, scale):
    net = Network()
    net.MatMul("x", net.random(64, classes, scale=scale), out="y")
    case = reference(rows(net, path, classes), {"x": X}).cases[0]
    right = case.expected["y"].astype(ml_dtypes.bfloat16).astype(np.float32)
    assert passing(case, {"right": right} | planted_faults(right), precision) == ["right"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_ill_conditioned_rows_may_be_off_and_no_others(path, precision):
    x = np.random.default_rng(1).standard_normal((1, 1000, 64), dtype=np.float32)
    x[0, :3] += 1 - x[0, :3].mean(axis=1, keepdims=True)
    case = reference(ill_conditioned(path), {"x": x}).cases[0]
    rounded = evaluate(path, {"x": x.astype(np.float16).astype(np.float32)})
    assert passing(replace(case, sensitivity={}), {"rounded": rounded}, precision) == []
    assert passing(case, {"rounded": rounded} | planted_faults(rounded), precision) == ["rounded"]
    assert compare_case(case, {"y": rounded}, precision, rtol=0.02).failure


def test_an_engine_that_loses_quiet_sound_fails_and_one_with_tf32_passes(path):
    cases = reference(log_mel(path)).cases
    floored = [
        c.name
        for c in cases
        if passing(c, {"y": np.maximum(evaluate(path, c.inputs), np.log(6e-8))}, "fp16") == []
    ]
    assert "very quiet" in floored and "opt" not in floored
    for case in cases:
        mantissa, exponent = np.frexp(case.inputs["x"])
        rounded = np.ldexp(mantissa.astype(np.float16).astype(np.float32), exponent)
        assert passing(case, {"y": evaluate(path, {"x": rounded})}, "fp32")


def test_a_given_tolerance_is_not_held_against_louder_inputs(path):
    cases = {case.name: case for case in reference(doubling(path)).cases}
    for name, passes in (("opt", False), ("loud", True)):
        off = {"y": cases[name].expected["y"] * 1.001}
        assert (compare_case(cases[name], off, "fp16", atol=1e-4).failure is None) == passes


def test_scores_beside_their_top_k_keep_their_places(path):
    net = Network()
    scores = net.Softmax(net.MatMul("x", net.random(64, 10, scale=0.125)), out="y")
    net.TopK(scores, ints(3), out=["unused", "top"])
    outputs = {"y": (FLOAT, ["batch", 10]), "top": (INT64, ["batch", 3])}
    case = reference(net.save(path, {"x": (FLOAT, ["batch", 64])}, outputs), {"x": X}).cases[0]
    assert not compare_case(case, case.expected, "fp16").failure
    for axis in (0, 1):
        assert compare_case(case, case.expected | {"y": np.flip(case.expected["y"], axis)}, "fp16").failure


def test_a_damaged_reference(tmp_path):
    (file := tmp_path / "reference.npz").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(IntegrityError, match="not a reference"):
        read_reference(file)


def test_samples_that_the_graph_cannot_take_are_left_out(path):
    net = Network()
    net.Gather(net.random(3), "x", out="y")
    found = reference(net.save(path, {"x": (INT64, [1])}, {"y": (FLOAT, [1])}), {"x": np.array([7])})
    assert found.inputs == "synthetic" and found.cases[0].expected
    assert found.note.startswith("Not compared on samples: on the CPU, indices element out of data bounds")


def test_made_up_inputs_on_which_a_graph_is_chaotic_are_compared_at_a_smaller_scale(path):
    """As with T5's decoder, whose attention is so sharp on hidden states of size 1 that rounding tips it."""
    net = Network()
    net.Sin(net.Mul("x", 40.0), out="y")
    cases = {case.name: case for case in reference(rows(net, path)).cases}
    assert np.array_equal(cases["loud opt"].inputs["x"], 4 * cases["opt"].inputs["x"])
    for name, caught in (("opt", ["zeros", "swapped", "row", "NaN", "scale"]), ("loud opt", ["NaN"])):
        rounded = np.sin(40 * cases[name].inputs["x"].astype(np.float16)).astype(np.float32)
        faults = planted_faults(rounded)
        assert set(passing(cases[name], faults | {"right": rounded}, "fp16")) == {*faults, "right"} - {
            *caught
        }
    # The user's own scale is no guess.
    assert "loud opt" not in [case.name for case in reference(path, {"x": X}).cases]
