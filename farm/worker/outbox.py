"""Finished work on its way to the store. What an outage leaves here, the next submit only uploads."""

import shutil
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock

from farm import __version__
from farm.records import Blob
from farm.store.store import Store, describe_file
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import hash_value
from farm.util.progress import Event, Progress
from farm.worker import encoding
from farm.worker.settings import RunSettings
from farm.worker.task_context import Upload
from farm.worker.tasks import AnyTask, Completed

_KEPT_SECONDS = 7 * 24 * 3600
_RESULT = "result.json"


@dataclass(frozen=True)
class PendingResult:
    """The result of one task and the files that it names, held by this process until `release`."""

    folder: Path
    lock: FileLock
    result: Completed[Any]
    uploads: Sequence[Upload]

    def send(self, store: Store, progress: Progress) -> None:
        for upload in self.uploads:
            path = self.folder / upload.path
            if upload.name is None:
                store.backend.write(upload.key, path.read_bytes())
            else:
                store.backend.adopt(upload.key, path, partial(_count, [0], upload, progress))

    def release(self, *, keep: bool) -> None:
        if not keep:
            (self.folder / _RESULT).unlink(missing_ok=True)
        self.lock.release()
        if not keep:
            shutil.rmtree(self.folder, ignore_errors=True)


def _count(done: list[int], upload: Upload, progress: Progress, count: int) -> None:
    done[0] += count
    progress(Event("upload", upload.name or "", done[0], upload.blob.size))


class Outbox:
    """This machine's pending results for one store.

    Workers keep engines here, and the `driver` keeps the records that it has yet to write. A run takes only
    what a run like it left: a signing run must not sign what was built with the unsigned timing caches,
    `--rebuild` and `--recheck` want nothing that an ordinary run made, and another release of farm may
    store a result in another way.
    """

    def __init__(self, settings: RunSettings, *, driver: bool = False) -> None:
        self._root = cache_root() / "outbox"
        scope = [__version__, settings.store, settings.timing_caches, settings.options.rebuild, driver]
        self._folder = self._root / hash_value(scope)[:16]
        self._sweep()

    def keys(self) -> tuple[str, ...]:
        return tuple(unquote(path.parent.stem) for path in self._folder.glob(f"*/{_RESULT}"))

    def put(self, key: str, result: Completed[Any], uploads: Iterable[Upload] = ()) -> PendingResult:
        """Keep a result. The files of `uploads` are moved into the outbox."""
        folder = self._folder / f"{quote(key, safe='')}.{uuid.uuid4().hex[:8]}"
        folder.mkdir(parents=True, mode=0o700)
        moved: list[Upload] = []
        pending = PendingResult(folder, _claimed(folder), result, moved)
        try:
            for number, upload in enumerate(uploads):
                shutil.move(upload.path, folder / str(number))
                moved.append(replace(upload, path=str(number)))
            write_atomic(folder / _RESULT, encoding.encode([result, moved]).encode())
        except BaseException:
            pending.release(keep=False)
            raise
        return pending

    def take(self, task: AnyTask, store: Store) -> PendingResult | None:
        """A whole result for this task that nobody holds. One older than the stored record is dropped."""
        pending = self._whole(task.key)
        if pending is None:
            return None
        try:
            record = store.backend.stat(next(iter(task.places(pending.result.record)), task.place))
        except BaseException:
            pending.release(keep=True)
            raise
        if record and record.modified > (pending.folder / _RESULT).stat().st_mtime:
            pending.release(keep=False)
            return None
        return pending

    def _whole(self, key: str) -> PendingResult | None:
        for path in self._folder.glob(f"{quote(key, safe='')}.*/{_RESULT}"):
            try:
                lock = _claimed(path.parent)
            except OSError:
                continue
            with suppress(OSError, ValueError, KeyError, TypeError):
                pending = PendingResult(
                    path.parent, lock, *encoding.decode(path.read_text(), (Completed, Upload))
                )
                if all(_is_whole(path.parent / upload.path, upload.blob) for upload in pending.uploads):
                    return pending
            lock.release()
            shutil.rmtree(path.parent, ignore_errors=True)
        return None

    def _sweep(self) -> None:
        """Remove what has waited for a week, whichever store it was for."""
        for folder in self._root.glob("*/*"):
            with suppress(OSError):
                if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    shutil.rmtree(folder)


def _claimed(folder: Path) -> FileLock:
    lock = FileLock(folder / "lock", timeout=0, thread_local=False)
    lock.acquire()
    return lock


def _is_whole(path: Path, blob: Blob) -> bool:
    return describe_file(path).sha256 == blob.sha256
