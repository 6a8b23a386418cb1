"""farm pull"""

import json
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from farm.api import pull as api
from farm.cli import common, selection
from farm.cli.common import Outcome, plain, print_table, say
from farm.cli.display import showing_progress
from farm.deploy.explain import describe_model
from farm.deploy.options import DEFAULT_DEADLINE, DEFAULT_HOOK_TIMEOUT, DEFAULT_INTERVAL
from farm.deploy.results import PullResult
from farm.errors import BadInput
from farm.store.channels import DEFAULT_CHANNEL
from farm.util.progress import Event, Progress
from farm.util.text import format_size, precision_title


def command(
    context: typer.Context,
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="Names or globs.")],
    store: common.Store = None,
    channel: common.Channel = DEFAULT_CHANNEL,
    manifest: selection.Manifest = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Copy each model to DIR/<model>/.")] = None,
    triton: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a Triton repository.")] = None,
    device: selection.DeviceFile = None,
    target: Annotated[str | None, typer.Option(help="Take this target's engines; needs no GPU.")] = None,
    runtime: selection.Runtime = None,
    gpu: selection.Gpu = 0,
    precision: selection.Precision = None,
    variant: selection.Variant = None,
    batch_size: selection.BatchSize = None,
    allow_host_code: selection.AllowHostCode = False,
    require_check: common.RequireCheck = None,
    fastest: selection.Fastest = False,
    trust: common.Trust = None,
    offline: Annotated[bool, typer.Option("--offline", help="Use the cache; never ask the store.")] = False,
    fall_back: Annotated[
        bool,
        typer.Option("--stale/--no-stale", help="Serve the last good pull if offline or held back."),
    ] = True,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Hash cached files again, and retry a bad release.")
    ] = False,
    deadline: Annotated[
        str, typer.Option(metavar="TIME", help="Serve the last good pull after so long with no progress.")
    ] = DEFAULT_DEADLINE,
    watch: Annotated[bool, typer.Option("--watch", help="Go on, and take each new release.")] = False,
    interval: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"How often to look. Default: {DEFAULT_INTERVAL}.")
    ] = None,
    health_check: Annotated[
        str | None, typer.Option(metavar="CMD", help="Must pass on new files ($FARM_ENGINE) before the swap.")
    ] = None,
    on_change: Annotated[str | None, typer.Option(metavar="CMD", help="Runs after a swap.")] = None,
    hook_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long either command may take.")
    ] = DEFAULT_HOOK_TIMEOUT,
) -> Outcome:
    """Fetch the best engine that fits a device, checked."""
    if interval is not None and not watch:
        raise BadInput("--interval says how often --watch looks. Add:  --watch")
    with showing_progress() as progress:
        options: dict[str, Any] = {
            "store": store,
            "channel": channel,
            "device": device,
            "precision": precision,
            "variant": variant,
            "batch_size": batch_size,
            "manifest": manifest,
            "out": out,
            "target": target,
            "runtime": runtime,
            "gpu": gpu,
            "allow_host_code": allow_host_code,
            "require_check": require_check,
            "fastest": fastest,
            "trust": trust,
            "offline": offline,
            "allow_stale": fall_back,
            "recheck": recheck,
            "triton": triton,
            "deadline": deadline,
            "health_check": health_check,
            "on_change": on_change,
            "hook_timeout": hook_timeout,
            "progress": progress,
        }
        if watch:
            _watch(models, interval or DEFAULT_INTERVAL, options, as_json=context.params["as_json"])
        result = api.pull(models, **options)
        if triton:
            _tell_server_flags(result, progress)
    rows = [
        (
            describe_model(pulled.engine),
            precision_title(pulled.engine.precision, pulled.engine.weights),
            pulled.engine.target,
            format_size(pulled.downloaded_bytes) if pulled.downloaded_bytes else "cached",
            format_size(pulled.reused_bytes) if pulled.reused_bytes else "",
            pulled.path,
        )
        for pulled in result.pulled
    ]

    def show() -> None:
        print_table(("model", "precision", "target", "downloaded", "reused", "path"), rows)
        say(f"\n{result.checks.sentences()}")

    return Outcome(result.to_json(), show)


def _tell_server_flags(result: PullResult, progress: Progress) -> None:
    from farm.deploy.triton import server_advice

    for pulled in result.pulled:
        if advice := server_advice(pulled.engine, pulled.path.parents[1]):
            progress(Event("note", advice))


def _watch(models: list[str], interval: str, options: dict[str, Any], *, as_json: bool) -> NoReturn:
    """Print a line for each event. There is no one document at the end, so this ends the process."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # The handler may interrupt a wait on `stop` that holds its lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    for event in api.watch(models, interval=interval, stop=stop, **options):
        line = f"{event.time}  {event.event:<9}  {' '.join(plain(event.message).split())}"
        print(json.dumps(event.to_json()) if as_json else line, file=sys.__stdout__, flush=True)
        if options["triton"] and event.result and event.result.changed:
            _tell_server_flags(event.result, options["progress"])
    sys.exit(0)
