"""Garbage collection: find what nothing reaches, and delete it in an order that a kill cannot spoil."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from farm.errors import BadInput, IntegrityError
from farm.records import MAX_RECORD_BYTES, BuildRecord, CheckRecord, LogRecord, Record, Step
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.channels import Head, channel_names, read_step, steps_from
from farm.store.leases import Lease
from farm.store.pins import read_pins
from farm.store.reachability import CACHES, possible_blobs, stored_blobs
from farm.store.store import Store

# A writer that waits for the collector may be in the middle of its probe or its lease.
_IN_FLIGHT = 60.0
_THREADS = 16


@dataclass(frozen=True)
class Garbage:
    """Objects in rounds: each round is gone before the next begins, so nothing is left dangling."""

    rounds: tuple[tuple[ObjectInfo, ...], ...]
    kept_bytes: int
    abandoned_before: float


class _Marker:
    """The digests that are reached, and the keys of the builds behind them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.blobs = stored_blobs(store)
        self.aside = stored_blobs(store, layout.DAMAGED)
        self.live: set[str] = set()
        self.builds: set[str | None] = set()
        self._opened: set[str] = set()

    def manifest(self, digest: str, *, may_be_lost: bool = False) -> None:
        self.live.add(digest)
        if digest in self._opened or (may_be_lost and digest not in self.blobs):
            return
        self._opened.add(digest)
        manifest = self.store.get_manifest(digest)
        self.live.update(possible_blobs(manifest))
        self.builds.update(entry.key for entry in manifest.engines)

    def channel(self, head: Head, keep: int) -> None:
        for step, digest in islice(steps_from(self.store, head.step, head.digest), keep):
            self.live.add(digest)
            self.manifest(step.manifest, may_be_lost=digest != head.digest and step.manifest in self.aside)

    def young_blobs(self, cutoff: float) -> None:
        """A new blob stays, and with it what it names."""
        young = [digest for digest, info in self.blobs.items() if info.modified > cutoff]
        unknown = [digest for digest in young if digest not in self.live]
        self.live.update(young)
        with ThreadPoolExecutor(_THREADS) as pool:
            for digest, document in zip(unknown, pool.map(self._document, unknown), strict=True):
                if {"format", "channel", "sequence", "manifest"} <= document.keys():
                    self.manifest(str(document["manifest"]), may_be_lost=True)
                elif {"format", "engines"} <= document.keys():
                    self.manifest(digest)
                else:
                    # The order of a detached submit, which holds no lease until its job starts.
                    with suppress(RecursionError):
                        self.live.update(possible_blobs(document, unknown=True))

    def _document(self, digest: str) -> dict[str, object]:
        """Empty for a blob that is not a JSON object."""
        info = self.blobs[digest]
        if info.size <= MAX_RECORD_BYTES and b"".join(self.store.backend.stream(info.key, 0, 2)) == b'{"':
            with suppress(ValueError, RecursionError):
                return dict(json.loads(self.store.get_bytes(digest)))
        return {}

    def record(self, record: Record) -> None:
        self.live.update(possible_blobs(record))
        if isinstance(record, BuildRecord):
            self.builds.add(record.key)
        elif isinstance(record, CheckRecord):
            self.live.add(record.engine)

    def wants(self, record: Record) -> bool:
        """Whether an old record is about something that stays."""
        match record:
            case BuildRecord():
                return record.engine.sha256 in self.live
            case CheckRecord():
                return record.engine in self.live
        return isinstance(record, LogRecord) and record.key in self.builds


def find_garbage(store: Store, keep: int, grace: float) -> Garbage:
    """What no channel's last `keep` steps, no pin and nothing younger than `grace` seconds reaches."""
    try:
        return _find(store, keep, time.time() - grace)
    except (IntegrityError, BadInput) as error:
        raise type(error)(f"{error}\nNothing was deleted, since what that keeps alive is unknown.") from error


def _find(store: Store, keep: int, cutoff: float) -> Garbage:
    marker = _Marker(store)
    heads = list(filter(None, (read_step(store, channel) for channel in channel_names(store))))
    for head in heads:
        marker.channel(head, keep)
    for pin in read_pins(store):
        marker.manifest(pin.manifest)
    records = _cached_records(store)
    for info, record in records:
        if info.modified > cutoff:
            marker.record(record)
    marker.young_blobs(cutoff)
    first, last = list[ObjectInfo](), list[ObjectInfo]()
    for info, record in records:
        if info.modified > cutoff or marker.wants(record):
            marker.record(record)
        else:
            # An engine that failed its check must never be there without the verdict.
            failed = isinstance(record, CheckRecord) and record.failure is not None
            (last if failed else first).append(info)

    doomed = {digest: info for digest, info in marker.blobs.items() if digest not in marker.live}
    histories = [_doomed_steps(store, head, doomed) for head in heads]
    cuts = [history[0][1] for history in histories if history]
    older = [digest for history in histories for _, digest in history]
    manifests = [step.manifest for history in histories for step, _ in history]
    named = [
        [doomed.pop(digest) for digest in group if digest in doomed] for group in (cuts, older, manifests)
    ]

    abandoned = min(cutoff, time.time() - _IN_FLIGHT)
    lost = marker.live - marker.blobs.keys()
    tombstones = {info.key for digest, info in marker.aside.items() if digest in lost}
    aside = store.backend.list(layout.DAMAGED)
    last += [info for info in aside if info.modified <= cutoff and info.key not in tombstones]
    last += [info for info in store.backend.list(layout.PROBES) if info.modified < abandoned]
    kept = sum(info.size for digest, info in marker.blobs.items() if digest in marker.live)
    return Garbage(tuple(map(tuple, (first, *named, doomed.values(), last))), kept, abandoned)


def _cached_records(store: Store) -> list[tuple[ObjectInfo, Record]]:
    """Builds, then checks, then logs: a log stays with its build's record."""
    listed = [(info, kind) for prefix, kind in CACHES.items() for info in store.records(prefix)]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = pool.map(lambda pair: store.get_record(pair[1], pair[0].key), listed)
        return [(info, record) for (info, _), record in zip(listed, found, strict=True) if record]


def _doomed_steps(store: Store, head: Head, doomed: dict[str, ObjectInfo]) -> list[tuple[Step, str]]:
    """Newest first. Deleting the first one ends the history in front of all the others."""
    found = []
    with suppress(IntegrityError):
        for step, digest in steps_from(store, head.step, head.digest):
            if digest in doomed:
                found.append((step, digest))
    return found


def delete_garbage(lock: Lease, garbage: Garbage) -> None:
    def delete(info: ObjectInfo) -> None:
        lock.require_held()
        lock.store.backend.delete(info.key)

    for objects in garbage.rounds:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(delete, objects))
