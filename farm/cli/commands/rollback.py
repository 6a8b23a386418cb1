"""farm rollback"""

from typing import Annotated

import typer

from farm.api.release import rollback
from farm.cli.changes import Models, show_move
from farm.cli.common import NamedChannel, Outcome, SignKey, SingleWriter, Store, Trust
from farm.cli.display import showing_progress
from farm.cli.notes import Labels, Message


def command(
    store: Store = None,
    channel: NamedChannel = None,
    to: Annotated[int | None, typer.Option(metavar="SEQUENCE", help="The step to restore.")] = None,
    models: Models = None,
    labels: Labels = None,
    message: Message = None,
    sign_key: SignKey = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Undo a channel's last release. A second rollback goes further back."""
    with showing_progress() as progress:
        result = rollback(
            store=store,
            channel=channel,
            to=to,
            models=models,
            labels=labels,
            message=message,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )
    return Outcome(result.to_json(), lambda: show_move(result))
