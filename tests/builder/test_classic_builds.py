"""Classic builds and loads over the stand-ins: the lean runtime, plugins, timings and other devices."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.builder.toolchain import CHILD, ask
from farm.errors import FarmError
from farm.store import layout
from farm.store.store import open_store
from farm.worker.timing_cache import SharedTimingCache
from tests.support import graphs
from tests.support.jobs import entries, model, standin_engine, statuses, write_jobs
from tests.support.plugins import compile_plugin
from tests.support.toolchains import interpreter, set_all, standin_machine, standin_python

L4 = {"runtime": "tensorrt", "gpu": "L4"}
LOAD = "import farm; print(farm.load('m', allow_host_code=True)(x=[[1., -2, 3, -4]])['y'].tolist())"


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))


def job(target=L4, **builder):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), builder=builder)}, {"l4": target})


def run(python, code):
    return subprocess.run([python, "-c", code], capture_output=True, text=True, check=False)


def test_a_missing_lean_runtime_is_known_before_any_build(tmp_path, monkeypatch):
    other = standin_python(tmp_path, STANDIN_LEAN="10.9.0.34")
    assert ask([other, CHILD, "describe", "tensorrt"])["lean"] is False
    monkeypatch.setenv("FARM_TOOLCHAINS", standin_python(tmp_path, parts=["classic"]))
    job(L4 | {"forward_compatible": True})
    (build,) = farm.build().builds
    assert build.status == "unschedulable" and "tensorrt-lean" in build.error and "(no lean" in build.error
    assert any('"tensorrt-lean==10.16.1.*"' in finding.remedy for finding in farm.doctor().findings)


def test_a_forward_compatible_engine_carries_its_plugins_to_a_host_with_only_the_lean_runtime(tmp_path):
    mark = compile_plugin("nms.so")
    job(L4 | {"forward_compatible": True}, plugins={"l4": "../nms.so"})
    assert farm.build().builds[0].checked == {"8.9": "compared"}
    (entry,) = entries()
    assert mark.exists() and standin_engine(entry)["plugins"] == ["nms.so"]
    mark.unlink()
    done = run(standin_python(tmp_path, "11.4.0.106", ["lean_only"]), LOAD)
    assert done.stdout.strip() == "[[1.0, 0.0, 3.0, 0.0]]", done.stderr
    assert "no check has run it on TensorRT 11" in done.stderr and not mark.exists()


def test_a_plugin_that_cannot_be_carried_fails_the_build():
    compile_plugin("old.so", lists_creators=False)
    job(L4 | {"forward_compatible": True}, plugins="../old.so")
    assert "old.so exports no getCreators" in farm.build().builds[0].error


def test_what_an_import_only_claims_comes_out_on_the_gpu(tmp_path, monkeypatch):
    job()
    monkeypatch.setenv("STANDIN_TROUBLE", "this cannot be captured")
    assert farm.build().builds[0].checked == {"8.9": "compared"}
    plan = standin_engine(entries()[0])
    claim = {"model": "m", "precision": "fp32", "runtime": "tensorrt=10.16.1.11", "device": {"gpu": "L4"}}
    monkeypatch.setenv("FARM_STORE", "imports")
    for gpu, forward in [("NVIDIA L40S", False), ("NVIDIA L4", True)]:
        Path("a.engine").write_bytes(b"ftrt" + json.dumps(plan | {"gpu": gpu}).encode())
        farm.import_engine("a.engine", **claim, forward_compatible=forward)
    errors = [engine.error for engine in farm.verify().engines if engine.error]
    assert len(errors) == 1 and "embeds no runtime" in errors[0]
    (kept,) = entries()
    assert "different models of devices" in kept.checks[0].note
    assert "different models of devices" in run(standin_python(tmp_path), LOAD).stderr


def test_a_false_forward_flag_is_found_on_checked_bytes_and_faults_only_that_import(monkeypatch):
    job()
    farm.build()
    Path("a.engine").write_bytes(b"ftrt" + json.dumps(standin_engine(entries()[0])).encode())
    claim = {"model": "m", "precision": "fp32", "runtime": "tensorrt=10.16.1.11", "device": {"gpu": "L4"}}
    monkeypatch.setenv("FARM_STORE", "imports")
    farm.import_engine("a.engine", **claim)
    assert farm.verify().ok and farm.promote("latest", "prod").moved
    farm.import_engine("a.engine", **claim, forward_compatible=True)
    result = farm.verify()
    assert ["embeds no runtime" in engine.error for engine in result.engines if engine.error] == [True]
    assert result.faulty == () and entries() == entries(channel="prod")


def test_flags_and_variables_reach_the_builder_and_its_timings_join_those_of_other_builds(monkeypatch):
    backend, publish = open_store(None).backend, SharedTimingCache.publish

    def overtaken(cache):
        backend.write(cache._key, b"timed elsewhere\n")
        publish(cache)

    monkeypatch.setattr(SharedTimingCache, "publish", overtaken)
    job(extra_args="--sparse-weights --max-aux-streams 3", env={"STANDIN_NOTE": " here"})
    assert statuses(farm.build()) == ["built"]
    engine = standin_engine(entries()[0])
    assert (engine["flags"], engine["aux_streams"]) == (["SPARSE_WEIGHTS", "TF32"], 3)
    (cache,) = backend.list(f"{layout.HINTS}timing/")
    assert backend.read(cache.key).data == b"timed elsewhere\ntimed here\n"


def test_triton_batches_only_rows_that_are_the_batch():
    def graph(name, node, dtype, shape, weights=None):
        x, y = graphs.tensor("x", graphs.FLOAT, ["n", 4, 8]), graphs.tensor("y", dtype, shape)
        return model(graphs.save(Path(f"{name}.onnx"), [node], [x], [y], weights or {}))

    flatten, rows = graphs.node("Reshape", ["x", "s"], ["y"]), {"s": np.array([-1, 8])}
    models = {
        "batch": graph("batch", graphs.node("Relu", ["x"], ["y"]), graphs.FLOAT, ["n", 4, 8]),
        "rows": graph("rows", flatten, graphs.FLOAT, ["rows", 8], rows),
    }
    write_jobs(models, {"l4": L4})
    assert farm.build().ok
    farm.pull("all", target="l4", triton="repository")
    batch, rows = (Path("repository", name, "config.pbtxt").read_text() for name in models)
    assert "max_batch_size: 4" in batch and "max_batch_size: 0" in rows


@pytest.mark.parametrize(
    ("file", "code", "message"),
    [
        (
            "sitecustomize.py",
            "import sys; sys.version_info = (3, 8, 10)",
            r"Python 3\.8, and farm needs 3\.10",
        ),
        ("polygraphy.py", "__version__ = '0.49.9'", r"Polygraphy 0\.49\.9, and farm needs 0\.53\.x"),
    ],
)
def test_a_toolchain_outside_the_range_says_so_when_it_is_probed(tmp_path, file, code, message):
    Path(file).write_text(code)
    with pytest.raises(FarmError, match=message):
        ask([interpreter(tmp_path / "python", tmp_path), CHILD, "describe", "tensorrt-rtx"])


def test_load_says_which_versions_it_serves(tmp_path):
    Path("a.engine").write_bytes(b"ftrt")
    done = run(standin_python(tmp_path, "8.5.2.2"), "import farm; farm.Engine('a.engine')")
    assert "TensorRT 8.6 or newer, and this is 8.5.2.2" in done.stderr
