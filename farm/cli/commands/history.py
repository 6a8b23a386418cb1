"""farm history"""

from typing import Annotated

import typer

from farm.api.release import HistoryStep, history
from farm.cli.common import Channel, Outcome, Store, Trust, print_table
from farm.cli.display import showing_progress
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.step_notes import StepNote


def command(
    store: Store = None,
    channel: Channel = DEFAULT_CHANNEL,
    limit: Annotated[int | None, typer.Option(help="Show only this many steps.")] = None,
    trust: Trust = None,
) -> Outcome:
    """Show a channel's steps, newest first."""
    with showing_progress() as progress:
        result = history(store=store, channel=channel, limit=limit, trust=trust, progress=progress)
    headings = ("step", "time (utc)", "action", "labels and message", "signed by", "manifest")
    return Outcome(result.to_json(), lambda: print_table(headings, map(_row, result.steps)))


def _row(step: HistoryStep) -> tuple[object, ...]:
    action = step.action
    if models := step.models:
        more = f" and {len(models) - 3} more" if len(models) > 3 else ""
        action += f" {', '.join(models[:3])}{more}"
    if step.source:
        action += f" from {step.source}"
    if step.restores is not None:
        action += f" to {step.restores}"
    if step.action == "policy":
        action += f" {step.policy.options()}" if step.policy else " --clear"
    if step.allowed:
        action += f", allowing {', '.join(step.allowed)}"
    subject = step.message.partition("\n")[0]
    note = StepNote(labels=step.labels, message=subject).describe()
    signers = ", ".join(signature.key[:12] for signature in step.signatures)
    verdict = {True: "trusted", False: "NOT trusted", None: "not checked"}[step.trusted]
    signed = f"{signers} ({verdict})" if signers else "nobody"
    return step.sequence, step.time[:19].replace("T", " "), action, note or "-", signed, step.manifest
