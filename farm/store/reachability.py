"""What a store holds and what each record names: the view that gc, fsck and mirror share."""

import re
from collections.abc import Iterable, Iterator

from farm.errors import IntegrityError
from farm.records import Blob, BuildRecord, CheckRecord, Entry, LogRecord, Manifest, Record, Value
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.store import Store

CACHES: dict[str, type[Record]] = {
    layout.BUILDS: BuildRecord,
    layout.CHECKS: CheckRecord,
    layout.LOGS: LogRecord,
}
_DIGEST = re.compile(r"[0-9a-f]{64}")


def stored_blobs(store: Store, below: str = "") -> dict[str, ObjectInfo]:
    """Every blob by its digest; `below` may be the folder of those that were set aside."""
    prefix = below + layout.BLOBS
    named = ((info.key.removeprefix(prefix), info) for info in store.backend.list(prefix))
    return {name: info for name, info in named if _DIGEST.fullmatch(name)}


def needed_blobs(record: Record) -> list[Blob]:
    """The blobs without which a record is of no use."""
    match record:
        case Manifest():
            return [blob for entry in record.engines for blob in entry.blobs()]
        case BuildRecord():
            return [record.engine]
        case CheckRecord(failure=None) if record.check.kernel_cache:
            return [record.check.kernel_cache]
        case LogRecord():
            return [record.log]
    return []


def possible_blobs(value: object, unknown: bool = False) -> Iterator[str]:
    """The digest of each blob in a record, and every digest in a field that a later release added."""
    if isinstance(value, Value):
        if isinstance(value, Blob):
            yield value.sha256
        yield from possible_blobs(list(vars(value).values()))
        yield from possible_blobs(value.model_extra, unknown=True)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if unknown or not isinstance(item, str | int):
                yield from possible_blobs(item, unknown)
    elif unknown and isinstance(value, str) and _DIGEST.fullmatch(value):
        yield value


def require_whole(store: Store, entries: Iterable[Entry], way_out: str) -> None:
    """Refuse entries whose blobs are not all in the store."""
    entries = list(entries)
    if missing := store.missing(blob for entry in entries for blob in entry.blobs()):
        lacking = (entry for entry in entries if any(blob.sha256 in missing for blob in entry.blobs()))
        lines = "".join(f"  {entry.model} {entry.precision} for {entry.target}\n" for entry in lacking)
        raise IntegrityError(
            f"Files of these engines are missing from {store.url}, or cut:\n{lines}{way_out}"
        )
