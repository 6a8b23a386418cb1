"""An engine that follows its channel."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from farm.compat.profiles import lies_in
from farm.deploy.last_good import content_of
from farm.deploy.results import PulledEngine
from farm.deploy.watch import NewWarnings, jittered
from farm.errors import BadInput, FarmError
from farm.records import Entry
from farm.runtime.engine import Engine
from farm.util.deadline import Stopped
from farm.util.progress import Event, Progress

Candidates = Callable[[threading.Event, Progress], Iterable[PulledEngine]]


class WatchingEngine(Engine):
    """An `Engine` that takes each new release of its model. `farm.load(watch=True)` makes one.

    A thread loads and warms the new engine beside the old, so the GPU needs room for both. Each call
    runs wholly on one of them. The attributes are those of `current`. `unload` ends the watch, and
    `load` resumes it.
    """

    def __init__(
        self,
        first: Engine,
        *,
        candidates: Candidates,
        load: Callable[[PulledEngine], Engine],
        taken: Callable[[Entry], None],
        interval: float,
        progress: Progress,
    ) -> None:
        self.current = first
        self._candidates, self._load_pulled, self._taken = candidates, load, taken
        self._interval, self._warnings = interval, NewWarnings(progress)
        self._failed: set[str] = set()
        self._incompatible: set[str] = set()
        self._end_watch: Callable[[], object] | None = None
        self._watching = threading.Lock()
        self.load()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "current"), name)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.current.metadata

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        while True:
            engine = self.current
            try:
                return engine(inputs, **named)
            except BadInput:
                if engine is self.current:  # else it was replaced and unloaded before this call's turn
                    raise

    def load(self) -> None:
        with self._watching:
            self.current.load()
            if self._end_watch is None:
                stop = threading.Event()
                arguments = (weakref.ref(self), self._interval, stop)
                thread = threading.Thread(target=_watch, args=arguments, name="farm-watch", daemon=True)
                thread.start()
                self._end_watch = weakref.finalize(self, _end, thread, stop)

    def unload(self) -> None:
        with self._watching:
            if self._end_watch:
                self._end_watch()
                self._end_watch = None
            self.current.unload()

    def _poll(self, stop: threading.Event) -> None:
        self._warnings.next_poll()
        try:
            for place, pulled in enumerate(self._candidates(stop, self._warnings)):
                # If the best engine did not load, the running one is better than one with older weights.
                if not (place and pulled.engine.stale) and self._take(pulled):
                    return
        except Stopped:
            pass
        except Exception as error:  # the thread must outlive whatever a store or a release does
            self._warn(f"keeps its engine, as the channel cannot be followed now: {error}")

    def _take(self, pulled: PulledEngine) -> bool:
        """Take an engine if it is new and fit. False if the next best should be tried."""
        content, old = content_of(pulled.engine), self.current
        if content in self._failed:
            return False
        if content in self._incompatible:
            return True
        if old.entry and content == content_of(old.entry):
            old.entry = pulled.engine
            vars(old).pop("metadata", None)
            return True
        try:
            new = self._load_pulled(pulled)
        except FarmError as error:
            self._failed.add(content)
            self._warn(f"passes over the new {pulled.engine.precision} engine, which did not load: {error}")
            return False
        if difference := _difference(old, new):
            self._incompatible.add(content)
            new.unload()
            self._warn(f"keeps its engine, as the new one {difference}. Load it anew to take that one.")
            return True
        self.current = new
        old.unload()
        self._taken(pulled.engine)
        self._warnings(Event("note", f'"{new.name}" now runs engine {pulled.engine.sha256[:12]}.'))
        return True

    def _warn(self, message: str) -> None:
        self._warnings(Event("warning", f'"{self.name}" {message}'))


def _watch(reference: "weakref.ref[WatchingEngine]", interval: float, stop: threading.Event) -> None:
    """Between polls the thread does not hold the engine, so one that was dropped is freed."""
    while not stop.wait(jittered(interval)) and (engine := reference()):
        engine._poll(stop)
        del engine


def _end(thread: threading.Thread, stop: threading.Event) -> None:
    stop.set()
    if thread is not threading.current_thread():
        thread.join()


def _difference(old: Engine, new: Engine) -> str | None:
    """Why a caller of `old` could not go on with `new`."""
    for kind, tensors in (("inputs", (old.inputs, new.inputs)), ("outputs", (old.outputs, new.outputs))):
        before, after = (
            sorted(f"{t.name} {t.source_dtype}{list(t.shape)}" for t in each) for each in tensors
        )
        if before != after:
            return f"has the {kind} {', '.join(after)}, not {', '.join(before)}"
    for profile in old.profiles:
        if profile and not any(lies_in(profile, wider) for wider in new.profiles):
            ranges = ", ".join(f"{name} from {list(r.min)} to {list(r.max)}" for name, r in profile.items())
            return f"does not take {ranges}"
    return None
