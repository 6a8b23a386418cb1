"""What a store holds and what each record names: the view that gc, fsck and mirror share."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from farm.errors import IntegrityError
from farm.records import (
    AnalysisRecord,
    Blob,
    BuildRecord,
    CheckRecord,
    Digest,
    Entry,
    Manifest,
    Record,
    ReferenceRecord,
    TimingRecord,
    Value,
)
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.logs import LogRecord
from farm.store.store import Store

CACHES: dict[str, type[Record]] = {
    layout.ANALYSES: AnalysisRecord,
    layout.REFERENCES: ReferenceRecord,
    layout.TIMINGS: TimingRecord,
    layout.BUILDS: BuildRecord,
    layout.CHECKS: CheckRecord,
    layout.LOGS: LogRecord,
}
_DIGEST = re.compile(r"[0-9a-f]{64}")


class Pin(Record):
    """A record that keeps one manifest and its files from gc."""

    manifest: Digest
    time: str
    note: str = ""


def read_pins(store: Store) -> list[Pin]:
    pins = (store.get_record(Pin, info.key) for info in store.records(layout.PINS))
    return sorted(filter(None, pins), key=lambda pin: pin.time)


class Pruned(Record):
    """The blobs that gc took from older steps, of which it kept only some models. They are not lost."""

    keys: tuple[str, ...] = ()


def read_pruned(store: Store) -> set[str]:
    """If the record is damaged, fsck reports those blobs as missing, and its repair notes them as lost."""
    with suppress(IntegrityError):
        return set((store.get_record(Pruned, layout.PRUNED) or Pruned()).keys)
    return set()


def digest_of(key: str) -> str:
    return key.rpartition("/")[2]


def stored_blobs(store: Store, below: str = "") -> dict[str, ObjectInfo]:
    """Every blob, private or not, by its key. `below` may be the folder of those that were set aside."""
    return {
        info.key.removeprefix(below): info
        for prefix in (below + layout.BLOBS, below + layout.PRIVATE)
        for info in store.backend.list(prefix)
        if _DIGEST.fullmatch(info.key.removeprefix(prefix))
    }


def needed_blobs(record: Record) -> list[tuple[str, Blob]]:
    """The blobs without which a record is of no use, with their keys. A release needs no private one."""
    blobs: Iterable[Blob] = ()
    match record:
        case ReferenceRecord():
            return [(layout.blob_key(blob.sha256, private=True), blob) for blob in record.needs(True)]
        case LogRecord() if record.private_log:
            return [(layout.blob_key(record.private_log.sha256, private=True), record.private_log)]
        case Manifest():
            blobs = (blob for entry in record.engines for blob in entry.blobs())
        case BuildRecord():
            blobs = [record.engine]
        case CheckRecord(failure=None) if record.check.kernel_cache:
            blobs = [record.check.kernel_cache]
        case LogRecord():
            blobs = [record.log]
    return [(layout.blob_key(blob.sha256), blob) for blob in blobs]


def named_blobs(value: object, private: bool = False) -> Iterator[tuple[str, Blob | None]]:
    """The key of each blob in a record. A field named `private_...` holds private ones.

    A digest in a field that a later release added may name a blob of either kind, and comes with None.
    """
    if isinstance(value, Value):
        if isinstance(value, Blob):
            yield layout.blob_key(value.sha256, private=private), value
        private = private or isinstance(value, ReferenceRecord)
        for name, field in vars(value).items():
            if field and not isinstance(field, str | int):
                yield from named_blobs(field, private or name.startswith("private_"))
        if value.model_extra:
            yield from ((key, None) for key in possible_keys(value.model_extra))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str | int):
                yield from named_blobs(item, private)


def possible_keys(document: object) -> Iterator[str]:
    """The blobs that the digests in JSON of an unknown shape may name."""
    if isinstance(document, dict | list | tuple):
        for item in document.values() if isinstance(document, dict) else document:
            yield from possible_keys(item)
    elif isinstance(document, Value):
        yield from possible_keys(document.to_json())
    elif isinstance(document, str) and _DIGEST.fullmatch(document):
        yield from (layout.blob_key(document), layout.blob_key(document, private=True))


def require_whole(store: Store, entries: Iterable[Entry], way_out: str) -> None:
    """Refuse entries whose blobs are not all in the store."""
    entries = list(entries)
    if missing := store.missing(blob for entry in entries for blob in entry.blobs()):
        lacking = (entry for entry in entries if any(blob.sha256 in missing for blob in entry.blobs()))
        lines = "".join(f"  {entry.title}\n" for entry in lacking)
        raise IntegrityError(
            f"Files of these engines are missing from {store.url}, or cut:\n{lines}{way_out}"
        )
