"""Asking the builder process to run engines: what a check and a timing have in common."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np
from numpy.typing import NDArray

from farm.records import EngineArtifact, Entry
from farm.system.cuda import Gpu
from farm.util.files import cache_root
from farm.worker.task_context import TaskContext


def write_inputs(
    entry: EngineArtifact, folder: Path, cases: Iterable[Mapping[str, NDArray[Any]]]
) -> list[dict[str, Any]]:
    """Save the inputs of each case in the engine's types, and describe the files."""
    dtypes = {tensor.name: tensor.dtype for tensor in entry.inputs}
    described = []
    for number, arrays in enumerate(cases):
        files = {}
        for index, (name, array) in enumerate(arrays.items()):
            path = folder / f"input-{number}-{index}"
            path.write_bytes(array.astype(dtypes.get(name, array.dtype)).tobytes())
            files[name] = {"path": str(path), "shape": array.shape}
        described.append(files)
    return described


def read_outputs(outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, NDArray[Any]]:
    return {
        name: np.fromfile(file["path"], file["dtype"], math.prod(file["shape"])).reshape(file["shape"])
        for name, file in outputs.items()
    }


def timing_lock(gpu: Gpu) -> Path:
    """The file that a process holds while it times on this GPU."""
    lock = cache_root() / "locks" / f"timing-{gpu.uuid}"
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.touch()
    return lock


def call_builder(entry: Entry, context: TaskContext, request: dict[str, Any]) -> dict[str, Any]:
    """Send `request` to a new process, with all that it takes to load engines like the entry's."""
    assert context.gpu is not None
    lock = timing_lock(context.gpu)
    plugins = [str(context.fetch(file, f"plugin-{file.sha256}.so")) for file in entry.files if file.plugin]
    loading = {
        "host_code": entry.built_for.host_code,
        "built_for": entry.built_for.to_json(),
        "plugins": plugins,
        "lock": str(lock),
    }
    return context.builder.call(
        context.toolchain,
        request | loading,
        context.folder,
        reads=[lock],
        keep_warm=False,
    )
