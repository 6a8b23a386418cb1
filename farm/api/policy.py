"""A channel's policy: show it, set it, remove it."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from farm.deploy.reports import open_reports
from farm.errors import BadInput
from farm.records import Manifest, Policy, Value
from farm.store.channels import (
    Head,
    Move,
    Release,
    channel_names,
    move_channel,
    read_policy,
    read_step,
    require_trusted,
)
from farm.store.leases import writing
from farm.store.options import (
    MaxFailures,
    Message,
    Reports,
    RequiringCheck,
    Writing,
)
from farm.store.references import absent_channel
from farm.store.step_notes import StepNote
from farm.util.options import Argument, Option, takes
from farm.util.progress import Event
from farm.util.text import nearest, parse_percent


class PolicyResult(Value):
    """A channel's policy, or None. `moved` says that a step was made."""

    channel: str
    sequence: int
    policy: Policy | None
    moved: bool


@dataclass(frozen=True)
class PolicyOptions(RequiringCheck, Writing):
    """The options of `policy`."""

    channel: Annotated[str, Argument("The channel. It need not have a release yet.")]
    _: KW_ONLY
    checked_on: Annotated[
        str | None, Option("On which of an engine's compute capabilities. Default: all.", metavar="all|any")
    ] = None
    require_samples: Annotated[bool | None, Option("Accept only engines compared on your own samples.")] = (
        None
    )
    require_evaluated: Annotated[bool | None, Option("Accept only engines with a score under evaluate.")] = (
        None
    )
    same_interface: Annotated[
        bool | None, Option("In latest too, refuse other inputs, outputs or shapes.")
    ] = None
    no_rolled_back: Annotated[bool | None, Option("In latest too, refuse what a rollback took out.")] = None
    max_slowdown: Annotated[
        str | None, Option("Refuse engines that are slower by more, like 10%.", metavar="PERCENT")
    ] = None
    reports: Reports = None
    max_failures: MaxFailures = None
    clear: Annotated[bool, Option("Remove the policy; with other options, replace it.")] = False
    message: Message = None


@takes(PolicyOptions)
def policy(options: PolicyOptions) -> PolicyResult:
    """Show a channel's policy, or add these gates to it. With `clear`, they take the place of all it had."""
    opened, keys, channel, progress = options.opened, options.keys, options.channel, options.progress
    gates = {
        "require_check": options.check_level,
        "checked_on": None if options.checked_on is None else _all_or_any(options.checked_on),
        "require_samples": options.require_samples,
        "require_evaluated": options.require_evaluated,
        "same_interface": options.same_interface,
        "no_rolled_back": options.no_rolled_back,
        "max_slowdown": _percentage("--max-slowdown", options.max_slowdown),
        "reports": None if options.reports is None else open_reports(options.reports, opened).url,
        "max_failures": _percentage("--max-failures", options.max_failures),
    }
    given = {name: value for name, value in gates.items() if value is not None}
    note = StepNote.parse(None, options.message)

    def changed(old: Policy | None) -> Policy | None:
        new = (Policy() if options.clear or old is None else old).model_copy(update=given)
        if new.checked_on == "any" and not (new.require_check or new.require_samples):
            raise BadInput(
                "--checked-on says where a check has to pass. Add:  --require-check loaded|compared"
            )
        if new.max_failures and not new.reports:
            raise BadInput("--max-failures is held against the reports of devices. Add:  --reports URL")
        return new if new.options() else None

    def same(current: Release | None) -> Manifest:
        return current.manifest if current else Manifest()

    before = read_step(opened, channel)
    head: Head | None = before
    if before is None and given:
        like = nearest(channel, channel_names(opened))
        beside = f', beside "{like}"' if like else ""
        progress(Event("note", f'Channel "{channel}" is new in {opened.url}{beside}.'))
    elif before is None:
        progress(Event("note", absent_channel(opened, channel)))
    if given or options.clear:
        with writing(opened, progress) as lease:
            head = move_channel(
                lease, Move(channel, "policy", same, note=note, set_policy=changed), keys, progress
            )
    if head is None:
        return PolicyResult(channel=channel, sequence=0, policy=None, moved=False)
    require_trusted(head.step, channel, keys)
    moved = before is None or before.digest != head.digest
    return PolicyResult(
        channel=channel, sequence=head.step.sequence, policy=read_policy(opened, head), moved=moved
    )


def _all_or_any(text: str) -> str:
    word = text.strip().lower()
    if word not in ("all", "every", "any"):
        raise BadInput(f'--checked-on "{text}" is not one of its choices. Give "all" or "any".')
    return "any" if word == "any" else "all"


def _percentage(option: str, text: str | None) -> str | None:
    return None if text is None else f"{parse_percent(option, text):.9g}%"
