"""Releases: promote, roll back, compare, and the keys that sign them."""

import secrets
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated

from farm.deploy.check_summary import CheckSummary, summarize
from farm.errors import BadInput
from farm.records import Manifest, Policy, Rollout, Step, Value
from farm.releases.diff import Change, changes_between
from farm.releases.gates import GateRefusal, Gates
from farm.releases.health import Candidate, unhealthy
from farm.releases.objections import Objection
from farm.releases.rollback import RollbackSearch, named_channel, select_whole, still_holding
from farm.store import layout
from farm.store.channels import (
    DEFAULT_CHANNEL,
    Move,
    Release,
    is_trusted,
    move_channel,
    read_step,
    steps_from,
)
from farm.store.history import grafted
from farm.store.leases import writing
from farm.store.options import (
    RELEASE,
    Channel,
    ChannelToMove,
    Noting,
    Reading,
    RequiringCheck,
    StoreOption,
    Waiving,
    Writing,
)
from farm.store.reachability import require_whole
from farm.store.references import absent_channel, looks_like_digest, no_such_channel, resolve
from farm.store.rollouts import Stage, staged_manifest, staged_or_lost
from farm.store.signing import KeyPath, Keys, write_key_pair
from farm.store.store import Store, open_store
from farm.util.options import Argument, Option, takes
from farm.util.progress import Event, Progress, silent
from farm.util.text import parse_percent, split_list


class MoveResult(Value):
    """Where a channel stands now. `moved` is false if it held this already, and no step was made.

    `checks` covers all that the channel holds. `allowed` names the gates that the move was let past,
    and `still_held_by` the other channels that have what a rollback undid. During a `rollout`, `manifest`
    is the stable release.
    """

    channel: str
    manifest: str
    sequence: int
    moved: bool
    restores: int | None
    changes: tuple[Change, ...]
    checks: CheckSummary
    warnings: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    still_held_by: tuple[str, ...] = ()
    rollout: Rollout | None = None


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


class KeyPair(Value):
    """A new signing key: its id, and the paths of its two files."""

    id: str
    private_key: str
    public_key: str


def _patterns(models: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """None for the whole channel. An empty list is a mistake, and never means everything."""
    if models is None:
        return None
    if not (patterns := split_list(models)):
        raise BadInput("--models names no model. Give names or 'glob*', or leave it out for all of them.")
    return None if "all" in patterns else patterns


def _moved(
    store: Store, channel: str, old: Release | None, new: Release, restores: int | None = None
) -> MoveResult:
    """The changes are those for the devices of a rollout, where one has begun or was ended."""
    moved, before = old is None or old.digest != new.digest, old.manifest if old else Manifest()
    if old and old.step.rollout and restores == old.step.rollout.since - 1:
        before = staged_or_lost(store, old.step)
    after = staged_manifest(store, new.step) or new.manifest
    return MoveResult(
        channel=channel,
        manifest=new.step.manifest,
        sequence=new.step.sequence,
        moved=moved,
        restores=restores,
        changes=changes_between(before, after),
        checks=summarize(after.engines),
        allowed=new.step.allowed if moved else (),
        rollout=new.step.rollout,
    )


Models = Annotated[
    str | Iterable[str] | None,
    Option("Move only these models, each with all its parts.", metavar="a,b|'glob*'", many=True),
]


@dataclass(frozen=True)
class PromoteOptions(RequiringCheck, Waiving, Noting, Writing):
    """The options of `promote`."""

    source: Annotated[str, Argument(RELEASE)]
    channel: Annotated[str, Argument("The channel to move.")]
    _: KW_ONLY
    models: Models = None
    percent: Annotated[
        float | str | None, Option("Offer it only to this share of the devices, like 5.", metavar="SHARE")
    ] = None
    salt: Annotated[str | None, Option("What picks the devices of a new rollout. Default: random.")] = None

    @property
    def stage(self) -> Stage | None:
        if self.percent is None:
            if self.salt is not None:
                raise BadInput("--salt picks the devices of a rollout. Add:  --percent SHARE")
            return None
        text = str(self.percent).strip()
        if not 0 < (share := parse_percent("--percent", text if text.endswith("%") else f"{text}%")) <= 100:
            raise BadInput(f"--percent {text} is not above 0 and up to 100. To end a rollout:  farm rollback")
        return Stage(share, secrets.token_hex(8) if self.salt is None else self.salt)


@takes(PromoteOptions)
def promote(options: PromoteOptions) -> MoveResult:
    """Give `channel` the engines of `source`: a channel, `channel@sequence` or a manifest's digest.

    `allow` waives gates by name. With `percent` it starts or resizes a rollout, and without finishes one.
    """
    opened, keys, source, channel = options.opened, options.keys, options.source, options.channel
    layout.channel_key(channel)
    patterns, note, stage = _patterns(options.models), options.note, options.stage
    gates = Gates(opened, keys, channel, "promote", options.allowed, options.check_level)
    found = resolve(opened, source, keys)
    details: dict[str, object] = {
        "source": f"{found.step.channel}@{found.step.sequence}" if found.step else None
    }
    replaced: Release | None = None

    def fleet(policy: Policy, old: Manifest, new: Manifest) -> Iterable[Objection]:
        candidate = Candidate(channel, old, new, replaced.step.rollout if replaced else None, found.digest)
        return unhealthy(candidate, policy, opened, stage, found.step.channel if found.step else None)

    gates.fleet = fleet

    def change(current: Release | None) -> Manifest:
        nonlocal replaced
        replaced, old, chosen = current, current.manifest if current else Manifest(), None
        gates.allow = options.allowed | (_waived_at_start(opened, current, keys) if current else set())
        if patterns is not None:
            chosen = select_whole(patterns, (*found.manifest.engines, *old.engines), f'"{source}"')
            details["models"] = sorted(chosen)
        gates.incoming = [
            entry for entry in found.manifest.engines if chosen is None or entry.model in chosen
        ]
        if (
            not found.manifest.engines
            and (current is None or current.step.action == "policy")
            and not old.engines
        ):
            raise BadInput(f'"{source}" has no engines to promote. Build some:  farm submit')
        require_whole(opened, gates.incoming, "Nothing was promoted. Build them again:  farm submit")
        return grafted(old, found.manifest, chosen)

    move = Move(
        channel,
        "promote",
        change,
        admit=gates.admit,
        details=lambda: {name: value for name, value in details.items() if value} | gates.step_fields(),
        note=note,
        stage=stage,
        over_damage=patterns is None,
        over_untrusted=found.step is None and patterns is None,
    )
    with writing(opened, options.progress) as lease:
        release = move_channel(lease, move, keys, options.progress)
    assert release is not None
    gates.warn(options.progress, but="interface")  # The table of changes shows those.
    verdict = {"warnings": tuple(gates.warnings()), "allowed": tuple(gates.waived)}
    return _moved(opened, channel, replaced, release).model_copy(update=verdict)


def _waived_at_start(store: Store, head: Release, keys: Keys) -> set[str]:
    """What a rollout was allowed at its start holds to its end, but for what its devices go on to report."""
    rollout = head.step.rollout
    steps = takewhile(lambda pair: rollout and pair[0].sequence >= rollout.since, steps_from(store, head))
    trusted = (step for step, _ in steps if is_trusted(step, head.step.channel, keys))
    return {cause for step in trusted for cause in step.allowed} - {"unhealthy"}


@dataclass(frozen=True, kw_only=True)
class RollbackOptions(Waiving, Noting, Writing):
    """The options of `rollback`."""

    channel: ChannelToMove = None
    to: Annotated[int | None, Option("The step to restore.", metavar="SEQUENCE")] = None
    models: Models = None


@takes(RollbackOptions)
def rollback(options: RollbackOptions) -> MoveResult:
    """Undo a channel's last release, or go back to step `to`, as a new step. It ends a rollout.

    No gate stands in its way but `failed`. `channel` may be left out only if the store has none but `latest`.
    """
    opened, keys = options.opened, options.keys
    patterns, note, waivers = _patterns(options.models), options.note, options.allowed
    channel = named_channel(opened, options.channel, "rollback")
    if read_step(opened, channel) is None:
        raise no_such_channel(opened, channel)
    details: dict[str, object] = {}
    replaced: Release | None = None
    restores: int | None = None

    def change(current: Release | None) -> Manifest:
        nonlocal replaced, restores
        if current is None:
            raise no_such_channel(opened, channel)
        search = RollbackSearch(opened, channel, current, patterns, keys)
        found = search.previous() if options.to is None else search.to(options.to)
        if restores is not None and found.sequence != restores:
            raise BadInput(
                f'Channel "{channel}" moved meanwhile, so this would undo a different release.\n'
                f"Look again:  farm history --channel {channel}"
            )
        replaced, restores = current, found.sequence
        details.clear()
        details["restores"] = restores
        if found.models is not None:
            details["models"] = sorted(found.models)
        if faults := search.faults(found):
            if "failed" not in waivers:
                listed = "".join(f"  {line}\n" for line in faults)
                raise GateRefusal(
                    f"Step {restores} would bring back engines that were found wrong:\n{listed}"
                    "Roll back only some --models, or --to another step.\n"
                    "If this is meant, add:  --allow failed"
                )
            details["allowed"] = ("failed",)
        way_out = f"Step {restores} cannot be restored. Roll back only some --models, or --to another step."
        require_whole(opened, found.entries, way_out)
        return grafted(current.manifest, found.manifest, found.models)

    move = Move(channel, "rollback", change, details=details.copy, note=note, over_damage=patterns is None)
    with writing(opened, options.progress) as lease:
        release = move_channel(lease, move, keys, options.progress)
    assert release is not None and replaced is not None
    holders = still_holding(opened, channel, replaced, release, options.progress)
    return _moved(opened, channel, replaced, release, restores).model_copy(update={"still_held_by": holders})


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


def keygen(path: Annotated[KeyPath, Argument("Where to write the private key.")]) -> KeyPair:
    """Write an Ed25519 signing key to `path`, and its public half to `path.pub`."""
    place = Path(path).expanduser()
    return KeyPair(id=write_key_pair(place), private_key=str(place), public_key=f"{place}.pub")
