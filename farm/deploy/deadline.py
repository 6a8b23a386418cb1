"""Giving up on a store that makes no progress, and on any store when the process is told to stop."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import Empty, Full, Queue
from typing import Any, NoReturn, TypeVar

from farm.errors import StoreUnavailable
from farm.store.backends.base import Backend, ObjectInfo, Sent, StoredObject

T = TypeVar("T")
TICK = 0.1


class Stopped(Exception):
    """The end of a wait that was cut short because the watch is ending."""


class Deadline:
    """The clock of one pull. It runs from the first wait after the last progress of any request.

    It is heeded only if `can_fall_back()`: with nothing else to serve, a slow store beats none.
    """

    def __init__(
        self, url: str, seconds: float, can_fall_back: Callable[[], bool], stop: threading.Event | None = None
    ) -> None:
        self._url, self._seconds, self._can_fall_back, self._stop = url, seconds, can_fall_back, stop
        self._since: float | None = None
        self._heeded: bool | None = None
        self._deciding = threading.Lock()

    def progressed(self) -> None:
        self._since = None

    def waiting(self) -> None:
        """Call this every `TICK` of a wait. It raises when the wait should end."""
        if self._stop and self._stop.is_set():
            raise Stopped
        since = self._since = self._since or time.monotonic()
        if time.monotonic() - since >= self._seconds:
            with self._deciding:
                self._heeded = self._can_fall_back() if self._heeded is None else self._heeded
            if self._heeded:
                raise StoreUnavailable(f"{self._url} made no progress for {self._seconds:g} s (--deadline).")

    def call(self, request: Callable[[], T], grace: float = 0) -> T:
        """`grace` is so many seconds more, for a request with work of its own to do."""
        if grace:
            self._since = time.monotonic() + grace
        [answer] = self.each(lambda: iter([request()]))
        return answer

    def each(self, request: Callable[[], Iterator[T]]) -> Iterator[T]:
        """A blocked read cannot be cancelled, so it runs in a thread that can be left behind."""
        items: Queue[tuple[Any, BaseException | None]] = Queue(1)
        left = threading.Event()

        def hand_over(item: object, end: BaseException | None = None) -> bool:
            while not left.is_set():
                with suppress(Full):
                    items.put((item, end), timeout=TICK)
                    return True
            return False

        def read() -> None:
            try:
                if all(map(hand_over, request())):
                    hand_over(None, StopIteration())
            except BaseException as error:
                hand_over(None, error)

        self.waiting()
        threading.Thread(target=read, daemon=True).start()
        try:
            while True:
                try:
                    item, end = items.get(timeout=TICK)
                except Empty:
                    self.waiting()
                    continue
                if not isinstance(end, StoreUnavailable):
                    self.progressed()
                if isinstance(end, StopIteration):
                    return
                if end:
                    raise end
                yield item
                self.progressed()  # the time that the caller took, as for a slow disk, is not the store's
                self.waiting()
        finally:
            left.set()


class DeadlineBackend(Backend):
    """A back end whose reads end at a `Deadline`. A pull writes nothing."""

    def __init__(self, inner: Backend, deadline: Deadline) -> None:
        self.inner, self.url, self._deadline = inner, inner.url, deadline

    def read(self, key: str) -> StoredObject | None:
        return self._deadline.call(lambda: self.inner.read(key))

    def read_again(self, key: str, known: StoredObject) -> StoredObject | None:
        return self._deadline.call(lambda: self.inner.read_again(key, known))

    def serves_ranges(self, key: str) -> bool:
        return self._deadline.call(lambda: self.inner.serves_ranges(key))

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        return self._deadline.each(lambda: self.inner.stream(key, offset, size))

    def stat(self, key: str) -> ObjectInfo | None:
        return self._deadline.call(lambda: self.inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return self._deadline.each(lambda: self.inner.list(prefix))

    def write(self, key: str, data: bytes) -> NoReturn:
        raise NotImplementedError("A pull only reads.")

    def swap(self, key: str, data: bytes, tag: str | None) -> NoReturn:
        raise NotImplementedError("A pull only reads.")

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> NoReturn:
        raise NotImplementedError("A pull only reads.")

    def delete(self, key: str) -> NoReturn:
        raise NotImplementedError("A pull only reads.")
