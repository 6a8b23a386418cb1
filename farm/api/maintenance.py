"""Looking after a store: check it, collect its garbage, pin manifests, mirror a channel."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Annotated

from farm.checks.faults import faulty_entries
from farm.errors import BadInput
from farm.records import Manifest, Value
from farm.store import layout
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.leases import collecting, writing
from farm.store.maintenance.fsck import Problem, scan
from farm.store.maintenance.gc import delete_garbage, find_garbage
from farm.store.maintenance.mirror import MirrorResult, mirror_channel
from farm.store.maintenance.repair import repair as repair_problems
from farm.store.options import (
    RELEASE,
    Channel,
    SingleWriter,
    StoreOption,
    Trust,
    Writing,
)
from farm.store.reachability import Pin, read_pins, require_whole
from farm.store.references import as_digest, resolve
from farm.store.signing import Keys, load_keys
from farm.store.store import Store, StoreLike, open_store, resuming_uploads
from farm.util.options import Argument, Option, takes
from farm.util.progress import Event, Progress, silent
from farm.util.text import parse_duration, require_unit

DEFAULT_KEEP = 10
DEFAULT_GRACE = "24h"


class FsckResult(Value):
    """What fsck read and what damage it found. `ok`: there was none, or all of it was dealt with."""

    ok: bool
    records: int
    blobs: int
    bytes: int
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]


class GarbageObject(Value):
    """An object in the store that nothing reaches."""

    key: str
    size: int


class GcResult(Value):
    """The garbage that gc found.

    `deleted` is false for a dry run. `swept` counts the half-written uploads that were removed.
    `versioned` says that the bucket keeps old versions, so that deleting frees no space.
    """

    deleted: bool
    garbage: tuple[GarbageObject, ...]
    bytes: int
    kept_bytes: int
    swept: int
    versioned: bool = False


class PinResult(Value):
    """All pins, and the manifest that this call pinned or unpinned."""

    manifest: str | None
    pins: tuple[Pin, ...]


def _existing(opened: Store) -> Store:
    """A mistyped address must not pass for a healthy store."""
    if not any(next(opened.backend.list(prefix), None) for prefix in layout.FOLDERS):
        raise BadInput(f"There is no store at {opened.url}. Give one with --store or FARM_STORE.")
    return opened


def _require_count(keep: int) -> None:
    if keep < 1:
        raise BadInput(f"--keep {keep} would drop a channel's newest step. Give 1 or more.")


@dataclass(frozen=True, kw_only=True)
class FsckOptions(Writing):
    """The options of `fsck`."""

    repair: Annotated[bool, Option("Set the damaged aside, for the next submit to rebuild.")] = False


@takes(FsckOptions)
def fsck(options: FsckOptions) -> FsckResult:
    """Check every record and blob. `repair` sets the damaged aside, for the next submit to rebuild."""
    opened, keys, progress = _existing(options.opened), options.keys, options.progress

    def is_sound(manifest: Manifest) -> bool:
        return not faulty_entries(opened, manifest.engines, keys)

    if options.repair:
        with collecting(opened, progress) as lock:
            found = scan(opened, keys, progress)
            problems = repair_problems(lock, found.problems, keys, is_sound)
    else:
        found = scan(opened, keys, progress)
        problems = found.problems
    return FsckResult(
        ok=all(problem.repair for problem in problems),
        records=found.records,
        blobs=found.blobs,
        bytes=found.bytes,
        problems=tuple(problems),
        notes=tuple(dict.fromkeys(found.notes)),
    )


def gc(
    *,
    store: StoreOption = None,
    keep: Annotated[
        int, Option("Keep this many steps of every channel, and releases of each model in it.")
    ] = DEFAULT_KEEP,
    grace: Annotated[
        str | float, Option("Keep all that is newer, and what it names. Like 7d.")
    ] = DEFAULT_GRACE,
    yes: Annotated[bool, Option("Delete. Without it, only show.")] = False,
    single_writer: SingleWriter = False,
    progress: Progress = silent,
) -> GcResult:
    """Find, and with `yes` delete, what no pin, recent object or recent release reaches.

    Each channel keeps its last `keep` steps, and the last `keep` releases of each of its models.
    `grace` is like "24h" or "7d".
    """
    _require_count(keep)
    # A number that is less than an hour in seconds was more likely meant as hours or days.
    if isinstance(grace, str) or grace < 3600:
        require_unit("--grace", str(grace), f"h or {grace}d")
    seconds, swept = parse_duration(grace), 0
    opened = _existing(open_store(store, single_writer=single_writer))
    if yes:
        with collecting(opened, progress) as lock:
            garbage = find_garbage(opened, keep, seconds)
            delete_garbage(lock, garbage)
            try:
                swept = opened.backend.sweep(garbage.abandoned_before)
            except BadInput as error:
                progress(Event("warning", f"Abandoned uploads were not removed: {error}"))
    else:
        garbage = find_garbage(opened, keep, seconds)
    found = [GarbageObject(key=info.key, size=info.size) for objects in garbage.rounds for info in objects]
    return GcResult(
        deleted=yes,
        garbage=tuple(found),
        bytes=sum(item.size for item in found),
        kept_bytes=garbage.kept_bytes,
        swept=swept,
        versioned=opened.backend.keeps_versions(),
    )


def pin(
    reference: Annotated[str | None, Argument(f"{RELEASE} Without it, list the pins.")] = None,
    *,
    store: StoreOption = None,
    remove: Annotated[bool, Option("Take the pin away.")] = False,
    note: Annotated[str, Option("Why it is pinned.")] = "",
    single_writer: SingleWriter = False,
    progress: Progress = silent,
) -> PinResult:
    """Keep a manifest from gc, or with `remove` let it go. Without a reference, only list the pins."""
    opened, digest = open_store(store, single_writer=single_writer), None
    if reference is None:
        if remove or note:
            raise BadInput("No manifest was named. Give a channel, CHANNEL@SEQUENCE or a digest.")
    elif remove:
        digest = as_digest(reference) or resolve(opened, reference, Keys()).digest
        if opened.backend.stat(layout.pin_key(digest)) is None:
            raise BadInput(f"Manifest {digest} is not pinned. See the pins:  farm pin")
        opened.backend.delete(layout.pin_key(digest))
    else:
        found = resolve(opened, reference, Keys())
        digest = found.digest
        with writing(opened, progress) as lease:
            # Only now is gc held off, so only now does it count that everything is there.
            engines = opened.get_manifest(digest).engines
            require_whole(opened, engines, "Nothing was pinned. Pin a release that is whole.")
            if note or opened.backend.stat(layout.pin_key(digest)) is None:
                record = Pin(manifest=digest, time=datetime.now(timezone.utc).isoformat(), note=note)
                lease.require_held()
                opened.backend.write(layout.pin_key(digest), record.encode())
    return PinResult(manifest=digest, pins=tuple(read_pins(opened)))


def mirror(
    source: Annotated[StoreLike, Argument("The store to read: a folder, s3:// or https://.")],
    destination: Annotated[StoreLike, Argument("The store to write: a folder or s3://.")],
    *,
    channel: Channel = DEFAULT_CHANNEL,
    keep: Annotated[int | None, Option("Copy only this many steps. Default: all.")] = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
    progress: Progress = silent,
) -> MirrorResult:
    """Copy a channel with its signatures and its history, or its last `keep` steps, to another store."""
    if keep is not None:
        _require_count(keep)
    if not source or not destination:
        raise BadInput("A mirror needs two stores:  farm mirror SOURCE DESTINATION")
    origin, copy = open_store(source), open_store(destination, single_writer=single_writer)
    if origin.url == copy.url:
        raise BadInput(f"{origin.url} is both source and destination. To copy a channel in it:  farm promote")
    with resuming_uploads(copy) as patient:
        return mirror_channel(origin, patient, channel, load_keys(trust=trust), keep, progress)
