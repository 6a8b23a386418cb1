"""farm rm"""

from typing import Annotated

import typer

from farm.api.channel import rm
from farm.cli.common import NamedChannel, Outcome, SignKey, SingleWriter, Store, Trust, say
from farm.cli.display import showing_progress
from farm.releases.gates import rollback_command
from farm.releases.objections import entry_name


def command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help="Names or 'glob*'.")],
    engine: Annotated[
        list[str] | None,
        typer.Option(metavar="SHA256-PREFIX", help="Drop only this engine of the models; repeatable."),
    ] = None,
    store: Store = None,
    channel: NamedChannel = None,
    sign_key: SignKey = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Drop models, or some of their engines, from a channel. A rollback brings them back."""
    with showing_progress() as progress:
        result = rm(
            models,
            engine=engine,
            store=store,
            channel=channel,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )

    def show() -> None:
        names = sorted({entry.model for entry in result.removed})
        what = ", ".join(map(entry_name, result.removed) if engine else names)
        say(f'Removed {what} from channel "{result.channel}", which is now at step {result.sequence}.')
        say(f"To undo:  {rollback_command(result.channel, names, store)}")

    return Outcome(result.to_json(), show)
