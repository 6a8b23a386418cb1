"""The options with which a person writes on a step."""

from typing import Annotated

import typer

from farm.store.step_notes import CAUSES

Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="KEY=VALUE", help="A label to record, like run=42; repeatable."),
]
Message = Annotated[str | None, typer.Option(help="Why the channel moves, for its history.")]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="CAUSE", help=f"Waive a gate, on record; repeatable: {', '.join(CAUSES)}."),
]
