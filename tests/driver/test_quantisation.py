"""Quantising as part of a submit. ONNX Runtime and TensorRT-RTX are real; a GPU is a stand-in."""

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
    assert (found.layers, found.unquantised, found.calibrated_on, found.judged_on) == (layers, (), 32, 8)
    error = error_of(report.path, "m.onnx", rows(8, shape, seed=9))
    assert 0.002 < error < 0.08 and found.rms["y"] == pytest.approx(error, rel=0.4)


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
    assert 'With all layers quantised (3): "y" is off by' in build.error and "% in RMS" in build.error


def test_held_out_samples_play_no_part_in_the_ranges():
    x = rows(5)
    x[2] *= 50
    np.savez("c.npz", x=x)
    job(perceptron(Path("m.onnx")), calibration="../c.npz")
    assert "int8 is too coarse for the held-out samples" in analysed().error


def test_the_samples_of_verify_are_judged_too():
    np.savez("loud.npz", x=rows(2) * 50)
    job(perceptron(Path("m.onnx")), calibration=data("c.npz"), verify={"inputs": "../loud.npz"})
    assert "too coarse" in analysed().error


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
    assert (found.calibrated_on, found.judged_on) == (24, 6)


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
