"""This machine as a `Device`.

The questions go to child processes. Starting CUDA would spoil a later `fork` of the caller, and
TensorRT and TensorRT-RTX may clash in one process.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from farm.compat.device import Device
from farm.errors import BadInput
from farm.system import probe_child
from farm.system.host import host_arch, host_l4t, host_os
from farm.system.tensorrt_version import MODULES, installed_runtimes
from farm.util.progress import Event, Progress, silent

_TIMEOUT = 120
_SETTINGS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "PATH")
# `python -c` puts the working folder on sys.path, so the path is replaced before any import.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from farm.system.probe_child import main; main(sys.argv[1])"
_INSTEAD = (
    "To name another machine, add --device FILE (from `farm device --json` there), "
    "or for a pull --target NAME."
)


class _NoAnswer(Exception):
    pass


def probe_device(
    gpu: int = 0, runtimes: Mapping[str, str] | None = None, progress: Progress = silent
) -> Device:
    """Describe GPU number `gpu`, in CUDA's order. `runtimes` takes the place of the installed ones."""
    versions = dict(runtimes or {})
    installed = [] if versions else installed_runtimes()
    with ThreadPoolExecutor() as pool:
        asked = {question: pool.submit(_ask, question) for question in (probe_child.GPUS, *installed)}
    try:
        machine = asked[probe_child.GPUS].result()
    except _NoAnswer as error:
        raise BadInput(f"The NVIDIA driver did not answer: {error}\n{_INSTEAD}") from None
    if not 0 <= gpu < len(machine["gpus"]):
        raise _no_such_gpu(gpu, [name for name, *_ in machine["gpus"]])
    majors = set()
    for runtime in installed:
        try:
            versions[runtime], major = asked[runtime].result()
            majors.add(major)
        except _NoAnswer as error:
            progress(Event("warning", f"{runtime} is installed but does not load: {error}"))
    name, cc, multiprocessors, memory = machine["gpus"][gpu]
    return Device(
        gpu=name,
        cc=cc,
        os=host_os(),
        arch=host_arch(),
        driver=machine["driver"],
        cuda=majors.pop() if len(majors) == 1 else None,
        l4t=host_l4t(),
        multiprocessors=multiprocessors or None,
        memory=memory or None,
        runtimes=versions,
    )


def _no_such_gpu(gpu: int, names: list[str]) -> BadInput:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    limited = "" if visible is None else f' (CUDA_VISIBLE_DEVICES is "{visible}")'
    if not names:
        return BadInput(f"CUDA finds no NVIDIA GPU on this machine{limited}.\n{_INSTEAD}")
    listed = ", ".join(f"{index}: {name}" for index, name in enumerate(names))
    return BadInput(f"There is no GPU {gpu}{limited}. Give --gpu one of these: {listed}.")


def _ask(question: str) -> Any:
    if MODULES.get(question) in sys.modules:
        return probe_child.answer(question)
    path = tuple(map(os.fspath, sys.path))
    return _ask_child(question, path, tuple(os.environ.get(name) for name in _SETTINGS))


@lru_cache
def _ask_child(question: str, path: tuple[str, ...], settings: tuple[str | None, ...]) -> Any:
    """`settings` is only part of the cache's key: with other values, the answer may be another."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _CHILD, question, *path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NoAnswer(getattr(error, "strerror", None) or f"no answer in {_TIMEOUT} s") from None
    for line in done.stdout.splitlines():
        if line.startswith(probe_child.MARK):
            return json.loads(line.removeprefix(probe_child.MARK))
    raise _NoAnswer(done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}")
