"""Pulled files, shared by the processes of a machine.

    engines/<sha256>/file/<name>    the checked bytes
    engines/<sha256>/seal-<id>      the file's fingerprint when it was checked; its mtime is the last use
    engines/<sha256>/partial        a download under way, or broken off

A sealed file is served with no lock. Files are changed only under the digest's lock.
"""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from farm.deploy.download import download, parts_of
from farm.deploy.names import ENGINE
from farm.errors import BadInput, FarmError, IntegrityError
from farm.records import Blob, Entry
from farm.store.delta import Transfer
from farm.store.store import Store
from farm.util.deadline import TICK, Deadline
from farm.util.files import cache_root, sync_file, write_atomic
from farm.util.hashing import canonical, fingerprint, hash_file, hash_value
from farm.util.progress import Event, Progress, transfer
from farm.util.text import format_size

if TYPE_CHECKING:
    from filelock import BaseFileLock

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


def has_room(folder: Path, size: int) -> bool:
    usage = shutil.disk_usage(folder)
    return size <= usage.free or usage.total == 0  # some file systems do not tell


def lock(name: str) -> "BaseFileLock":
    from filelock import FileLock

    folder = cache_root() / LOCKS
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / name)


def drop_partial(folder: Path) -> bool:
    """Remove the download in an item's folder, unless it is under way."""
    with suppress(OSError), lock(folder.name).acquire(timeout=0):  # a Timeout is an OSError
        (folder / PARTIAL).unlink()
        return True
    return False


@cache
def _boot() -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


class CachedFile:
    """The place of one blob in the cache, under the name that its users expect."""

    def __init__(self, blob: Blob, name: str) -> None:
        self.blob = blob
        self._folder = cache_root() / ENGINES / blob.sha256
        self.path = self._folder / "file" / name.rpartition("/")[2]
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
            self._write_seal(now, boot=None)
        return True

    def fetch(
        self,
        store: Callable[[], Store],
        title: str,
        progress: Progress,
        recheck: bool,
        deadline: Deadline | None,
    ) -> Transfer:
        """Download the file unless it is there already, and return the bytes that this took."""
        if not recheck and self._has_valid_seal():
            return Transfer()
        if not os.access(self._folder, os.W_OK) and self.is_intact(recheck):
            return Transfer()
        with self._explained(), self._locked(deadline):
            if self.is_intact(recheck):
                return Transfer()
            if self.path.exists():
                progress(Event("warning", f"The cached copy of {title} is damaged, and is fetched again."))
                self.path.unlink()
            return self._download(store(), title, progress, deadline)

    @contextmanager
    def _locked(self, deadline: Deadline | None) -> Iterator[None]:
        """Another process may be downloading the file. Its progress counts as this pull's."""
        from filelock import Timeout

        held, seen = lock(self.blob.sha256), None
        while not held.is_locked:
            try:
                held.acquire(timeout=TICK)
            except Timeout:
                if deadline:
                    with suppress(OSError):
                        if seen != (seen := fingerprint(self._folder / PARTIAL)):
                            deadline.progressed()
                    deadline.waiting()
        try:
            yield
        finally:
            held.release()

    def _seeds(self) -> list[Path]:
        """The cached engines that may share chunks with this one, the last used first."""
        used: dict[Path, float] = {}
        if isinstance(self.blob, Entry) and self.blob.chunks:
            for path in self._folder.parent.glob(f"*/file/{ENGINE}"):
                with suppress(OSError):
                    if self.blob.size / _SIZE_FACTOR <= path.stat().st_size <= self.blob.size * _SIZE_FACTOR:
                        used[path] = (path.parents[1] / self._seal.name).stat().st_mtime
        return sorted(used, key=used.__getitem__, reverse=True)[:_SEEDS]

    def _require_room(self, partial: Path) -> None:
        """If room is short, unfinished downloads of other files are removed first."""
        needed = self.blob.size
        with suppress(FileNotFoundError):
            status = partial.stat()
            needed -= min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)  # it has holes
        if not has_room(self._folder, needed):
            for other in self._folder.parent.glob(f"*/{PARTIAL}"):
                drop_partial(other.parent)
            if not has_room(self._folder, needed):
                partial.unlink(missing_ok=True)
                raise self._no_room()

    def _no_room(self) -> NoRoom:
        way_out = (
            "Free some with `farm cache --max-size SIZE`, which keeps the last good engines, "
            "or set FARM_CACHE to a larger disk."
        )
        return NoRoom(next(filter(Path.exists, self._folder.parents[1:])), self.blob.size, way_out)

    def _has_valid_seal(self) -> bool:
        with suppress(OSError):
            return self._is_sealed(fingerprint(self.path)) and self.is_intact()
        return False

    def _download(self, store: Store, title: str, progress: Progress, deadline: Deadline | None) -> Transfer:
        partial = self._folder / PARTIAL
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._require_room(partial)
        try:
            with transfer("download", title, self.blob.size, progress) as advanced:
                fetched = download(store, self.blob, partial, advanced, self._seeds(), deadline)
        except (IntegrityError, OSError):
            partial.unlink(missing_ok=True)
            raise
        if _boot() is None:
            sync_file(partial)
        # Set the mtime back, so that even a write in this same clock tick changes the fingerprint.
        os.utime(partial, (time.time(), time.time() - 5))
        os.replace(partial, self.path)
        self._write_seal(fingerprint(self.path), _boot())
        return fetched

    def _is_sealed(self, now: list[int]) -> bool:
        with suppress(OSError, ValueError):
            return json.loads(self._seal.read_bytes()) in (
                [now, self._parts_hash, b] for b in (None, _boot())
            )
        return False

    def _write_seal(self, seen: list[int], boot: str | None) -> None:
        """A seal with a `boot` lasts until the next one: a power cut may spoil a file that was not synced."""
        write_atomic(self._seal, canonical([seen, self._parts_hash, boot]))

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
