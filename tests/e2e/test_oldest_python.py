"""What a Jetson does with the farm. `make test-py310` runs this file on Python 3.10, which JetPack 6 has."""

import importlib
import json
import pkgutil
import signal
import subprocess
from pathlib import Path

import farm
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import FARM, farm_cli
from tests.support.deploy import web_server
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.quantisation import data, perceptron
from tests.support.toolchains import rtx_version

ADA = {"ada": {"runtime": "tensorrt-rtx", "cc": 8.9}}
DEVICE = {"gpu": "RTX 4090", "runtimes": {"tensorrt-rtx": rtx_version()}}
SIGNED = ("--sign-key", "release")


def test_every_module_can_be_imported():
    names = [found.name for found in pkgutil.walk_packages(farm.__path__, "farm.")]
    # These run as programs, or need what only a toolchain or a cluster has.
    for name in (name for name in names if not name.startswith(("farm.builder.child.", "farm.cluster."))):
        assert name.endswith("__main__") or importlib.import_module(name).__doc__


def test_a_graph_is_converted_quantised_and_built():
    keys = {"precision": ["int8", "fp16", "bf16", "fp32"], "calibration": data("calibration.npz")}
    write_jobs({"m": model(perceptron(Path("m.onnx")), **keys)}, ADA)
    assert statuses(farm_cli("build", "--json", process=True).json) == ["built"] * 4
    assert [entry.precision for entry in entries() if entry.analysis.errors] == ["bf16", "fp16", "int8"]


def test_a_submit_runs_on_the_ray_that_this_python_gets():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, ADA)
    assert statuses(farm_cli("submit", "--json", process=True).json) == ["built"]


def test_a_device_pulls_a_signed_release_and_follows_the_next(store, monkeypatch):
    def release(seed):
        write_jobs({"m": model(graphs.matmul(Path("m.onnx"), seed, size=512))}, ADA)
        farm_cli("build", *SIGNED)
        farm_cli("promote", "latest", "prod", *SIGNED)
        return entries(channel="prod")[0].sha256

    monkeypatch.setenv("FARM_STORE", store.url)
    farm_cli("keygen", "release")
    Path("device.json").write_text(json.dumps(DEVICE))
    first = release(seed=1)
    with web_server(store.url) as server:
        pull = ["pull", "m", "--store", server.url, "--channel", "prod", "--trust", "release.pub"]
        pull += ["--device", "device.json", "--out", "out", "--json"]
        farm_cli(*pull, process=True)
        assert hash_file(Path("out/m/model.engine")) == first
        with subprocess.Popen(
            [*FARM, *pull, "--watch", "--interval", "0.1"], stdout=subprocess.PIPE
        ) as watch:
            try:
                events = map(json.loads, watch.stdout)
                next(events)
                second = release(seed=2)
                assert next(events)["event"] == "changed"
                assert hash_file(Path("out/m/model.engine")) == second != first
            finally:
                watch.send_signal(signal.SIGTERM)
                watch.communicate()
    assert watch.returncode == 0
