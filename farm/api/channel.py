"""What a channel holds: list it, read the logs of its builds, drop models from it."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from farm.checks.narrowing import withdrawn_whole
from farm.deploy.check_summary import CheckSummary, summarize
from farm.errors import BadInput
from farm.records import Entry, Manifest, Policy, Rollout, Value
from farm.releases.rollback import named_channel, select_whole
from farm.store import layout
from farm.store.channel_memory import release_id
from farm.store.channels import (
    DEFAULT_CHANNEL,
    Move,
    Release,
    move_channel,
    read_channel,
    read_policy,
    require_trusted,
)
from farm.store.history import release_note, withdrawal
from farm.store.leases import writing
from farm.store.logs import BuildLog, find_logs, log_text, named
from farm.store.options import (
    Channel,
    ChannelToMove,
    ManifestDigest,
    Reading,
    StoreOption,
    Writing,
)
from farm.store.references import manifest_at, no_such_channel
from farm.store.rollouts import staged_manifest
from farm.store.store import open_store
from farm.util.options import Argument, Option, takes
from farm.util.text import split_list, suggest

_SHORTEST_KEY = 4


class LsResult(Value):
    """The engines of one release.

    A channel with no release has no manifest and sequence 0; a manifest by itself has no sequence.
    `labels` and `message` are those of the step that made the release. Each engine has labels of its own.
    During a `rollout`, all that is of the stable release, and `rollout_engines` are those that it brings.
    """

    format: int
    manifest: str | None
    sequence: int | None
    engines: tuple[Entry, ...]
    checks: CheckSummary
    labels: dict[str, str] = {}
    message: str = ""
    policy: Policy | None = None
    rollout: Rollout | None = None
    rollout_engines: tuple[Entry, ...] = ()


class LogsResult(Value):
    """The full log of one build or check, and the others that the name also fits.

    `engine` is set for a check, to the engine that it ran.
    """

    model: str
    key: str
    status: str
    time: str
    text: str
    others: tuple[BuildLog, ...]
    engine: str | None = None


class RmResult(Value):
    """The step that `rm` made, and the entries that it dropped."""

    channel: str
    manifest: str
    sequence: int
    removed: tuple[Entry, ...]


@dataclass(frozen=True, kw_only=True)
class LsOptions(Reading):
    """The options of `ls`."""

    channel: Channel = DEFAULT_CHANNEL
    manifest: ManifestDigest = None


@takes(LsOptions)
def ls(options: LsOptions) -> LsResult:
    """The engines of a channel's newest release, or of the manifest with that digest."""
    opened, keys = options.opened, options.keys
    if options.manifest is not None:
        found = manifest_at(opened, options.manifest)
        return _listing(found.manifest, found.digest, None)
    release = read_channel(opened, options.channel)
    if release is None:
        return _listing(Manifest(), None, 0)
    require_trusted(release.step, options.channel, keys)
    policy = read_policy(opened, release)
    listing = _listing(release.manifest, release.step.manifest, release.step.sequence)
    stable, staged = (
        set(map(release_id, listing.engines)),
        staged_manifest(opened, release.step) or Manifest(),
    )
    rollout = {
        "rollout": release.step.rollout,
        "rollout_engines": tuple(entry for entry in staged.engines if release_id(entry) not in stable),
    }
    return listing.model_copy(update={**dict(release_note(opened, release)), "policy": policy, **rollout})


def _listing(manifest: Manifest, digest: str | None, sequence: int | None) -> LsResult:
    return LsResult(
        format=manifest.format,
        manifest=digest,
        sequence=sequence,
        engines=manifest.engines,
        checks=summarize(manifest.engines),
    )


def logs(
    name: Annotated[str, Argument("A model, or the start of a log's key.", metavar="MODEL|KEY")],
    *,
    store: StoreOption = None,
) -> LogsResult:
    """The log of a model's newest failure, else of its newest build; or that whose key starts with `name`."""
    opened, start = open_store(store), name.lower()
    found = find_logs(opened, lambda model, key: model == name)
    found = found or find_logs(opened, lambda model, key: model.startswith(f"{name}."))  # its parts
    if not found and len(start) >= _SHORTEST_KEY:
        found = find_logs(opened, lambda model, key: key.startswith(start))
        if len(keys := sorted({log.key for log in found})) > 1:
            raise BadInput(f'"{name}" starts the keys of several builds. Give one of:\n' + "\n".join(keys))
    if not found:
        models = {named(info)[0] for info in opened.records(layout.LOGS)}
        raise BadInput(f'{opened.url} has no log of a model or build "{name}". {suggest(name, models)}')
    first, *others = found
    return LogsResult(
        model=first.model,
        key=first.key,
        status=first.status,
        time=first.time,
        text=log_text(opened, first),
        others=tuple(others),
        engine=first.engine,
    )


@dataclass(frozen=True)
class RmOptions(Writing):
    """The options of `rm`."""

    models: Annotated[str | Iterable[str], Argument("Names or 'glob*'.", metavar="MODEL", many=True)]
    _: KW_ONLY
    engine: Annotated[
        str | Iterable[str] | None,
        Option("Drop only this engine of the models; repeatable.", metavar="SHA256-PREFIX", many=True),
    ] = None
    channel: ChannelToMove = None


@takes(RmOptions)
def rm(options: RmOptions) -> RmResult:
    """Drop models from a channel, or only their engines whose SHA-256 starts with an `engine`.

    A part takes the other parts of its model with it. This is a step like any other, so a rollback brings
    them back. `channel` may be left out only if the store has none but `latest`.
    """
    opened, keys = options.opened, options.keys
    patterns, prefixes, removed = split_list(options.models), split_list(options.engine), list[Entry]()
    if not patterns:
        raise BadInput("No model was named. Give names or 'glob*', as farm ls shows them.")
    if options.engine is not None and not prefixes:
        raise BadInput("--engine names no engine. Give the start of a SHA-256, or leave it out for them all.")
    channel = named_channel(opened, options.channel, "rm")
    if (known := read_channel(opened, channel)) is None:
        raise no_such_channel(opened, channel)

    details: dict[str, object] = {}

    def change(current: Release | None) -> Manifest:
        manifest = current.manifest if current else Manifest()
        chosen = select_whole(patterns, manifest.engines, f'Channel "{channel}"')
        named = [entry for entry in manifest.engines if entry.model in chosen]
        digests = {_engine_digest(prefix, named, channel) for prefix in prefixes}

        def goes(entry: Entry) -> bool:
            return entry.model in chosen and (not digests or entry.sha256 in digests)

        others = [entry for entry in manifest.engines if not goes(entry)]
        left = withdrawn_whole(manifest.engines, others)
        staying = {(entry.slot, entry.sha256) for entry in left}
        removed[:] = (entry for entry in named if (entry.slot, entry.sha256) not in staying)
        details.update(withdrawal(manifest.engines, others) if digests else {})
        return manifest.with_engines(left)

    with writing(opened, options.progress) as lease:
        release = move_channel(
            lease, Move(channel, "rm", change, details=details.copy, known=known), keys, options.progress
        )
    assert release is not None
    step = release.step
    return RmResult(channel=channel, manifest=step.manifest, sequence=step.sequence, removed=tuple(removed))


def _engine_digest(prefix: str, entries: Sequence[Entry], channel: str) -> str:
    """The one engine among `entries` whose SHA-256 starts so."""
    start = prefix.lower().removeprefix("sha256:")
    if len(start) < _SHORTEST_KEY:
        raise BadInput(
            f'--engine "{prefix}" is too short. Give at least {_SHORTEST_KEY} digits of the SHA-256.'
        )
    found = [entry for entry in entries if entry.sha256.startswith(start)]
    if len({entry.sha256 for entry in found}) != 1:
        listed = "".join(f"\n  {entry.sha256}  {entry.title}" for entry in found or entries)
        raise BadInput(
            f'--engine "{prefix}" fits {"several" if found else "none"} of the named models\' engines in '
            f'channel "{channel}", so nothing was removed. Give one of:{listed}'
        )
    return found[0].sha256
