"""Fetching the engines that fit a device."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from farm.compat.device import DeviceLike, Runtimes
from farm.deploy.options import PullOptions
from farm.deploy.results import PullResult
from farm.errors import BadInput, FarmError
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import Trusted
from farm.store.store import StoreLike
from farm.util.progress import Progress, silent
from farm.util.text import split_list

if TYPE_CHECKING:
    from farm.deploy.export import Export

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
    fastest: bool = False,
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
    options = PullOptions.among(locals())
    patterns = split_list(models)
    if not patterns:
        raise BadInput("Name a model to pull. To see what there is:  farm ls")
    export = _export(out, triton)
    puller = options.puller(classic_only=triton is not None)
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
