"""farm pull"""

from pathlib import Path
from typing import Annotated

import typer

from farm.api.pull import pull
from farm.cli import common, selection
from farm.cli.common import Outcome, print_table, say
from farm.cli.display import showing_progress
from farm.deploy.explain import describe_model
from farm.store.channels import DEFAULT_CHANNEL
from farm.util.progress import Event
from farm.util.text import format_size, precision_title


def command(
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
    stale: Annotated[bool, typer.Option(help="Serve the last good pull if the store is unreachable.")] = True,
    recheck: Annotated[bool, typer.Option("--recheck", help="Hash cached files again.")] = False,
) -> Outcome:
    """Fetch the best engine that fits a device, checked."""
    with showing_progress() as progress:
        result = pull(
            models,
            store=store,
            channel=channel,
            device=device,
            precision=precision,
            variant=variant,
            batch_size=batch_size,
            manifest=manifest,
            out=out,
            target=target,
            runtime=runtime,
            gpu=gpu,
            allow_host_code=allow_host_code,
            require_check=require_check,
            fastest=fastest,
            trust=trust,
            offline=offline,
            allow_stale=stale,
            recheck=recheck,
            triton=triton,
            progress=progress,
        )
        for pulled in result.pulled if triton else ():
            from farm.deploy.triton import server_flags

            if flags := server_flags(pulled.engine, pulled.path.parents[1]):
                progress(Event("note", f'For "{pulled.engine.model}", start Triton with:  {" ".join(flags)}'))
    rows = [
        (
            describe_model(pulled.engine),
            precision_title(pulled.engine.precision, pulled.engine.weights),
            pulled.engine.target,
            format_size(pulled.downloaded_bytes) if pulled.downloaded_bytes else "cached",
            pulled.path,
        )
        for pulled in result.pulled
    ]

    def show() -> None:
        print_table(("model", "precision", "target", "downloaded", "path"), rows)
        say(f"\n{result.checks.sentences()}")

    return Outcome(result.to_json(), show)
