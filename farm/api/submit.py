"""Plan, submit and build."""

from contextlib import closing
from functools import partial
from pathlib import Path

from farm.builder.env_file import read_env_file
from farm.driver.engine import make_engines
from farm.driver.options import SubmitOptions
from farm.driver.pools import Pools
from farm.driver.publish import judge, publish, result_of
from farm.driver.resolve import resolve_submit
from farm.driver.results import SubmitResult
from farm.driver.run import Run, running
from farm.errors import BadInput
from farm.util.extras import require
from farm.util.options import takes
from farm.worker.settings import RunSettings


@takes(SubmitOptions)
def plan(options: SubmitOptions) -> SubmitResult:
    """What `submit` would build, and why. It runs nothing and writes nothing."""
    require("build", "onnx", "psutil")
    store, keys = options.opened, options.keys
    resolved = resolve_submit(options, options.progress)
    settings = RunSettings(store.url, resolved.options)
    with closing(Pools(settings, options.address, options.progress, on_device=False)) as pools:
        run = Run(pools, store, keys, options.progress)
        return result_of(run, [judge(run, outcome) for outcome in make_engines(run, resolved)], run.before)


@takes(SubmitOptions)
def submit(options: SubmitOptions) -> SubmitResult:
    """Build on Ray what the store lacks, check it and publish it.

    A build that fails raises nothing: see the result's `ok` and `builds`.
    """
    require("build", "onnx", "psutil", "ray")
    if options.detach:
        from farm.api.detached import hand_over

        return hand_over(options)
    return _run(options, on_device=False)


@takes(SubmitOptions)
def build(options: SubmitOptions) -> SubmitResult:
    """Do the work of `submit` in this process with no Ray, for external targets too."""
    require("build", "onnx", "psutil")
    if options.address or options.detach:
        raise BadInput("farm.build works in this process. For a cluster, use farm.submit.")
    return _run(options, on_device=True)


def _run(options: SubmitOptions, *, on_device: bool) -> SubmitResult:
    store, keys = options.opened, options.keys
    settings = RunSettings(
        store.url,
        options.for_nodes(),
        token=options.api_key,
        # Anyone who can write to the store can write these, and they are not signed.
        timing_caches=keys.signer is None,
        environment=read_env_file(Path(options.env_file_path)) if options.env_file_path is not None else {},
    )
    with closing(Pools(settings, options.address, options.progress, on_device=on_device)) as pools:
        warm_up = partial(pools.warm_up, store, rebuild=options.rebuild)
        resolved = resolve_submit(options, options.progress, warm_up=warm_up)
        with running(pools, store, keys, options.progress) as run:
            return publish(run, make_engines(run, resolved))
