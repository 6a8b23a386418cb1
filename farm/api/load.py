"""From a model's name to an engine that runs."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

from farm.config.registry import JobPaths
from farm.deploy.advance import advance
from farm.deploy.hooks import Hooks
from farm.deploy.options import DEFAULT_INTERVAL, Fetching, seconds
from farm.deploy.program import RunningProgram
from farm.deploy.results import PulledEngine
from farm.deploy.search import NothingPassed
from farm.deploy.watching import watching
from farm.errors import BadInput, FarmError, NoEngineFits
from farm.runtime.engine import Engine
from farm.runtime.model import LoadedModel
from farm.runtime.scratch import Scratch
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import KeyPath
from farm.system.probe import probe_device
from farm.util.extras import require
from farm.util.options import takes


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
def load(options: LoadOptions) -> Engine | Any:
    """Pull the best engine of `model` and load it on GPU number `gpu`; if that fails, the next best.

    The result is an `Engine`, or for a model of several parts a `LoadedModel`. The choice is that of
    `pull`. With `build_if_missing`, a model of which no engine fits is built from `jobs` for this machine,
    and published to the channel. With `watch`, the result looks at the channel every `interval`, and takes
    a new release between two calls.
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
    try:
        return _load(options)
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
        channel=options.channel or DEFAULT_CHANNEL,
        trust=options.trust,
        sign_key=options.sign_key,
        progress=options.progress,
    )
    if not result.ok:
        causes = "".join(f"\n  {build.error}" for build in result.builds if build.error)
        raise FarmError(f'No engine of "{options.model}" fits, and building one failed:{causes}')
    return _load(options)


def _require_like_first(gpu: int) -> None:
    """The target "local" is GPU 0."""
    if gpu and (wanted := probe_device(gpu).gpu) != (first := probe_device().gpu):
        raise BadInput(
            f"build_if_missing builds for GPU 0 ({first}), and GPU {gpu} is another model ({wanted}).\n"
            "Put it first in CUDA_VISIBLE_DEVICES, and load with gpu=0."
        )


def _load(options: LoadOptions) -> Engine | LoadedModel:
    program = RunningProgram(partial(_engine, options), options.scratch, options.progress)
    assignment = options.assignment([options.model], program, Hooks(), seconds("interval", options.interval))
    try:
        with assignment.reporter.running():
            result = advance(assignment)
    except NothingPassed as error:
        causes = "".join(f"\n  {reason}" for reason in error.reasons)
        raise NoEngineFits(f'No engine of "{options.model}" could be loaded:{causes}') from None
    # During a rollout the channel takes no build, and the stable release is the right one to run.
    may_build = options.build_if_missing and not result.offline
    if may_build and result.held_back and not assignment.source.step().rollout:
        program.current.unload()
        raise NoEngineFits(result.held_back.sentence())
    if not options.watch:
        return program.current
    return watching(program, replace(assignment, patterns=[program.current.name], may_fall_back=True))


def _engine(options: LoadOptions, pulled: PulledEngine, scratch: Scratch) -> Engine:
    return Engine(
        pulled.path,
        pulled.engine,
        kernel_cache=pulled.kernel_cache,
        plugins=[pulled.files[file.name] for file in pulled.engine.files if file.plugin],
        files=pulled.files,
        gpu=options.gpu,
        stream=options.stream,
        scratch=scratch,
        allow_host_code=options.allow_host_code,
        cuda_graphs=options.cuda_graphs,
        specialize=options.specialize,
    )
