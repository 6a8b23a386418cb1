"""`farm status`."""

from typing import Annotated

import typer

from farm.api.detached import status
from farm.cli.builds_table import show_builds
from farm.cli.common import Outcome, say
from farm.cli.display import showing_progress


def command(
    job: Annotated[str | None, typer.Argument(help="Default: the last one detached from here.")] = None,
    address: Annotated[
        str | None, typer.Option(help="The cluster's dashboard, like http://HEAD:8265.")
    ] = None,
    follow: Annotated[bool, typer.Option(help="Wait until it ends.")] = True,
    stop: Annotated[bool, typer.Option("--stop", help="Stop it.")] = False,
) -> Outcome:
    """Follow a detached submit."""
    with showing_progress() as progress:
        found = status(job, address=address, follow=follow, stop=stop, progress=progress)

    def show() -> None:
        if found.result:
            show_builds(found.result)
        say(f"{found.job}: {found.status}")

    return Outcome(found.to_json(), show, int(found.ended and found.status != "succeeded" and not stop))
