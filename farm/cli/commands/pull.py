"""`farm pull`."""

import json
import signal
import sys
import threading
from dataclasses import dataclass
from typing import Annotated, NoReturn

from farm.api.pull import pull, watch
from farm.cli.command import runs
from farm.cli.display import plain, print_table, say
from farm.deploy.check_summary import describe_precision
from farm.deploy.explain import describe_model
from farm.deploy.formats import FORMATS
from farm.deploy.options import DEFAULT_INTERVAL, PullOptions
from farm.deploy.results import PullResult
from farm.errors import BadInput
from farm.util.options import Option, takes, values_of
from farm.util.progress import Event, Progress
from farm.util.text import format_size


@dataclass(frozen=True, kw_only=True)
class _PullOrWatchOptions(PullOptions):
    watch: Annotated[bool, Option("Go on, and take each new release.")] = False
    interval: Annotated[
        str | None, Option(f"How often to look. Default: {DEFAULT_INTERVAL}.", metavar="TIME")
    ] = None
    as_json: bool = False


@takes(_PullOrWatchOptions)
def _pull(options: _PullOrWatchOptions) -> PullResult:
    if options.watch:
        _watch(options)
    if options.interval is not None:
        raise BadInput("--interval says how often --watch looks. Add:  --watch")
    result = pull(**values_of(options, PullOptions))
    _advise(result, options.progress)
    return result


@runs(_pull, own_signals=True)  # SIGTERM must not cut a swap short
def pull_command(result: PullResult) -> None:
    """Fetch the best engine that fits a device, checked."""
    rows = [
        (
            describe_model(pulled.engine),
            describe_precision(pulled.engine),
            pulled.engine.target,
            format_size(pulled.downloaded_bytes) if pulled.downloaded_bytes else "cached",
            format_size(pulled.reused_bytes) if pulled.reused_bytes else "",
            pulled.path,
        )
        for pulled in result.pulled
    ]
    print_table(("model", "precision", "target", "downloaded", "reused", "path"), rows)
    say(f"\n{result.checks.sentences()}")


def _advise(result: PullResult, progress: Progress) -> None:
    for model in result.models:
        for part in model.parts:
            if advice := FORMATS[model.chosen.origin.format].advice(part.engine, part.files):
                progress(Event("note", advice))


def _watch(options: _PullOrWatchOptions) -> NoReturn:
    """Print a line for each event. There is no one document at the end, so this ends the process."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # The handler may interrupt a wait on `stop` that holds its lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    interval = options.interval or DEFAULT_INTERVAL
    for event in watch(**values_of(options, PullOptions), interval=interval, stop=stop):
        line = f"{event.time}  {event.event:<9}  {' '.join(plain(event.message).split())}"
        print(json.dumps(event.to_json()) if options.as_json else line, file=sys.__stdout__, flush=True)
        if event.result and event.result.changed:
            _advise(event.result, options.progress)
    sys.exit(0)
