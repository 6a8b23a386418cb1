"""One blob into one file: ranges in parallel, each hashed as it arrives."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from farm.deploy.deadline import Deadline
from farm.errors import FarmError, IntegrityError, StoreUnavailable
from farm.records import Blob, Entry, Part
from farm.store import layout
from farm.store.backends.base import Sent, is_web_page, web_page_error
from farm.store.delta import STREAMS, Delta, Transfer
from farm.store.store import Store
from farm.util.hashing import CHUNK

_BREAKS = 5


def parts_of(blob: Blob) -> tuple[Part, ...]:
    """The blob's parts if they cover it exactly, else the whole as one part."""
    edges = [0, *accumulate(part.size for part in blob.parts)]
    tiled = [*(part.offset for part in blob.parts), blob.size] == edges
    if len(blob.parts) > 1 and tiled and all(part.size > 0 for part in blob.parts):
        return blob.parts
    return (_whole(blob),)


def _whole(blob: Blob) -> Part:
    return Part(offset=0, size=blob.size, sha256=blob.sha256)


def download(
    store: Store,
    blob: Blob,
    path: Path,
    advanced: Sent,
    seeds: Sequence[Path] = (),
    deadline: Deadline | None = None,
) -> Transfer:
    """Make `path` hold the blob, keeping the parts that are there already.

    An engine with a chunk index is first put together from `seeds`. That is only an attempt: every part
    is then checked as ever, and a wrong one is fetched whole.
    """
    path.touch()
    told: list[int] = []

    def advanced_for_now(size: int) -> None:
        told.append(size)
        advanced(size)

    delta = Delta(store, blob, path, advanced_for_now)
    if isinstance(blob, Entry) and blob.chunks:
        with suppress(FarmError, FileNotFoundError):
            delta.apply(blob.chunks, seeds)
        if deadline:  # the attempt may have used it up
            deadline.progressed()
    if told:
        advanced(-sum(told))
    fetched = _complete(store, blob, path, advanced)
    return Transfer(delta.downloaded + fetched, max(0, delta.reused - fetched))


def _complete(store: Store, blob: Blob, path: Path, advanced: Sent) -> int:
    job, parts = _Download(store, blob, path, advanced), parts_of(blob)
    if len(parts) > 1 and not store.backend.serves_ranges(job.key):
        parts = (_whole(blob),)
    with ThreadPoolExecutor(STREAMS) as pool:
        try:
            futures = [pool.submit(job.complete, part) for part in parts]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            job.stop.set()
    if path.stat().st_size > blob.size:
        with path.open("r+b") as file:
            file.truncate(blob.size)
    return sum(future.result() for future in futures)


class _Download:
    """The state that the streams of one download share."""

    def __init__(self, store: Store, blob: Blob, path: Path, advanced: Sent) -> None:
        self.store, self.blob, self.path, self.advanced = store, blob, path, advanced
        self.key = layout.blob_key(blob.sha256)
        self.left_over = path.stat().st_size
        self.stop = threading.Event()
        # The kernel takes one write to a file at a time, and the others would spin where they could hash.
        self.writing = threading.Lock()

    def complete(self, part: Part) -> int:
        if self.stop.is_set():
            return 0
        with self.path.open("r+b") as file:
            if part.offset + part.size <= self.left_over and self._holds(file, part):
                self.advanced(part.size)
                return 0
            # Bytes can also be spoilt on the way, so a wrong part gets a second chance.
            for attempt in (1, 2):
                if self._fetch(file, part) or self.stop.is_set():
                    return part.size * attempt
        with suppress(FileNotFoundError):
            if is_web_page(b"".join(self.store.backend.stream(self.key, 0, 512))):
                raise web_page_error(f"{self.store.url}/{self.key}")
        raise self._damaged("does not match its size and hash")

    def _holds(self, file: BinaryIO, part: Part) -> bool:
        seen, left = hashlib.sha256(), part.size
        file.seek(part.offset)
        while left > 0 and (chunk := file.read(min(CHUNK, left))):
            seen.update(chunk)
            left -= len(chunk)
        return seen.hexdigest() == part.sha256

    def _fetch(self, file: BinaryIO, part: Part) -> bool:
        """Read a part, going on from the same byte when the connection breaks."""
        seen, done, breaks = hashlib.sha256(), 0, 0
        # Asking for a byte past the end shows a blob that is too long.
        asked = part.size + (part.offset + part.size == self.blob.size)
        file.seek(part.offset)
        while True:
            before = done
            try:
                for chunk in self.store.backend.stream(self.key, part.offset + done, asked - done):
                    if self.stop.is_set() or done + len(chunk) > part.size:
                        self.advanced(-done)
                        return False
                    seen.update(chunk)
                    with self.writing:
                        file.write(chunk)
                    done += len(chunk)
                    self.advanced(len(chunk))
                break
            except FileNotFoundError:
                raise self._damaged("is missing") from None
            except StoreUnavailable:
                breaks = 1 if done > before else breaks + 1
                if breaks == _BREAKS or (done == 0 and breaks == 2) or self.stop.wait(0.1 * breaks):
                    raise
        if done == part.size and seen.hexdigest() == part.sha256:
            return True
        self.advanced(-done)
        return False

    def _damaged(self, how: str) -> IntegrityError:
        return IntegrityError(
            f"{self.store.url}/{self.key} {how}. Run `farm fsck --repair` on the store, and submit again."
        )
