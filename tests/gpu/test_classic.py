"""Classic TensorRT from a job file to an answer, on this machine's GPU. `make test-classic` runs these."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import farm
from farm.system.cuda import visible_gpus
from farm.system.tensorrt_version import import_runtime
from tests.support import graphs
from tests.support.gpu_engines import IS_RTX
from tests.support.jobs import entries, model, write_jobs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(IS_RTX, reason="needs FARM_TEST_RUNTIME=tensorrt")]


def build(graph, flag=None, **keys):
    target = {"runtime": "tensorrt"} | ({flag: True} if flag else {})
    write_jobs({"m": model(graph, **keys)}, {"local": target})
    try:
        (report,) = farm.build(require_check="compared").builds
    except farm.BadInput as error:
        if f"cannot have {flag}" not in str(error):
            raise
        pytest.skip(str(error))
    assert report.error is None
    return entries()[0]


@pytest.mark.parametrize("flag", [None, "forward_compatible", "same_cc_compatible", "ampere_plus"])
def test_an_engine_is_built_checked_and_loaded(flag):
    if flag and "renamed" in import_runtime("tensorrt").__file__:
        pytest.skip("TensorRT-RTX has no such mode")
    graph = graphs.matmul(Path("m.onnx"))
    entry = build(graph, flag, precision="fp16")
    assert entry.built_for.multiprocessors == visible_gpus()[0].multiprocessors > 0
    assert entry.checks[0].latency_ms.median > 0
    engine = farm.load("m", allow_host_code=flag == "forward_compatible")
    x = np.random.default_rng(0).random(entry.profiles[0]["x"].opt, np.float32)
    (expected,) = onnxruntime.InferenceSession(graph).run(None, {"x": x})
    for _ in range(5):
        np.testing.assert_allclose(engine(x=x)["y"], expected, atol=0.02 * abs(expected).max())


def test_an_entry_marks_the_shape_outputs_that_its_engine_has():
    nodes = [graphs.node("Shape", ["x"], ["size"]), graphs.node("Relu", ["x"], ["y"])]
    x, y = (graphs.tensor(name, graphs.FLOAT, ["n", 3]) for name in "xy")
    entry = build(graphs.save(Path("m.onnx"), nodes, [x], [graphs.tensor("size", graphs.INT64, [2]), y]))
    engine = farm.load("m")
    loaded = engine._loaded[0].engine
    marked = {tensor.name: tensor.shape_tensor for tensor in entry.outputs}
    assert marked == {name: loaded.is_shape_inference_io(name) for name in ("size", "y")}
