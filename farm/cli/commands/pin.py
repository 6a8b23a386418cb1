"""farm pin"""

from typing import Annotated

import typer

from farm.api.maintenance import pin
from farm.cli.common import Outcome, SingleWriter, Store, print_table, say
from farm.cli.display import showing_progress


def command(
    reference: Annotated[
        str | None, typer.Argument(help="A channel, CHANNEL@SEQUENCE or a digest. Without it, list the pins.")
    ] = None,
    store: Store = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin away.")] = False,
    note: Annotated[str, typer.Option(help="Why it is pinned.")] = "",
    single_writer: SingleWriter = False,
) -> Outcome:
    """Keep a manifest and its engines from farm gc."""
    with showing_progress() as progress:
        result = pin(
            reference, store=store, remove=remove, note=note, single_writer=single_writer, progress=progress
        )

    def show() -> None:
        if result.manifest:
            say(f"{'Unpinned' if remove else 'Pinned'} manifest {result.manifest}")
        elif result.pins:
            rows = ((found.manifest, found.time[:19].replace("T", " "), found.note) for found in result.pins)
            print_table(("manifest", "pinned (utc)", "note"), rows)
        else:
            say("Nothing is pinned. To pin what a channel holds now:  farm pin CHANNEL")

    return Outcome(result.to_json(), show)
