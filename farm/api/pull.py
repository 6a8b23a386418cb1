"""Fetching the engines that fit a device, once or for as long as it runs."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.deploy.advance import advance
from farm.deploy.assignment import Assignment
from farm.deploy.destination import Destination
from farm.deploy.folder import Folder
from farm.deploy.formats import FORMATS
from farm.deploy.formats.base import Format
from farm.deploy.hooks import Hooks
from farm.deploy.layout import Layout
from farm.deploy.options import DEFAULT_INTERVAL, PullOptions, seconds
from farm.deploy.record import named
from farm.deploy.results import PullResult
from farm.deploy.triton import TritonLayout, TritonRepository
from farm.deploy.watch import WatchEvent, follow
from farm.errors import BadInput
from farm.util.options import takes
from farm.util.text import split_list, suggest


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
    With `out`, `format` writes them for `ultralytics` or `onnxruntime`.
    `health_check` and `on_change` are shell commands, run before and after new files replace the old.
    """
    assignment = _assignment(options, DEFAULT_INTERVAL, watching=False)
    with assignment.reporter.running():
        return advance(assignment)


@takes(WatchOptions)
def watch(options: WatchOptions) -> Iterator[WatchEvent]:
    """Follow a channel with the options of `pull`, and yield what happens until `stop` is set."""
    options.require_watchable()
    return follow(_assignment(options, options.interval, watching=True), options.stop or threading.Event())


def _assignment(options: PullOptions, interval: str | float, *, watching: bool) -> Assignment:
    if not (patterns := split_list(options.models)):
        raise BadInput("Name a model to pull. To see what there is:  farm ls")
    for flag, command in (("--health-check", options.health_check), ("--on-change", options.on_change)):
        if command is not None and not (isinstance(command, str) and command.strip()):
            raise BadInput(f"{flag} is {command!r}. Give a shell command, as one string.")
    timeout = seconds("--hook-timeout", options.hook_timeout)
    hooks = Hooks(options.health_check or "", options.on_change or "", timeout)
    destination = _destination(options, patterns, watching)
    return options.assignment(patterns, destination, hooks, seconds("--interval", interval))


def _destination(options: PullOptions, patterns: Sequence[str], watching: bool) -> Destination:
    if options.out is not None and options.triton is not None:
        raise BadInput("--out and --triton each name where the engines go. Give one of them.")
    if options.out is not None:
        root = Path(options.out).expanduser().absolute()
        return Folder(Layout(root, _format(options.format, root, patterns)))
    if options.format is not None:
        raise BadInput("--format says how to write the files of --out. Give it with:  --out DIR")
    if options.triton is not None:
        return TritonRepository(TritonLayout(Path(options.triton).expanduser().absolute(), rising=watching))
    return Destination()


def _format(given: str | None, root: Path, patterns: Sequence[str]) -> Format:
    """The format that was given, else the one in which the folder has these models."""
    placed = named(Folder(Layout(root)).record.read().placed, patterns)
    name, *others = [given] if given is not None else sorted({m.origin.format for m in placed}) or ["plain"]
    if others:
        raise BadInput(f"These models in {root} are for {name} and {others[0]}. Add:  --format NAME")
    if name == "triton":
        raise BadInput(f"Triton has an option of its own:  --triton {root}")
    if name not in FORMATS:
        raise BadInput(f'There is no --format "{name}". {suggest(name, FORMATS.keys() - {"triton"})}')
    return FORMATS[name]
