"""Trying again after a failure, with pauses that grow."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from farm.errors import StoreUnavailable
from farm.util.deadline import Overdue

T = TypeVar("T")


class Backoff:
    """Up to `tries` tries in a row. The pause between them doubles from `first` to `longest` seconds.

    Setting `stop` ends a pause, and the tries with it. Threads may share one back-off.

        Backoff().call(lambda: backend.read(key))    # again after StoreUnavailable
        for attempt in Backoff(8): ...               # again unless the loop is left
    """

    def __init__(
        self, tries: int = 3, *, first: float = 0.1, longest: float = 1, stop: threading.Event | None = None
    ) -> None:
        self._tries, self._first, self._longest = tries, first, longest
        self.stop = stop or threading.Event()

    def __iter__(self) -> Iterator[int]:
        for attempt in range(self._tries):
            if attempt and self.stop.wait(self._pause(attempt)):
                return
            yield attempt

    def call(self, request: Callable[[], T]) -> T:
        [answer] = self.each(lambda: iter([request()]))
        return answer

    def each(self, rest: Callable[[], Iterator[T]]) -> Iterator[T]:
        """The items of a stream that may break. `rest` gives those that have not been yielded yet."""
        failures = 0
        while True:
            began = time.monotonic()
            try:
                for item in rest():
                    if item:  # a server without ranges gives empty chunks while it repeats what has come
                        failures = 0
                        self._answered()
                    yield item
                    began = time.monotonic()
            except Overdue:
                raise
            except StoreUnavailable as error:
                failures += 1
                if not self._wait(error, failures, began):
                    raise
            else:
                self._answered()
                return

    def _pause(self, failures: int) -> float:
        """It varies, so that clients which failed together do not come back together."""
        return min(self._first * 2.0 ** min(failures - 1, 32), self._longest) * random.uniform(0.5, 1)

    def _wait(self, error: StoreUnavailable, failures: int, silent_since: float) -> bool:
        """Pause before the next try. False if there is to be none."""
        return failures < self._tries and not self.stop.wait(self._pause(failures))

    def _answered(self) -> None:
        """The store has given an answer, or a further part of one."""
