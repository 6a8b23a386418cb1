"""A machine that is to load engines, and the runtimes that it has."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from farm.records import Value


class Device(Value):
    """A machine that is to load engines: its GPU, its system and the version of each runtime.

    `cuda` is the CUDA major that its TensorRT libraries were made for. `multiprocessors` and `memory`
    (in bytes) are the GPU's, and tell a slice from its card.
    """

    gpu: str | None = None
    cc: str
    os: str = "linux"
    arch: str = "x86_64"
    driver: str | None = None
    cuda: int | None = None
    l4t: str | None = None
    multiprocessors: int | None = None
    memory: int | None = None
    runtimes: dict[str, str] = {}


DeviceLike = Device | Mapping[str, Any] | str | os.PathLike[str]
Runtimes = Mapping[str, str] | Iterable[str] | str
