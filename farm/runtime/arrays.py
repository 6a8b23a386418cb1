"""The arrays that callers pass: NumPy's on the host, torch's and CuPy's on the device.

torch and CuPy are never imported: whoever holds one of their arrays has done that.
"""

import math
import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from farm.runtime.cuda import ALIGNMENT


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


@lru_cache(maxsize=64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out in Python each time, which a short inference would feel."""
    return str(dtype.name)


def finite_extremes(array: Any) -> tuple[float, float]:
    """The least and the greatest finite value in an array of any library; zeros if it has none."""
    if not math.prod(array.shape):
        return 0, 0
    low, high = array.min().item(), array.max().item()
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    return finite_extremes(array[abs(array) < math.inf])


class Library(Protocol):
    """A library of device arrays. Its work goes to its current stream on `gpu`."""

    @property
    def gpu(self) -> int: ...

    def stream(self) -> int: ...

    def dtype(self, array: Any) -> str: ...

    def address(self, array: Any) -> int: ...

    def extremes(self, array: Any) -> tuple[float, float]: ...

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def dense(self, array: Any, dtype: str) -> Any:
        """The array itself if it is contiguous, aligned and of `dtype`; else a copy that is."""


@dataclass(frozen=True)
class Torch:
    """torch as a `Library` of arrays on one GPU."""

    gpu: int

    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.gpu).cuda_stream)

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def extremes(self, array: Any) -> tuple[float, float]:
        return finite_extremes(array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=torch.device("cuda", self.gpu))

    def dense(self, array: Any, dtype: str) -> Any:
        if self.dtype(array) == dtype and array.is_contiguous() and self.address(array) % ALIGNMENT == 0:
            return array
        return self.empty(array.shape, dtype).copy_(array.detach())


@dataclass(frozen=True)
class CuPy:
    """CuPy as a `Library` of arrays on one GPU."""

    gpu: int

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.gpu).ptr)

    def dtype(self, array: Any) -> str:
        return dtype_name(array.dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def extremes(self, array: Any) -> tuple[float, float]:
        with array.device:
            return finite_extremes(array)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.gpu):
            return cupy.empty(shape, numpy_dtype(dtype))

    def dense(self, array: Any, dtype: str) -> Any:
        if self.dtype(array) == dtype and array.flags.c_contiguous and self.address(array) % ALIGNMENT == 0:
            return array
        with array.device:
            return array.astype(numpy_dtype(dtype), order="C")


def library_of(value: Any) -> Library | None:
    """The library of a device array; None for anything else."""
    if isinstance(value, np.ndarray):
        return None
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor) and value.is_cuda:
        return Torch(value.device.index)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return CuPy(value.device.id)
    return None
