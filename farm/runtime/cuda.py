"""The CUDA driver: contexts, streams and memory. All but `current` need a current context."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from farm.errors import BadInput, GpuError
from farm.system.cuda import load_driver
from farm.util.extras import require

ALIGNMENT = 256  # what TensorRT asks of every address


def aligned(size: int) -> int:
    """The room for `size` bytes. Never 0, since even an empty tensor needs an address of its own."""
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT


@cache
def api() -> Any:
    require("runtime", "cuda")
    return import_module("cuda.bindings.driver")


def call(function: str, *arguments: Any) -> Any:
    """Call the driver, and give the result if there is one."""
    status, *results = getattr(api(), function)(*arguments)
    if status:
        raise GpuError(f"CUDA's {function} failed with {status.name}.")
    return results[0] if results else None


@cache
def primary_context(gpu: int) -> Any:
    """The context that torch and CuPy use too. It is kept for the life of the process."""
    if load_driver() is None:
        raise BadInput("No NVIDIA GPU can be used here. Check the driver and CUDA_VISIBLE_DEVICES.")
    call("cuInit", 0)
    count = call("cuDeviceGetCount")
    if not 0 <= gpu < count:
        raise BadInput(f"There is no GPU {gpu}: this process sees {count}, numbered from 0.")
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu))


@contextmanager
def current(gpu: int) -> Iterator[None]:
    """Work on `gpu`, and leave the thread with the device that it had."""
    call("cuCtxPushCurrent", primary_context(gpu))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def stream_handle(stream: object) -> int:
    """The handle of a stream from torch, CuPy or cuda-python; a number is a handle already."""
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        return int((described() if callable(described) else described)[1])
    handle: Any = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle).__name__ in ("int", "CUstream", "cudaStream_t") and int(handle) >= 0:
        return int(handle)
    raise BadInput(f"stream={stream!r} is no CUDA stream. Pass one from torch or CuPy, or its handle.")


class CudaEvent:
    """A CUDA event: a point in a stream's work, for which the host or another stream can wait."""

    def __init__(self) -> None:
        self._handle = call("cuEventCreate", api().CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def record(self, stream: int) -> None:
        call("cuEventRecord", self._handle, stream)

    def hold(self, stream: int) -> None:
        """Keep later work on `stream` back until the recorded point is reached."""
        call("cuStreamWaitEvent", stream, self._handle, 0)

    def wait(self) -> None:
        call("cuEventSynchronize", self._handle)

    def close(self) -> None:
        api().cuEventDestroy(self._handle)


def create_stream() -> int:
    return int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))


class Memory:
    """A block on the device, or pinned on the host, that loses its content when it grows."""

    def __init__(self, *, pinned: bool = False) -> None:
        self.address = 0
        self.size = 0
        self._pinned = pinned

    def reserve(self, size: int) -> None:
        if size <= self.size:
            return
        self.free()
        self.address = int(call("cuMemHostAlloc", size, 0) if self._pinned else call("cuMemAlloc", size))
        self.size = size

    def free(self) -> None:
        if self.address:
            (api().cuMemFreeHost if self._pinned else api().cuMemFree)(self.address)
        self.address = self.size = 0
