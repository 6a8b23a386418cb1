"""farm rm"""

from typing import Annotated

import typer

from farm.api.channel import rm
from farm.cli.common import Channel, Outcome, SignKey, SingleWriter, Store, Trust, say
from farm.cli.display import showing_progress
from farm.store.channels import DEFAULT_CHANNEL


def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="Names or 'glob*'.")],
    store: Store = None,
    channel: Channel = DEFAULT_CHANNEL,
    sign_key: SignKey = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Drop models from a channel. Their engines stay in the store until farm gc."""
    with showing_progress() as progress:
        result = rm(
            models,
            store=store,
            channel=channel,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )

    def show() -> None:
        names = ", ".join(sorted({entry.model for entry in result.removed}))
        say(f'Removed {names} from channel "{channel}", which is now at step {result.sequence}.')
        say(f"To undo:  farm rollback --channel {channel}")

    return Outcome(result.to_json(), show)
