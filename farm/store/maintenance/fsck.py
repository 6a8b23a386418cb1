"""Finding damage: every record is parsed, and every blob is hashed."""

import hashlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from farm.errors import IntegrityError
from farm.records import Blob, BuildRecord, CheckRecord, Record, Value
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.channels import channel_names, is_trusted, read_step, steps_from
from farm.store.reachability import (
    CACHES,
    Pin,
    digest_of,
    named_blobs,
    needed_blobs,
    read_pruned,
    stored_blobs,
)
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.progress import Event, Progress

Kind = Literal["corrupt", "missing", "record", "channel", "step", "entry", "signature"]
_Span = tuple[int, int]


class Problem(Value):
    """One damaged or missing object. `used_by` says whom it affects, and `repair` what was done."""

    key: str
    kind: Kind
    cause: str
    used_by: tuple[str, ...] = ()
    repair: str | None = None


@dataclass(frozen=True)
class _Use:
    """A mention of a blob. Only a channel's newest step and a pin are `current`.

    `engine` is set where the blob is private, to the engine whose entry names it.
    """

    by: str
    current: bool
    blob: Blob | None = None
    engine: str | None = None


@dataclass
class Scan:
    """What one reading of a whole store found, and how much it read."""

    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    records: int = 0
    blobs: int = 0
    bytes: int = 0


def scan(store: Store, keys: Keys, progress: Progress) -> Scan:
    """Records are read before blobs are listed, so that a submit meanwhile does not look like damage."""
    scanner = _Scanner(store)
    for channel in channel_names(store):
        scanner.read_channel(channel, keys)
    scanner.read_records()
    scanner.hash_blobs(progress)
    scanner.compare()
    return scanner.found


class _Scanner:
    def __init__(self, store: Store) -> None:
        self.store, self.found = store, Scan()
        self._uses: dict[str, list[_Use]] = defaultdict(list)
        self._manifests: set[str] = set()
        self._caches: dict[str, list[tuple[str, Blob]]] = {}
        self._built_here: set[str] = set()
        self._sizes: dict[str, int] = {}
        self._hashes: dict[str, dict[_Span, str]] = {}

    def _problem(self, key: str, kind: Kind, cause: str, uses: list[_Use] | None = None) -> None:
        users = dict.fromkeys(use.by for use in sorted(uses or (), key=lambda use: not use.current))
        self.found.problems.append(Problem(key=key, kind=kind, cause=cause, used_by=tuple(users)))

    def read_channel(self, channel: str, keys: Keys) -> None:
        key = layout.channel_key(channel)
        try:
            head = read_step(self.store, channel)
        except IntegrityError:
            self._problem(key, "channel", "is not a readable step")
            return
        if head is None:
            return
        if not is_trusted(head.step, channel, keys):
            if head.step.signatures:
                self._problem(key, "signature", "is not signed for this channel by a trusted key")
            else:
                self.found.notes.append(f'Channel "{channel}" is not signed.')
        if self.store.backend.stat(layout.blob_key(head.digest)) is None:
            self._problem(key, "step", "has no copy among the blobs, so the next step would end its history")
        step = head.step
        if step.rollout:
            self._read_manifest(step.rollout.manifest, f"the rollout of {channel}", current=True)
        try:
            for step, digest in steps_from(self.store, head):
                self.found.records += 1
                self._read_manifest(step.manifest, f"{channel}@{step.sequence}", digest == head.digest)
        except IntegrityError:
            self.found.notes.append(f'The history of "{channel}" cannot be read before step {step.sequence}.')

    def _read_manifest(self, digest: str, by: str, current: bool) -> None:
        self._uses[layout.blob_key(digest)].append(_Use(by, current))
        if digest in self._manifests and not current:
            return
        self._manifests.add(digest)
        try:
            if self.store.find_bytes(digest) is None:
                return
        except IntegrityError:  # reported when the blobs are hashed
            return
        try:
            manifest = self.store.get_manifest(digest)
        except IntegrityError:
            self._problem(
                layout.blob_key(digest), "corrupt", "is not a readable manifest", [_Use(by, current)]
            )
            return
        self.found.records += 1
        for entry in manifest.engines:
            name = f"{by}: {entry.title}"
            public = [(layout.blob_key(blob.sha256), blob) for blob in entry.blobs()]
            private = [(key, blob) for key, blob in named_blobs(entry) if blob and layout.is_private(key)]
            for key, blob in (*public, *private):
                uses = self._uses[key]
                if current or not any(_same(use.blob, blob) for use in uses):
                    uses.append(_Use(name, current, blob, entry.sha256 if layout.is_private(key) else None))

    def read_records(self) -> None:
        def read(item: tuple[ObjectInfo, type[Record]]) -> Record | IntegrityError | None:
            try:
                return self.store.get_record(item[1], item[0].key)
            except IntegrityError as error:
                return error

        kinds: dict[str, type[Record]] = {layout.PINS: Pin, **CACHES}
        listed = [(info, kind) for prefix, kind in kinds.items() for info in self.store.records(prefix)]
        with ThreadPoolExecutor(16) as pool:
            for (info, _), record in zip(listed, pool.map(read, listed), strict=True):
                self.found.records += 1
                if isinstance(record, IntegrityError):
                    self._problem(info.key, "record", "is not a readable record")
                elif isinstance(record, Pin):
                    self._read_manifest(record.manifest, f"pin {record.manifest[:12]}", current=True)
                elif isinstance(record, CheckRecord) and f"/{record.engine}/" not in info.key:
                    self._problem(info.key, "record", "is the verdict on another engine")
                elif record is not None:
                    self._caches[info.key] = needed_blobs(record)
                    if isinstance(record, BuildRecord):
                        self._built_here.add(record.engine.sha256)

    def hash_blobs(self, progress: Progress) -> None:
        blobs, spans = stored_blobs(self.store), defaultdict[str, set[_Span]](set)
        described = [(key, use.blob) for key, uses in self._uses.items() for use in uses if use.blob]
        for key, blob in chain(described, *self._caches.values()):
            spans[key].update((part.offset, part.size) for part in blob.parts)
        total = sum(info.size for info in blobs.values())
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda key: _hash(self.store, blobs[key], spans[key]), blobs)
            for (key, info), hashes in zip(blobs.items(), results, strict=True):
                if hashes is not None:
                    self._sizes[key], self._hashes[key] = info.size, hashes
                    self.found.blobs += 1
                    self.found.bytes += info.size
                progress(Event("check", "blobs", self.found.bytes, total))
        progress(Event("check", "blobs", finished=True))

    def compare(self) -> None:
        corrupt = {key for key, size in self._sizes.items() if self._hashes[key][0, size] != digest_of(key)}
        for key in sorted(corrupt):
            self._problem(key, "corrupt", "does not match its hash", self._uses.get(key))
        aside, pruned = stored_blobs(self.store, layout.DAMAGED), read_pruned(self.store)
        for key, uses in sorted(self._uses.items()):
            if key not in self._sizes:
                if key not in pruned or any(use.current for use in uses):
                    self._absent(key, uses, set_aside=key in aside)
            elif key not in corrupt:
                wrong = [use for use in uses if use.current and use.blob and not self._fits(key, use.blob)]
                if wrong:
                    self._problem(key, "entry", "is intact, but its entry has other sizes or parts", wrong)
        for place, needed in self._caches.items():
            if any(key in corrupt or not self._fits(key, blob) for key, blob in needed):
                self._problem(place, "record", "names a blob that is missing or differs")

    def _absent(self, key: str, uses: list[_Use], *, set_aside: bool) -> None:
        private = layout.is_private(key)
        # A mirror has no build records, and was never given the private blobs.
        if private and not any(use.engine in self._built_here for use in uses):
            self.found.notes.append(
                "The samples of engines built elsewhere are absent: mirrors leave them out."
            )
        elif set_aside and not any(use.current for use in uses):
            loss = (
                f"The samples of {uses[0].by} are lost"
                if private
                else f"A rollback cannot restore {uses[0].by}"
            )
            self.found.notes.append(f"{loss}: a file was set aside.")
        else:
            self._problem(key, "missing", "was set aside" if set_aside else "is missing", uses)

    def _fits(self, key: str, blob: Blob) -> bool:
        return self._sizes.get(key) == blob.size and all(
            self._hashes[key][part.offset, part.size] == part.sha256 for part in blob.parts
        )


def _same(first: Blob | None, second: Blob) -> bool:
    return first is not None and (first.size, first.parts) == (second.size, second.parts)


def _hash(store: Store, info: ObjectInfo, spans: set[_Span]) -> dict[_Span, str] | None:
    """The hashes of a whole blob and of ranges of it, from one reading; None if it is gone by now."""
    hashers, position = {span: hashlib.sha256() for span in {*spans, (0, info.size)}}, 0
    try:
        for chunk in store.backend.stream(info.key):
            for (offset, size), hasher in hashers.items():
                hasher.update(memoryview(chunk)[max(offset - position, 0) : max(offset + size - position, 0)])
            position += len(chunk)
    except FileNotFoundError:
        return None
    return {span: hasher.hexdigest() for span, hasher in hashers.items()}
