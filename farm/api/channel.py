"""What a channel holds: list it, read the logs of its builds, drop models from it."""

from collections.abc import Iterable

from farm.deploy.check_summary import CheckSummary, summarize
from farm.errors import BadInput
from farm.records import Entry, Manifest, Value
from farm.releases.selection import select_models
from farm.store import layout
from farm.store.channel_memory import Policy
from farm.store.channels import (
    DEFAULT_CHANNEL,
    Release,
    move_channel,
    read_channel,
    read_policy,
    require_trusted,
)
from farm.store.history import release_note
from farm.store.leases import writing
from farm.store.logs import BuildLog, find_logs, log_text, named
from farm.store.references import manifest_at, no_such_channel
from farm.store.signing import KeyPath, Trusted, load_keys
from farm.store.store import StoreLike, open_store
from farm.util.progress import Event, Progress, silent
from farm.util.text import split_list, suggest

_SHORTEST_KEY = 4


class LsResult(Value):
    """The engines of one release.

    A channel with no release has no manifest and sequence 0; a manifest by itself has no sequence.
    `labels` and `message` are those of the step that made the release. Each engine has labels of its own.
    """

    format: int
    manifest: str | None
    sequence: int | None
    engines: tuple[Entry, ...]
    checks: CheckSummary
    labels: dict[str, str] = {}
    message: str = ""
    policy: Policy | None = None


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

    manifest: str
    sequence: int
    removed: tuple[Entry, ...]


def ls(
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    manifest: str | None = None,
    trust: Trusted = None,
    progress: Progress = silent,
) -> LsResult:
    """The engines of a channel's newest release, or of the manifest with that digest."""
    opened = open_store(store)
    if manifest is not None:
        found = manifest_at(opened, manifest)
        return _listing(found.manifest, found.digest, None)
    keys = load_keys(trust=trust)
    release = read_channel(opened, channel)
    if release is None:
        return _listing(Manifest(), None, 0)
    require_trusted(release.step, channel, keys)
    policy, lost = read_policy(opened, release)
    if lost:
        progress(Event("warning", lost.warning(channel)))
    listing = _listing(release.manifest, release.step.manifest, release.step.sequence)
    return listing.model_copy(update={**dict(release_note(opened, release)), "policy": policy})


def _listing(manifest: Manifest, digest: str | None, sequence: int | None) -> LsResult:
    return LsResult(
        format=manifest.format,
        manifest=digest,
        sequence=sequence,
        engines=manifest.engines,
        checks=summarize(manifest.engines),
    )


def logs(name: str, *, store: StoreLike = None) -> LogsResult:
    """The log of a model's newest failure, else of its newest build; or that whose key starts with `name`."""
    opened, start = open_store(store), name.lower()
    found = find_logs(opened, lambda model, key: model == name)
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


def rm(
    models: str | Iterable[str],
    *,
    store: StoreLike = None,
    channel: str = DEFAULT_CHANNEL,
    sign_key: KeyPath | None = None,
    trust: Trusted = None,
    single_writer: bool = False,
    progress: Progress = silent,
) -> RmResult:
    """Drop models from a channel. This is a step like any other, so a rollback brings them back."""
    opened, keys = open_store(store, single_writer=single_writer), load_keys(sign_key, trust)
    patterns, removed = split_list(models), list[Entry]()
    if (known := read_channel(opened, channel)) is None:
        raise no_such_channel(opened, channel)

    def change(current: Release | None) -> Manifest:
        manifest = current.manifest if current else Manifest()
        chosen = select_models(patterns, (entry.model for entry in manifest.engines), f'Channel "{channel}"')
        removed[:] = (entry for entry in manifest.engines if entry.model in chosen)
        return manifest.with_engines(entry for entry in manifest.engines if entry.model not in chosen)

    with writing(opened, progress) as lease:
        release = move_channel(lease, channel, change, action="rm", keys=keys, known=known, progress=progress)
    assert release is not None
    return RmResult(manifest=release.step.manifest, sequence=release.step.sequence, removed=tuple(removed))
