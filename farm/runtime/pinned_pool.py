"""Host memory that the GPU writes results into, and that callers then keep without a copy."""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from farm.errors import GpuError
from farm.runtime.cuda import api, call

MAX_BLOCKS = 4
# Below this a copy costs next to nothing; above it, too much memory would stay pinned.
_SIZES = range(128 << 10, (64 << 20) + 1)
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork)


class _Block:
    """Ordinary memory that is pinned for a while, so that an array on it can outlive the engine."""

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.address = ctypes.addressof(ctypes.c_byte.from_buffer(self.memory))
        self._lent: weakref.ref[Any] | None = None
        call("cuMemHostRegister", self.address, size, 0)

    @property
    def is_free(self) -> bool:
        return self._lent is None or self._lent() is None

    def lend(self) -> Any:
        """The block stays taken for as long as the returned array, or any view of it, lives."""
        array = np.frombuffer(self.memory, np.uint8)
        self._lent = weakref.ref(array)
        return array


class PinnedPool:
    """A few pinned blocks. Each is used again only when no array on it is left."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._forks = _forks
        self._can_pin = True

    def take(self, size: int) -> Any:
        """An array of at least `size` pinned bytes; None if the results are to be copied instead."""
        if size not in _SIZES or not self._can_pin:
            return None
        if self._forks != _forks:  # after copy-on-write, the GPU would write to the old page
            self._forks = _forks
            self.close()
        for block in [block for block in self._blocks if block.is_free]:
            if len(block.memory) >= size:
                return block.lend()
            self._unpin(block)
        if len(self._blocks) >= MAX_BLOCKS:
            return None
        try:
            self._blocks.append(_Block(1 << (size - 1).bit_length()))
        except GpuError:
            self._can_pin = False
            return None
        return self._blocks[-1].lend()

    def _unpin(self, block: _Block) -> None:
        api().cuMemHostUnregister(block.address)
        self._blocks.remove(block)

    def close(self) -> None:
        for block in list(self._blocks):
            self._unpin(block)
