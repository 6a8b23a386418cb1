"""farm coverage"""

from pathlib import Path
from typing import Annotated

import typer

from farm.api.device import coverage
from farm.cli import common, selection
from farm.cli.common import Outcome, print_table, say
from farm.deploy.explain import describe_model
from farm.errors import NoEngineFits
from farm.store.channels import DEFAULT_CHANNEL


def command(
    devices: Annotated[
        list[Path], typer.Argument(metavar="DEVICE...", help="Files from farm device --json.")
    ],
    models: Annotated[list[str] | None, typer.Option(help="Names or globs. Default: all.")] = None,
    store: common.Store = None,
    channel: common.Channel = DEFAULT_CHANNEL,
    manifest: selection.Manifest = None,
    precision: selection.Precision = None,
    variant: selection.Variant = None,
    batch_size: selection.BatchSize = None,
    allow_host_code: selection.AllowHostCode = False,
    require_check: common.RequireCheck = None,
    fastest: selection.Fastest = False,
    trust: common.Trust = None,
) -> Outcome:
    """Show which device gets which engine, and fail if one gets none."""
    result = coverage(
        devices,
        models=models,
        store=store,
        channel=channel,
        manifest=manifest,
        precision=precision,
        variant=variant,
        batch_size=batch_size,
        allow_host_code=allow_host_code,
        require_check=require_check,
        fastest=fastest,
        trust=trust,
    )

    def show() -> None:
        rows = [
            (
                row.device,
                describe_model(row.engine) if row.engine else row.model,
                *((row.engine.precision, row.engine.target) if row.engine else ("none", "")),
            )
            for row in result.coverage
        ]
        print_table(("device", "model", "engine", "target"), rows)
        for row in result.coverage:
            if row.problem:
                say(f"\n{row.device}: {row.problem}")

    return Outcome(result.to_json(), show, 0 if result.complete else NoEngineFits.exit_code)
