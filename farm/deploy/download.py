"""One blob into one file: ranges in parallel, each hashed as it arrives."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from farm.errors import FarmError, IntegrityError
from farm.records import Blob, Entry, Part
from farm.store.backends.base import Sent, is_web_page, web_page_error
from farm.store.delta import Delta, Transfer
from farm.store.ranges import RangeFetcher
from farm.store.store import Store
from farm.util.deadline import Deadline
from farm.util.files import sync_file, write_atomic
from farm.util.hashing import canonical, hash_file


class BlobMissing(IntegrityError):
    """The store lacks a file, or gives nothing of use for it. A CDN may do that for a while."""


def parts_of(blob: Blob) -> tuple[Part, ...]:
    """The blob's parts if they cover it exactly, else the whole as one part."""
    edges = [0, *accumulate(part.size for part in blob.parts)]
    tiled = [*(part.offset for part in blob.parts), blob.size] == edges
    if len(blob.parts) > 1 and tiled and all(part.size > 0 for part in blob.parts):
        return blob.parts
    return (_whole(blob),)


def _whole(blob: Blob) -> Part:
    return Part(offset=0, size=blob.size, sha256=blob.sha256)


def download(
    store: Store,
    blob: Blob,
    path: Path,
    advanced: Sent,
    seeds: Sequence[Path],
    deadline: Deadline,
) -> Transfer:
    """Make `path` hold the blob, keeping the bytes that are there already.

    An engine with a chunk index is first put together from `seeds`. Every part is then checked, and one
    that is wrong or lacking is fetched whole.
    """
    path.touch()
    reported: list[int] = []

    def advanced_by_delta(size: int) -> None:
        reported.append(size)
        advanced(size)

    delta = Delta(store, blob, path, advanced_by_delta)
    if isinstance(blob, Entry) and blob.chunks:
        try:
            delta.apply(blob.chunks, seeds)
        except (FarmError, FileNotFoundError):
            deadline.restart()  # the attempt may have used it up
    if reported:
        advanced(-sum(reported))
    fetched = _complete(store, blob, path, advanced)
    return Transfer(delta.downloaded + fetched, max(0, delta.reused - fetched))


def _complete(store: Store, blob: Blob, path: Path, advanced: Sent) -> int:
    """Fetch the parts that the file lacks, and return the number of bytes that came."""
    fetcher, parts, left_over = RangeFetcher(store, blob, path, advanced), parts_of(blob), path.stat().st_size
    place, repair = f"{store.url}/{fetcher.key}", "Run `farm fsck --repair` on the store, and submit again."
    if len(parts) > 1 and not store.backend.serves_ranges(fetcher.key):
        parts = (_whole(blob),)

    notes, reached = path.with_suffix(".reached"), {}
    with suppress(OSError, ValueError, TypeError):
        reached = dict(json.loads(notes.read_bytes())) if left_over else {}

    def resumed(part: Part) -> bool:
        """Go on from the byte at which an earlier download was cut off."""
        end = part.offset + part.size
        start = reached.get(end, 0)
        if not (part.offset < start < end and store.backend.serves_ranges(fetcher.key)):
            return False
        advanced(start - part.offset)
        arrived = fetcher.fetch(start, end - start)
        if arrived and _holds(path, part):
            return True
        advanced(-part.size if arrived else part.offset - start)
        return False

    def complete(part: Part) -> None:
        if part.offset + part.size <= left_over and _holds(path, part):
            advanced(part.size)
        # Bytes can also be spoilt on the way, so a wrong part gets a second try.
        elif not resumed(part) and not any(
            fetcher.fetch(part.offset, part.size, part.sha256) for _ in range(2)
        ):
            raise IntegrityError(f"{place} does not match its size and hash. {repair}")
        sync_file(path)  # while other parts are still on their way

    try:
        fetcher.in_parallel(complete, parts)
    except FileNotFoundError:
        raise BlobMissing(f"{place} is missing. {repair}") from None
    except IntegrityError:
        if not (start := b"".join(store.backend.stream(fetcher.key, 0, 512))):
            raise BlobMissing(f"{place} is empty. {repair}") from None
        if is_web_page(start):
            raise web_page_error(place) from None
        raise
    finally:
        with suppress(OSError):
            write_atomic(notes, canonical(list((reached | fetcher.reached).items())))
    notes.unlink(missing_ok=True)
    if left_over > blob.size:
        os.truncate(path, blob.size)
    return fetcher.downloaded


def _holds(path: Path, part: Part) -> bool:
    return hash_file(path, part.offset, part.size) == part.sha256
