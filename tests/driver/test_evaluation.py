"""The user's own measure, from the job file to the gates. ONNX Runtime is real; a GPU is a stand-in."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import farm
from farm.errors import BadInput
from farm.store import layout
from farm.util.hashing import hash_file
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.networks import FLOAT, Network
from tests.support.quantisation import data, perceptron, rows
from tests.support.toolchains import set_all, standin_machine

ADA = {"ada": {"runtime": "tensorrt-rtx", "cc": 8.9}}
L4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}
STORE = Path(".farm/store")
CLOSE = """
import numpy as np

def close(outputs, reference):
    return np.abs(outputs["y"] - reference["y"]).max(axis=1) < {}
"""


def job(graph="m.onnx", targets=ADA, precision="fp16", calibration=None, **evaluate):
    evaluate = {"data": "../val"} | evaluate
    write_jobs({"m": model(graph, precision=precision, calibration=calibration, evaluate=evaluate)}, targets)


def analysed():
    (report,) = farm.analyze(out="out").analyses
    return report


@pytest.fixture(autouse=True)
def _files():
    graph = perceptron(Path("m.onnx"), outlier=12)
    for seed in (1, 2):
        x = rows(101, seed=seed)
        label = ReferenceEvaluator(str(graph)).run(None, {"x": x})[0].argmax(1)
        data(f"val/{seed}.npz")
        np.savez(f"val/{seed}.npz", x=x, label=np.where(np.arange(101) % 2, label, -1))


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))


def test_the_limit_decides_how_many_layers_are_quantised():
    perceptron(Path("m.onnx"), outlier=100)
    layers = []
    for limit in (0.5, 0.999):
        job(precision="int8", calibration=data("c.npz"), cosine=limit)
        analysis = analysed().analysis
        (score,) = analysis.scores
        assert (score.measure, score.samples) == ("cosine", 202) and limit <= score.value < 1
        layers.append(analysis.quantisation.layers)
    assert layers == [3, 2]
    job(precision="int8", calibration=data("c.npz"), cosine=1)
    assert "too coarse for its evaluation: cosine 0.9999 on 202 samples is below" in analysed().error


def test_it_keeps_nodes_in_fp32_that_the_rule_would_not():
    net = Network()
    faint = net.MatMul("x", net.random(64, 64, scale=1e-4), name="faint")
    net.Add(net.MatMul("x", net.random(64, 64, scale=0.125), name="strong"), faint, out="y")
    net.save(Path("m.onnx"), {"x": (FLOAT, ["n", 64])}, {"y": (FLOAT, ["n", 64])})
    kept = []
    for bound in (0.1, 1e-4):
        Path("measure.py").write_text(CLOSE.format(bound))
        job(function="../measure.py:close")
        kept.append(analysed().analysis.kept_fp32)
    assert kept[0] == () and "strong" in kept[1] and "faint" not in kept[1]


def test_an_overflow_in_any_row_of_the_data_is_mended():
    x = rows(30)
    x[17] *= 1e5
    np.savez("val/3.npz", x=x)
    job(top1=0.5)
    assert "first" in analysed().analysis.kept_fp32


def test_an_engine_below_its_limit_fails_and_takes_no_other_with_it():
    write_jobs({"m": model("m.onnx", precision="bf16")}, ADA)
    farm.build()
    job(precision="bf16", cosine=1)
    (build,) = farm.build(channel="other").builds
    assert build.status == "failed" and "fails its evaluation: cosine" in build.error and len(entries()) == 1


def test_a_quantised_graph_is_measured_against_the_fp32_one():
    write_jobs({"m": model("m.onnx", precision="int8", calibration=data("c.npz"))}, ADA)
    shutil.copy(analysed().path, "q.onnx")
    job("q.onnx", precision="int8", cosine=0.9)
    with pytest.raises(BadInput, match="Give both"):
        farm.plan()
    graphs = {"int8": "../q.onnx", "fp32": "../m.onnx"}
    keys = {"precision": "int8", "dims": {"n": [1, 2, 4]}, "evaluate": {"data": "../val", "cosine": 0.9}}
    write_jobs({"m": {"onnx": graphs, **keys}}, ADA)
    assert 0.9 < analysed().analysis.scores[0].value < 0.9999


def test_scores_are_taken_again_on_a_gpu_shown_and_required(gpu):
    farm.policy("prod", require_evaluated=True)
    write_jobs({"m": model("m.onnx", precision="fp32")}, L4)
    farm.build()
    assert "--allow unevaluated" in farm_cli("promote", "latest", "prod", code=2).err
    job(targets=L4, precision="fp32", top1="99%", labels="label")
    assert statuses(farm.build()) == ["cached"]
    assert list(entries()[0].scores) == ["CPU", "NVIDIA L4"]
    farm_cli("report", "--out", "page.html")
    for shown in (
        farm_cli("ls").out,
        farm_cli("diff", "latest@1", "latest").out,
        Path("page.html").read_text(),
    ):
        assert shown.count("top1 1 on 202 samples") == 2
    farm.promote("latest", "prod")


def test_the_gpu_fails_an_engine_below_its_limit(gpu):
    Path("measure.py").write_text(CLOSE.format(1e-5))
    evaluate = {"data": "../val", "function": "../measure.py:close", "limit": 0.5}
    write_jobs({"m": model("m.onnx", precision="fp16", analyze=False, evaluate=evaluate)}, L4)
    (build,) = farm.build().builds
    assert "It fails its evaluation on NVIDIA L4: close 0 on 202 samples" in build.error and entries() == []


def test_verify_runs_a_stored_function_only_if_the_job_file_has_it_too(gpu, monkeypatch):
    Path("measure.py").write_text(CLOSE.format(1))
    job(targets=L4, function="../measure.py:close")
    with monkeypatch.context() as patch:
        patch.setattr("farm.driver.pools.Pools.gpu_nodes", lambda self: [])
        farm.build()
    Path("jobs").rename("elsewhere")
    assert "its function is not run" in farm_cli("verify").err and list(entries()[0].scores) == ["CPU"]
    assert farm.verify(jobs="elsewhere").ok and "NVIDIA L4" in entries()[0].scores


def test_the_data_is_private_and_lasts_as_long_as_an_engine_that_it_measured():
    job(top1=0.9)
    digest = hash_file(Path("val/1.npz"))
    assert farm.build().ok
    farm_cli("gc", "--keep", "1", "--grace", "0s", "--yes")
    farm_cli("fsck")
    assert list(STORE.rglob(digest)) == [STORE / layout.blob_key(digest, private=True)]
    farm_cli("mirror", STORE, "copy")
    assert not Path("copy", layout.PRIVATE).exists()
    Path("val/1.npz").unlink()
    assert farm.build().ok
    farm_cli("gc", "--keep", "1", "--grace", "0s", "--yes")
    assert not list(STORE.rglob(digest)) and len(list((STORE / layout.REFERENCES).iterdir())) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "names no measure"),
        ({"top1": 99}, "like 0.99 or 99%"),
        ({"top_1": 0.9}, 'Did you mean "top1"'),
        ({"cosine": 0.9, "labels": "label"}, "only top1 reads"),
        ({"top1": 0.9, "labels": "labels"}, 'no array "labels". Did you mean "label"'),
        ({"top1": 0.9, "output": "logits"}, 'no output "logits"'),
        ({"top1": 0.9, "data": "../gone"}, "gone cannot be read"),
        ({"function": "../measure.py"}, "not FILE.py:NAME"),
        ({"function": "../measure.py:clos"}, 'Did you mean "close"'),
    ],
)
def test_slips_are_refused_before_the_store_is_touched(keys, message):
    Path("measure.py").write_text(CLOSE.format(1))
    job(**keys)
    with pytest.raises(BadInput, match=message):
        farm.build()
    assert not STORE.exists()


def test_a_function_that_fails_names_its_batch():
    Path("measure.py").write_text("def broken(outputs, reference, data):\n    return data['depth']\n")
    job(function="../measure.py:broken")
    assert "the function fails for val/" in (error := analysed().error) and "KeyError('depth')" in error


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(outputs, reference, *, scale=1): raise SystemExit(3)", "SystemExit(3)"),
        ("def f(outputs, reference): pass", "gives None"),
        ("def f(outputs, reference): return 1\nraise SystemExit(2)", "cannot be loaded: SystemExit(2)"),
    ],
)
def test_a_function_that_exits_or_gives_nothing_is_an_error(code, message):
    Path("measure.py").write_text(code)
    job(function="../measure.py:f")
    assert message in analysed().error
