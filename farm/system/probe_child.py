"""What the probe asks in a child process. It starts fast: nothing here imports pydantic."""

import json
import re
from contextlib import suppress
from pathlib import Path

from farm.system.cuda import visible_gpus

GPUS = "gpus"
# Libraries print too, so the answer is marked.
MARK = "farm-answer "


def answer(question: str) -> object:
    """The GPUs and their driver, or for the name of a runtime its version and CUDA major."""
    if question == GPUS:
        gpus = [(gpu.name, gpu.cc, gpu.multiprocessors, gpu.memory) for gpu in visible_gpus()]
        return {"gpus": gpus, "driver": _driver_version() if gpus else None}
    from farm.system.tensorrt_version import cuda_major, loaded_version

    return loaded_version(question), cuda_major(question)


def _driver_version() -> str | None:
    """The loaded library's version comes first: with CUDA's compatibility package it is the newer."""
    with suppress(OSError):
        if match := re.search(r"/libcuda\.so\.(\d{3}(?:\.\d+)+)", Path("/proc/self/maps").read_text()):
            return match[1]
    with suppress(Exception):  # NVML fails in many ways on Jetson
        import pynvml

        pynvml.nvmlInit()
        if match := re.match(r"\d+(\.\d+)*", pynvml.nvmlSystemGetDriverVersion()):
            return match[0]
    return None


def main(question: str) -> None:
    print(f"\n{MARK}{json.dumps(answer(question))}", flush=True)
