"""SHA-256 of values and files."""

import contextlib
import hashlib
import json
import os
import sys
import time
from pathlib import Path

from farm.util.files import cache_root, write_atomic

CHUNK = 1 << 20
# A write within the same tick of the file system's clock would leave the times as they are.
_SETTLED_NS = 2_000_000_000


def canonical(value: object) -> bytes:
    """JSON that is the same bytes for the same value."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_value(value: object) -> str:
    return hash_bytes(canonical(value))


def hash_file(path: Path, start: int = 0, size: int = sys.maxsize) -> str:
    """The hash of at most `size` bytes, from byte `start` on."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        if start:  # a pipe cannot seek
            file.seek(start)
        while chunk := file.read(min(CHUNK, size)):
            digest.update(chunk)
            size -= len(chunk)
    return digest.hexdigest()


def fingerprint(path: Path) -> list[int]:
    """What changes when a file is written to or replaced."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def remembered_hash(path: Path, start: int = 0) -> str:
    """A file's hash from byte `start` on, read again only after the file has changed."""
    before = fingerprint(path)
    if before[0] < CHUNK:
        return hash_file(path, start)
    memo = cache_root() / "hashes" / hash_bytes(os.fsencode(path.absolute()) + bytes(start))
    with contextlib.suppress(OSError, ValueError, TypeError):
        seen, digest = json.loads(memo.read_bytes())
        if seen == before:
            return str(digest)
    settled = time.time_ns() - max(before[1:3]) > _SETTLED_NS
    digest = hash_file(path, start)
    if settled and fingerprint(path) == before:
        with contextlib.suppress(OSError):
            write_atomic(memo, canonical([before, digest]))
    return digest
