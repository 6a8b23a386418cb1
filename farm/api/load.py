"""From a model's name to an engine that runs."""

import os
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

from farm.compat.device import DeviceLike, Runtimes
from farm.deploy.options import PullOptions
from farm.deploy.results import PulledEngine
from farm.errors import BadInput, FarmError, GpuError, NoEngineFits
from farm.runtime.engine import Engine
from farm.runtime.scratch import Scratch
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import KeyPath
from farm.store.store import StoreLike
from farm.system.probe import probe_device
from farm.util.extras import require
from farm.util.progress import Event, Progress, silent

JobPath = str | os.PathLike[str]


def load(
    model: str,
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    precision: str | Iterable[str] | None = None,
    variant: str | None = None,
    batch_size: int | None = None,
    manifest: str | None = None,
    device: DeviceLike | None = None,
    target: str | None = None,
    runtime: Runtimes | None = None,
    gpu: int = 0,
    allow_host_code: bool = False,
    require_check: str | None = None,
    fastest: bool = False,
    trust: KeyPath | Iterable[KeyPath] | None = None,
    offline: bool = False,
    allow_stale: bool = True,
    recheck: bool = False,
    stream: object = None,
    scratch: Scratch | None = None,
    cuda_graphs: bool = True,
    specialize: bool = False,
    build_if_missing: bool = False,
    jobs: JobPath | Iterable[JobPath] | None = None,
    sign_key: KeyPath | None = None,
    progress: Progress = silent,
) -> Engine:
    """Pull the best engine of `model` and load it on GPU number `gpu`; if that fails, the next best.

    The choice is that of `pull`. With `build_if_missing`, a model of which no engine fits is built
    from `jobs` for this machine, and published to the channel.
    """
    options = PullOptions.among(locals())
    require("runtime", "numpy", "ml_dtypes", "cuda")
    if build_if_missing and (manifest or offline):
        raise BadInput("build_if_missing publishes to the store, so it cannot go with manifest or offline.")
    if build_if_missing and (target or variant):
        raise BadInput(
            "build_if_missing builds the job file's shapes for this machine, so it cannot go with target or "
            "variant. Build those with:  farm submit"
        )
    load_first = partial(
        _load_first,
        progress=progress,
        gpu=gpu,
        stream=stream,
        scratch=scratch,
        allow_host_code=allow_host_code,
        cuda_graphs=cuda_graphs,
        specialize=specialize,
    )
    try:
        return load_first(model, options.puller().candidates(model))
    except NoEngineFits:
        if not build_if_missing:
            raise
    _require_like_first(gpu)
    result = import_module("farm.api.submit").build(
        model,
        jobs=jobs,
        targets="local",
        precision=options.precision,
        store=store,
        channel=channel,
        trust=options.trust,
        sign_key=sign_key,
        progress=progress,
    )
    if not result.ok:
        causes = "".join(f"\n  {build.error}" for build in result.builds if build.error)
        raise FarmError(f'No engine of "{model}" fits, and building one failed:{causes}')
    return load_first(model, options.puller().candidates(model))


def _require_like_first(gpu: int) -> None:
    """The target "local" is GPU 0."""
    if gpu and (wanted := probe_device(gpu).gpu) != (first := probe_device().gpu):
        raise BadInput(
            f"build_if_missing builds for GPU 0 ({first}), and GPU {gpu} is another model ({wanted}).\n"
            "Put it first in CUDA_VISIBLE_DEVICES, and load with gpu=0."
        )


def _load_first(model: str, found: Iterable[PulledEngine], progress: Progress, **options: Any) -> Engine:
    failures = []
    for pulled in found:
        entry = pulled.engine
        plugins = [pulled.files[file.name] for file in entry.files if file.plugin]
        try:
            return Engine(
                pulled.path,
                entry,
                kernel_cache=pulled.kernel_cache,
                plugins=plugins,
                files=pulled.files,
                **options,
            )
        except GpuError as error:
            failures.append(f"\n  {entry.precision} for {entry.target}: {error}")
            progress(Event("warning", f"{model} {entry.precision} for {entry.target} did not load: {error}"))
    raise NoEngineFits(f'No engine of "{model}" could be loaded:{"".join(failures)}')
