"""The memory allocator of a warm builder, where TensorRT spends a fifth of its time by default."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from farm.system.host import host_arch

# Either keeps its heap between builds, and cuts small blocks from large free ones, so that it stays level.
_GLIBC = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000"}
_JEMALLOC = {"MALLOC_CONF": "dirty_decay_ms:-1,oversize_threshold:0,lg_extent_max_active_fit:63,thp:always"}


def allocator_settings(with_gpu: bool, own: Mapping[str, str]) -> dict[str, str]:
    """The jemalloc that comes with Ray, for builds on the CPU, unless the user's `own` settings preload.

    Beside CUDA it is untried, and on Arm it refuses to start under a kernel with larger pages.
    """
    chosen = "LD_PRELOAD" in own or os.environ.get("LD_PRELOAD")
    library = None if with_gpu or chosen or host_arch() != "x86_64" else _jemalloc()
    return _JEMALLOC | {"LD_PRELOAD": library} if library else dict(_GLIBC)


def _jemalloc() -> str | None:
    ray = find_spec("ray")
    path = Path(ray.origin).parent / "core" / "libjemalloc.so" if ray and ray.origin else None
    # The loader splits its list at spaces and colons and expands names after $, with no way to quote.
    return str(path) if path and path.is_file() and not set(str(path)) & set(" :$") else None
