"""Where a pull reads from: a channel or a pinned manifest. The store is opened only when needed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from farm.deploy.cache import NoRoom
from farm.deploy.channel_state import ChannelState
from farm.deploy.explain import NothingFits
from farm.errors import BadInput, FarmError, IntegrityError, StoreUnavailable
from farm.records import MAX_RECORD_BYTES, Manifest, Step, decode
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, ReadOnlyBackend, StoredObject
from farm.store.ranges import stream_bytes
from farm.store.references import absent_channel, as_digest
from farm.store.signing import Keys
from farm.store.store import Store, StoreLike, open_store, store_url
from farm.util.deadline import Deadline
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import hash_bytes
from farm.util.progress import Event, Progress, silent

MANIFESTS = "manifests"


@dataclass(frozen=True)
class Snapshot:
    """A manifest that has passed the checks. A pinned one has no step.

    One that is `remembered` comes from the cache, and the store may have a newer one.
    """

    title: str
    digest: str
    manifest: Manifest
    step: Step | None = None
    remembered: bool = False

    @property
    def sequence(self) -> int | None:
        return self.step.sequence if self.step else None


class _DeadlineBackend(ReadOnlyBackend):
    """A back end whose reads end at a `Deadline`."""

    def __init__(self, inner: Backend, deadline: Deadline) -> None:
        self.inner, self.url, self._deadline = inner, inner.url, deadline

    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        return self._deadline.call(lambda: self.inner.read(key, known))

    def serves_ranges(self, key: str) -> bool:
        return self._deadline.call(lambda: self.inner.serves_ranges(key))

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        return self._deadline.each(lambda: self.inner.stream(key, offset, size))

    def stat(self, key: str) -> ObjectInfo | None:
        return self._deadline.call(lambda: self.inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return self._deadline.each(lambda: self.inner.list(prefix))


class ReleaseSource:
    """A channel or a pinned manifest of one store, with what this machine remembers of it."""

    def __init__(self, store: StoreLike, channel: str, manifest: str | None, keys: Keys) -> None:
        self._store = store if isinstance(store, Store) else None
        self.url = _address(store.url if isinstance(store, Store) else store_url(store))
        self.channel, self._key = channel, layout.channel_key(channel)
        self.pinned = None if manifest is None else _clean_digest(manifest)
        self.history = ChannelState(self.url, channel, keys)
        self._last_read: StoredObject | None = None
        self.deadline: Deadline | None = None

    def store(self) -> Store:
        if self._store is None:
            # The search for credentials may hang too. The grace is for importing the client on a slow device.
            opened = partial(open_store, self.url)
            self._store = self.deadline.call(opened, grace=5) if self.deadline else opened()
        return Store(_DeadlineBackend(self._store.backend, self.deadline)) if self.deadline else self._store

    def was_pulled_from(self) -> bool:
        return bool(_cached_manifest(self.pinned) if self.pinned else self.history.steps())

    def newest(self, progress: Progress = silent) -> Snapshot:
        if self.pinned:
            return self._snapshot(
                self.pinned, _cached_manifest(self.pinned) or self._fetch_pinned(self.pinned)
            )
        self.history.start_pull()
        with absent_or_refused(f'there is no channel "{self.channel}"'):
            stored = self.store().backend.read(self._key, self._last_read)
        if stored is None:
            raise self._no_release()
        step = decode(Step, stored.data, f"{self.url}/{self._key}")
        self.history.require_trusted(step)
        self._last_read = stored
        if step.sequence < (last := self.history.last_sequence()):
            message = (
                f'Channel "{self.channel}" has gone back from step {last} to step {step.sequence}, which no '
                "rollback does: a cache or a backup may be serving an old copy. --trust refuses that."
            )
            progress(Event("warning", message))
        with absent_or_refused("the manifest is missing"):
            data = _cached_manifest(step.manifest) or _cache_manifest(
                stream_bytes(self.store(), step.manifest)
            )
        return self._snapshot(step.manifest, data, step)

    def remembered(self) -> Iterator[Snapshot]:
        """The releases that were pulled from, the latest first, without asking the store."""
        if self.pinned:
            if data := _cached_manifest(self.pinned):
                yield self._snapshot(self.pinned, data)
            return
        self.history.start_pull()
        for step in self.history.steps():
            if data := _cached_manifest(step.manifest):
                yield replace(self._snapshot(step.manifest, data, step), remembered=True)

    @contextmanager
    def pulling(self, snapshot: Snapshot) -> Iterator[None]:
        """Remember the step when the block ends, unless an outage or a full disk cut it short."""
        try:
            yield
        except FarmError as error:
            if snapshot.step and not isinstance(error, StoreUnavailable | NoRoom):
                self.history.remember(snapshot.step)
            raise
        if snapshot.step:
            self.history.remember(snapshot.step)

    def _snapshot(self, digest: str, data: bytes, step: Step | None = None) -> Snapshot:
        title = f'Channel "{self.channel}" of {self.url}' if step else f"Manifest {digest}"
        return Snapshot(title, digest, decode(Manifest, data, f"Manifest {digest}"), step)

    def _fetch_pinned(self, digest: str) -> bytes:
        with absent_or_refused("there is no such manifest"):
            stored = self.store().backend.read(layout.blob_key(digest))
        if stored is None:
            raise BadInput(f"{self.url} has no manifest {digest}. For the digests, run:  farm history")
        if not stored.data.startswith(b'{"') and (
            len(stored.data) > MAX_RECORD_BYTES or hash_bytes(stored.data) == digest
        ):
            raise BadInput(f"{digest} names a file, not a manifest. For the digests, run:  farm history")
        if hash_bytes(stored.data) != digest:
            raise IntegrityError(f"Manifest {digest} in {self.url} does not match its hash. Run:  farm fsck")
        return _cache_manifest(stored.data)

    def _no_release(self) -> FarmError:
        gone = "://" not in self.url and not os.path.isdir(os.path.join(self.url, layout.CHANNELS))
        if gone and self.history.steps():
            return StoreUnavailable(f"The store {self.url} is gone, or is not mounted.")
        return NothingFits(
            f'Channel "{self.channel}" has no release. {absent_channel(self.store(), self.channel)}'
        )


@contextmanager
def absent_or_refused(absence: str) -> Iterator[None]:
    """S3 tells a reader who may not list the bucket that an absent key is forbidden."""
    try:
        yield
    except BadInput as error:
        if not re.search(r"AccessDenied|\b403\b", str(error)):
            raise
        raise BadInput(
            f"{error}\nWithout the right s3:ListBucket, this is also the answer if {absence}."
        ) from error


def _address(url: str) -> str:
    """One spelling per store, so that its history is found again."""
    scheme, separator, rest = url.partition("://")
    if not separator:
        return os.path.abspath(os.path.expanduser(url))
    return f"{scheme}://{re.sub('/+', '/', rest).rstrip('/')}"


def _clean_digest(text: str) -> str:
    if (digest := as_digest(text)) is None:
        raise BadInput(f'--manifest "{text}" is not a digest. Give all 64 digits, from:  farm history')
    return digest


def _manifest_path(digest: str) -> Path:
    return cache_root() / MANIFESTS / digest


def _cached_manifest(digest: str) -> bytes | None:
    path = _manifest_path(digest)
    with suppress(OSError):
        if hash_bytes(data := path.read_bytes()) == digest:
            with suppress(OSError):
                os.utime(path)
            return data
    return None


def _cache_manifest(manifest: bytes) -> bytes:
    with suppress(OSError):
        write_atomic(_manifest_path(hash_bytes(manifest)), manifest)
    return manifest
