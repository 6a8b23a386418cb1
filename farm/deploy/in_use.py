"""Marks on the cached files of loaded engines, which a trim leaves alone. They end with their process."""

import os
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from farm.records import Entry
from farm.util.files import cache_root

_FOLDER = "in-use"


def mark_in_use(entry: Entry, user: object) -> None:
    """Keep the entry's files for as long as `user` lives: an unloaded engine reads them again."""
    mark = cache_root() / _FOLDER / uuid.uuid4().hex
    with suppress(OSError, TypeError):  # the cache may be read-only, and not all objects can be watched
        mark.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(mark.with_suffix(".lock"), thread_local=False)
        weakref.finalize(user, _unmark, mark, held, os.getpid())
        held.acquire()
        mark.with_suffix(".digests").write_text(" ".join(blob.sha256 for blob in entry.blobs()))


def _unmark(mark: Path, held: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            mark.with_suffix(".digests").unlink(missing_ok=True)
            held.release()
            mark.with_suffix(".lock").unlink(missing_ok=True)


def digests_in_use() -> set[str]:
    found: set[str] = set()
    for mark in (cache_root() / _FOLDER).glob("*.digests"):
        probe = FileLock(mark.with_suffix(".lock"))
        try:
            probe.acquire(timeout=0)
        except OSError:  # it is held, or the cache is read-only
            with suppress(FileNotFoundError):
                found.update(mark.read_text().split())
        else:
            _unmark(mark, probe, os.getpid())
    return found
