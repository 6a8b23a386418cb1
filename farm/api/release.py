"""Releases: promote, roll back, compare, and the keys that sign them."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from farm.deploy.check_summary import CheckSummary, summarize
from farm.errors import BadInput
from farm.records import Manifest, Step, Value
from farm.releases.diff import Change, changes_between
from farm.releases.promotion import check_level, require_checked, require_safe
from farm.releases.rollback import RollbackSearch
from farm.releases.selection import select_models
from farm.store import layout
from farm.store.channels import DEFAULT_CHANNEL, Release, is_trusted, move_channel, read_step, steps_from
from farm.store.failed_checks import failed_entries
from farm.store.history import grafted
from farm.store.leases import writing
from farm.store.reachability import require_whole
from farm.store.references import no_such_channel, resolve
from farm.store.signing import KeyPath, Keys, Trusted, load_keys, write_key_pair
from farm.store.store import StoreLike, open_store
from farm.util.progress import Progress, silent
from farm.util.text import split_list


class MoveResult(Value):
    """Where a channel stands now. `moved` is false if it held this already, and no step was made.

    `checks` covers all that the channel holds.
    """

    channel: str
    manifest: str
    sequence: int
    moved: bool
    restores: int | None
    changes: tuple[Change, ...]
    checks: CheckSummary


class HistoryStep(Step):
    """A step with its own digest. `trusted` is None where no key was given to judge by."""

    digest: str
    trusted: bool | None


class HistoryResult(Value):
    """A channel's steps, newest first."""

    channel: str
    steps: tuple[HistoryStep, ...]


class DiffResult(Value):
    """The changes between two releases. `before` and `after` are the digests of their manifests."""

    before: str
    after: str
    changes: tuple[Change, ...]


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


def _moved(channel: str, old: Release | None, new: Release, restores: int | None = None) -> MoveResult:
    return MoveResult(
        channel=channel,
        manifest=new.step.manifest,
        sequence=new.step.sequence,
        moved=old is None or old.digest != new.digest,
        restores=restores,
        changes=changes_between(old.manifest if old else Manifest(), new.manifest),
        checks=summarize(new.manifest.engines),
    )


def promote(
    source: str,
    channel: str,
    *,
    store: StoreLike = None,
    models: str | Iterable[str] | None = None,
    require_check: str | None = None,
    force: bool = False,
    sign_key: KeyPath | None = None,
    trust: Trusted = None,
    single_writer: bool = False,
    progress: Progress = silent,
) -> MoveResult:
    """Give `channel` the engines of `source`: a channel, `channel@sequence` or a manifest's digest."""
    layout.channel_key(channel)
    opened, keys = open_store(store, single_writer=single_writer), load_keys(sign_key, trust)
    patterns, level = _patterns(models), None if require_check is None else check_level(require_check)
    found = resolve(opened, source, keys)
    details: dict[str, object] = {
        "source": f"{found.step.channel}@{found.step.sequence}" if found.step else None
    }
    replaced: Release | None = None

    def change(current: Release | None) -> Manifest:
        nonlocal replaced
        replaced, old, chosen = current, current.manifest if current else Manifest(), None
        if patterns is not None:
            names = {entry.model for entry in (*found.manifest.engines, *old.engines)}
            chosen = select_models(patterns, names, f'"{source}"')
            details["models"] = sorted(chosen)
        incoming = [entry for entry in found.manifest.engines if chosen is None or entry.model in chosen]
        new = grafted(old, found.manifest, chosen)
        if level:
            require_checked(incoming, level)
        if not force:
            held = {entry.sha256 for entry in old.engines}
            failed = failed_entries(opened, (entry for entry in incoming if entry.sha256 not in held), keys)
            require_safe(incoming, failed, old, new, channel)
        require_whole(opened, incoming, "Nothing was promoted. Build them again:  farm submit")
        return new

    with writing(opened, progress) as lease:
        release = move_channel(
            lease,
            channel,
            change,
            action="promote",
            keys=keys,
            vouched=found.step is None and patterns is None,
            over_damage=patterns is None,
            details=lambda: {name: value for name, value in details.items() if value},
        )
    if release is None:
        raise BadInput(f'"{source}" has no engines to promote. Build some:  farm submit')
    return _moved(channel, replaced, release)


def rollback(
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    to: int | None = None,
    models: str | Iterable[str] | None = None,
    sign_key: KeyPath | None = None,
    trust: Trusted = None,
    single_writer: bool = False,
    progress: Progress = silent,
) -> MoveResult:
    """Undo a channel's last release, or go back to step `to`, as a new step."""
    opened, keys = open_store(store, single_writer=single_writer), load_keys(sign_key, trust)
    patterns = _patterns(models)
    if read_step(opened, channel) is None:
        raise no_such_channel(opened, channel)
    details: dict[str, object] = {}
    replaced: Release | None = None
    restores: int | None = None

    def change(current: Release | None) -> Manifest:
        nonlocal replaced, restores
        if current is None:
            raise no_such_channel(opened, channel)
        rewinder = RollbackSearch(opened, channel, current, patterns, keys)
        found = rewinder.previous() if to is None else rewinder.to(to)
        if restores is not None and found.step.sequence != restores:
            raise BadInput(
                f'Channel "{channel}" moved meanwhile, so this would undo a different release.\n'
                f"Look again:  farm history --channel {channel}"
            )
        replaced, restores = current, found.step.sequence
        details.clear()
        details["restores"] = restores
        if found.models is not None:
            details["models"] = sorted(found.models)
        incoming = (e for e in found.manifest.engines if found.models is None or e.model in found.models)
        require_whole(opened, incoming, f"Step {restores} cannot be restored. Name another with --to.")
        return grafted(current.manifest, found.manifest, found.models)

    with writing(opened, progress) as lease:
        release = move_channel(
            lease,
            channel,
            change,
            action="rollback",
            keys=keys,
            over_damage=patterns is None,
            details=details.copy,
        )
    assert release is not None
    return _moved(channel, replaced, release, restores)


def history(
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    limit: int | None = None,
    trust: Trusted = None,
) -> HistoryResult:
    """A channel's steps, newest first, as far as the store still has them."""
    if limit is not None and limit < 1:
        raise BadInput(f"--limit {limit} would show nothing. Give 1 or more.")
    opened, keys = open_store(store), load_keys(trust=trust)
    if (head := read_step(opened, channel)) is None:
        raise no_such_channel(opened, channel)
    steps = []
    for step, digest in islice(steps_from(opened, head.step, head.digest), limit):
        trusted = is_trusted(step, channel, keys) if keys.trusted else None
        steps.append(HistoryStep.model_validate(step.to_json() | {"digest": digest, "trusted": trusted}))
    return HistoryResult(channel=channel, steps=tuple(steps))


def diff(before: str, after: str, *, store: StoreLike = None) -> DiffResult:
    """What changes from one release to another. Each is a channel, `channel@sequence` or a digest."""
    opened = open_store(store)
    old, new = resolve(opened, before, Keys()), resolve(opened, after, Keys())
    return DiffResult(
        before=old.digest, after=new.digest, changes=changes_between(old.manifest, new.manifest)
    )


def keygen(path: KeyPath) -> KeyPair:
    """Write an Ed25519 signing key to `path`, and its public half to `path.pub`."""
    place = Path(path).expanduser()
    return KeyPair(id=write_key_pair(place), private_key=str(place), public_key=f"{place}.pub")
