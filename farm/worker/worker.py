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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from farm.builder.cleanup import CleanupProcess
from farm.builder.process import LOG_FILE, Builder
from farm.builder.toolchain import Toolchain, find_gpus
from farm.errors import FarmError, StoreUnavailable, Transient
from farm.records import Blob
from farm.store.store import open_store
from farm.system.cuda import Gpu
from farm.util.files import cache_root
from farm.util.progress import Event
from farm.worker.build import run_build
from farm.worker.task_context import TaskContext
from farm.worker.tasks import BuildTask, Result, RunSettings, Task

T = TypeVar("T")
_EVENTS_APART = 0.1
_LOG_LIMIT = 16 << 20


@dataclass(frozen=True)
class Ready:
    gpu: Gpu | None


@dataclass(frozen=True)
class Freed:
    """The task goes on uploading, and the worker can take the next."""

    task: str


@dataclass(frozen=True)
class Done:
    task: str
    result: Result


@dataclass(frozen=True)
class Lost:
    cause: str


Message = Ready | Freed | Done | Lost | Event


class Worker:
    """`visible` sets `CUDA_VISIBLE_DEVICES` where Ray has not."""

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
        self._store = open_store(settings.store)
        self._folder = cache_root() / "work" / uuid.uuid4().hex
        self._janitor = CleanupProcess(["rm", "-rf", "--", str(self._folder)])
        self._folder.mkdir(parents=True, mode=0o700)
        self._builder = Builder(self._folder, self._gpu, settings.environment, visible)
        send(Ready(self._gpu))

    def start(self, task: Task, toolchain: Toolchain) -> None:
        threading.Thread(target=self._work, args=(task, toolchain), daemon=True).start()

    def _work(self, task: Task, toolchain: Toolchain) -> None:
        folder = self._folder / uuid.uuid4().hex[:8]
        sent: dict[tuple[str, str], float] = {}

        def progress(event: Event) -> None:
            now, kind = time.monotonic(), (event.activity, event.name)
            if event.finished or now - sent.get(kind, -1.0) >= _EVENTS_APART:
                sent[kind] = now
                self._send(event)

        def free() -> None:
            self._send(Freed(task.id))

        context = TaskContext(
            self._settings, self._store, self._builder, toolchain, self._gpu, folder, progress, free
        )
        result = _attempt(task, context)
        if isinstance(task, BuildTask):
            result = replace(result, log=self._keep_log(folder, result.error))
        shutil.rmtree(folder, ignore_errors=True)
        self._send(
            Done(task.id, replace(result, error=result.error and self._settings.redacted(result.error)))
        )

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
        self._janitor.dismiss()


def _attempt(task: Task, context: TaskContext) -> Result:
    try:
        context.folder.mkdir()
        if isinstance(task, BuildTask):
            return run_build(task, context)
        from farm.worker.check import run_check

        return run_check(task, context)
    except FarmError as error:
        # The store has been waited for already, and building again would not bring it back.
        passing = isinstance(error, Transient) and not isinstance(error, StoreUnavailable)
        return Result(error=str(error), retry=passing or _is_full(error.__cause__))
    except Exception as error:
        with suppress(OSError), (context.folder / LOG_FILE).open("a") as log:
            traceback.print_exc(file=log)
        return Result(
            error=f"{type(error).__name__}: {error}", retry=isinstance(error, OSError | MemoryError)
        )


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
