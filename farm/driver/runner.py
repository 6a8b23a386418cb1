"""Running tasks on the driver's behalf: each once, with its record kept in the task cache."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from farm.records import TaskRecord
from farm.scheduler.background import BackgroundWrites
from farm.scheduler.scheduler import Scheduler
from farm.store.task_cache import TaskCache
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
        if not self._listeners[task.key]:
            heard = partial(self._keep, task, again) if keep else partial(self._tell, task)
            self._scheduler.add(task, heard)
        self._listeners[task.key].append(then)

    def run(self) -> None:
        """Until no task is left."""
        if self._listeners:
            self._scheduler.run()

    def _keep(self, task: AnyTask, again: bool, result: Result[Any]) -> None:
        if not isinstance(result, Completed):
            self._tell(task, result)
            return

        def write() -> Result[Any]:
            return replace(
                result, record=self._cache.put(task.place(result.record), result.record, replace=again)
            )

        self.background.add(write, partial(self._tell, task))

    def _tell(self, task: AnyTask, result: Result[Any]) -> None:
        self._results[task.key] = result
        for listener in self._listeners.pop(task.key):
            listener(result)
