"""From a model's name to an engine that runs."""

import threading
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from importlib import import_module

from farm.config.registry import JobPaths
from farm.deploy.in_use import mark_in_use
from farm.deploy.last_good import LastGood, ServedEngine
from farm.deploy.options import DEFAULT_INTERVAL, Fetching, seconds
from farm.deploy.release_source import Snapshot
from farm.deploy.results import PulledEngine
from farm.deploy.watching_engine import WatchingEngine
from farm.errors import BadInput, FarmError, GpuError, NoEngineFits
from farm.records import Entry
from farm.runtime.engine import Engine
from farm.runtime.scratch import Scratch
from farm.store.signing import KeyPath
from farm.system.probe import probe_device
from farm.util.extras import require
from farm.util.options import takes
from farm.util.progress import Event, Progress


@dataclass(frozen=True)
class LoadOptions(Fetching):
    """The options of `load`."""

    model: str
    _: KW_ONLY
    watch: bool = False
    interval: str | float = DEFAULT_INTERVAL
    stream: object = None
    scratch: Scratch | None = None
    cuda_graphs: bool = True
    specialize: bool = False
    build_if_missing: bool = False
    jobs: JobPaths = None
    sign_key: KeyPath | None = None


@takes(LoadOptions)
def load(options: LoadOptions) -> Engine:
    """Pull the best engine of `model` and load it on GPU number `gpu`; if that fails, the next best.

    The choice is that of `pull`. With `build_if_missing`, a model of which no engine fits is built
    from `jobs` for this machine, and published to the channel. With `watch`, the engine looks at the
    channel every `interval`, and takes a new release between two calls.
    """
    require("runtime", "numpy", "ml_dtypes", "cuda")
    if options.build_if_missing and (options.manifest or options.offline):
        raise BadInput("build_if_missing publishes to the store, so it cannot go with manifest or offline.")
    if options.build_if_missing and (options.target or options.variant):
        raise BadInput(
            "build_if_missing builds the job file's shapes for this machine, so it cannot go with target or "
            "variant. Build those with:  farm submit"
        )
    if options.watch:
        options.require_watchable()
    pause = seconds("interval", options.interval) if options.watch else None
    try:
        return _Loader(options).load(pause)
    except NoEngineFits:
        if not options.build_if_missing:
            raise
    _require_like_first(options.gpu)
    result = import_module("farm.api.submit").build(
        options.model,
        jobs=options.jobs,
        targets="local",
        precision=options.precision,
        store=options.store,
        channel=options.channel,
        trust=options.trust,
        sign_key=options.sign_key,
        progress=options.progress,
    )
    if not result.ok:
        causes = "".join(f"\n  {build.error}" for build in result.builds if build.error)
        raise FarmError(f'No engine of "{options.model}" fits, and building one failed:{causes}')
    return _Loader(options).load(pause)


def _require_like_first(gpu: int) -> None:
    """The target "local" is GPU 0."""
    if gpu and (wanted := probe_device(gpu).gpu) != (first := probe_device().gpu):
        raise BadInput(
            f"build_if_missing builds for GPU 0 ({first}), and GPU {gpu} is another model ({wanted}).\n"
            "Put it first in CUDA_VISIBLE_DEVICES, and load with gpu=0."
        )


class _Loader:
    """Pulls one model and loads it on a GPU."""

    def __init__(self, options: LoadOptions) -> None:
        self._model, self._puller, self._options = options.model, options.puller(), options
        self._manifest = ""

    def load(self, interval: float | None) -> Engine:
        first = self._first()
        if interval is None:
            return first
        return WatchingEngine(
            first,
            candidates=self._newest,
            load=self._engine,
            taken=self._remember,
            interval=interval,
            progress=self._puller.progress,
        )

    def _first(self) -> Engine:
        failures = []
        for pulled in self._puller.candidates(self._model, self._note):
            about = f"{pulled.engine.precision} for {pulled.engine.target}"
            try:
                engine = self._engine(pulled)
            except GpuError as error:
                failures.append(f"\n  {about}: {error}")
                self._puller.progress(Event("warning", f"{self._model} {about} did not load: {error}"))
            else:
                self._remember(pulled.engine)
                return engine
        raise NoEngineFits(f'No engine of "{self._model}" could be loaded:{"".join(failures)}')

    def _newest(self, stop: threading.Event, progress: Progress) -> Iterator[PulledEngine]:
        puller = replace(self._puller, may_fall_back=False, recheck=False, progress=progress, stop=stop)
        return puller.candidates(self._model, self._note)

    def _note(self, snapshot: Snapshot) -> None:
        self._manifest = snapshot.digest

    def _engine(self, pulled: PulledEngine) -> Engine:
        entry = pulled.engine
        engine = Engine(
            pulled.path,
            entry,
            kernel_cache=pulled.kernel_cache,
            plugins=[pulled.files[file.name] for file in entry.files if file.plugin],
            files=pulled.files,
            gpu=self._options.gpu,
            stream=self._options.stream,
            scratch=self._options.scratch,
            allow_host_code=self._options.allow_host_code,
            cuda_graphs=self._options.cuda_graphs,
            specialize=self._options.specialize,
        )
        mark_in_use(entry, engine)
        return engine

    def _remember(self, entry: Entry) -> None:
        served = {entry.model: ServedEngine(entry=entry, manifest=self._manifest)}
        LastGood([self._puller.scope, "load"]).update(lambda was: {"good": was.good | served})
