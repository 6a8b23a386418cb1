"""`farm verify`."""

from typing import Annotated

import typer

from farm.api.verify import verify
from farm.cli import common
from farm.cli.building import interruptible
from farm.cli.builds_table import show_faulty
from farm.cli.common import Outcome, print_table, say
from farm.cli.display import showing_progress
from farm.deploy.check_summary import describe_levels
from farm.store.channels import DEFAULT_CHANNEL


def command(
    names: Annotated[list[str] | None, typer.Argument(metavar="MODEL", help="Default: all.")] = None,
    models: Annotated[
        list[str] | None, typer.Option("--models", "-m", help="The same, as an option.")
    ] = None,
    store: common.Store = None,
    channel: common.Channel = DEFAULT_CHANNEL,
    onnx: Annotated[str | None, typer.Option(help="The graph, if it is not where the entry says.")] = None,
    jobs: common.Jobs = None,
    api_key: common.ApiKey = None,
    recheck: Annotated[bool, typer.Option("--recheck", help="Check even what has a verdict.")] = False,
    single_writer: common.SingleWriter = False,
    sign_key: common.SignKey = None,
    trust: common.Trust = None,
    address: Annotated[
        str | None, typer.Option(help="Check on the GPUs of this Ray cluster instead.")
    ] = None,
    wait: Annotated[
        str, typer.Option(help="How long to wait for a node that an autoscaler can supply.")
    ] = "15m",
) -> Outcome:
    """Check published engines on this machine's GPU or a cluster's, without rebuilding."""
    with interruptible(), showing_progress() as progress:
        result = verify(
            [*(names or ()), *(models or ())],
            store=store,
            channel=channel,
            onnx=onnx,
            jobs=jobs,
            api_key=api_key,
            recheck=recheck,
            single_writer=single_writer,
            sign_key=sign_key,
            trust=trust,
            address=address,
            wait=wait,
            progress=progress,
        )

    def show() -> None:
        print_table(
            ["model", "precision", "target", "checked"],
            (
                [
                    e.model,
                    e.precision,
                    e.target,
                    "failed" if e.error else describe_levels(e.checked, e.check_inputs),
                ]
                for e in result.engines
            ),
        )
        for engine in (engine for engine in result.engines if engine.error):
            fate = " was withdrawn" if engine.withdrawn else ""
            say(f"\n{engine.model} {engine.precision} for {engine.target}{fate}:\n  {engine.error}")
        show_faulty(result.faulty)
        say(f'\nChannel "{channel}" is at step {result.sequence}, manifest {result.manifest}.')

    return Outcome(result.to_json(), show, int(not result.ok))
