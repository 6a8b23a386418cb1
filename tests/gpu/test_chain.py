"""The whole chain on a real GPU, with whichever TensorRT is installed: submit, check, pull, load, run."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import farm
from tests.graph.accuracy.support import evaluate, log_mel, special_token, verdict
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.networks import bert_like, overflowing, resnet_like
from tests.support.quantisation import perceptron, rows

pytestmark = pytest.mark.gpu
PRECISIONS = ["fp32", "fp16", "bf16"]


@pytest.fixture(params=["tensorrt-rtx", "tensorrt"])
def here(request):
    """The target for this machine."""
    if find_spec(request.param.replace("-", "_")) is None:
        pytest.skip(f"needs {request.param}")
    return {"runtime": request.param} | ({"allow_unsupported_gpu": True} if "rtx" in request.param else {})


def test_from_submit_to_right_answers(here):
    import onnxruntime

    bert = bert_like(Path("bert.onnx"), layers=6, hidden=384, heads=12, vocab=30522)
    models = {
        "bert": {"onnx": str(bert), "dims": {"batch": [1, 8, 32], "sequence": [1, 128, 256]}},
        "resnet": {"onnx": str(resnet_like(Path("resnet.onnx"))), "dims": {"batch": [1, 8, 32]}},
        "int64": model(graphs.int64(Path("int64.onnx"))),
        "truncated": model("int64.onnx", truncate_long_and_double=True),
    }
    device = farm.device()
    target = here | {"gpu": device.gpu, "cc": device.cc}
    write_jobs({name: keys | {"precision": PRECISIONS} for name, keys in models.items()}, {"gpu": target})
    result = farm_cli("submit", "--require-check", "compared", "--json", process=True).json
    assert statuses(result) == ["built"] * 12
    chance, ids = np.random.default_rng(1), {"ids": np.array([9, 0, 3])}
    tokens = chance.integers(0, 30522, (3, 50))
    feeds = {
        "bert": {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens},
        "resnet": {"images": chance.standard_normal((5, 3, 64, 64), np.float32)},
        "int64": ids,
        "truncated": ids,
    }
    for entry in entries():
        session = onnxruntime.InferenceSession(entry.source.address)
        names = [output.name for output in session.get_outputs()]
        expected = dict(zip(names, session.run(None, feeds[entry.model]), strict=True))
        with farm.load(entry.model, precision=entry.precision, require_check="compared") as engine:
            found = engine(**feeds[entry.model])
            assert engine.used_kernel_cache == (here["runtime"] == "tensorrt-rtx")
        assert {name: array.dtype for name, array in found.items()} == {
            n: a.dtype for n, a in expected.items()
        }
        assert verdict(found, expected, entry.precision).failure is None
        (check,) = entry.checks
        assert (check.gpu, entry.built_for.gpu, entry.unchecked) == (device.gpu, device.gpu, ())
        assert 0 < check.latency_ms.median <= check.latency_ms.p99
        worst = max(error.max_rel for error in check.errors.values())
        print(
            f"| {entry.model} | {entry.precision} | {entry.size / 2**20:.2f} | {worst:.1e} | "
            f"{check.latency_ms.median:.3f} | {check.latency_ms.p99:.3f} | "
            f"{check.device_memory / 2**20:.0f} |"
        )


def test_an_overflow_in_fp16_is_caught_and_remembered(here):
    unmeasured = model(overflowing(Path("m.onnx")), precision=["fp16", "fp32"], analyze=False)
    write_jobs({"m": unmeasured}, {"local": here})
    assert statuses(farm.build()) == ["failed", "built"]
    assert statuses(farm.build()) == ["failed", "cached"]
    assert entries() == []


@pytest.mark.parametrize("name", ["special_token", "log_mel"])
def test_an_edge_that_breaks_fp16_fails_the_check_unless_the_analysis_keeps_its_nodes(here, name):
    path = Path("m.onnx")
    if name == "special_token":
        special_token(path, 1)
        real, dims = {"ids": np.array([[410, 77, 3021, 9, 1, 0, 0, 0]])}, {"batch": [1, 1, 2]}
    else:
        log_mel(path)
        real, dims = {"x": np.random.default_rng(3).standard_normal((1, 1, 512), np.float32) * 2e-5}, {}
    keys = {"onnx": str(path), "precision": "fp16", "dims": dims}
    write_jobs({"measured": keys, "unmeasured": keys | {"analyze": False}}, {"local": here})
    assert statuses(farm.build(require_check="compared")) == ["built", "failed"]
    with farm.load("measured") as engine:
        assert engine.entry.analysis.kept_fp32 and engine.entry.checks[0].inputs == "synthetic"
        assert verdict(engine(**real), {"y": evaluate(path, real)}, "fp16").failure is None


def test_an_evaluation_and_samples_of_many_batches(here):
    np.savez("val.npz", x=rows(50))
    keys = {
        "evaluate": {"data": "../val.npz", "top1": 0.9, "cosine": 0.999},
        "verify": {"inputs": "../val.npz"},
    }
    write_jobs({"m": model(perceptron(Path("m.onnx")), precision="fp16", **keys)}, {"local": here})
    assert farm.build(require_check="compared").ok
    scores = farm.ls().engines[0].scores[farm.device().gpu]
    assert [(score.measure, score.samples) for score in scores] == [("top1", 50), ("cosine", 50)]


def test_load_builds_what_is_missing_and_verify_checks_an_import(here):
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")))}, {"local": here})
    with farm.load("m", build_if_missing=True) as engine:
        assert engine(x=np.ones((2, 64), np.float32))["y"].shape == (2, 64)
    (entry,) = entries()
    assert entry.target.endswith(entry.built_for.version)
    Path("device.json").write_text(farm_cli("device", "--json").out)
    file = farm.pull("m").pulled[0].path
    options = [
        "--model",
        "adopted",
        "--precision",
        "fp32",
        "--device",
        "device.json",
        "--runtime",
        here["runtime"],
    ]
    farm_cli("import", file, *options, "--onnx", "m.onnx")
    assert list(farm.verify("adopted", recheck=True).engines[0].checked.values()) == ["compared"]
