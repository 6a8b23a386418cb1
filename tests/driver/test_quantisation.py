"""Quantising as part of a submit. ONNX Runtime and TensorRT-RTX are real; a GPU is a stand-in."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import farm
from farm.errors import BadInput
from farm.store import layout
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.networks import FLOAT, INT64, Network, ints
from tests.support.quantisation import convolutions, data, layer_types, perceptron, rms_share, rows
from tests.support.toolchains import set_all, standin_machine

ADA = {"ada": {"runtime": "tensorrt-rtx", "cc": 8.9}}
STORE = Path(".farm/store")
TYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


def job(graph, targets=ADA, **keys):
    write_jobs({"m": model(graph, **{"precision": "int8"} | keys)}, targets)


def analysed(**options):
    (report,) = farm.analyze(out="out", **options).analyses
    return report


def error_of(path, original, x):
    """By ONNX's own evaluator, which has no part in the analysis."""
    actual, expected = (ReferenceEvaluator(str(each)).run(None, {"x": x})[0] for each in (path, original))
    return rms_share(actual, expected)


def test_real_builds_are_smaller_and_cached_and_leave_the_fp16_key_alone():
    graph = perceptron(Path("m.onnx"), width=1024)
    job(graph, precision="fp16")
    (plain,) = farm.plan().builds
    job(graph, precision=["int8", "fp8", "fp16"], calibration=data("c.npz", shape=(1024,)))
    plan, result = farm.plan(), farm.build()
    int8, fp8, fp16 = result.builds
    assert statuses(result) == ["built"] * 3 and fp16.key == plain.key
    assert [build.key for build in plan.builds] == [build.key for build in result.builds]
    assert max(int8.size, fp8.size) < 0.7 * fp16.size
    assert statuses(farm.build(channel="other")) == ["cached"] * 3
    data("c.npz", shape=(1024,), seed=1)
    assert statuses(farm.plan()) == ["to-build", "to-build", "cached"]


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize(("make", "shape", "layers"), [(perceptron, (64,), 3), (convolutions, (32, 8, 8), 2)])
def test_every_layer_is_quantised_with_fp16_around_it(precision, make, shape, layers):
    job(make(Path("m.onnx")), precision=precision, calibration=data("c.npz", shape=shape))
    report = analysed()
    onnx.checker.check_model(report.path, full_check=True)
    assert list(layer_types(report.path).values()) == [("float16", *[TYPES[precision]] * 2)] * layers
    found = report.analysis.quantisation
    assert (found.layers, found.unquantised, found.calibrated_on, found.judged_on) == (layers, (), 32, 40)
    assert 0.002 < error_of(report.path, "m.onnx", rows(8, shape, seed=9)) < 0.08
    assert found.rms["y"] == pytest.approx(error_of(report.path, "m.onnx", rows(40, shape)), rel=0.1)


@pytest.mark.parametrize(("precision", "left"), [("fp8", ("grouped", "wide")), ("int8", ())])
def test_convolutions_without_a_fast_kernel_are_left_out(precision, left):
    nodes = [
        graphs.node("Conv", ["x", "a"], ["h1"], name="grouped", group=2),
        graphs.node("Conv", ["h1", "b"], ["h2"], name="wide", pads=[3] * 4),
        graphs.node("Conv", ["h2", "c"], ["y"], name="plain", pads=[2] * 4),
    ]
    weights = {"a": rows(16, (8, 1, 1)), "b": rows(16, (16, 7, 7)) / 28, "c": rows(16, (16, 5, 5)) / 20}
    x, y = (graphs.tensor(name, FLOAT, ["n", 16, 8, 8]) for name in "xy")
    graph = graphs.save(Path("m.onnx"), nodes, [x], [y], weights)
    job(graph, precision=precision, calibration=data("c.npz", shape=(16, 8, 8)))
    report = analysed()
    assert report.analysis.quantisation.unquantised == left
    assert tuple(name for name, types in layer_types(report.path).items() if len(types) == 1) == left


@pytest.mark.parametrize(("version", "stored"), [("8.6", "float32"), ("10.16", "int8")])
def test_only_tensorrt_8_gets_its_weights_as_floats(version, stored):
    targets = {"t": {"runtime": "tensorrt", "gpu": "L4", "version": version}}
    job(perceptron(Path("m.onnx")), targets, calibration=data("c.npz"))
    path = analysed().path
    weights = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert [each.dtype.name for each in weights if each.ndim == 2] == [stored] * 3
    assert {types[1:] for types in layer_types(path).values()} == {("int8", "int8")}
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 19), "evaluated.onnx")
    assert 0.002 < error_of("evaluated.onnx", "m.onnx", rows(8, seed=9)) < 0.08


def test_the_most_harmful_layer_is_left_out_and_any_machine_makes_the_same_graph():
    job(perceptron(Path("m.onnx"), outlier=300), calibration=data("c.npz"))
    assert "Left unquantised: second\n" in farm_cli("analyze", "--out", "first").out
    shutil.rmtree("cache")
    events = []
    path = analysed(progress=events.append).path
    assert not [event for event in events if event.activity == "analyze"]
    assert hash_file(path) == hash_file(Path("first/m/int8/model.onnx"))
    quantised = ("float16", "int8", "int8")
    assert layer_types(path) == {"first": quantised, "second": ("float16",), "third": quantised}
    assert error_of(path, "m.onnx", rows(8, seed=9)) < 0.05


def test_a_tolerance_that_no_layer_meets_fails_with_the_figures_before_any_build():
    job(perceptron(Path("m.onnx")), calibration=data("c.npz"), verify={"rtol": 0.002})
    (build,) = farm.build().builds
    assert build.status == "failed" and build.log is None and entries() == []
    assert (
        'With all layers quantised (3): on 40 samples, "y" is off by' in build.error
        and "% in RMS" in build.error
    )


def test_held_out_samples_play_no_part_in_the_ranges():
    x = rows(5)
    x[2] *= 50
    np.savez("c.npz", x=x)
    job(perceptron(Path("m.onnx")), calibration="../c.npz")
    assert "int8 is too coarse for the calibration data" in analysed().error


@pytest.mark.parametrize("scale", [50, 1 / 255])
def test_the_samples_of_verify_are_judged_on_their_own_scale(scale):
    np.savez("other.npz", x=rows(2, (32, 8, 8)) * scale)
    net = Network()
    net.Conv("x", net.random(4, 32, 3, 3), out="y")
    graph = net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 32, 8, 8])}, {"y": (FLOAT, None)})
    job(graph, calibration=data("c.npz", shape=(32, 8, 8)), verify={"inputs": "../other.npz"})
    assert "too coarse for the samples of verify" in analysed().error


def outputs_of(path, x):
    return ReferenceEvaluator(str(path)).run(None, {"x": x})[0]


def with_outlier(net, name, width):
    """A layer whose input has a large value that it ignores, so that int8 leaves the others few levels."""
    weight = net.random(64, width, scale=0.125)
    weight[0] = 0
    return net.MatMul(net.Add("x", np.float32([60] + [0] * 63)), weight, name=name)


def test_scores_are_not_lost_beside_boxes():
    net = Network()
    boxes = net.Add(net.MatMul("x", net.random(64, 4), name="boxes"), 300.0)
    net.Concat(boxes, net.Sigmoid(net.Mul(with_outlier(net, "scores", 4), 4.0)), axis=1, out="y")
    job(net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, None)}), calibration=data("c.npz"))
    assert analysed().analysis.quantisation.unquantised == ("scores",)


def test_top_classes_are_kept_under_a_large_offset():
    net = Network()
    logits = net.Add(with_outlier(net, "coarse", 10), net.MatMul("x", net.random(64, 10, scale=0.01)))
    net.Add(logits, 20.0, out="y")
    graph = net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, None)})
    job(graph, calibration=data("c.npz", count=300))
    report, x = analysed(), rows(500, seed=9)
    assert report.analysis.quantisation.unquantised == ("coarse",)
    assert (outputs_of(report.path, x).argmax(1) == outputs_of(graph, x).argmax(1)).mean() > 0.97


@pytest.mark.parametrize("head", ["logits", "one logit", "class number", "top 3", "found", "channels first"])
def test_only_the_layer_that_changes_decisions_is_left_out(head):
    net = Network()
    hidden = net.Add(net.Relu(net.MatMul("x", net.random(64, 64, scale=0.18))), np.float32([70] + [0] * 63))
    weight = net.random(64, {"one logit": 1, "found": 200, "channels first": 200}.get(head, 10), scale=0.18)
    weight[0] = 0
    if head == "one logit":
        weight[1:] -= weight[1:].mean()
    logits, outputs = net.MatMul(hidden, weight, name="coarse"), {"y": (FLOAT, None)}
    if head == "class number":
        net.Cast(net.ArgMax(logits, axis=1), to=FLOAT, out="y")
    elif head == "top 3":
        net.TopK(logits, ints(3), out=["y", "classes"])
        outputs["classes"] = (INT64, None)
    elif head in ("found", "channels first"):
        scores = net.Sigmoid(net.Sub(net.Mul(logits, 4.0), 6.0))
        table = net.Concat(np.float32([np.arange(200) * 3.1]), scores, axis=0)
        kept = net.Squeeze(net.NonZero(net.Greater(net.Squeeze(scores), 0.25)), ints(0))
        net.Identity(net.Gather(net.Transpose(table), kept) if head == "found" else table, out="y")
    else:
        net.Identity(logits, out="y")
    graph = net.save(Path("m.onnx"), {"x": (FLOAT, [1, 64])}, outputs)
    write_jobs({"m": {"onnx": str(graph), "precision": "int8", "calibration": data("c.npz", 200)}}, ADA)
    report = analysed()
    assert not report.error and report.analysis.quantisation.unquantised == ("coarse",)


def test_ranked_rows_that_change_places_are_no_error():
    net = Network()
    table = net.Reshape(net.MatMul("x", net.random(64, 1200, scale=0.125)), ints(-1, 200, 6))
    table = net.Mul(net.Sigmoid(table), np.float32([640, 640, 640, 640, 1, 640]))
    net.nodes.append(graphs.node("TopK", [net.Gather(table, ints(4), axis=2), "k"], ["top", "order"], axis=1))
    net.nodes.insert(0, graphs.node("Constant", [], ["k"], value_ints=[50]))
    net.GatherElements(table, net.Tile("order", ints(1, 1, 6)), axis=1, out="y")
    job(net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, None)}), calibration=data("c.npz"))
    report = analysed()
    assert report.analysis.quantisation.layers == 1 and error_of(report.path, "m.onnx", rows(8)) > 0.15


@pytest.mark.parametrize("least", [1, 10])
def test_the_points_of_a_cloud_are_one_sample(least):
    net = Network()
    pooled = net.ReduceSum(net.Relu(net.MatMul("x", net.random(64, 32))), ints(0))
    net.MatMul(pooled, net.random(32, 10), out="y")
    graph = net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, [1, 10])})
    for seed in range(10):
        data(f"clouds/{seed}.npz", count=50 + seed, seed=seed)
    job(graph, calibration="../clouds", dims={"n": [least, 50, 100]})
    report = analysed()
    assert report.analysis.judged_on == 10 and error_of(report.path, graph, rows(55, seed=99)) < 0.05


def test_all_of_a_folder_is_read_or_named():
    data("data/a.npz", count=10), data("elsewhere/b.npz", count=10, seed=1)
    Path("data/linked").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../data")
    np.save("data/c.npy", rows(4))
    job(perceptron(Path("m.onnx")), calibration="../data")
    shown = farm_cli("analyze")
    assert "only .npz files are read, and not c.npy" in shown.err and "20 to judge" in shown.out
    assert "at most on 20 real inputs" in shown.err


def test_a_sample_that_the_graph_cannot_take_is_named():
    net = Network()
    net.MatMul(net.Sqrt("x"), net.random(64, 8), out="y")
    x = np.abs(rows(64))
    x[41] *= -1
    data("data/a.npz"), np.savez("data/a.npz", x=x)
    job(net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, None)}), calibration="../data")
    assert re.search(
        r'data/a.npz, rows 40 to 4\d: the graph gives NaN in "y", first for row 41', analysed().error
    )


def test_keep_fp32_and_float_precision_choose_the_types():
    job(perceptron(Path("m.onnx")), calibration=data("c.npz"), keep_fp32=["first"])
    assert layer_types(analysed().path)["first"] == ("float32",)
    job("m.onnx", calibration=data("c.npz"), float_precision="fp32")
    assert set(layer_types(analysed().path).values()) == {("float32", "int8", "int8")}


def test_a_folder_is_keyed_by_its_content():
    for seed in range(3):
        data(f"data/{seed}/part.npz", count=10, seed=seed)
    job(perceptron(Path("m.onnx")), calibration="../data")
    (before,) = farm.plan().builds
    Path("data/0").rename("data/9")
    shutil.copy("data/1/part.npz", "data/COPY.NPZ")
    Path("data/._part.npz").write_text("left by an archiver")
    assert farm.plan().builds[0].key == before.key
    found = analysed().analysis.quantisation
    assert (found.calibrated_on, found.judged_on) == (24, 30)


def test_calibration_data_is_private_and_lasts_as_long_as_its_engine():
    job(perceptron(Path("m.onnx")), calibration=data("c.npz"))
    digest = hash_file(Path("c.npz"))
    private = STORE / layout.blob_key(digest, private=True)
    assert farm.build().ok
    farm_cli("gc", "--keep", "1", "--grace", "0s", "--yes")
    farm_cli("fsck")
    assert list(STORE.rglob(digest)) == [private]
    farm_cli("mirror", str(STORE), "copy")
    farm_cli("fsck", "--store", "copy")
    assert not list(Path("copy").rglob(digest)) and list(Path("copy").rglob(entries()[0].ranges.sha256))
    job("m.onnx", calibration=data("c.npz", seed=1))
    assert farm.build().ok
    farm_cli("gc", "--keep", "1", "--grace", "0s", "--yes")
    assert not private.exists()


def test_a_check_compares_with_the_quantised_graph_which_clips_its_loud_inputs(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))
    l4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}
    job(perceptron(Path("m.onnx")), l4, precision=["int8", "fp16"], calibration=data("c.npz"))
    assert [build.checked for build in farm.build().builds] == [{"8.9": "compared"}] * 2
    shutil.rmtree(STORE / layout.PRIVATE)
    assert farm.verify(recheck=True).ok


def test_a_quantised_graph_can_have_the_rest_in_fp16():
    job(perceptron(Path("m.onnx")), calibration=data("c.npz"), float_precision="fp32")
    shutil.copy(analysed().path, "q.onnx")
    job("q.onnx")
    assert hash_file(analysed().path) == hash_file(Path("q.onnx"))
    job("q.onnx", float_precision="fp16")
    report = analysed()
    assert set(layer_types(report.path).values()) == {("float16", "int8", "int8")}
    assert report.analysis.errors and error_of(report.path, "m.onnx", rows(8, seed=9)) < 0.05
    (build,) = farm.plan().builds
    job("q.onnx", precision=["int8", "fp16"])
    assert [(each.key, each.status) for each in farm.build().builds] == [(build.key, "built")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"(?s)not quantised to int8.*calibration: FILE.npz"),
        ({"calibration": "../c.npz", "analyze": False}, "calibration with analyze: false"),
        ({"calibration": "../c.npz", "float_precision": "bf16"}, "use fp16 or fp32"),
        ({"calibration": "../gone.npz"}, "gone.npz cannot be read"),
        ({"calibration": "."}, "has no .npz file"),
        ({"calibration": "../one.npz"}, "holds one sample"),
        ({"calibration": "../narrow.npz"}, r'model "m".*narrow.npz: "x" has shape \[40, 8\]'),
    ],
)
def test_refusals_come_before_the_store_is_touched(keys, message):
    data("c.npz"), data("one.npz", count=1), data("narrow.npz", shape=(8,))
    job(perceptron(Path("m.onnx")), **keys)
    with pytest.raises(BadInput, match=message):
        farm.build()
    assert not STORE.exists()


def test_a_graph_without_layers_is_not_passed_off_as_int8():
    job(graphs.relu(Path("m.onnx")), calibration=data("c.npz", shape=(4,)))
    assert "has no layer for int8" in analysed().error
