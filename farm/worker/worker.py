"""A place to work: one GPU or one core, with a warm builder. A Ray actor is a worker and no more."""

import errno
import queue
import shutil
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from farm.builder.cleanup import CleanupProcess
from farm.builder.process import LOG_FILE, Builder
from farm.builder.toolchain import Toolchain, find_gpus
from farm.errors import FarmError, StoreUnavailable, Transient
from farm.records import Blob
from farm.system.cuda import Gpu
from farm.util.files import cache_root
from farm.util.progress import Event
from farm.worker.settings import RunSettings
from farm.worker.task_context import TaskContext
from farm.worker.tasks import AnyTask, Completed, Failed, Result

T = TypeVar("T")
_EVENTS_APART = 0.1
_LOG_LIMIT = 16 << 20


@dataclass(frozen=True)
class Ready:
    """A worker's word that it can take tasks, and on which GPU."""

    gpu: Gpu | None


@dataclass(frozen=True)
class Freed:
    """A worker's word that it can take the next task, while this one goes on uploading."""

    task: str


@dataclass(frozen=True)
class Done:
    """A worker's word that the task of this key has ended."""

    task: str
    result: Result[Any]


@dataclass(frozen=True)
class Lost:
    """The word that a worker is gone, or never opened."""

    cause: str


Message = Ready | Freed | Done | Lost | Event


class Worker:
    """One GPU or one core, which runs a task at a time.

    `visible` sets `CUDA_VISIBLE_DEVICES` where Ray has not.
    """

    def __init__(
        self,
        settings: RunSettings,
        with_gpu: bool,
        send: Callable[[Message], None],
        visible: Mapping[str, str],
    ) -> None:
        visible = visible if with_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        gpus = find_gpus(visible) if with_gpu else ()
        if with_gpu and not gpus:
            raise FarmError("CUDA does not see the GPU that this worker was given.")
        self._settings, self._send, self._gpu = settings, send, gpus[0] if gpus else None
        self._store = settings.open_store()
        self._folder = cache_root() / "work" / uuid.uuid4().hex
        self._cleanup = CleanupProcess(["rm", "-rf", "--", str(self._folder)])
        self._folder.mkdir(parents=True, mode=0o700)
        self._builder = Builder(self._folder, self._gpu, settings.environment, visible)
        send(Ready(self._gpu))

    def start(self, task: AnyTask, toolchain: Toolchain | None) -> None:
        threading.Thread(target=self._work, args=(task, toolchain), daemon=True).start()

    def _work(self, task: AnyTask, toolchain: Toolchain | None) -> None:
        folder = self._folder / uuid.uuid4().hex[:8]
        sent: dict[tuple[str, str], float] = {}

        def progress(event: Event) -> None:
            now, kind = time.monotonic(), (event.activity, event.name)
            if event.finished or now - sent.get(kind, -1.0) >= _EVENTS_APART:
                sent[kind] = now
                self._send(event)

        started, freed = time.monotonic(), list[float]()

        def free() -> None:
            freed.append(time.monotonic())
            self._send(Freed(task.key))

        context = TaskContext(
            self._settings, self._store, self._builder, toolchain, self._gpu, folder, progress, free
        )
        result: Result[Any]
        try:
            folder.mkdir()
            record = task.run(context)
            result = Completed(
                record, min(freed or [time.monotonic()]) - started, self._keep_log(folder, None)
            )
        except Exception as error:
            cause, retry = _describe(error, folder)
            result = Failed(self._settings.redacted(cause), retry, self._keep_log(folder, cause))
        shutil.rmtree(folder, ignore_errors=True)
        self._send(Done(task.key, result))

    def _keep_log(self, folder: Path, error: str | None) -> Blob | None:
        with suppress(FarmError, OSError):
            text = (folder / LOG_FILE).read_text("utf-8", "replace")[-_LOG_LIMIT:]
            return self._store.put_bytes(
                self._settings.redacted(text + (f"\n{error}\n" if error else "")).encode()
            )
        return None

    def close(self) -> None:
        self._builder.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._cleanup.dismiss()


def _describe(error: Exception, folder: Path) -> tuple[str, bool]:
    """The cause of a task's failure, and whether another try may do better."""
    if isinstance(error, FarmError):
        # The store has been waited for already, and building again would not bring it back.
        passing = isinstance(error, Transient) and not isinstance(error, StoreUnavailable)
        return str(error), passing or _is_full(error.__cause__)
    with suppress(OSError), (folder / LOG_FILE).open("a") as log:
        traceback.print_exc(file=log)
    return f"{type(error).__name__}: {error}", isinstance(error, OSError | MemoryError)


def _is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def drain(messages: "queue.SimpleQueue[T]", timeout: float) -> "list[T]":
    """All that is waiting, after waiting up to `timeout` for the first."""
    found = []
    with suppress(queue.Empty):
        found.append(messages.get(timeout=timeout))
        while True:
            found.append(messages.get_nowait())
    return found
