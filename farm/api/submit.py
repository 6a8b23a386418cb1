"""Plan, submit and build."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from farm.builder.env_file import read_env_file
from farm.driver.driver import run_plan, run_submit
from farm.driver.options import SubmitOptions, takes
from farm.driver.pools import Pools, settings_for
from farm.driver.resolve import resolve_submit
from farm.driver.results import SubmitResult
from farm.store.signing import load_keys
from farm.store.store import open_store
from farm.util.extras import require
from farm.util.progress import Event
from farm.worker.settings import RunSettings


@takes(SubmitOptions)
def plan(options: SubmitOptions) -> SubmitResult:
    """What `submit` would build, and why. It runs nothing and writes nothing."""
    require("build", "onnx", "psutil")
    store, keys = open_store(options.store), load_keys(options.sign_key, options.trust)
    resolved = resolve_submit(options, options.progress)
    settings = RunSettings(store.url, resolved.options)
    with closing(Pools(settings, options.address, options.progress, on_device=False)) as pools:
        return run_plan(resolved, store, keys, pools, options.progress)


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
    for name in ("address", "detach"):
        if getattr(options, name):
            options.progress(
                Event("warning", f"farm.build works in this process, and ignores {name}. Use farm.submit.")
            )
    return _run(replace(options, address=None, detach=False), on_device=True)


def _run(options: SubmitOptions, *, on_device: bool) -> SubmitResult:
    direct, keys = open_store(options.store), load_keys(options.sign_key, options.trust)
    settings = replace(
        settings_for(direct, options.for_nodes(), options.address, options.api_key),
        # Anyone who can write to the store can write these, and they are not signed.
        timing_caches=keys.signer is None,
        environment=read_env_file(Path(options.env_file_path)) if options.env_file_path else {},
    )
    with closing(Pools(settings, options.address, options.progress, on_device=on_device)) as pools:

        def listen(event: Event) -> None:
            options.progress(event)
            if event.activity == "download":
                pools.warm_up(direct, rebuild=options.rebuild)

        resolved = resolve_submit(options, listen)
        with settings.driving(direct) as store:
            return run_submit(resolved, store, keys, pools, options.progress)
