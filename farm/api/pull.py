"""Fetching the engines that fit a device."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.compat.device import DeviceLike, Runtimes, read_runtimes
from farm.deploy.choose import EngineQuery
from farm.deploy.options import find_device, read_query
from farm.deploy.puller import Puller
from farm.deploy.release_source import ReleaseSource
from farm.deploy.results import PulledEngine, PullResult
from farm.errors import BadInput, FarmError
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import Trusted, load_keys
from farm.store.store import StoreLike
from farm.util.progress import Progress, silent
from farm.util.text import split_list

if TYPE_CHECKING:
    from farm.deploy.export import Export

__all__ = ["PullResult", "PulledEngine", "candidates", "pull"]

Folder = str | os.PathLike[str]
_ATTEMPTS = 3


def pull(
    models: str | Iterable[str],
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    device: DeviceLike | None = None,
    precision: str | Iterable[str] | None = None,
    variant: str | None = None,
    batch_size: int | None = None,
    manifest: str | None = None,
    out: Folder | None = None,
    target: str | None = None,
    runtime: Runtimes | None = None,
    gpu: int = 0,
    allow_host_code: bool = False,
    require_check: str | None = None,
    trust: Trusted = None,
    offline: bool = False,
    allow_stale: bool = True,
    recheck: bool = False,
    triton: Folder | None = None,
    progress: Progress = silent,
) -> PullResult:
    """Fetch the best engine of each model (names or globs), all from one manifest.

    The engines are for `device`, else for `target`, else for this machine's GPU number `gpu`. They stay
    in the cache, and are copied to `out/<model>/` or to the Triton repository `triton` if one is given.
    """
    patterns = split_list(models)
    if not patterns:
        raise BadInput("Name a model to pull. To see what there is:  farm ls")
    export = _export(out, triton)
    source = _source(store, channel, manifest, trust, offline, allow_stale)
    query = read_query(
        precision=precision,
        variant=variant,
        batch_size=batch_size,
        allow_host_code=allow_host_code,
        require_check=require_check,
    )
    query = replace(_placed(query, device, target, runtime, gpu, progress), classic_only=triton is not None)
    puller = Puller(source, query, offline, allow_stale, recheck, progress)
    # A trim of the cache may take one model while the next is being fetched.
    for _ in range(_ATTEMPTS):
        result = puller.pull(patterns, export.approve if export else lambda entry: None)
        try:
            if all(pulled.is_present() for pulled in result.pulled):
                return replace(result, pulled=export.write(result.pulled, recheck)) if export else result
        except OSError as error:
            if export and all(pulled.is_present() for pulled in result.pulled):
                raise FarmError(f"{export.root} cannot be written: {error.strerror or error}.") from error
    raise FarmError("The cache was emptied again and again during this pull. Let `farm cache` keep more.")


def candidates(
    model: str,
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    device: DeviceLike | None = None,
    precision: str | Iterable[str] | None = None,
    variant: str | None = None,
    batch_size: int | None = None,
    manifest: str | None = None,
    target: str | None = None,
    runtime: Runtimes | None = None,
    gpu: int = 0,
    allow_host_code: bool = False,
    require_check: str | None = None,
    trust: Trusted = None,
    offline: bool = False,
    allow_stale: bool = True,
    recheck: bool = False,
    progress: Progress = silent,
) -> Iterator[PulledEngine]:
    """Every engine of a model that fits, best first. Each is fetched only when it is asked for.

    The first `next` raises `NoEngineFits` if there is none, or no such model, or no release.
    """
    source = _source(store, channel, manifest, trust, offline, allow_stale)
    query = read_query(
        precision=precision,
        variant=variant,
        batch_size=batch_size,
        allow_host_code=allow_host_code,
        require_check=require_check,
    )
    query = _placed(query, device, target, runtime, gpu, progress)
    return Puller(source, query, offline, allow_stale, recheck, progress).candidates(model)


def _source(
    store: StoreLike,
    channel: str,
    manifest: str | None,
    trust: Trusted,
    offline: bool,
    allow_stale: bool,
) -> ReleaseSource:
    if offline and not allow_stale and manifest is None:
        raise BadInput("--offline cannot tell whether a pull is stale. Drop --no-stale, or add --manifest.")
    return ReleaseSource(store, channel, manifest, load_keys(trust=trust))


def _placed(
    query: EngineQuery,
    device: DeviceLike | None,
    target: str | None,
    runtime: Runtimes | None,
    gpu: int,
    progress: Progress,
) -> EngineQuery:
    if target is not None and device is None:
        return replace(query, target=target, runtimes=read_runtimes(runtime))
    return replace(query, target=target, device=find_device(device, runtime, gpu, progress))


def _export(out: Folder | None, triton: Folder | None) -> "Export | None":
    if out is not None and triton is not None:
        raise BadInput("--out and --triton each name where the engines go. Give one of them.")
    if triton is not None:
        from farm.deploy.triton import TritonExport

        return TritonExport(Path(triton).expanduser().absolute())
    if out is not None:
        from farm.deploy.export import Export

        return Export(Path(out).expanduser().absolute())
    return None
