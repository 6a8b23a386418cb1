"""A running program as a destination: a release is in place when its engines are on the GPU."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from farm.compat.profiles import lies_in
from farm.deploy.destination import Destination
from farm.deploy.fetcher import Fetcher
from farm.deploy.hooks import Unhealthy
from farm.deploy.in_use import mark_in_use
from farm.deploy.record import ChosenModel, RecordKeeper
from farm.deploy.results import PulledEngine, PulledModel
from farm.errors import BadInput, FarmError, GpuError
from farm.runtime.engine import Engine
from farm.runtime.model import LoadedModel
from farm.runtime.scratch import Scratch
from farm.util.progress import Event, Progress
from farm.util.text import one_line

Loaded = Engine | LoadedModel


class RunningProgram(Destination):
    """The destination of `farm.load`. New engines are loaded and warmed beside the old, which is their check.

    A release that was replaced is unloaded when nobody holds it any more.
    """

    kind = "program"
    label = "load"
    current: Loaded

    def __init__(
        self, load: Callable[[PulledEngine, Scratch], Engine], scratch: Scratch | None, progress: Progress
    ) -> None:
        self.record = RecordKeeper()
        self._load, self._scratch, self._progress = load, scratch, progress
        self._pulled: PulledModel | None = None
        self._staged: Loaded | None = None
        self._holders, self._lock = Counter[int](), threading.Lock()

    @contextmanager
    def hold(self) -> Iterator[Loaded]:
        with self._lock:
            held = self.current
            self._holders[id(held)] += 1
        try:
            yield held
        finally:
            with self._lock:
                self._holders -= Counter([id(held)])
                done = held is not self.current and not self._holders[id(held)]
            if done:
                held.unload()

    def find(self, model: ChosenModel, fetcher: Fetcher) -> PulledModel | None:
        if self._pulled is None or self._pulled.chosen.content != model.content:
            return None
        parts = (replace(part, engine=e) for part, e in zip(self._pulled.parts, model.entries, strict=True))
        return replace(self._pulled, chosen=model, parts=tuple(parts))

    def approve(self, models: Sequence[ChosenModel], replaced: Sequence[ChosenModel]) -> None:
        running = [self._pulled.chosen] if self._pulled else []
        if len(names := list(dict.fromkeys(model.name for model in (*running, *models)))) > 1:
            raise BadInput(f'The name matches both "{names[0]}" and "{names[1]}". Name one model.')

    def reserved(self, scope: str, stop: threading.Event | None) -> AbstractContextManager[None]:
        return nullcontext()

    def stage(self, models: Sequence[PulledModel], waiting: Callable[[], None]) -> list[PulledModel]:
        for model in models:
            with ExitStack() as undo:
                # With a buffer of its own, a new release warms up while calls of the old one go on.
                scratch, parts = self._scratch or Scratch(), {}
                for part in model.parts:
                    waiting()
                    parts[part.engine.part_name] = engine = self._loaded(part, scratch)
                    undo.callback(engine.unload)
                new = LoadedModel(model.chosen.name, parts, model.files) if model.chosen.has_parts else engine
                if self._pulled and (difference := _difference(self.current, new)):
                    raise Unhealthy(f"{difference}. Load it anew to take that one")
                undo.pop_all()
            self._staged = new
        return list(models)

    def swap(self, staged: Sequence[PulledModel], replaced: Sequence[ChosenModel]) -> list[PulledModel]:
        assert self._staged is not None
        with self.hold() if self._pulled else nullcontext(), self._lock:
            self.current, self._staged, self._pulled = self._staged, None, staged[0]
        return list(staged)

    def refresh(self, model: PulledModel, fetcher: Fetcher) -> PulledModel:
        for engine, part in zip(_parts(self.current).values(), model.parts, strict=True):
            if engine.entry != part.engine:
                engine.entry = part.engine
                vars(engine).pop("metadata", None)
        return model

    def _loaded(self, part: PulledEngine, scratch: Scratch) -> Engine:
        try:
            engine = self._load(part, scratch)
        except FarmError as error:
            if self._pulled is None and not isinstance(error, GpuError):  # the caller can mend that
                raise
            fault = f"{part.engine.title} did not load: {error}"
            self._progress(Event("warning", fault))
            raise Unhealthy(fault, part.engine.sha256) from error
        mark_in_use(part.engine, engine)
        return engine


def _parts(loaded: Loaded) -> dict[str, Engine]:
    return dict(loaded) if isinstance(loaded, LoadedModel) else {"": loaded}


def _difference(old: Loaded, new: Loaded) -> str | None:
    """Why a caller of `old` could not go on with `new`."""
    before, after = _parts(old), _parts(new)
    if before.keys() != after.keys():
        new_form, old_form = (", ".join(parts) or "one graph" for parts in (after, before))
        return f'the new "{new.name}" consists of {new_form}, not {old_form}'
    for name, engine in after.items():
        if difference := _engine_difference(before[name], engine):
            return f'the new "{engine.name}" {difference}'
    return None


def _engine_difference(old: Engine, new: Engine) -> str | None:
    for kind, tensors in (("inputs", (old.inputs, new.inputs)), ("outputs", (old.outputs, new.outputs))):
        before, after = (
            sorted(f"{one_line(t.name)} {t.source_dtype}{list(t.shape)}" for t in each) for each in tensors
        )
        if before != after:
            return f"has the {kind} {', '.join(after)}, not {', '.join(before)}"
    for profile in old.profiles:
        if profile and not any(lies_in(profile, wider) for wider in new.profiles):
            ranges = ", ".join(f"{name} from {list(r.min)} to {list(r.max)}" for name, r in profile.items())
            return f"does not take {one_line(ranges)}"
    return None
