"""Giving up on a call that makes no progress, and on any call when the process is told to stop."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, Full, Queue
from typing import Any, TypeVar

from farm.errors import StoreUnavailable

T = TypeVar("T")
TICK = 0.1


class Stopped(Exception):
    """The end of a wait that was cut short because the watch is ending."""


class Overdue(StoreUnavailable):
    """The end of a wait at its deadline. There is no time for another try."""


class Deadline:
    """A limit on the time with no progress, shared by all the requests that go through it.

    After `seconds`, a wait ends in `Overdue(message)`. It goes on unless `can_fall_back()`, which is asked
    once: with nothing else to serve, a slow store is better than none.
    """

    def __init__(
        self,
        seconds: float,
        message: str,
        can_fall_back: Callable[[], bool] = lambda: True,
        stop: threading.Event | None = None,
    ) -> None:
        self._seconds, self._message, self._can_fall_back, self._stop = seconds, message, can_fall_back, stop
        self._since: float | None = None
        self._enforced: bool | None = None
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
                self._enforced = self._can_fall_back() if self._enforced is None else self._enforced
            if self._enforced:
                raise Overdue(self._message)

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
