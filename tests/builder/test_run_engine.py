"""The builder process's run of an engine."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from farm.builder.child import gpu
from farm.builder.child.run_engine import run_engine
from farm.errors import EngineFault
from farm.runtime.engine import Engine
from farm.system.cuda import load_driver
from tests.support import graphs
from tests.support.gpu_engines import (
    IS_RTX,
    adder,
    adder_profile,
    bert_profile,
    build_engine,
    data_dependent,
    run_request,
)
from tests.support.networks import bert_like


def read(output):
    return np.fromfile(output["path"], output["dtype"]).reshape(output["shape"])


def test_it_imports_only_what_any_toolchain_has():
    code = "import sys, farm.builder.child.run_engine; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert not {"pydantic", "cuda.bindings", "ml_dtypes", "polygraphy", "farm.runtime"} & set(
        done.stdout.split()
    )


def test_it_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "load_driver", lambda: None)
    with pytest.raises(RuntimeError, match="No NVIDIA GPU"):
        run_engine(run_request("model.engine"))


@pytest.mark.gpu
def test_outputs_figures_and_a_kernel_cache_that_the_runtime_accepts(tmp_path):
    graph = bert_like(tmp_path / "g.onnx", layers=1)
    engine = build_engine(graph, bert_profile())
    ids = [np.random.default_rng(0).integers(0, 1000, shape) for shape in [(1, 1), (2, 16), (8, 64)]]
    feeds = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": x % 2} for x in ids]
    result = json.loads(
        json.dumps(run_engine(run_request(engine, *feeds, timed_case=1, kernel_cache="kernels")))
    )
    for feed, case in zip(feeds, result["cases"], strict=True):
        expected = onnxruntime.InferenceSession(graph).run(None, feed)[0]
        np.testing.assert_allclose(read(case["hidden"]), expected, atol=0.03)
    assert 0 < result["latency_ms"]["median"] <= result["latency_ms"]["p99"]
    assert result["device_memory"] > graph.stat().st_size / 2
    assert result["kernel_cache"] == Engine(engine, kernel_cache="kernels").used_kernel_cache == IS_RTX


@pytest.mark.gpu
def test_profiles_empty_tensors_and_bfloat16(tmp_path):
    graph = adder(tmp_path / "g.onnx", TensorProto.BFLOAT16)
    engine = build_engine(graph, adder_profile(0, 2, 4), adder_profile(16, 32, 64))
    arrays = [np.ones((n, 3), "bfloat16") for n in (2, 32, 0)]
    result = run_engine(run_request(engine, *({"a": x, "b:0": x} for x in arrays), profiles=[0, 1, 0]))
    for x, case in zip(arrays, result["cases"], strict=True):
        np.testing.assert_array_equal(read(case["sum"]), x + x, strict=True)
    assert result["kernel_cache"] is False


@pytest.mark.gpu
def test_shape_tensors_and_scalars(tmp_path):
    engine = build_engine(graphs.shape_tensor(tmp_path / "a.onnx"), {"size": [[1, 1], [4, 4], [8, 8]]})
    feeds = [{"x": np.full((1, 1), 7, np.float32), "size": np.array(size)} for size in ([2, 3], [8, 8])]
    for feed, case in zip(feeds, run_engine(run_request(engine, *feeds))["cases"], strict=True):
        np.testing.assert_array_equal(read(case["y"]), np.full(feed["size"], 7))
    engine = build_engine(graphs.scalar(tmp_path / "b.onnx"))
    result = run_engine(run_request(engine, {"x": np.ones((2, 4), np.float32), "k": np.array(3, np.float32)}))
    np.testing.assert_array_equal(read(result["cases"][0]["y"]), np.full((2, 4), 3))


@pytest.mark.gpu
def test_outputs_whose_shape_depends_on_the_data(tmp_path):
    engine = build_engine(data_dependent(tmp_path / "g.onnx"))
    result = run_engine(
        run_request(engine, *({"x": np.eye(256, dtype=np.float32)[n, :, None]} for n in (3, 0, 99)))
    )
    assert [read(case["y"]).tolist() for case in result["cases"]] == [[1] * 3, [], [1] * 99]


@pytest.mark.gpu
def test_failures_have_tensorrts_words_and_leave_nothing_behind(tmp_path, monkeypatch):
    calls, driver = Counter(), load_driver()

    class Counting:
        def __getattr__(self, name):
            return lambda *arguments: calls.update([name]) or getattr(driver, name)(*arguments)

    monkeypatch.setattr(gpu, "load_driver", Counting)
    engine = build_engine(adder(tmp_path / "g.onnx"), adder_profile())
    fits, too_large = ({name: np.ones((n, 3), np.float32) for name in ("a", "b:0")} for n in (4, 65))
    with pytest.raises(EngineFault, match=r'cannot take \[65, 3\] for input "a": .*setInputShape'):
        run_engine(run_request(engine, fits, too_large))
    with pytest.raises(RuntimeError, match="takes 48 bytes, not 96"):
        run_engine(run_request(engine, fits | {"a": np.ones((4, 3))}))
    Path("cut.engine").write_bytes(engine.read_bytes()[:200])
    with pytest.raises(EngineFault, match=r"cannot load the engine: .*Error"):
        run_engine(run_request("cut.engine", fits))
    assert read(run_engine(run_request(engine, fits))["cases"][0]["sum"]).sum() == 24
    assert calls["cuMemAlloc_v2"] == calls["cuMemFree_v2"] > 0
    assert calls["cuCtxPushCurrent_v2"] == calls["cuCtxPopCurrent_v2"] == calls["cuStreamDestroy_v2"] > 0


@pytest.mark.gpu
def test_an_engine_whose_capture_is_declined_is_timed_without_a_graph(tmp_path, monkeypatch):
    attempts, capture = [], gpu.CudaDevice.capture

    def declined(device, enqueue):
        def fail():
            enqueue()
            attempts.append(enqueue)
            raise EngineFault("TensorRT cannot run the engine")

        return capture(device, fail)

    monkeypatch.setattr(gpu.CudaDevice, "capture", declined)
    engine = build_engine(adder(tmp_path / "g.onnx"), adder_profile())
    result = run_engine(run_request(engine, dict.fromkeys(("a", "b:0"), np.ones((4, 3), np.float32))))
    assert attempts and result["latency_ms"]["median"] > 0
