"""An engine or a model that follows its channel. `farm.load(watch=True)` makes them."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

from farm.deploy.assignment import Assignment
from farm.deploy.program import RunningProgram
from farm.deploy.watch import follow
from farm.runtime.engine import Engine
from farm.runtime.model import LoadedModel
from farm.util.progress import Event


class _Watch:
    """The thread that follows the channel. It ends when the caller drops the engine or the model."""

    def __init__(self, program: RunningProgram, assignment: Assignment) -> None:
        self.program, self._assignment, self._lock = program, assignment, threading.Lock()
        self._end: Callable[[], object] | None = None
        self.load()

    def load(self) -> None:
        with self._lock:
            self.program.current.load()
            if self._end is None:
                stop = threading.Event()
                arguments = (self._assignment, self.program.current.name, stop)
                thread = threading.Thread(target=_follow, args=arguments, name="farm-watch", daemon=True)
                thread.start()
                self._end = weakref.finalize(self, _end, thread, stop)

    def unload(self) -> None:
        with self._lock:
            if self._end:
                self._end()
                self._end = None
            self.program.current.unload()


class WatchingEngine(Engine):
    """An `Engine` that takes each new release of its model, or is a `part` of a model that does.

    Each call runs wholly on one release. The attributes are those of `current`. `unload` ends the watch of
    a single engine, and `load` resumes it.
    """

    def __init__(self, watch: _Watch, part: str | None = None) -> None:
        self._watch, self._part = watch, part

    @property
    def current(self) -> Engine:
        return self._within(self._watch.program.current)

    def _within(self, loaded: Any) -> Engine:
        return cast(Engine, loaded if self._part is None else loaded[self._part])

    def __getattr__(self, name: str) -> Any:
        object.__getattribute__(self, "_watch")  # a copy has none yet
        return getattr(self.current, name)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.current.metadata

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        with self.hold() as engine:
            return engine(inputs, **named)

    @contextmanager
    def hold(self) -> Iterator[Engine]:
        with self._watch.program.hold() as held:
            yield self._within(held)

    def load(self) -> None:
        (self._watch if self._part is None else self.current).load()

    def unload(self) -> None:
        (self._watch if self._part is None else self.current).unload()


class WatchingModel(LoadedModel):
    """A `LoadedModel` that takes each new release whole. `unload` ends the watch, and `load` resumes it."""

    def __init__(self, watch: _Watch) -> None:
        self._watch, self.name = watch, watch.program.current.name
        self._parts = {part: WatchingEngine(watch, part) for part in self.current}

    @property
    def current(self) -> LoadedModel:
        return cast(LoadedModel, self._watch.program.current)

    def __getattr__(self, name: str) -> Any:
        object.__getattribute__(self, "_watch")  # a copy has none yet
        return getattr(self.current, name)

    def hold(self) -> AbstractContextManager[LoadedModel]:
        return cast(AbstractContextManager[LoadedModel], self._watch.program.hold())

    def load(self) -> None:
        self._watch.load()

    def unload(self) -> None:
        self._watch.unload()


def watching(program: RunningProgram, assignment: Assignment) -> Engine | LoadedModel:
    watch = _Watch(program, assignment)
    return WatchingModel(watch) if isinstance(program.current, LoadedModel) else WatchingEngine(watch)


def _follow(assignment: Assignment, name: str, stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            for event in follow(assignment, stop, started=True):
                if event.event == "changed":
                    assignment.progress(Event("note", f'"{name}" now runs a new release. {event.message}'))
                elif event.event in ("waiting", "withdrawn", "error"):
                    assignment.progress(Event("warning", f'"{name}" stays as it is. {event.message}'))
        except Exception as error:  # the thread must outlive whatever a store or a release does
            assignment.progress(Event("warning", f'"{name}" cannot follow its channel now: {error!r}'))


def _end(thread: threading.Thread, stop: threading.Event) -> None:
    stop.set()
    if thread is not threading.current_thread():
        thread.join()
