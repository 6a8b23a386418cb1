"""Garbage collection: find what nothing reaches, and delete it in an order that a kill cannot spoil."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, islice

from farm.errors import BadInput, IntegrityError
from farm.records import (
    MAX_RECORD_BYTES,
    AnalysisRecord,
    BuildRecord,
    CheckRecord,
    Record,
    ReferenceRecord,
    Step,
    TimingRecord,
)
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.channels import Head, channel_names, read_step, steps_from
from farm.store.layout import blob_key
from farm.store.leases import Lease
from farm.store.logs import LogRecord
from farm.store.pins import read_pins
from farm.store.reachability import CACHES, digest_of, named_blobs, possible_keys, stored_blobs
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


@dataclass(frozen=True)
class _Cached:
    """All that gc has to know of a cached record, which is far smaller than the record.

    It stays as long as its `subject` does, and then keeps all that it `names`.
    """

    info: ObjectInfo
    subject: str
    names: tuple[str, ...]
    failed_check: bool


def _about(*parts: str | None) -> str:
    """A name for a build's key, a graph, or a graph with its samples, which no blob's key can equal."""
    return " ".join(("about", *filter(None, parts)))


def _summary(info: ObjectInfo, record: Record) -> _Cached:
    names = [key for key, _ in named_blobs(record)]
    match record:
        case BuildRecord():
            subject = blob_key(record.engine.sha256)
            names.append(_about(record.key))
        case CheckRecord():
            subject = blob_key(record.engine)
            names.append(subject)
        case LogRecord():
            subject = blob_key(record.engine) if record.engine else _about(record.key)
        case ReferenceRecord():
            subject = _about(record.source, record.samples)
        case AnalysisRecord() | TimingRecord():
            subject = next((blob_key(ranges.sha256) for ranges in record.needs(False)), _about(record.source))
    return _Cached(info, subject, tuple(names), isinstance(record, CheckRecord) and bool(record.failure))


class _Marker:
    """The keys of the blobs that are reached, and what entries are about. It keeps no manifest."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.blobs = stored_blobs(store)
        self.aside = stored_blobs(store, layout.DAMAGED)
        self.live: set[str] = set()
        self._opened: set[str] = set()

    def manifest(self, digest: str, *, may_be_lost: bool = False) -> None:
        self.live.add(key := blob_key(digest))
        if key in self._opened or (may_be_lost and key not in self.blobs):
            return
        self._opened.add(key)
        manifest = self.store.get_manifest(digest)
        self.live.update(key for key, _ in named_blobs(manifest))
        for entry in manifest.engines:
            self.live.add(_about(entry.key))
            if entry.source:
                samples = entry.verify.samples[0] if entry.verify else None
                self.live.update((_about(entry.source.sha256), _about(entry.source.sha256, samples)))

    def channel(self, head: Head, keep: int) -> None:
        for step, digest in islice(steps_from(self.store, head.step, head.digest), keep):
            self.live.add(blob_key(digest))
            aside = blob_key(step.manifest) in self.aside
            self.manifest(step.manifest, may_be_lost=digest != head.digest and aside)

    def young_blobs(self, cutoff: float) -> None:
        """A new blob stays, and with it what it names."""
        young = [info for info in self.blobs.values() if info.modified > cutoff]
        unknown = [info for info in young if info.key not in self.live and not layout.is_private(info.key)]
        self.live.update(info.key for info in young)
        with ThreadPoolExecutor(_THREADS) as pool:
            documents = list(compress(unknown, pool.map(self._starts_like_json, unknown)))
        # One at a time, since each may be large. Steps are small: going first, they open the manifests.
        for info in sorted(documents, key=lambda info: info.size):
            if info.key not in self._opened:
                self._document(digest_of(info.key))

    def _starts_like_json(self, info: ObjectInfo) -> bool:
        return info.size <= MAX_RECORD_BYTES and b"".join(self.store.backend.stream(info.key, 0, 2)) == b'{"'

    def _document(self, digest: str) -> None:
        try:
            document = json.loads(self.store.get_bytes(digest))
        except (ValueError, RecursionError):
            return
        if {"format", "channel", "sequence", "manifest"} <= document.keys():
            self.manifest(str(document["manifest"]), may_be_lost=True)
        elif {"format", "engines"} <= document.keys():
            del document
            self.manifest(digest)
        else:
            # The parcel of a detached submit, which holds no lease until its job starts.
            with suppress(RecursionError):
                self.live.update(possible_keys(document))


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
    marker.live.update(name for record in records if record.info.modified > cutoff for name in record.names)
    marker.young_blobs(cutoff)
    first, last = list[ObjectInfo](), list[ObjectInfo]()
    for record in records:
        if record.info.modified > cutoff or record.subject in marker.live:
            marker.live.update(record.names)
        else:
            # An engine that failed its check must never be there without the verdict.
            (last if record.failed_check else first).append(record.info)

    doomed = {key: info for key, info in marker.blobs.items() if key not in marker.live}
    histories = [_doomed_steps(store, head, doomed) for head in heads]
    cuts = [history[0][1] for history in histories if history]
    older = [digest for history in histories for _, digest in history]
    manifests = [step.manifest for history in histories for step, _ in history]
    named = [
        [doomed.pop(key) for key in map(blob_key, group) if key in doomed]
        for group in (cuts, older, manifests)
    ]

    abandoned = min(cutoff, time.time() - _IN_FLIGHT)
    lost = marker.live - marker.blobs.keys()
    tombstones = {info.key for key, info in marker.aside.items() if key in lost}
    aside = store.backend.list(layout.DAMAGED)
    last += [info for info in aside if info.modified <= cutoff and info.key not in tombstones]
    last += [info for info in store.backend.list(layout.PROBES) if info.modified < abandoned]
    kept = sum(info.size for key, info in marker.blobs.items() if key in marker.live)
    return Garbage(tuple(map(tuple, (first, *named, doomed.values(), last))), kept, abandoned)


def _cached_records(store: Store) -> list[_Cached]:
    """Builds come before logs: a log stays with its build's record."""

    def read(info: ObjectInfo, kind: type[Record]) -> _Cached | None:
        record = store.get_record(kind, info.key)
        return _summary(info, record) if record else None

    listed = [(info, kind) for prefix, kind in CACHES.items() for info in store.records(prefix)]
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(filter(None, pool.map(lambda pair: read(*pair), listed)))


def _doomed_steps(store: Store, head: Head, doomed: dict[str, ObjectInfo]) -> list[tuple[Step, str]]:
    """Newest first. Deleting the first one ends the history in front of all the others."""
    found = []
    with suppress(IntegrityError):
        for step, digest in steps_from(store, head.step, head.digest):
            if blob_key(digest) in doomed:
                found.append((step, digest))
    return found


def delete_garbage(lock: Lease, garbage: Garbage) -> None:
    def delete(info: ObjectInfo) -> None:
        lock.require_held()
        lock.store.backend.delete(info.key)

    for objects in garbage.rounds:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(delete, objects))
