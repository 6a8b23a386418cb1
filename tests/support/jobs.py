"""Writing job files, and reading what a submit made of them."""

import json
from pathlib import Path

import yaml

from farm.store.channels import read_channel
from farm.store.store import open_store

DESKTOP = {"desktop": {"runtime": "tensorrt-rtx", "cc": [8.6, 8.9]}}


def model(onnx, **keys):
    """A model whose graph has the one dimension `n`."""
    return {"onnx": str(onnx), "dims": {"n": [1, 2, 4]}, **keys}


def write_jobs(models, targets=DESKTOP, path="jobs/job.yaml"):
    """Relative paths of graphs are taken from the working folder."""
    for keys in (each for whole in models.values() for each in (whole, *whole.get("parts", {}).values())):
        if isinstance(keys.get("onnx"), str) and "://" not in keys["onnx"]:
            keys["onnx"] = str(Path(keys["onnx"]).absolute())
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(yaml.safe_dump({"models": models, "targets": targets}, sort_keys=False))
    return Path(path)


def statuses(result):
    builds = result["builds"] if isinstance(result, dict) else result.to_json()["builds"]
    return [build["status"] for build in builds]


def entries(store=None, channel="latest"):
    release = read_channel(open_store(store), channel)
    return list(release.manifest.engines) if release else []


def standin_engine(entry, store=None):
    return json.loads(open_store(store).get_bytes(entry.sha256))
