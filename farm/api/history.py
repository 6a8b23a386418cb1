"""Looking at releases: the steps of a channel, and what changes between two."""

from dataclasses import dataclass
from itertools import islice
from typing import Annotated

from farm.errors import BadInput
from farm.records import Manifest, Rollout, Step, Value
from farm.releases.diff import Change, changes_between
from farm.store import layout
from farm.store.channels import (
    DEFAULT_CHANNEL,
    is_trusted,
    read_step,
    steps_from,
)
from farm.store.options import (
    RELEASE,
    Channel,
    Reading,
    StoreOption,
)
from farm.store.references import absent_channel, looks_like_digest, no_such_channel, resolve
from farm.store.signing import Keys
from farm.store.store import open_store
from farm.util.options import Argument, Option, takes
from farm.util.progress import Event, Progress, silent


class HistoryStep(Step):
    """A step with its own digest. `trusted` is None where no key was given to judge by."""

    digest: str
    trusted: bool | None


class HistoryResult(Value):
    """A channel's steps, newest first."""

    channel: str
    steps: tuple[HistoryStep, ...]


class DiffResult(Value):
    """The changes between two releases. `before` and `after` are the digests of their manifests.

    `before` is None for a channel that does not exist yet. A channel that has one of the `rollouts` counts
    with its stable release.
    """

    before: str | None
    after: str
    changes: tuple[Change, ...]
    rollouts: dict[str, Rollout] = {}


@dataclass(frozen=True, kw_only=True)
class HistoryOptions(Reading):
    """The options of `history`."""

    channel: Channel = DEFAULT_CHANNEL
    limit: Annotated[int | None, Option("Show only this many steps.")] = None


@takes(HistoryOptions)
def history(options: HistoryOptions) -> HistoryResult:
    """A channel's steps, newest first, as far as the store still has them."""
    if options.limit is not None and options.limit < 1:
        raise BadInput(f"--limit {options.limit} would show nothing. Give 1 or more.")
    opened, keys, channel = options.opened, options.keys, options.channel
    if (head := read_step(opened, channel)) is None:
        raise no_such_channel(opened, channel)
    steps = []
    for step, digest in islice(steps_from(opened, head), options.limit):
        trusted = is_trusted(step, channel, keys) if keys.trusted else None
        # A listing has these fields for every step, also where the stored step leaves them out.
        always = {name: getattr(step, name) for name in ("labels", "message", "allowed", "policy", "rollout")}
        steps.append(HistoryStep(**step.to_json() | always, digest=digest, trusted=trusted))
    return HistoryResult(channel=channel, steps=tuple(steps))


def diff(
    before: Annotated[str, Argument(RELEASE)],
    after: Annotated[str, Argument(RELEASE)],
    *,
    store: StoreOption = None,
    progress: Progress = silent,
) -> DiffResult:
    """What changes from one release to another. Each is a channel, `channel@sequence` or a digest."""
    opened = open_store(store)
    new = resolve(opened, after, Keys())
    # Part of a digest is a slip, and not a channel that is yet to be made.
    is_channel = layout.is_channel_name(before) and not looks_like_digest(before)
    if is_channel and read_step(opened, before) is None:
        progress(Event("note", f"{absent_channel(opened, before)} All of {after} is shown as added."))
        return DiffResult(before=None, after=new.digest, changes=changes_between(Manifest(), new.manifest))
    old = resolve(opened, before, Keys())
    rollouts = {
        name: each.step.rollout
        for name, each in ((before, old), (after, new))
        if each.step and each.step.rollout
    }
    changes = changes_between(old.manifest, new.manifest)
    return DiffResult(before=old.digest, after=new.digest, changes=changes, rollouts=rollouts)
