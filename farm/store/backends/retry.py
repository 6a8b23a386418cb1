"""Waiting out a store that is down, so that an outage does not cost a finished build."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from farm.errors import StoreUnavailable
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, Sent, StoredObject
from farm.util.backoff import Backoff
from farm.util.deadline import Deadline
from farm.util.text import parse_duration

T = TypeVar("T")
PATIENCE = "FARM_STORE_PATIENCE"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0
_BRIEF_SECONDS = 10.0


def briefly(call: Callable[[], T], url: str) -> T:
    """One call to a store, which is abandoned if it takes more than a few seconds."""
    return Deadline(_BRIEF_SECONDS, f"{url} gave no answer within {_BRIEF_SECONDS:g} s.").call(call)


def resumed_stream(
    backend: Backend, backoff: Backoff, key: str, offset: int, size: int | None
) -> Iterator[bytes]:
    """`backend.stream`, going on from the same byte when the connection breaks."""
    done = 0

    def rest() -> Iterator[bytes]:
        return backend.stream(key, offset + done, size and size - done)

    for chunk in backoff.each(rest):
        done += len(chunk)
        yield chunk


class _Patience(Backoff):
    """A back-off that is limited by the length of the outage, which all its calls share."""

    def __init__(self, seconds: float) -> None:
        super().__init__(first=_FIRST_PAUSE, longest=_LONGEST_PAUSE)
        self._seconds = seconds
        self._down_since: float | None = None
        self._last_failure = self._last_sent = 0.0
        self._given_up: tuple[StoreUnavailable, float] | None = None

    def call(self, request: Callable[[], T]) -> T:
        if (given_up := self._given_up) and time.monotonic() < given_up[1]:
            raise given_up[0]
        return super().call(request)

    def sent(self) -> None:
        """Note an upload's progress. If it breaks, the outage counts from here and not from its start."""
        self._last_sent = time.monotonic()

    def _answered(self) -> None:
        self._down_since = None

    def _wait(self, error: StoreUnavailable, failures: int, silent_since: float) -> bool:
        now, silent_since = time.monotonic(), max(silent_since, self._last_sent)
        since = self._down_since
        if since is None or silent_since - self._last_failure > self._seconds + _LONGEST_PAUSE:
            since = self._down_since = silent_since
        self._last_failure, pause = now, self._pause(failures)
        if now + pause > since + self._seconds or self.stop.wait(pause):
            self._given_up = error, now + min(now - silent_since, _LONGEST_PAUSE)
            return False
        return True


class RetryingBackend(Backend):
    """A back end that tries each call again until an outage has lasted `FARM_STORE_PATIENCE` (2m).

    After that each call gets one try. If that try was slow to fail, calls fail at once for up to 10 s.
    A writer's first probe and lease are tried once, so that a wrong address is reported at once. Leases
    have their own renewal, and hints are not worth waiting for.
    """

    def __init__(self, inner: Backend, patience: str | None = None) -> None:
        self.inner, self.url = inner, inner.url
        self._patience = _Patience(parse_duration(patience or os.environ.get(PATIENCE) or "2m"))
        self._retried, inner.part_backoff = self._patience.call, self._patience

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let Ctrl-C end the retries of all threads. Python raises it only in the main one."""
        in_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        raising = [
            number
            for number, handler in handlers.items()
            if in_main and handler is signal.default_int_handler
        ]

        def interrupt(*_: object) -> None:
            self._patience.stop.set()
            raise KeyboardInterrupt

        for number in raising:
            signal.signal(number, interrupt)
        try:
            yield
        finally:
            self._patience.stop.set()
            for number in raising:
                signal.signal(number, handlers[number])

    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        if key.startswith(layout.HINTS):
            return briefly(lambda: self.inner.read(key, known), self.url)
        return self._retried(lambda: self.inner.read(key, known))

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        return resumed_stream(self.inner, self._patience, key, offset, size)

    def stat(self, key: str) -> ObjectInfo | None:
        return self._retried(lambda: self.inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        seen: set[str] = set()
        for info in self._patience.each(lambda: (i for i in self.inner.list(prefix) if i.key not in seen)):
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
        """Each retry first subtracts the bytes that the failed try reported as progress."""
        counts: list[int] = []

        def count(size: int) -> None:
            if size > 0:
                self._patience.sent()
            counts.append(size)
            if sent:
                sent(size)

        def attempt() -> None:
            if counts:
                count(-sum(counts))
            send(key, path, count)

        self._retried(attempt)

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
