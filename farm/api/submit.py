"""Plan, submit and build."""

import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from farm.builder.env_file import read_env_file
from farm.driver.driver import Driver
from farm.driver.options import SubmitOptions
from farm.driver.pools import Pools, store_settings
from farm.driver.resolve import resolve_submit
from farm.driver.results import SubmitResult
from farm.store.leases import writing
from farm.store.signing import load_keys
from farm.store.store import open_store
from farm.util.extras import require
from farm.util.progress import Event
from farm.util.text import parse_duration
from farm.worker.tasks import RunSettings

Models = str | os.PathLike[str] | Iterable[str]


def plan(models: Models = "all", **options: Any) -> SubmitResult:
    """What `submit` would build, and why. It writes nothing."""
    request = SubmitOptions(models, **options)
    require("build", "onnx", "psutil")
    store, keys = open_store(request.store), load_keys(request.sign_key, request.trust)
    order = resolve_submit(request, request.progress)
    settings = RunSettings(store.url, mode=order.mode)
    with closing(Pools(settings, request.address, request.progress, on_device=False)) as site:
        return Driver(order, store, keys, site, request.progress).plan()


def submit(models: Models = "all", **options: Any) -> SubmitResult:
    """Build on Ray what the store lacks, check it and publish it.

    A build that fails raises nothing: see the result's `ok` and `builds`.
    """
    request = SubmitOptions(models, **options)
    require("build", "onnx", "psutil", "ray")
    if request.detach:
        from farm.api.detached import hand_over

        return hand_over(request)
    return _run(request, on_device=False)


def build(models: Models = "all", **options: Any) -> SubmitResult:
    """Do the work of `submit` in this process with no Ray, for external targets too."""
    require("build", "onnx", "psutil")
    return _run(replace(SubmitOptions(models, **options), address=None), on_device=True)


def _run(request: SubmitOptions, *, on_device: bool) -> SubmitResult:
    store = open_store(request.store, single_writer=request.single_writer)
    keys = load_keys(request.sign_key, request.trust)
    settings = RunSettings(
        store=store.url,
        store_settings=store_settings(),
        mode=request.compilation_mode.lower(),
        use_local_images=request.use_local_images,
        timeout=parse_duration(request.timeout),
        wait=parse_duration(request.wait),
        # Anyone who can write to the store can write these, and they are not signed.
        timing_caches=keys.signer is None,
        token=request.api_key or (_usual_token() if request.address else None),
        environment=read_env_file(Path(request.env_file_path)) if request.env_file_path else {},
    )
    with closing(Pools(settings, request.address, request.progress, on_device=on_device)) as site:

        def listen(event: Event) -> None:
            request.progress(event)
            if event.activity == "download":
                site.warm_up(store, rebuild=request.rebuild)

        order = resolve_submit(request, listen)
        with writing(store, request.progress) as lease, closing(site):
            site.witness(lease.key)
            return Driver(order, store, keys, site, request.progress).submit(lease)


def _usual_token() -> str | None:
    """Other nodes do not have this user's login."""
    from huggingface_hub import get_token

    return get_token()
