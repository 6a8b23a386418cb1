"""Running tasks on the driver's behalf: each once, with its record kept in the task cache."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from farm.planner.requirements import Requirements
from farm.records import TaskRecord
from farm.scheduler.background import BackgroundWrites
from farm.scheduler.scheduler import Scheduler
from farm.store.task_cache import TaskCache
from farm.worker.outbox import Outbox, PendingResult
from farm.worker.tasks import AnyTask, Completed, Result, Task

R = TypeVar("R", bound=TaskRecord)
Listener = Callable[[Result[R]], None]


class TaskRunner:
    """The scheduler and the task cache together. Listeners run in `run`'s thread, and may add tasks.

    `make_scheduler` is called when the first task comes, so that a run with none starts no Ray.
    """

    def __init__(self, make_scheduler: Callable[[], Scheduler], cache: TaskCache) -> None:
        self._make_scheduler, self._cache = make_scheduler, cache
        self._listeners: dict[str, list[Listener[Any]]] = defaultdict(list)
        self._results: dict[str, Result[Any]] = {}
        self._awaits_nodes = False

    @cached_property
    def _scheduler(self) -> Scheduler:
        return self._make_scheduler()

    @property
    def background(self) -> BackgroundWrites:
        return self._scheduler.background

    def add(self, task: Task[R], then: Listener[R], *, keep: bool = True, again: bool = False) -> None:
        """Run a task unless one of its key was added before, and tell `then` the result.

        Its record is written first, in the background. Another writer's record counts in its place,
        unless `again` is set. Without `keep` the listener decides what to write.
        """
        if task.key in self._results:
            then(self._results[task.key])
            return
        self._listeners[task.key].append(then)
        if len(self._listeners[task.key]) > 1:
            return
        if not keep:
            self._scheduler.add(task, partial(self._tell, task))
        elif pending := self._unwritten(task):
            self._write(task, again, pending.result, pending)
        else:
            self._scheduler.add(task, partial(self._keep, task, again))

    def when_nodes_come(
        self, needs: Collection[Requirements], then: Callable[[set[Requirements]], None]
    ) -> None:
        """Wake nodes for these `needs`. During `run`, `then` hears of each that has come or is given up."""
        if needs:
            self._scheduler.node_waits.add(needs, then)
            self._awaits_nodes = True

    def run(self) -> None:
        """Until no task is left."""
        if self._listeners or self._awaits_nodes:
            self._scheduler.run()

    @cached_property
    def _outbox(self) -> Outbox:
        return Outbox(self._scheduler.settings, driver=True)

    def _unwritten(self, task: AnyTask) -> PendingResult | None:
        """The task's record, if an earlier run here got it and could not write it."""
        pending = self._outbox.take(task, self._cache.store)
        if pending and self._cache.store.missing(pending.result.record.needs()):
            pending.release(keep=False)
            return None
        return pending

    def _keep(self, task: AnyTask, again: bool, result: Result[Any]) -> None:
        if not isinstance(result, Completed):
            self._tell(task, result)
            return
        pending = None
        with suppress(OSError):
            pending = self._outbox.put(task.key, result)
        self._write(task, again, result, pending)

    def _write(
        self, task: AnyTask, again: bool, result: Completed[Any], pending: PendingResult | None
    ) -> None:
        def write() -> Result[Any]:
            record = None
            try:
                record = self._cache.put(task.place(result.record), result.record, replace=again)
                return replace(result, record=record)
            finally:
                if pending:
                    pending.release(keep=record is None)

        self.background.add(write, partial(self._tell, task))

    def _tell(self, task: AnyTask, result: Result[Any]) -> None:
        self._results[task.key] = result
        for listener in self._listeners.pop(task.key):
            listener(result)
