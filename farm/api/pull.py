"""Fetching the engines that fit a device, once or for as long as it runs."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from farm.deploy.hooks import Hooks
from farm.deploy.options import DEFAULT_INTERVAL, Folder, PullOptions, seconds
from farm.deploy.results import PullResult
from farm.deploy.updater import Updater
from farm.deploy.watch import WatchEvent, follow
from farm.errors import BadInput
from farm.util.options import takes
from farm.util.text import split_list

if TYPE_CHECKING:
    from farm.deploy.export import Export


@dataclass(frozen=True, kw_only=True)
class WatchOptions(PullOptions):
    """The options of `watch`."""

    interval: str | float = DEFAULT_INTERVAL
    stop: threading.Event | None = None


@takes(PullOptions)
def pull(options: PullOptions) -> PullResult:
    """Fetch the best engine of each model (names or globs), all from one manifest.

    The engines are for `device`, else for `target`, else for this machine's GPU number `gpu`. They stay
    in the cache, and are copied to `out/<model>/` or to the Triton repository `triton` if one is given.
    `health_check` and `on_change` are shell commands, run before and after new files replace the old.
    """
    return _updater(options).update()


@takes(WatchOptions)
def watch(options: WatchOptions) -> Iterator[WatchEvent]:
    """Follow a channel with the options of `pull`, and yield what happens until `stop` is set."""
    pause, stop = seconds("--interval", options.interval), options.stop or threading.Event()
    options.require_watchable()
    return follow(_updater(options, stop), pause, stop)


def _updater(options: PullOptions, stop: threading.Event | None = None) -> Updater:
    """Only a watch has a `stop`."""
    if not (patterns := split_list(options.models)):
        raise BadInput("Name a model to pull. To see what there is:  farm ls")
    for flag, command in (("--health-check", options.health_check), ("--on-change", options.on_change)):
        if command is not None and not (isinstance(command, str) and command.strip()):
            raise BadInput(f"{flag} is {command!r}. Give a shell command, as one string.")
    timeout = seconds("--hook-timeout", options.hook_timeout)
    hooks = Hooks(options.health_check, options.on_change, timeout, stop)
    export = _export(options.out, options.triton, stop is not None)
    return Updater(
        options.puller(classic_only=options.triton is not None, stop=stop), patterns, export, hooks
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
