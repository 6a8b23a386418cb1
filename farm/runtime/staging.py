"""Copying NumPy arrays to and from the GPU, through a pinned block and one on the device."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from farm.runtime.arrays import numpy_dtype
from farm.runtime.cuda import CudaEvent, Memory, aligned, call
from farm.runtime.pinned_pool import PinnedPool
from farm.runtime.signature import Shape


class Place(NamedTuple):
    """A tensor's position, which is the same in both staging blocks."""

    offset: int
    shape: Shape
    dtype: str

    @property
    def end(self) -> int:
        return self.offset + aligned(math.prod(self.shape) * numpy_dtype(self.dtype).itemsize)


class Staging:
    """The buffers through which NumPy arrays pass: a pinned block on the host, and one on the GPU.

    All shapes share them, so they hold at most 1.5 times what the largest call needs.
    """

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._host = Memory(pinned=True)
        self._device = Memory()
        self._bytes: Any = None
        self._uploaded = CudaEvent()
        self._results = PinnedPool()

    def reserve(self, size: int) -> None:
        """Make room for a call, and wait until the last call's inputs have been uploaded."""
        if size > self._device.size:
            size = max(size, aligned(self._device.size * 3 // 2))
            call("cuStreamSynchronize", self._stream)
            self._device.free()
            self._host.reserve(size)
            self._bytes = (ctypes.c_byte * size).from_address(self._host.address)
            self._device.reserve(size)
        self._uploaded.wait()

    def view(self, place: Place) -> Any:
        return np.ndarray(place.shape, numpy_dtype(place.dtype), self._bytes, place.offset)

    def address(self, place: Place) -> int:
        return self._device.address + place.offset

    def upload(self, end: int) -> None:
        call("cuMemcpyHtoDAsync", self._device.address, self._host.address, end, self._stream)
        self._uploaded.record(self._stream)

    def download(self, places: Mapping[str, Place]) -> dict[str, Any]:
        """Wait for the stream, and give arrays for the caller to keep. `places` follow one another."""
        start = min((place.offset for place in places.values()), default=0)
        size = max((place.end for place in places.values()), default=0) - start
        block = self._results.take(size)
        if size:
            host = self._host.address + start if block is None else block.ctypes.data
            call("cuMemcpyDtoHAsync", host, self._device.address + start, size, self._stream)
        call("cuStreamSynchronize", self._stream)
        if block is None:
            return {name: self.view(place).copy() for name, place in places.items()}
        return {
            name: np.ndarray(place.shape, numpy_dtype(place.dtype), block, place.offset - start)
            for name, place in places.items()
        }

    def close(self) -> None:
        self._bytes = None
        self._host.free()
        self._device.free()
        self._uploaded.close()
        self._results.close()
