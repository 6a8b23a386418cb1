"""Giving up on a call that makes too little progress, and on any call when the process is told to stop."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, Full, Queue
from typing import Any, TypeVar

from farm.errors import StoreUnavailable
from farm.util.text import format_size

T = TypeVar("T")
TICK = 0.1
# All downloads together may take so many times the deadline.
_REASONABLE = 30
_UNKNOWN_SIZE = 64 << 10


class Stopped(Exception):
    """The end of a wait that was cut short because the watch is ending."""


class Overdue(StoreUnavailable):
    """The end of a wait at its deadline. There is no time for another try."""


def stopping(stop: threading.Event | None) -> Callable[[], None]:
    """A function to call during a wait, which raises once `stop` is set."""

    def waiting() -> None:
        if stop and stop.is_set():
            raise Stopped

    return waiting


class Deadline:
    """Limits on the time spent waiting for a store, shared by all the requests that go through it.

    A wait ends in `Overdue` after `seconds` with no progress. It also ends after `seconds` in all, or much
    later if it is `patient`, if at the pace so far the download would take too long. It goes on unless
    `can_fall_back()`, which is asked once: with nothing else to serve, a slow store is better than none.
    """

    def __init__(
        self,
        seconds: float,
        store: str,
        can_fall_back: Callable[[], bool] = lambda: True,
        stop: threading.Event | None = None,
        *,
        patient: bool = False,
    ) -> None:
        self._seconds, self._store, self._can_fall_back, self._stop = seconds, store, can_fall_back, stop
        self._judged_after = seconds * _REASONABLE if patient else seconds
        self._longest = self._judged_after * _REASONABLE
        self._waited = self._silent = 0.0
        self._looked, self._received = time.monotonic(), 0
        # The bytes that the download under way still needs, if that is known.
        self.left: int | None = None
        self._enforced: bool | None = None
        self._lock = threading.Lock()

    def progressed(self, size: int = 0) -> None:
        with self._lock:
            self._silent, self._received = 0, self._received + size

    def restart(self) -> None:
        """Give what follows a deadline of its own."""
        with self._lock:
            self._silent, self._waited, self._received = 0, 0, 0

    def waiting(self) -> None:
        """Call this every `TICK` of a wait. It raises when the wait should end."""
        stopping(self._stop)()
        with self._lock:
            # A longer gap was spent on work of our own, as for a slow disk, and is not the store's time.
            now = time.monotonic()
            passed, self._looked = min(now - self._looked, 3 * TICK), now
            self._waited, self._silent = self._waited + passed, self._silent + passed
            if fault := self._fault():
                self._enforced = self._can_fall_back() if self._enforced is None else self._enforced
                if self._enforced:
                    raise Overdue(f"{self._store} {fault} (--deadline).")

    def _fault(self) -> str | None:
        if self._silent >= self._seconds:
            return f"made no progress for {self._seconds:g} s"
        # Until something comes, there is no pace to judge.
        if self._waited < self._judged_after or not self._received:
            return None
        pace = self._received / self._waited
        if self._waited + (_UNKNOWN_SIZE if self.left is None else self.left) / pace > self._longest:
            return f"sends {format_size(pace)} a second, too little to finish in {self._longest:g} s"
        return None

    def call(self, request: Callable[[], T], grace: float = 0) -> T:
        """`grace` is so many seconds more, for a request with work of its own to do."""
        self._silent -= grace
        [answer] = self.each(lambda: iter([request()]))
        self._waited = max(0, self._waited - grace)
        return answer

    def each(self, request: Callable[[], Iterator[T]]) -> Iterator[T]:
        """A blocked read cannot be cancelled, so it runs in a thread that can be left behind."""
        if self._seconds == math.inf and not self._stop:
            yield from request()
            return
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
                    # A server without ranges gives empty chunks while it repeats what has come.
                    self.progressed(max(len(item), 1) if isinstance(item, bytes) else 0)
                if isinstance(end, StopIteration):
                    return
                if end:
                    raise end
                yield item
                self.waiting()
        finally:
            left.set()
