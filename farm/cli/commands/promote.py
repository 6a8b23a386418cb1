"""farm promote"""

from typing import Annotated

import typer

from farm.api.release import promote
from farm.cli.changes import Models, show_move
from farm.cli.common import Outcome, RequireCheck, SignKey, SingleWriter, Store, Trust
from farm.cli.display import showing_progress
from farm.cli.notes import Allow, Labels, Message


def command(
    source: Annotated[str, typer.Argument(help="A channel, CHANNEL@SEQUENCE or a manifest's digest.")],
    channel: Annotated[str, typer.Argument(help="The channel to move.")],
    store: Store = None,
    models: Models = None,
    require_check: RequireCheck = None,
    allow: Allow = None,
    labels: Labels = None,
    message: Message = None,
    sign_key: SignKey = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Release engines to another channel, as in: farm promote latest prod"""
    with showing_progress() as progress:
        result = promote(
            source,
            channel,
            store=store,
            models=models,
            require_check=require_check,
            allow=allow,
            labels=labels,
            message=message,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )
    return Outcome(result.to_json(), lambda: show_move(result))
