"""Working memory that several engines take turns to use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from farm.errors import BadInput
from farm.runtime.cuda import CudaEvent, Memory, aligned


class Scratch:
    """One device buffer for the activations of every engine that is loaded with it.

    It grows to what the largest needs, and is freed when the last is unloaded. The engines run one
    after another, whichever threads and streams call them.
    """

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may unload one engine during a call of another.
        self._lock = threading.RLock()
        self._memory = Memory()
        self._needs: dict[int, int] = {}
        self._gpu: int | None = None
        self._released: CudaEvent | None = None

    @property
    def size(self) -> int:
        """The bytes that it holds on the GPU."""
        return self._memory.size

    def _attach(self, stream: int, gpu: int, size: int) -> None:
        """Make room for the engine that runs on `stream`."""
        with self._lock:
            if self._needs and gpu != self._gpu:
                raise BadInput(f"This Scratch is in use on GPU {self._gpu}. Make another for GPU {gpu}.")
            self._gpu = gpu
            self._needs[stream] = aligned(size)
            self._fit()

    def _detach(self, stream: int) -> None:
        with self._lock:
            self._needs.pop(stream, None)
            if not self._needs and self._released:
                self._memory.free()
                self._released.close()
                self._released = None

    @contextmanager
    def _turn(self, stream: int) -> Iterator[tuple[int, int]]:
        """Yield the address and size, for work that the block puts on `stream`."""
        with self._lock:
            released = self._fit()
            released.hold(stream)
            try:
                yield self._memory.address, self._memory.size
            finally:
                released.record(stream)

    def _fit(self) -> CudaEvent:
        self._released = self._released or CudaEvent()
        if (size := max(self._needs.values())) > self._memory.size:
            self._released.wait()
            self._memory.reserve(size)
        return self._released
