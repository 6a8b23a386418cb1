"""Which TensorRT an interpreter really loads. Standard library only, for the builder process."""

import ctypes
import importlib
import re
import sys
from pathlib import Path
from typing import Any

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
_LIBRARIES = {"tensorrt": r"libnvinfer\.so[.\d]*", "tensorrt-rtx": r"libtensorrt_rtx\.so[.\d]*"}


def import_runtime(runtime: str) -> Any:
    return importlib.import_module(MODULES[runtime])


def loaded_version(runtime: str) -> str:
    """Import a runtime and give its version in four numbers, for builders and devices alike.

    The library is asked where it can be, since `LD_LIBRARY_PATH` may supply another one than the
    bindings were released with. The last number is 0 where neither tells it, as with TensorRT 8.6.
    """
    told = re.sub(r"\.post\d+$", "", import_runtime(runtime).__version__)
    claimed = ".".join([*told.split("."), "0", "0"][:4])
    path = _mapped(_LIBRARIES[runtime])
    if path is None:
        return claimed
    try:
        library = ctypes.CDLL(path)
        parts = [
            getattr(library, f"getInferLib{part}Version")() for part in ("Major", "Minor", "Patch", "Build")
        ]
    except (OSError, AttributeError):
        return claimed
    return ".".join(map(str, parts))


def cuda_major(runtime: str) -> int | None:
    """The CUDA major that an imported runtime was made for: from its wheel, else from what it loaded."""
    from importlib import metadata

    stem = MODULES[runtime]
    for major in (13, 12, 11):
        for suffix in ("_libs", "_bindings", ""):
            try:
                metadata.version(f"{stem}_cu{major}{suffix}")
            except metadata.PackageNotFoundError:
                continue
            return major
    match = re.search(r"libcudart\.so\.(\d+)", _mapped(r"libcudart\.so[.\d]*") or "")
    return int(match[1]) if match else None


def _mapped(pattern: str) -> str | None:
    if sys.platform != "linux":
        return None
    match = re.search(rf"(/.*/{pattern})$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return match[1] if match else None
