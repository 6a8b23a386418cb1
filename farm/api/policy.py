"""A channel's policy: show it, set it, remove it."""

import re

from farm.errors import BadInput
from farm.records import Manifest, Policy, Value
from farm.releases.gates import check_level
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
from farm.store.references import absent_channel
from farm.store.signing import KeyPath, Trusted, load_keys
from farm.store.step_notes import StepNote
from farm.store.store import StoreLike, open_store
from farm.util.progress import Event, Progress, silent
from farm.util.text import nearest


class PolicyResult(Value):
    """A channel's policy, or None. `moved` says that a step was made."""

    channel: str
    sequence: int
    policy: Policy | None
    moved: bool


def policy(
    channel: str,
    *,
    store: StoreLike = None,
    require_check: str | None = None,
    checked_on: str | None = None,
    require_samples: bool | None = None,
    same_interface: bool | None = None,
    no_rolled_back: bool | None = None,
    max_slowdown: str | None = None,
    clear: bool = False,
    message: str | None = None,
    sign_key: KeyPath | None = None,
    trust: Trusted = None,
    single_writer: bool = False,
    progress: Progress = silent,
) -> PolicyResult:
    """Show a channel's policy, or add these gates to it. With `clear`, they take the place of all it had."""
    opened, keys = open_store(store, single_writer=single_writer), load_keys(sign_key, trust)
    options = {
        "require_check": None if require_check is None else check_level(require_check),
        "checked_on": None if checked_on is None else _all_or_any(checked_on),
        "require_samples": require_samples,
        "same_interface": same_interface,
        "no_rolled_back": no_rolled_back,
        "max_slowdown": None if max_slowdown is None else _percentage(max_slowdown),
    }
    given = {name: value for name, value in options.items() if value is not None}
    note = StepNote.parse(None, message)

    def changed(old: Policy | None) -> Policy | None:
        new = (Policy() if clear or old is None else old).model_copy(update=given)
        if new.checked_on == "any" and not (new.require_check or new.require_samples):
            raise BadInput(
                "--checked-on says where a check has to pass. Add:  --require-check loaded|compared"
            )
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
    if given or clear:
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


def _percentage(text: str) -> str:
    """A bare number is refused, as 0.1 could be a share or a percentage."""
    if not (match := re.fullmatch(r"\+?([0-9]{1,6}(?:\.[0-9]{1,3})?)\s*%", str(text).strip())):
        raise BadInput(f'--max-slowdown "{text}" is not a percentage. Write it like 10% or 2.5%.')
    return f"{match[1]}%"
