"""farm policy"""

from typing import Annotated

import typer

from farm.api.policy import PolicyResult, policy
from farm.cli.common import Outcome, RequireCheck, SignKey, SingleWriter, Store, Trust, say
from farm.cli.display import showing_progress
from farm.cli.notes import Message


def command(
    channel: Annotated[str, typer.Argument(help="The channel. It need not have a release yet.")],
    store: Store = None,
    require_check: RequireCheck = None,
    checked_on: Annotated[
        str | None,
        typer.Option(metavar="all|any", help="On which of an engine's compute capabilities. Default: all."),
    ] = None,
    require_samples: Annotated[
        bool, typer.Option("--require-samples", help="Accept only engines compared on your own samples.")
    ] = False,
    same_interface: Annotated[
        bool, typer.Option("--same-interface", help="Refuse other inputs or outputs, and fewer shapes.")
    ] = False,
    no_rolled_back: Annotated[
        bool, typer.Option("--no-rolled-back", help="Refuse engines that a rollback took out of the channel.")
    ] = False,
    max_slowdown: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Refuse engines that are slower by more, like 10%.")
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove the policy; with other options, replace it.")
    ] = False,
    message: Message = None,
    sign_key: SignKey = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Show or add to the gates that every promotion, submit and import into a channel must pass."""
    with showing_progress() as progress:
        result = policy(
            channel,
            store=store,
            require_check=require_check,
            checked_on=checked_on,
            require_samples=require_samples or None,
            same_interface=same_interface or None,
            no_rolled_back=no_rolled_back or None,
            max_slowdown=max_slowdown,
            clear=clear,
            message=message,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )
    return Outcome(result.to_json(), lambda: _show(result))


def _show(result: PolicyResult) -> None:
    has = f"the policy:  {result.policy.options()}" if result.policy else "no policy."
    since = f" is now at step {result.sequence}, and" if result.moved else ""
    say(f'Channel "{result.channel}"{since} has {has}')
