"""Slow steps of a loop, such as writes to the store, done in the background so that it need not wait."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundWrites:
    """Writes done one after another, on threads that do not hold up the exit after Ctrl-C."""

    def __init__(self) -> None:
        self._open: deque[tuple[Future[Any], Callable[[Any], None]]] = deque()

    @property
    def pending(self) -> bool:
        return bool(self._open)

    def add(self, act: Callable[[], T], then: Callable[[T], None]) -> None:
        """`collect` hands what `act` gave to `then`, or raises what it raised."""
        before = self._last()
        future: Future[T] = Future()

        def work() -> None:
            wait(before)
            try:
                future.set_result(act())
            except BaseException as error:
                future.set_exception(error)

        self._open.append((future, then))
        threading.Thread(target=work, daemon=True).start()

    def collect(self, timeout: float) -> None:
        if self._open:
            wait([self._open[0][0]], timeout)
        while self._open and self._open[0][0].done():
            future, then = self._open.popleft()
            then(future.result())

    def finish(self, timeout: float) -> None:
        """Give those under way some time to end, when nobody will collect them."""
        wait(self._last(), timeout)

    def _last(self) -> list["Future[Any]"]:
        return [self._open[-1][0]] if self._open else []
