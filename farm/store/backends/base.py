"""The small interface that a folder, a bucket and a web server all offer."""

import codecs
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from farm.errors import BadInput, StoreUnavailable
from farm.util.backoff import Backoff
from farm.util.hashing import CHUNK

Sent = Callable[[int], None]
# Received bytes are passed on when there are this many, or after this many seconds.
_ENOUGH_BYTES, _ENOUGH_TIME = CHUNK // 4, 0.05
_WORTH_A_FULL_READ = 32 << 10


class CredentialsExpired(StoreUnavailable):
    """An outage that ends when the credentials are renewed."""


class LoginExpired(CredentialsExpired):
    """Expired credentials that only a person can renew. A build waits for that, and a pull fails."""


def is_web_page(data: bytes, content_type: str = "") -> bool:
    """Whether these are the first bytes of HTML, as a gateway or a portal answers in a store's place."""
    start = data[:512].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    return start.startswith(b"<") and ("html" in content_type or b"html" in start)


def web_page_error(place: str) -> StoreUnavailable:
    return StoreUnavailable(
        f"{place} gave a web page. Check the address, and any gateway or login page in the way."
    )


def clock_advice() -> str:
    return f"This machine's clock says {time.strftime('%Y-%m-%d %H:%M', time.gmtime())} UTC: is that right?"


class _Response(Protocol):
    """The body of an answer, as urllib3 gives it."""

    def read(self, size: int, /) -> bytes: ...
    def read1(self, size: int, /) -> bytes: ...
    def fileno(self) -> int: ...
    def isclosed(self) -> bool: ...


def buffered_read1(response: _Response, url: str) -> Callable[[int], bytes]:
    """A `read1` that takes more of what the socket has buffered. Over TLS, the plain one gives 16 KiB."""

    def read1(most: int) -> bytes:
        # Half leaves room for the framing of TLS and HTTP, so that this read does not wait.
        ready = 0 if response.isclosed() else _unread_bytes(response.fileno()) // 2
        return response.read(min(most, ready)) if ready >= _WORTH_A_FULL_READ else response.read1(most)

    return read1 if url.startswith("https:") else response.read1


def _unread_bytes(socket: int) -> int:
    if sys.platform == "win32":
        return 0
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(socket, termios.FIONREAD, bytes(4)), sys.byteorder)


def read_chunks(read1: Callable[[int], bytes], size: int | None = None) -> Iterator[bytes]:
    """Up to `size` bytes of a connection: in large chunks while it is fast, else as they come.

    `read1` must wait only for the first byte, since a read that waits for them all hides their progress.
    """
    left, ended = sys.maxsize if size is None else size, False
    while left and not ended:
        pieces, gathered, due = [], 0, time.monotonic() + _ENOUGH_TIME
        try:
            while piece := read1(min(CHUNK, left) - gathered):
                pieces.append(piece)
                gathered += len(piece)
                if gathered >= min(_ENOUGH_BYTES, left) or time.monotonic() >= due:
                    break
        except Exception:
            if pieces:  # the caller resumes after them
                yield b"".join(pieces)
            raise
        left, ended = left - gathered, not piece
        if pieces:
            yield b"".join(pieces)


@dataclass(frozen=True)
class StoredObject:
    """A small object, and the tag to quote when replacing exactly this version of it."""

    data: bytes
    tag: str


@dataclass(frozen=True)
class ObjectInfo:
    """An object as a listing shows it. Objects with one `tag`, where there is any, have the same bytes."""

    key: str
    size: int
    modified: float
    tag: str | None = None


class Backend(ABC):
    """A place that holds objects under keys like `a/b`. Each appears whole or not at all.

    Faults that may pass are raised as `StoreUnavailable`, and missing rights as `BadInput`.
    One that uploads in parts tries each again by `part_backoff`, so that the others need not be sent again.
    """

    url: str
    part_backoff = Backoff(1)

    @abstractmethod
    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        """A small object, cut just past the size limit of records; None if it is not there.

        With `known`, the request may be conditional, and gives `known` back if that is still current.
        """

    def serves_ranges(self, key: str) -> bool:
        """Whether the server answers a range request with that range alone."""
        return True

    @abstractmethod
    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        """An object or a range of it, in chunks. `FileNotFoundError` if it is not there."""

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None: ...

    @abstractmethod
    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Every object below `prefix`, which is empty or ends in a slash."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        """Write only if the object still has `tag`, or for None is absent. False if it has changed."""

    @abstractmethod
    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        """Write a file of any size; `sent` is called with each further number of bytes."""

    def adopt(self, key: str, path: Path, sent: Sent | None = None) -> None:
        """Upload a file that nobody will write to again, which may save a copy."""
        self.upload(key, path, sent)

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object, if it is there."""

    def move(self, key: str, destination: str) -> None:
        """Give an object another key. It counts as written now."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "object")
            with copy.open("wb") as file:
                file.writelines(self.stream(key))
            self.upload(destination, copy)
        self.delete(key)

    def honours_conditions(self) -> bool:
        """Whether the server enforces the conditions of `swap`. Some S3 servers ignore them."""
        return True

    def keeps_versions(self) -> bool:
        """Whether answers so far have shown that `delete` only hides an object, and frees no space."""
        return False

    def sweep(self, before: float) -> int:
        """Remove the unfinished writes that are older than `before`, and return their number."""
        return 0


class ReadOnlyBackend(Backend):
    """A back end that refuses every write."""

    def _refuse(self, what: str = "written to") -> NoReturn:
        raise BadInput(f"{self.url} is read-only, and cannot be {what}. Give the s3:// store behind it.")

    def write(self, key: str, data: bytes) -> NoReturn:
        self._refuse()

    def swap(self, key: str, data: bytes, tag: str | None) -> NoReturn:
        self._refuse()

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> NoReturn:
        self._refuse()

    def delete(self, key: str) -> NoReturn:
        self._refuse()
