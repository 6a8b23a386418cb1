"""Fetching the engines that fit a device, once or for as long as it runs."""

import inspect
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.compat.device import DeviceLike, Runtimes
from farm.deploy.hooks import Hooks
from farm.deploy.options import DEFAULT_DEADLINE, DEFAULT_HOOK_TIMEOUT, DEFAULT_INTERVAL, PullOptions, seconds
from farm.deploy.results import PullResult
from farm.deploy.updater import Updater
from farm.deploy.watch import WatchEvent, follow
from farm.errors import BadInput
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import Trusted
from farm.store.store import StoreLike
from farm.util.progress import Progress, silent
from farm.util.text import split_list

if TYPE_CHECKING:
    from farm.deploy.export import Export

Folder = str | os.PathLike[str]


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
    deadline: str | float = DEFAULT_DEADLINE,
    health_check: str | None = None,
    on_change: str | None = None,
    hook_timeout: str | float = DEFAULT_HOOK_TIMEOUT,
    progress: Progress = silent,
) -> PullResult:
    """Fetch the best engine of each model (names or globs), all from one manifest.

    The engines are for `device`, else for `target`, else for this machine's GPU number `gpu`. They stay
    in the cache, and are copied to `out/<model>/` or to the Triton repository `triton` if one is given.
    `health_check` and `on_change` are shell commands, run before and after new files replace the old.
    """
    return _updater(locals()).update()


def watch(
    models: str | Iterable[str],
    *,
    interval: str | float = DEFAULT_INTERVAL,
    stop: threading.Event | None = None,
    **options: Any,
) -> Iterator[WatchEvent]:
    """Follow a channel with the options of `pull`, and yield what happens until `stop` is set."""
    arguments, stop = inspect.signature(pull).bind(models, **options), stop or threading.Event()
    arguments.apply_defaults()
    pause = seconds("--interval", interval)
    return follow(_updater(arguments.arguments, stop), pause, stop)


def _updater(arguments: Mapping[str, Any], stop: threading.Event | None = None) -> Updater:
    """`arguments` are those of `pull`. Only a watch has a `stop`."""
    options, patterns = PullOptions.among(arguments), split_list(arguments["models"])
    if not patterns:
        raise BadInput("Name a model to pull. To see what there is:  farm ls")
    if stop:
        options.require_watchable()
    for name in ("health_check", "on_change"):
        if (command := arguments[name]) is not None and not (isinstance(command, str) and command.strip()):
            raise BadInput(f"--{name.replace('_', '-')} is {command!r}. Give a shell command, as one string.")
    timeout = seconds("--hook-timeout", arguments["hook_timeout"])
    hooks = Hooks(arguments["health_check"], arguments["on_change"], timeout, stop)
    export = _export(arguments["out"], arguments["triton"], stop is not None)
    return Updater(
        options.puller(classic_only=arguments["triton"] is not None, stop=stop), patterns, export, hooks
    )


def _export(out: Folder | None, triton: Folder | None, watching: bool) -> "Export | None":
    if out is not None and triton is not None:
        raise BadInput("--out and --triton each name where the engines go. Give one of them.")
    if triton is not None:
        from farm.deploy.triton import TritonExport

        return TritonExport(Path(triton).expanduser().absolute(), rising=watching)
    if out is not None:
        from farm.deploy.export import Export

        return Export(Path(out).expanduser().absolute())
    return None
