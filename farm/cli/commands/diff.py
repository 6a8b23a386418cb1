"""farm diff"""

from typing import Annotated

import typer

from farm.api.release import diff
from farm.cli.changes import show_changes
from farm.cli.common import Outcome, Store, say
from farm.cli.display import showing_progress

_HELP = "A channel, CHANNEL@SEQUENCE or a manifest's digest."


def command(
    before: Annotated[str, typer.Argument(help=_HELP)],
    after: Annotated[str, typer.Argument(help=_HELP)],
    store: Store = None,
) -> Outcome:
    """Compare the engines, interfaces, sizes and latencies of two releases, as in: farm diff prod latest"""
    with showing_progress() as progress:
        result = diff(before, after, store=store, progress=progress)

    def show() -> None:
        if result.changes:
            show_changes(result.changes)
        else:
            say(f"{before} and {after} hold the same engines.")

    return Outcome(result.to_json(), show)
