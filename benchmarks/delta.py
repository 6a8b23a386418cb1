"""What an update downloads: real MiniLM engines from MinIO on loopback, counted at a proxy.

Needs `minio`, the model hub, and the second TensorRT-RTX that `make test` installs. Memory is measured
on 2 GiB of noise, since no size gives more chunks. FARM_BENCH_GIB sets another, and needs 3x that disk.
"""

import os
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import yaml
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import farm
from benchmarks.pull import DEVICE, STORE, own_server
from farm.records import Entry
from farm.store.channels import read_channel
from farm.store.store import Store, open_store
from tests.support.cli import FARM
from tests.support.releases import make_entry, publish
from tests.support.s3 import Proxy, proxy_for
from tests.support.toolchains import OLD_RTX, interpreter, rtx_version

DIMS = {"batch_size": [1, 8, 32], "sequence_length": [1, 128, 256]}
OTHER_DIMS = {"batch_size": [1, 16, 64], "sequence_length": [1, 256, 512]}


def merge_lora(graph: Path, merged: Path) -> Path:
    """Add a seeded product of rank 8 to the weights of every query and value projection."""
    model, noise = onnx.load(graph), np.random.default_rng(0)
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    names = {node.input[1] for node in products if "/query/" in node.name or "/value/" in node.name}
    assert len(names) == 12
    for tensor in (each for each in model.graph.initializer if each.name in names):
        rows, columns = tensor.dims
        change = noise.normal(0, 0.02, (rows, 8)) @ noise.normal(0, 0.02, (8, columns))
        weights = (numpy_helper.to_array(tensor) + change).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(weights, tensor.name))
    onnx.save(model, merged)
    return merged


def submit(folder: Path, store: str) -> None:
    """Publish the four engines as four models of one release."""
    graph = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", local_dir=folder))
    base = {"onnx": str(graph), "precision": "fp16", "dims": DIMS, "analyze": False, "targets": ["new"]}
    models = {
        "base": base,
        "shapes": base | {"dims": OTHER_DIMS},
        "lora": base | {"onnx": str(merge_lora(graph, folder / "lora.onnx"))},
        "older": base | {"targets": ["old"]},
    }
    versions = {"new": rtx_version(), "old": OLD_RTX}
    targets = {name: {"runtime": "tensorrt-rtx", "cc": [8.9], "version": v} for name, v in versions.items()}
    (folder / "job.yaml").write_text(yaml.safe_dump({"models": models, "targets": targets}))
    older = interpreter(folder / "python-older", Path(sys.prefix, "tools", "old-rtx"))
    command = [*FARM, "submit", "--models", "all", "--jobs", str(folder / "job.yaml"), "--store", store]
    subprocess.run(command, env=os.environ | {"FARM_TOOLCHAINS": older}, check=True, stdout=sys.stderr)


def row(work: str, ours: float, baseline: str, theirs: float, unit: str, goal: float | None) -> dict:
    figures = {f"ours_{unit}": ours, f"baseline_{unit}": theirs}
    return {"work": work, "baseline": baseline, "unit": unit, "goal": goal} | figures


def stored(store: Store, path: Path) -> Entry:
    blob = dict(store.put_file(path))
    return make_entry(store).model_copy(update=blob | {"chunks": store.put_index(path)})


def updates(folder: Path, proxy: Proxy) -> Iterator[dict]:
    """Every byte of every answer counts: the step, the manifest, the index and the ranges."""
    store = open_store(STORE)
    built = {entry.model: entry for entry in read_channel(store, "latest").manifest.engines}
    (folder / "noise").write_bytes(random.Random(0).randbytes(built["base"].size))
    built["noise"] = stored(store, folder / "noise")
    os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = proxy.endpoint

    def pull(channel: str) -> None:
        farm.pull("m", store=STORE, channel=channel, target="t")

    def mirror(channel: str) -> None:
        farm.mirror(STORE, folder / "mirror", channel=channel)

    for number, (work, act, names, goal) in enumerate(
        [
            ("pull after a change of shapes", pull, ("base", "shapes"), 20),
            ("pull after a change of TensorRT-RTX release", pull, ("older", "base"), 20),
            ("pull after a LoRA merge", pull, ("base", "lora"), 7),
            ("pull that shares nothing", pull, ("base", "noise"), 1 / 1.01),
            ("mirror after a LoRA merge", mirror, ("base", "lora"), 7),
        ]
    ):
        shutil.rmtree(os.environ["FARM_CACHE"], ignore_errors=True)
        for name in names:
            entry = built[name].model_copy(update={"model": "m", "target": "t", "target_version": ""})
            publish(store, entry, channel=f"case{number}")
            proxy.answered_bytes.clear()
            act(f"case{number}")
        yield row(work, sum(proxy.answered_bytes) / 1e6, "the whole engine", entry.size / 1e6, "MB", goal)
        yield row(work, len(proxy.answered_bytes), "the limit", 200, "requests", 1)


def large_update(folder: Path) -> Iterator[dict]:
    """A thousand changes all over a large file, pulled from a folder by a process of its own."""
    gibibytes, noise = int(os.environ.get("FARM_BENCH_GIB", "2")), np.random.default_rng(0)
    store, path = open_store(folder / "large-store"), folder / "large"
    with path.open("wb") as file:
        file.writelines(noise.bytes(1 << 20) for _ in range(gibibytes << 10))
    status = "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read()));"
    command = [sys.executable, "-c", f"{status} runpy.run_module('farm', run_name='__main__')"]
    command += ["pull", "m", "--store", store.url, "--device", str(DEVICE), "--json"]
    publish(store, make_entry(store).model_copy(update=dict(store.put_file(path))))
    subprocess.run(command, check=True, capture_output=True)
    shutil.rmtree(store.url)
    with path.open("r+b") as file:
        for offset in noise.integers(0, (gibibytes << 30) - 4096, 1000):
            file.seek(offset)
            file.write(noise.bytes(4096))
    publish(store, entry := stored(store, path))
    path.unlink()
    said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    peak, downloaded = (int(re.search(rf"{name}\W+(\d+)", said)[1]) for name in ("VmHWM", "downloaded_bytes"))
    work, whole = f"update of {gibibytes} GiB", ("the whole engine", entry.size / 1e6, "MB", None)
    yield row(f"{work}: peak memory", peak * 1024 / 1e6, "the limit", 300, "MB", 1)
    yield row(f"{work}: index", entry.chunks.size / 1e6, *whole)
    yield row(f"{work}: downloaded", downloaded / 1e6, *whole)


def run(folder: Path) -> Iterator[dict]:
    with own_server(folder, cache=folder / "cache") as endpoint, proxy_for(endpoint) as proxy:
        submit(folder, STORE)
        yield from updates(folder, proxy)
        yield from large_update(folder)
