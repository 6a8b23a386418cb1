"""Pulled files, shared by the processes of a machine.

    engines/<sha256>/file/<name>    the checked bytes
    engines/<sha256>/seal-<id>      the file's fingerprint when it was checked; its mtime is the last use
    engines/<sha256>/partial        a download under way, or broken off; `partial.reached` says how far

A sealed file is served with no lock. Files are changed only under the digest's lock.
"""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.deploy.download import BlobMissing, download, parts_of
from farm.deploy.names import ENGINE, on_disk
from farm.errors import BadInput, FarmError, IntegrityError
from farm.records import Blob, Entry
from farm.store.delta import Transfer
from farm.store.store import Store
from farm.util.deadline import TICK, Deadline
from farm.util.files import cache_root, sync_file, sync_folder, write_atomic
from farm.util.hashing import canonical, fingerprint, hash_file, hash_value
from farm.util.progress import Event, Progress, transfer
from farm.util.text import format_size

ENGINES = "engines"
LOCKS = "pull-locks"
PARTIAL = "partial"
# At most this many cached engines are sampled for chunks, of a size within this factor of the new one.
_SEEDS, _SIZE_FACTOR = 24, 4


class NoRoom(FarmError):
    """The disk is too full for a release."""

    def __init__(self, folder: Path, size: int, way_out: str) -> None:
        free = format_size(shutil.disk_usage(folder).free)
        super().__init__(f"{folder} has no room for {format_size(size)}: {free} are free.\n{way_out}")


class CacheChanged(Exception):
    """A file has left the cache, or was damaged there, since this pull verified it."""


def has_room(folder: Path, size: int) -> bool:
    usage = shutil.disk_usage(folder)
    return size <= usage.free or usage.total == 0  # some file systems do not tell


def lock_path(name: str) -> Path:
    return cache_root() / LOCKS / name


@contextmanager
def locked(
    path: Path, waiting: Callable[[], None] = lambda: None, *, optional: bool = False
) -> Iterator[None]:
    """Hold a lock whose file goes with it. `waiting` may end the wait by raising.

    An `optional` lock is done without where its file cannot be made.
    """
    from filelock import FileLock, Timeout

    held = FileLock(path)
    with suppress(*(OSError,) if optional else ()):
        path.parent.mkdir(parents=True, exist_ok=True)
        while not held.is_locked:
            try:
                held.acquire(timeout=TICK)
            except Timeout:
                waiting()
    try:
        yield
    finally:
        if held.is_locked:
            with suppress(OSError):  # on Windows, the release removes it
                path.unlink()
            held.release()


class CachedFile:
    """The place of one blob in the cache, under the name that its users expect."""

    def __init__(self, blob: Blob, name: str) -> None:
        self.blob = blob
        self._folder = cache_root() / ENGINES / blob.sha256
        self.path = self._folder / "file" / on_disk(name.rpartition("/")[2])
        self._seal = self._folder / f"seal-{hash_value(self.path.name)[:16]}"
        # A download is checked by its parts, so its seal only counts for a manifest with the same parts.
        self._parts_hash = hash_value([(part.size, part.sha256) for part in parts_of(blob)])

    def is_intact(self, recheck: bool = False) -> bool:
        """Whether the right bytes are there. They are hashed only if the file may have changed."""
        try:
            now = fingerprint(self.path)
            if not recheck and self._is_sealed(now):
                with suppress(OSError):
                    os.utime(self._seal)
                return True
            if now[0] != self.blob.size or hash_file(self.path) != self.blob.sha256:
                self._seal.unlink(missing_ok=True)
                return False
        except OSError:
            return False
        with suppress(OSError):  # a cache may be read-only
            sync_file(self.path)
            self._write_seal(now)
        return True

    def fetch(
        self,
        store: Callable[[], Store],
        title: str,
        progress: Progress,
        recheck: bool,
        deadline: Deadline,
    ) -> Transfer:
        """Download the file unless another process does, and return the bytes that this took."""
        seen = self._downloaded()

        def waiting() -> None:
            """The progress of the other process counts as this pull's."""
            nonlocal seen
            if (now := self._downloaded()) > seen:
                deadline.progressed(now - seen)
                seen, deadline.left = now, self.blob.size - now
            deadline.waiting()

        try:
            with self._explained(), locked(lock_path(self.blob.sha256), waiting):
                if self.is_intact(recheck):
                    return Transfer()
                if self.path.exists():
                    progress(
                        Event("warning", f"The cached copy of {title} is damaged, and is fetched again.")
                    )
                    self.path.unlink()
                return self._download(store(), title, progress, deadline)
        finally:
            deadline.left = None

    def _seeds(self) -> list[Path]:
        """The cached engines that may share chunks with this one, the last used first."""
        used: dict[Path, float] = {}
        if isinstance(self.blob, Entry) and self.blob.chunks:
            for path in self._folder.parent.glob(f"*/file/{ENGINE}"):
                with suppress(OSError):
                    if self.blob.size / _SIZE_FACTOR <= path.stat().st_size <= self.blob.size * _SIZE_FACTOR:
                        used[path] = (path.parents[1] / self._seal.name).stat().st_mtime
        return sorted(used, key=used.__getitem__, reverse=True)[:_SEEDS]

    def _downloaded(self) -> int:
        with suppress(OSError):
            status = (self._folder / PARTIAL).stat()
            return min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)  # it has holes
        return 0

    def _no_room(self) -> NoRoom:
        way_out = (
            "Free some with `farm cache --max-size SIZE`, which keeps the last good engines, "
            "or set FARM_CACHE to a larger disk."
        )
        return NoRoom(next(filter(Path.exists, self._folder.parents[1:])), self.blob.size, way_out)

    def _download(self, store: Store, title: str, progress: Progress, deadline: Deadline) -> Transfer:
        partial = self._folder / PARTIAL
        self.path.parent.mkdir(parents=True, exist_ok=True)

        def report(event: Event) -> None:
            deadline.left = self.blob.size - event.done if event.done else None
            progress(event)

        try:
            if not has_room(self._folder, self.blob.size - self._downloaded()):
                raise self._no_room()
            with transfer("download", title, self.blob.size, report) as advanced:
                fetched = download(store, self.blob, partial, advanced, self._seeds(), deadline)
        except (IntegrityError, OSError, NoRoom) as error:
            if not (isinstance(error, BlobMissing) and self._downloaded()):
                for path in self._folder.glob(f"{PARTIAL}*"):
                    path.unlink()
            raise
        # Set the mtime back, so that even a write in this same clock tick changes the fingerprint.
        os.utime(partial, (time.time(), time.time() - 5))
        sync_file(partial)
        size_and_time = fingerprint(partial)[:2]
        os.replace(partial, self.path)
        if (now := fingerprint(self.path))[:2] == size_and_time:
            self._write_seal(now)
        for folder in self.path.parents[:3]:
            sync_folder(folder)
        return fetched

    def _is_sealed(self, now: list[int]) -> bool:
        with suppress(OSError, ValueError):
            return bool(json.loads(self._seal.read_bytes()) == [now, self._parts_hash])
        return False

    def _write_seal(self, seen: list[int]) -> None:
        write_atomic(self._seal, canonical([seen, self._parts_hash]))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._no_room() from error
            raise BadInput(
                f"The cache {cache_root()} cannot be used: {error.strerror or error}.\n"
                "Set FARM_CACHE to a folder that you can write to."
            ) from error
