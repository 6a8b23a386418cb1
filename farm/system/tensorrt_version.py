"""Which TensorRT an interpreter really loads. Standard library only, for the builder process."""

import ctypes
import importlib
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx", "tensorrt-lean": "tensorrt_lean"}
_LIBRARIES = {"tensorrt": "nvinfer", "tensorrt-rtx": "tensorrt_rtx", "tensorrt-lean": "nvinfer_lean"}


def import_runtime(runtime: str) -> Any:
    return importlib.import_module(MODULES[runtime])


def installed_runtimes() -> list[str]:
    """The lean runtime is listed only if the full TensorRT is absent."""
    found = [name for name, module in MODULES.items() if module in sys.modules or find_spec(module)]
    return [name for name in found if name != "tensorrt-lean" or "tensorrt" not in found]


def loaded_version(runtime: str) -> str:
    """Import a runtime and give its version in four numbers, for builders and devices alike.

    The library is asked where it can be: `LD_LIBRARY_PATH` may supply another one than the bindings
    were released with, and before 10.8 they tell only three numbers. The fourth is 0 where neither
    tells it, as with TensorRT 8.6.
    """
    told = re.sub(r"\.post\d+$", "", import_runtime(runtime).__version__)
    claimed = ".".join([*told.split("."), "0", "0"][:4])
    # Windows finds a library that is already loaded by its bare name.
    path = _file_name(runtime, claimed) if sys.platform == "win32" else _mapped(_LIBRARIES[runtime])
    with suppress(OSError):
        return (path and _version_of(ctypes.CDLL(path))) or claimed
    return claimed


def load_lean_runtime() -> bool:
    """Load the library that a forward-compatible engine embeds. False if TensorRT has none of its version.

    The builder opens it by its bare name, which finds the one from pip only if it is loaded already.
    """
    version = loaded_version("tensorrt")
    with suppress(ImportError):
        importlib.import_module("tensorrt_lean_libs")
    try:
        return _version_of(ctypes.CDLL(_file_name("tensorrt-lean", version))) in (None, version)
    except OSError:
        return False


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
    match = re.search(r"libcudart\.so\.(\d+)", _mapped("cudart") or "")
    return int(match[1]) if match else None


def _file_name(runtime: str, version: str) -> str:
    stem, major = _LIBRARIES[runtime], version.split(".")[0]
    if sys.platform == "win32":
        return f"{stem}.dll" if major in ("8", "9") else f"{stem}_{major}.dll"
    return f"lib{stem}.so.{major}"


def _version_of(library: ctypes.CDLL) -> str | None:
    """Libraries before TensorRT 10 lack these functions."""
    try:
        parts = [
            getattr(library, f"getInferLib{part}Version") for part in ("Major", "Minor", "Patch", "Build")
        ]
    except AttributeError:
        return None
    return ".".join(str(part()) for part in parts)


def _mapped(stem: str) -> str | None:
    if sys.platform != "linux":
        return None
    match = re.search(rf"(/.*/lib{stem}\.so[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return match[1] if match else None
