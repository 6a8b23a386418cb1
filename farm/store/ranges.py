"""Fetching from a store: ranges of a blob into a file, in parallel, or a small blob into memory."""

import hashlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from farm.errors import StoreUnavailable
from farm.records import MAX_RECORD_BYTES, Blob
from farm.store import layout
from farm.store.backends.base import Sent
from farm.store.backends.retry import resumed_stream
from farm.store.store import Store
from farm.util.backoff import Backoff
from farm.util.hashing import hash_bytes

T = TypeVar("T")
_STREAMS = 8


class RangeFetcher:
    """Copies ranges of one blob to the same places in a file that exists.

    `advanced` is called with the size of each piece, and with a negative size when a range proves wrong.
    `downloaded` counts all that came, and `reached` has for the end of each range how far it has come.
    """

    def __init__(self, store: Store, blob: Blob, path: Path, advanced: Sent) -> None:
        self._backend, self._size, self._path, self._advanced = store.backend, blob.size, path, advanced
        self.key = layout.blob_key(blob.sha256)
        self.downloaded = 0
        self.reached: dict[int, int] = {}
        self._stop = threading.Event()
        self._backoff = Backoff(first=0.4, stop=self._stop)
        # The kernel takes one write to a file at a time, and the others would spin where they could hash.
        self._writing = threading.Lock()

    def in_parallel(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        """Do `work`, which calls `fetch`, for each item. The first error ends the others and is raised."""
        pool = ThreadPoolExecutor(_STREAMS)
        try:
            for future in wait([pool.submit(work, item) for item in items], None, FIRST_EXCEPTION).done:
                future.result()
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)

    def fetch(self, offset: int, size: int, sha256: str | None = None) -> bool:
        """Whether the range arrived whole, and with that hash if one is given."""
        if self._stop.is_set():
            return False
        seen, done = hashlib.sha256(), 0
        # Asking for a byte past the end shows a blob that is too long.
        asked = size + (offset + size == self._size)
        with self._path.open("r+b") as file:
            file.seek(offset)
            for chunk in resumed_stream(self._backend, self._backoff, self.key, offset, asked):
                if self._stop.is_set() or done + len(chunk) > size:
                    break
                if sha256:
                    seen.update(chunk)
                with self._writing:
                    self.downloaded += file.write(chunk)
                done += len(chunk)
                self.reached[offset + size] = offset + done
                self._advanced(len(chunk))
            else:
                if done == size and sha256 in (None, seen.hexdigest()):
                    return True
        self._advanced(-done)
        return False


def stream_bytes(store: Store, digest: str) -> bytes:
    """A small blob, checked. It is streamed, so that a slow link shows progress to a deadline.

    If the stream goes wrong, `get_bytes` tries again and names the fault.
    """
    data = bytearray()
    with suppress(FileNotFoundError, StoreUnavailable):
        for piece in store.backend.stream(layout.blob_key(digest)):
            data += piece
            if len(data) > MAX_RECORD_BYTES:
                break
    return bytes(data) if hash_bytes(bytes(data)) == digest else store.get_bytes(digest)
