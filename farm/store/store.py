"""Blobs and records on top of a back end."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from farm.errors import BadInput, IntegrityError
from farm.records import MAX_RECORD_BYTES, Blob, Manifest, Part, R, decode
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, Sent
from farm.store.backends.retry import RetryingBackend
from farm.store.chunks import make_index
from farm.util.files import replacing
from farm.util.hashing import CHUNK, hash_bytes
from farm.util.text import format_size, require_two_slashes

DEFAULT_STORE = ".farm/store"
PART_SIZE = 64 << 20
# Up to this many things are asked for one by one, whatever else the store holds.
_FEW = 256
# For more, a listing is cheaper, unless it has to pass this many objects for each that is wanted.
_LISTED_FOR_EACH = 20


def open_backend(url: str) -> Backend:
    scheme, separator, _ = url.partition("://")
    if not separator:
        from farm.store.backends.folder import FolderBackend

        return FolderBackend(Path(url))
    if scheme == "s3":
        from farm.store.backends.s3 import S3Backend

        return S3Backend(url)
    if scheme in ("https", "http"):
        from farm.store.backends.http import HttpBackend

        return HttpBackend(url)
    raise BadInput(f'"{url}" is not a store. Give a folder, s3://bucket/prefix or, to read only, https://.')


def store_url(store: str | os.PathLike[str] | None) -> str:
    """The address given, else `FARM_STORE`, else the default folder."""
    url = os.fspath(store or os.environ.get("FARM_STORE") or DEFAULT_STORE)
    require_two_slashes(url)
    return url


def describe_file(path: Path) -> Blob:
    """Hash a file and its parts in one reading."""
    whole, offset = hashlib.sha256(), 0
    parts: list[Part] = []
    with path.open("rb") as file:
        while True:
            part, size = hashlib.sha256() if offset else whole, 0
            while chunk := file.read(min(CHUNK, PART_SIZE - size)):
                whole.update(chunk)
                if part is not whole:
                    part.update(chunk)
                size += len(chunk)
            if not size:
                return Blob(sha256=whole.hexdigest(), size=offset, parts=tuple(parts))
            parts.append(Part(offset=offset, size=size, sha256=part.hexdigest()))
            offset += size


def _is_record(info: ObjectInfo) -> bool:
    """File managers and editors leave files of their own among the records."""
    return info.key.endswith(".json") and "/._" not in info.key


class Store:
    """Blobs named by their hash and records named by key, in one back end.

    A `private` blob lies apart from the others, where devices may not read and mirrors do not copy.
    With `single_writer`, the caller promises that nothing else writes meanwhile.
    """

    def __init__(self, backend: Backend, *, single_writer: bool = False) -> None:
        self.backend = backend
        self.url = backend.url
        self.single_writer = single_writer

    def require_safe_writes(self) -> None:
        if not self.single_writer and not self.backend.honours_conditions():
            raise BadInput(
                f"The server of {self.url} ignores conditional writes or lacks them, so two writers at once "
                "could lose each other's engines.\n"
                "If nothing else writes to it while you do, add:  --single-writer"
            )

    def hide_from_git(self) -> None:
        """The default store lies in the user's project."""
        if Path(self.url) == Path(DEFAULT_STORE).absolute():
            with suppress(OSError), (Path(self.url).parent / ".gitignore").open("x") as file:
                file.write("*\n")

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        """Compare and swap. A single writer compares by itself, as its server may not."""
        if not self.single_writer:
            return self.backend.swap(key, data, tag)
        current = self.backend.read(key)
        if (current.tag if current else None) != tag:
            return False
        self.backend.write(key, data)
        return True

    def records(self, prefix: str) -> list[ObjectInfo]:
        """The records below `prefix`."""
        return list(filter(_is_record, self.backend.list(prefix)))

    def sizes(self, prefix: str, keys: Iterable[str]) -> dict[str, int]:
        """The size of each of `keys` that exists. All of them lie below `prefix`."""
        wanted = set(keys)
        listed, whole = self._short_listing(prefix, len(wanted))
        found = {info.key: info.size for info in listed if info.key in wanted}
        with ThreadPoolExecutor(16) as pool:
            others = pool.map(self.backend.stat, () if whole else wanted - found.keys())
            return found | {info.key: info.size for info in others if info}

    def records_in(self, prefix: str, folders: Iterable[str]) -> list[ObjectInfo]:
        """The records in those folders of `prefix`, such as the checks of some engines."""
        wanted = {f"{prefix}{folder}/" for folder in folders}
        listed, whole = self._short_listing(prefix, len(wanted))
        if whole:
            return [
                info for info in listed if info.key.rpartition("/")[0] + "/" in wanted and _is_record(info)
            ]
        with ThreadPoolExecutor(16) as pool:
            return [info for infos in pool.map(self.records, sorted(wanted)) for info in infos]

    def _short_listing(self, prefix: str, wanted: int) -> tuple[list[ObjectInfo], bool]:
        """As much of a listing as is worth reading for so many things, and whether that is all of it."""
        if wanted <= _FEW:
            return [], False
        listed = list(islice(self.backend.list(prefix), wanted * _LISTED_FOR_EACH))
        return listed, len(listed) < wanted * _LISTED_FOR_EACH

    def missing(self, blobs: Iterable[Blob], *, private: bool = False) -> set[str]:
        """The digests of those blobs that are absent, or not of their size."""
        wanted = {layout.blob_key(blob.sha256, private=private): blob for blob in blobs}
        sizes = self.sizes(layout.PRIVATE if private else layout.BLOBS, wanted)
        return {blob.sha256 for key, blob in wanted.items() if sizes.get(key) != blob.size}

    def put_bytes(self, data: bytes, *, private: bool = False) -> Blob:
        blob = Blob(sha256=hash_bytes(data), size=len(data))
        self.backend.write(layout.blob_key(blob.sha256, private=private), data)
        return blob

    def put_file(
        self, path: Path, sent: Sent | None = None, *, blob: Blob | None = None, private: bool = False
    ) -> Blob:
        """Store a file. It is written even if it is there, which mends a damaged copy."""
        blob = blob or describe_file(path)
        self.backend.upload(layout.blob_key(blob.sha256, private=private), path, sent)
        return blob

    def put_index(self, engine: Path) -> Blob | None:
        """Store the chunk index of an engine, if it is large enough to have one."""
        return self.put_bytes(index) if (index := make_index(engine)) else None

    def discard(self, digest: str, *, private: bool = False) -> None:
        """Undo the upload of a file that changed on the way, or nobody would upload the right bytes."""
        key = layout.blob_key(digest, private=private)
        try:
            self.backend.delete(key)
        except BadInput:  # builders may not delete blobs, and one of another size counts as missing
            self.backend.write(key, b"")

    def get_bytes(self, digest: str, *, private: bool = False) -> bytes:
        """A small blob, checked."""
        data = self.find_bytes(digest, private=private)
        if data is None:
            raise self._damaged(digest, "is missing", private)
        return data

    def find_bytes(self, digest: str, *, private: bool = False) -> bytes | None:
        """A small blob, checked; None if it is not there."""
        stored = self.backend.read(layout.blob_key(digest, private=private))
        if stored is None:
            return None
        if len(stored.data) > MAX_RECORD_BYTES:
            raise self._damaged(
                digest, f"is larger than the limit of {format_size(MAX_RECORD_BYTES)}", private
            )
        if hash_bytes(stored.data) != digest:
            raise self._damaged(digest, "does not match its hash", private)
        return stored.data

    def get_file(
        self, digest: str, path: Path, received: Sent | None = None, *, private: bool = False
    ) -> None:
        """Write a blob to `path`, which appears only if the hash agrees."""
        key, seen = layout.blob_key(digest, private=private), hashlib.sha256()
        with replacing(path) as temporary, temporary.open("wb") as file:
            try:
                for chunk in self.backend.stream(key):
                    seen.update(chunk)
                    file.write(chunk)
                    if received:
                        received(len(chunk))
            except FileNotFoundError:
                raise self._damaged(digest, "is missing", private) from None
            if seen.hexdigest() != digest:
                raise self._damaged(digest, "does not match its hash", private)

    def _damaged(self, digest: str, how: str, private: bool) -> IntegrityError:
        key = layout.blob_key(digest, private=private)
        return IntegrityError(f"{self.url}/{key} {how}. Run:  farm fsck --repair")

    def get_manifest(self, digest: str) -> Manifest:
        return decode(Manifest, self.get_bytes(digest), f"Manifest {digest}")

    def get_record(self, kind: type[R], key: str) -> R | None:
        stored = self.backend.read(key)
        return decode(kind, stored.data, f"{self.url}/{key}") if stored else None


StoreLike: TypeAlias = str | os.PathLike[str] | Store | None


def open_store(store: StoreLike, *, single_writer: bool = False) -> Store:
    if isinstance(store, Store):
        return Store(store.backend, single_writer=True) if single_writer else store
    return Store(open_backend(store_url(store)), single_writer=single_writer)


@contextmanager
def resuming_uploads(store: Store) -> Iterator[Store]:
    """Keep the parts of an S3 upload through an outage. A folder has none, and if full must fail at once."""
    if not store.url.startswith("s3://"):
        yield store
        return
    backend = RetryingBackend(store.backend)
    with backend.interruptible():
        yield Store(backend, single_writer=store.single_writer)
