"""Waiting out a store that is down, so that an outage does not cost a finished build."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from farm.errors import StoreUnavailable
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, Sent, StoredObject
from farm.util.text import parse_duration

T = TypeVar("T")
PATIENCE = "FARM_STORE_PATIENCE"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_BRIEF_SECONDS = 10.0


def briefly(call: Callable[[], T], url: str) -> T:
    """One call to a store, which is left behind if it takes more than a few seconds."""
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([answer], _BRIEF_SECONDS).done:
        raise StoreUnavailable(f"{url} gave no answer within {_BRIEF_SECONDS:g} s.")
    return answer.result()


class RetryingBackend(Backend):
    """A back end that tries each call again until an outage has lasted `FARM_STORE_PATIENCE` (2m).

    After that a call gets one try, or none while the last one, to a silent server, was slow and recent.
    The probe and the lease with which a writer begins are tried once, so that a wrong address is
    reported at once. A lease is renewed on a clock of its own, and hints are not worth waiting for.
    """

    def __init__(self, inner: Backend, patience: str | None = None) -> None:
        self.inner, self.url = inner, inner.url
        self._patience = parse_duration(patience or os.environ.get(PATIENCE) or "2m")
        self._down_since: float | None = None
        self._last_failure = 0.0
        self._given_up: tuple[StoreUnavailable, float] | None = None
        self._interrupted = threading.Event()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let Ctrl-C end the waiting of all threads. Python tells only the main one."""
        in_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        raising = [
            number
            for number, handler in handlers.items()
            if in_main and handler is signal.default_int_handler
        ]

        def interrupt(*_: object) -> None:
            self._interrupted.set()
            raise KeyboardInterrupt

        for number in raising:
            signal.signal(number, interrupt)
        try:
            yield
        finally:
            self._interrupted.set()
            for number in raising:
                signal.signal(number, handlers[number])

    def _wait(self, error: StoreUnavailable, silent_since: float) -> None:
        now = time.monotonic()
        if self._down_since is None or silent_since - self._last_failure > self._patience + _LONGEST_PAUSE:
            self._down_since = silent_since
        since, self._last_failure = self._down_since or silent_since, now
        pause = min(_FIRST_PAUSE + now - since, _LONGEST_PAUSE)
        if now + pause > since + self._patience or self._interrupted.wait(pause):
            self._given_up = error, now + min(now - silent_since, _LONGEST_PAUSE)
            raise error

    def _retried(self, call: Callable[[], T], last_sign: Callable[[], float] = float) -> T:
        """An outage counts from the start of the call that met it, or from its `last_sign` of life."""
        while True:
            began = time.monotonic()
            if (given_up := self._given_up) and began < given_up[1]:
                raise given_up[0]
            try:
                result = call()
            except StoreUnavailable as error:
                self._wait(error, max(began, last_sign()))
            else:
                self._down_since = None
                return result

    def _resumed(self, rest: Callable[[], Iterator[T]]) -> Iterator[T]:
        """`rest` gives the items that have not been yielded yet."""
        while True:
            began = time.monotonic()
            try:
                for item in rest():
                    self._down_since = None
                    yield item
                    began = time.monotonic()
            except StoreUnavailable as error:
                self._wait(error, began)
            else:
                self._down_since = None
                return

    def read(self, key: str) -> StoredObject | None:
        if key.startswith(layout.HINTS):
            return briefly(lambda: self.inner.read(key), self.url)
        return self._retried(lambda: self.inner.read(key))

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        done = 0

        def rest() -> Iterator[bytes]:
            return self.inner.stream(key, offset + done, size and size - done)

        for chunk in self._resumed(rest):
            done += len(chunk)
            yield chunk

    def stat(self, key: str) -> ObjectInfo | None:
        return self._retried(lambda: self.inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        seen: set[str] = set()
        for info in self._resumed(lambda: (each for each in self.inner.list(prefix) if each.key not in seen)):
            seen.add(info.key)
            yield info

    def write(self, key: str, data: bytes) -> None:
        if key.startswith((layout.LEASES, layout.HINTS)):
            return self.inner.write(key, data)
        return self._retried(lambda: self.inner.write(key, data))

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        return self._retried(lambda: self.inner.swap(key, data, tag))

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        if key.startswith(layout.HINTS):
            return self.inner.upload(key, path, sent)
        return self._send(self.inner.upload, key, path, sent)

    def adopt(self, key: str, path: Path, sent: Sent | None = None) -> None:
        self._send(self.inner.adopt, key, path, sent)

    def _send(self, send: Callable[[str, Path, Sent], None], key: str, path: Path, sent: Sent | None) -> None:
        """A further try first takes back the bytes that the last one reported."""
        counts: list[int] = []
        moved = 0.0

        def count(size: int) -> None:
            nonlocal moved
            moved = time.monotonic() if size > 0 else moved
            counts.append(size)
            if sent:
                sent(size)

        def attempt() -> None:
            if counts:
                count(-sum(counts))
            send(key, path, count)

        self._retried(attempt, lambda: moved)

    def delete(self, key: str) -> None:
        if key.startswith(layout.LEASES):
            return self.inner.delete(key)
        return self._retried(lambda: self.inner.delete(key))

    def move(self, key: str, destination: str) -> None:
        self._retried(lambda: self.inner.move(key, destination))

    def sweep(self, before: float) -> int:
        return self._retried(lambda: self.inner.sweep(before))

    def keeps_versions(self) -> bool:
        return self.inner.keeps_versions()

    def honours_conditions(self) -> bool:
        return self.inner.honours_conditions()
