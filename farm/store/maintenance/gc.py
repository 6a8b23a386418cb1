"""Garbage collection: find what nothing reaches, and delete it in an order that survives a kill."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress, islice

from farm.errors import BadInput, IntegrityError
from farm.records import (
    MAX_RECORD_BYTES,
    AnalysisRecord,
    BuildRecord,
    CheckRecord,
    Entry,
    Record,
    ReferenceRecord,
    Step,
    TimingRecord,
)
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.channel_memory import release_id
from farm.store.channels import Head, channel_names, read_step, steps_from
from farm.store.history import earlier_steps
from farm.store.layout import blob_key
from farm.store.leases import Lease
from farm.store.logs import LogRecord
from farm.store.reachability import (
    CACHES,
    Pruned,
    digest_of,
    named_blobs,
    possible_keys,
    read_pins,
    read_pruned,
    stored_blobs,
)
from farm.store.store import Store

# A writer that waits for the collector may be in the middle of its probe or its lease.
_IN_FLIGHT = 60.0
_THREADS = 16
# The subject of a record that stays for good.
_ALWAYS = "always"


@dataclass(frozen=True)
class Garbage:
    """Objects in rounds: each round is gone before the next begins, so nothing is left dangling."""

    rounds: tuple[tuple[ObjectInfo, ...], ...]
    kept_bytes: int
    abandoned_before: float
    pruned: Pruned


@dataclass(frozen=True)
class _Cached:
    """All that gc has to know of a cached record, which is far smaller than the record.

    It stays as long as its `subject` does, and then keeps all that it `names`.
    """

    info: ObjectInfo
    subject: str
    names: tuple[str, ...]


def _about(*parts: str | None) -> str:
    """A name for a build's key, a graph, or a graph with its samples, which no blob's key can equal."""
    return " ".join(("about", *filter(None, parts)))


def _summary(info: ObjectInfo, record: Record) -> _Cached:
    names = [key for key, _ in named_blobs(record)]
    match record:
        case BuildRecord():
            subject = blob_key(record.engine.sha256)
            names.append(_about(record.key))
        case CheckRecord(failure=str()):
            # A later build may give the same bytes, on a machine with no GPU to find the fault again.
            subject = _ALWAYS
        case CheckRecord():
            subject = blob_key(record.engine)
            names.append(subject)
        case LogRecord():
            subject = blob_key(record.engine) if record.engine else _about(record.key)
        case ReferenceRecord():
            subject = _about(record.key) if record.data else _about(record.source, record.samples)
        case AnalysisRecord() | TimingRecord():
            subject = next((blob_key(ranges.sha256) for ranges in record.needs(False)), _about(record.source))
    return _Cached(info, subject, tuple(names))


class _Marker:
    """The keys of the blobs that are reached, and what entries are about. It keeps no manifest."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.blobs = stored_blobs(store)
        self.aside = stored_blobs(store, layout.DAMAGED)
        self.live = {_ALWAYS}
        self.named_by_older_steps: set[str] = set()
        self._opened: set[str] = set()

    def manifest(self, digest: str, *, may_be_lost: bool = False) -> None:
        self.live.add(key := blob_key(digest))
        if key in self._opened or (may_be_lost and key not in self.blobs):
            return
        self._opened.add(key)
        manifest = self.store.get_manifest(digest)
        self.live.update(key for key, _ in named_blobs(manifest))
        self._subjects(manifest.engines)

    def _subjects(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.live.add(_about(entry.key))
            if entry.evaluation:
                self.live.add(_about(entry.evaluation.baseline))
            if entry.source:
                samples = entry.verify.samples[0] if entry.verify else None
                self.live.update((_about(entry.source.sha256), _about(entry.source.sha256, samples)))

    def channel(self, head: Head, keep: int) -> None:
        for step, digest in islice(steps_from(self.store, head), keep):
            self.live.add(blob_key(digest))
            if step.rollout:
                self.manifest(step.rollout.manifest, may_be_lost=digest != head.digest)
            aside = blob_key(step.manifest) in self.aside
            self.manifest(step.manifest, may_be_lost=digest != head.digest and aside)

    def releases(self, head: Head, keep: int) -> None:
        """Keep the last `keep` releases of each model, in the order in which rollbacks reach them.

        A rollback walks the history, so the steps and manifests on the way stay too, without the engines of
        other models. A model that someone took out before the last `keep` steps is let go.
        """
        found: dict[str, list[set[str]]] = {}
        retired: set[str] = set()
        oldest = later = head.step
        for step, undone in chain([(head.step, frozenset[str]())], earlier_steps(self.store, head)):
            for model, entries in self._entries_by_model(step).items():
                # A submit or a check takes a model out only by withdrawing it, and then a rollback is due.
                removed = model not in found and later.action not in ("submit", "verify")
                if removed and step.sequence <= head.step.sequence - keep:
                    retired.add(model)
                releases, engines = found.setdefault(model, []), set(map(release_id, entries))
                if model in retired or model in undone or len(releases) == keep or engines in releases[-1:]:
                    continue
                releases.append(engines)
                self.live.update(key for key, _ in named_blobs(entries))
                self._subjects(entries)
                oldest = step
            later = step
        for step, digest in steps_from(self.store, head):
            if step.sequence < oldest.sequence:
                break
            self.live.update(map(blob_key, (digest, step.manifest)))
            if blob_key(step.manifest) not in self._opened:
                self.named_by_older_steps.update(key for key, _ in named_blobs(self._entries_by_model(step)))

    def _entries_by_model(self, step: Step) -> dict[str, list[Entry]]:
        entries = defaultdict(list)
        if blob_key(step.manifest) in self.blobs:
            for entry in self.store.get_manifest(step.manifest).engines:
                entries[entry.model].append(entry)
        return entries

    def young_blobs(self, cutoff: float) -> None:
        """A new blob stays, and with it what it names."""
        young = [info for info in self.blobs.values() if info.modified > cutoff]
        unknown = [info for info in young if info.key not in self.live]
        self.live.update(info.key for info in young)
        with ThreadPoolExecutor(_THREADS) as pool:
            documents = list(compress(unknown, pool.map(self._starts_like_json, unknown)))
        # One at a time, since each may be large. Steps are small: going first, they open the manifests.
        for info in sorted(documents, key=lambda info: info.size):
            if info.key not in self._opened:
                self._document(digest_of(info.key), private=layout.is_private(info.key))

    def _starts_like_json(self, info: ObjectInfo) -> bool:
        return info.size <= MAX_RECORD_BYTES and b"".join(self.store.backend.stream(info.key, 0, 2)) == b'{"'

    def _document(self, digest: str, *, private: bool) -> None:
        try:
            document = json.loads(self.store.get_bytes(digest, private=private))
        except (ValueError, RecursionError):
            return
        if {"format", "channel", "sequence", "manifest"} <= document.keys():
            self.manifest(str(document["manifest"]), may_be_lost=True)
        elif {"format", "engines"} <= document.keys():
            del document
            self.manifest(digest)
        else:
            # The request of a detached submit, which holds no lease until its job starts.
            with suppress(RecursionError):
                self.live.update(possible_keys(document))


def find_garbage(store: Store, keep: int, grace: float) -> Garbage:
    """What none of the last `keep` steps or releases, no pin and nothing younger than `grace` reaches."""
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
    for head in heads:
        marker.releases(head, keep)
    first = []
    for record in records:
        if record.info.modified > cutoff or record.subject in marker.live:
            marker.live.update(record.names)
        else:
            first.append(record.info)

    doomed = {key: info for key, info in marker.blobs.items() if key not in marker.live}
    gone = doomed.keys() | (read_pruned(store) - marker.blobs.keys())
    # What an earlier run took may now count as live, if this one keeps more steps.
    pruned = Pruned(keys=tuple(sorted(gone & (marker.named_by_older_steps | marker.live))))
    histories = [_doomed_steps(store, head, doomed) for head in heads]
    cuts = [history[0][1] for history in histories if history]
    older = [digest for history in histories for _, digest in history]
    manifests = [step.manifest for history in histories for step, _ in history]
    named = [
        [doomed.pop(key) for key in map(blob_key, group) if key in doomed]
        for group in (cuts, older, manifests)
    ]

    abandoned = min(cutoff, time.time() - _IN_FLIGHT)
    lost = (marker.live | marker.named_by_older_steps) - marker.blobs.keys()
    tombstones = {info.key for key, info in marker.aside.items() if key in lost}
    aside = store.backend.list(layout.DAMAGED)
    last = [info for info in aside if info.modified <= cutoff and info.key not in tombstones]
    last += [info for info in store.backend.list(layout.PROBES) if info.modified < abandoned]
    kept = sum(info.size for key, info in marker.blobs.items() if key in marker.live)
    return Garbage(tuple(map(tuple, (first, *named, doomed.values(), last))), kept, abandoned, pruned)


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
        for step, digest in steps_from(store, head):
            if blob_key(digest) in doomed:
                found.append((step, digest))
    return found


def delete_garbage(lock: Lease, garbage: Garbage) -> None:
    def delete(info: ObjectInfo) -> None:
        lock.require_held()
        lock.store.backend.delete(info.key)

    # What is noted for steps that are still to be deleted stays until they are gone.
    noted, pruned = read_pruned(lock.store), set(garbage.pruned.keys)
    if not pruned <= noted:
        lock.store.backend.write(layout.PRUNED, Pruned(keys=tuple(sorted(noted | pruned))).encode())
    for objects in garbage.rounds:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(delete, objects))
    if not noted <= pruned:
        lock.store.backend.write(layout.PRUNED, garbage.pruned.encode())
