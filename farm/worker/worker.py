"""A worker, which runs tasks on one GPU or one core, and the messages that it sends to the scheduler."""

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
from typing import Any, TypeVar

from farm.builder.cleanup import CleanupProcess
from farm.builder.process import LOG_FILE, Builder
from farm.builder.toolchain import Toolchain, find_gpus
from farm.errors import FarmError, StoreUnavailable, Transient
from farm.system.cuda import Gpu
from farm.util.files import cache_root
from farm.util.progress import Event, Progress
from farm.worker.build import BuildTask
from farm.worker.outbox import Outbox, PendingResult
from farm.worker.settings import RunSettings
from farm.worker.task_context import TaskContext
from farm.worker.tasks import AnyTask, Completed, Failed, Result

T = TypeVar("T")
_EVENTS_APART = 0.1
_LOG_LIMIT = 16 << 20


class TimedOut(FarmError):
    """The error of a task that ran past its time limit."""


@dataclass(frozen=True)
class Ready:
    """The worker can take tasks, on this GPU if it has one."""

    gpu: Gpu | None


@dataclass(frozen=True)
class Freed:
    """The worker can take the next task, while this one goes on uploading."""

    task: str


@dataclass(frozen=True)
class Done:
    """The task with this key has ended."""

    task: str
    result: Result[Any]


@dataclass(frozen=True)
class Lost:
    """The worker is gone, or never started."""

    cause: str


@dataclass(frozen=True)
class StoreUnreachable:
    """The worker gave up on the store for this task. With `kept`, the result waits in its outbox."""

    task: str
    cause: str
    kept: bool


@dataclass(frozen=True)
class Stuck:
    """A task has passed its time limit and cannot be stopped, so the worker must be replaced."""


Message = Ready | Freed | Done | StoreUnreachable | Stuck | Lost | Event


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
        self._outbox, self._closed = Outbox(settings), False
        send(Ready(self._gpu))

    def start(self, task: AnyTask, toolchain: Toolchain | None) -> None:
        self._settings = replace(self._settings, token=task.token or self._settings.token)
        threading.Thread(target=self._work, args=(task, toolchain), daemon=True).start()

    def _work(self, task: AnyTask, toolchain: Toolchain | None) -> None:
        """The time limit holds for all of it: the download, the rewrite, the builder and the upload."""
        folder, limit = self._folder / uuid.uuid4().hex[:8], self._settings.options.timeout_seconds
        late = TimedOut(f"It was stopped at its time limit of {limit:g} s. To allow more:  --timeout")
        answered, sent = threading.Lock(), dict[tuple[str, str], float]()

        def progress(event: Event) -> None:
            if answered.locked() or self._closed:
                raise late
            now, kind = time.monotonic(), (event.activity, event.name)
            if event.finished or now - sent.get(kind, -1.0) >= _EVENTS_APART:
                sent[kind] = now
                self._send(event)

        def expire() -> None:
            if answered.acquire(blocking=False):
                self._send(Stuck())
                self._send(Done(task.key, self._failure(task, late, folder)))

        timer = threading.Timer(min(limit, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        timer.start()
        message = self._attempt(task, toolchain, folder, progress)
        timer.cancel()
        if answered.acquire(blocking=False):
            shutil.rmtree(folder, ignore_errors=True)
            self._send(message)

    def _attempt(
        self, task: AnyTask, toolchain: Toolchain | None, folder: Path, progress: Progress
    ) -> Message:
        pending, keep = None, False
        try:
            folder.mkdir()
            if pending := self._outbox.take(task, self._store):
                progress(Event("note", f"{task.name}: kept from an earlier submit, so it is only uploaded."))
                self._send(Freed(task.key))
            pending = pending or self._run(task, toolchain, folder, progress)
            pending.send(self._store, progress)
            return Done(task.key, pending.result)
        except StoreUnavailable as error:
            keep = True
            return StoreUnreachable(task.key, self._settings.redacted(str(error)), kept=pending is not None)
        except (Exception, SystemExit) as error:
            keep = isinstance(error, TimedOut)
            return Done(task.key, self._failure(task, error, folder))
        finally:
            if pending:
                pending.release(keep=keep)

    def _run(
        self, task: AnyTask, toolchain: Toolchain | None, folder: Path, progress: Progress
    ) -> PendingResult:
        started, freed = time.monotonic(), list[float]()

        def free() -> None:
            freed.append(time.monotonic())
            self._send(Freed(task.key))

        context = TaskContext(
            self._settings, self._store, self._builder, toolchain, self._gpu, folder, progress, free
        )
        record, log = task.run(context), None
        seconds = min(freed or [time.monotonic()]) - started
        if text := self._log(task, folder):
            (folder / LOG_FILE).write_bytes(text)
            log = context.upload(folder / LOG_FILE, None, private=True)
        return self._outbox.put(task.key, Completed(record, seconds, log), context.uploads)

    def _redacted(self, task: AnyTask, text: str) -> str:
        return self._settings.redacted(text, task.recipe.options.env if isinstance(task, BuildTask) else ())

    def _log(self, task: AnyTask, folder: Path, ending: str = "") -> bytes | None:
        with suppress(OSError):
            text = (folder / LOG_FILE).read_text("utf-8", "replace")
            if len(text) > _LOG_LIMIT:
                # Whole lines only, since the rest of a secret that was cut would not be masked.
                text = text[-_LOG_LIMIT:].partition("\n")[2]
            return self._redacted(task, text + ending).encode()
        return None

    def _failure(self, task: AnyTask, error: BaseException, folder: Path) -> Failed:
        (cause, retry), log = _describe(error, folder), None
        with suppress(FarmError):
            if text := self._log(task, folder, f"\n{cause}\n"):
                log = self._store.put_bytes(text, private=True)
        return Failed(self._redacted(task, cause), retry, log)

    def close(self) -> None:
        self._closed = True
        self._builder.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._cleanup.dismiss()


def _describe(error: BaseException, folder: Path) -> tuple[str, bool]:
    """The cause of a task's failure, and whether another try may do better."""
    if isinstance(error, FarmError):
        return str(error), isinstance(error, Transient) or _is_full(error.__cause__)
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
