"""The little of the CUDA driver that a check needs, through ctypes: a toolchain has no CUDA bindings."""

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from typing import Any

from farm.errors import EngineFault
from farm.system.cuda import load_driver

_NON_BLOCKING_STREAM, _RELAXED_CAPTURE = 1, 2


class CudaDevice:
    """GPU 0 with a stream on it. Whatever it hands out is freed when `resources` closes."""

    def __init__(self, resources: ExitStack) -> None:
        driver = load_driver()
        if driver is None:
            raise RuntimeError("No NVIDIA GPU can be used here.")
        self._driver = driver
        self._resources = resources
        device, context, self._stream = c_int(), c_void_p(), c_void_p()
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        # TensorRT keeps handles into the context for the life of the process, so it is never released.
        self._call("cuCtxPushCurrent_v2", context)
        resources.callback(driver.cuCtxPopCurrent_v2, byref(c_void_p()))
        self._call("cuStreamCreate", byref(self._stream), _NON_BLOCKING_STREAM)
        resources.callback(driver.cuStreamDestroy_v2, self._stream)
        self.stream = int(self._stream.value or 0)
        self._start, self._end = self._event(), self._event()

    def allocate(self, size: int, owner: ExitStack) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        owner.callback(self._driver.cuMemFree_v2, address)
        return address.value

    def upload(self, address: int, array: Any) -> None:
        self._copy("cuMemcpyHtoDAsync_v2", c_uint64(address), c_void_p(array.ctypes.data), array.nbytes)

    def download(self, address: int, array: Any) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", c_void_p(array.ctypes.data), c_uint64(address), array.nbytes)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._copy("cuMemsetD8Async", c_uint64(address), c_ubyte(byte), size)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def milliseconds(self, work: Callable[[], None]) -> float:
        """How long the device takes over what `work` puts on the stream."""
        elapsed = c_float()
        self._call("cuEventRecord", self._start, self._stream)
        work()
        self._call("cuEventRecord", self._end, self._stream)
        self.wait()
        self._call("cuEventElapsedTime", byref(elapsed), self._start, self._end)
        return elapsed.value

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """A function that replays `work` as a CUDA graph; None if that cannot be captured."""
        graph, executable = c_void_p(), c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _RELAXED_CAPTURE)
        try:
            try:
                work()
            finally:
                self._call("cuStreamEndCapture", self._stream, byref(graph))
                self._resources.callback(self._driver.cuGraphDestroy, graph)
            self._call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        except (RuntimeError, EngineFault):  # TensorRT declines a capture by failing the call
            return None
        self._resources.callback(self._driver.cuGraphExecDestroy, executable)
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def _event(self) -> c_void_p:
        event = c_void_p()
        self._call("cuEventCreate", byref(event), 0)
        self._resources.callback(self._driver.cuEventDestroy_v2, event)
        return event

    def _copy(self, function: str, target: object, source: object, size: int) -> None:
        if size:
            self._call(function, target, source, c_size_t(size), self._stream)
            self.wait()

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise RuntimeError(f"CUDA's {function} failed with {(name.value or b'').decode() or status}.")
