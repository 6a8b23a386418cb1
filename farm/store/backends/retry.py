"""Waiting out a store that is down, so that an outage does not cost a finished build."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from farm.errors import StoreUnavailable
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, Sent, StoredObject
from farm.util.text import parse_duration

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 10.0


class RetryingBackend(Backend):
    """A back end that tries each call again until an outage has lasted `FARM_STORE_PATIENCE` (2m).

    The probe and the lease with which a writer begins are tried once, so that a wrong address is
    reported at once. A lease is renewed on a clock of its own.
    """

    def __init__(self, inner: Backend) -> None:
        self.inner, self.url = inner, inner.url
        self._patience = parse_duration(os.environ.get("FARM_STORE_PATIENCE") or "2m")
        self._down_since: float | None = None

    def _wait(self, error: StoreUnavailable) -> None:
        now = time.monotonic()
        since = self._down_since = self._down_since or now
        pause = min(_FIRST_PAUSE + now - since, _LONGEST_PAUSE)
        if now + pause > since + self._patience:
            raise error
        time.sleep(pause)

    def _retried(self, call: Callable[[], T]) -> T:
        while True:
            try:
                result = call()
            except StoreUnavailable as error:
                self._wait(error)
            else:
                self._down_since = None
                return result

    def _resumed(self, rest: Callable[[], Iterator[T]]) -> Iterator[T]:
        """`rest` gives the items that have not been yielded yet."""
        while True:
            try:
                for item in rest():
                    self._down_since = None
                    yield item
            except StoreUnavailable as error:
                self._wait(error)
            else:
                self._down_since = None
                return

    def read(self, key: str) -> StoredObject | None:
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
        if key.startswith(layout.LEASES):
            return self.inner.write(key, data)
        return self._retried(lambda: self.inner.write(key, data))

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        return self._retried(lambda: self.inner.swap(key, data, tag))

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        self._send(self.inner.upload, key, path, sent)

    def adopt(self, key: str, path: Path, sent: Sent | None = None) -> None:
        self._send(self.inner.adopt, key, path, sent)

    def _send(self, send: Callable[[str, Path, Sent], None], key: str, path: Path, sent: Sent | None) -> None:
        """A further try first takes back the bytes that the last one reported."""
        counts: list[int] = []

        def count(size: int) -> None:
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

    def honours_conditions(self) -> bool:
        return self.inner.honours_conditions()
