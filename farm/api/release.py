"""Releases: promote, roll back, and the keys that sign them."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from farm.deploy.check_summary import CheckSummary, summarize
from farm.errors import BadInput
from farm.records import Manifest, Rollout, Value
from farm.releases.diff import Change, changes_between
from farm.releases.gates import GateRefusal, Gates
from farm.releases.health import Candidate, unhealthy
from farm.releases.rollback import RollbackSearch, named_channel, select_whole, still_holding
from farm.store import layout
from farm.store.channels import (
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
    ChannelToMove,
    Noting,
    RequiringCheck,
    Waiving,
    Writing,
)
from farm.store.reachability import require_whole
from farm.store.references import no_such_channel, resolve
from farm.store.rollouts import Stage, staged_manifest, staged_or_lost
from farm.store.signing import KeyPath, Keys, write_key_pair
from farm.store.store import Store
from farm.util.options import Argument, Option, takes
from farm.util.text import split_list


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
    if old and old.step.rollout and restores and new.manifest == old.manifest:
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


@takes(PromoteOptions)
def promote(options: PromoteOptions) -> MoveResult:
    """Give `channel` the engines of `source`: a channel, `channel@sequence` or a manifest's digest.

    `allow` waives gates by name. With `percent` it starts or resizes a rollout, and without finishes one.
    """
    opened, keys, source, channel = options.opened, options.keys, options.source, options.channel
    layout.channel_key(channel)
    patterns, note, stage = (
        _patterns(options.models),
        options.note,
        Stage.parse(options.percent, options.salt),
    )
    gates = Gates(opened, keys, channel, "promote", options.allowed, options.check_level)
    found = resolve(opened, source, keys)
    details: dict[str, object] = {
        "source": f"{found.step.channel}@{found.step.sequence}" if found.step else None
    }
    replaced: Release | None = None

    def change(current: Release | None) -> Manifest:
        nonlocal replaced
        replaced, old, chosen = current, current.manifest if current else Manifest(), None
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
        new, rollout = grafted(old, found.manifest, chosen), current.step.rollout if current else None
        # A waiver lasts to the end of a rollout, but does not cover what its own devices go on to report.
        waived = _waived_in_rollout(opened, current, keys)
        gates.allow = options.allowed | waived - {"unhealthy"}
        candidate = Candidate(channel, old, new, rollout, found)
        gates.fleet = partial(unhealthy, candidate, opened, stage, own_channel_only="unhealthy" in waived)
        return new

    keeps_nothing = patterns is None and stage is None
    move = Move(
        channel,
        "promote",
        change,
        admit=gates.admit,
        details=lambda: {name: value for name, value in details.items() if value} | gates.step_fields(),
        note=note,
        stage=stage,
        over_damage=keeps_nothing,
        over_untrusted=keeps_nothing and found.step is None,
    )
    with writing(opened, options.progress) as lease:
        release = move_channel(lease, move, keys, options.progress)
    assert release is not None
    gates.warn(options.progress, but="interface")  # The table of changes shows those.
    verdict = {"warnings": tuple(gates.warnings()), "allowed": tuple(gates.waived)}
    return _moved(opened, channel, replaced, release).model_copy(update=verdict)


def _waived_in_rollout(store: Store, head: Release | None, keys: Keys) -> set[str]:
    if head is None or (rollout := head.step.rollout) is None:
        return set()
    steps = takewhile(lambda step: step.sequence >= rollout.since, (s for s, _ in steps_from(store, head)))
    return {cause for step in steps if is_trusted(step, head.step.channel, keys) for cause in step.allowed}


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


def keygen(path: Annotated[KeyPath, Argument("Where to write the private key.")]) -> KeyPair:
    """Write an Ed25519 signing key to `path`, and its public half to `path.pub`."""
    place = Path(path).expanduser()
    return KeyPair(id=write_key_pair(place), private_key=str(place), public_key=f"{place}.pub")
