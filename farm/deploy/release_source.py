"""Where a pull reads from: a channel or a pinned manifest. The store is opened only when needed."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from farm.deploy.download import BlobMissing
from farm.deploy.explain import NothingFits
from farm.deploy.record import Origin, is_older
from farm.errors import BadInput, IntegrityError, StoreUnavailable
from farm.records import MAX_RECORD_BYTES, Manifest, Rollout, Step, decode
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, ReadOnlyBackend, StoredObject
from farm.store.channels import Head, require_trusted, steps_from
from farm.store.history import earlier_steps
from farm.store.ranges import stream_bytes
from farm.store.references import absent_channel, as_digest
from farm.store.signing import Keys, public_texts
from farm.store.store import Store, StoreLike, open_store, store_url
from farm.util.deadline import Deadline
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import hash_bytes

MANIFESTS = "manifests"
_MOST_STEPS_BACK = 20


class NoRelease(NothingFits):
    """The store has no such channel."""


class BlobRefused(BadInput, BlobMissing):
    """The store gives the channel and forbids one of its files, as S3 does if the file is missing."""


@dataclass(frozen=True)
class Snapshot:
    """A manifest that has passed the checks. A pinned one has no step."""

    title: str
    origin: Origin
    manifest: Manifest
    step: Step | None = None

    @property
    def digest(self) -> str:
        return self.origin.manifest

    @property
    def sequence(self) -> int | None:
        return self.origin.sequence

    @cached_property
    def names(self) -> set[str]:
        """Those of its models, and of their parts."""
        return {name for entry in self.manifest.engines for name in (entry.model, entry.whole_name)}

    @property
    def rollout(self) -> Rollout | None:
        """The rollout that offers this manifest in the place of the stable one."""
        return self.step.rollout if self.step and self.step.manifest != self.digest else None


class _DeadlineBackend(ReadOnlyBackend):
    """A back end whose reads end at a `Deadline`. `kept` has the small blobs that were read before."""

    def __init__(self, inner: Backend, deadline: Deadline, kept: dict[str, StoredObject]) -> None:
        self.inner, self.url, self._deadline, self._kept = inner, inner.url, deadline, kept

    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        stored = self._kept.get(key) or self._deadline.call(lambda: self.inner.read(key, known))
        if stored and key == layout.blob_key(hash_bytes(stored.data)):
            self._kept[key] = stored
        return stored

    def serves_ranges(self, key: str) -> bool:
        return self._deadline.call(lambda: self.inner.serves_ranges(key))

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        return self._deadline.each(lambda: self.inner.stream(key, offset, size))

    def stat(self, key: str) -> ObjectInfo | None:
        return self._deadline.call(lambda: self.inner.stat(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        return self._deadline.each(lambda: self.inner.list(prefix))


class ReleaseSource:
    """A channel or a pinned manifest of one store, and the keys that have to sign it.

    With a `device_id`, it gives the release of a rollout that includes this device.
    """

    def __init__(
        self, store: StoreLike, channel: str, manifest: str | None, keys: Keys, device_id: str | None = None
    ) -> None:
        self._device_id = device_id
        self._store = store if isinstance(store, Store) else None
        self.url, self.keys = address(store), keys
        self.channel, self._key = channel, layout.channel_key(channel)
        self.pinned = None if manifest is None else _clean_digest(manifest)
        self.deadline = Deadline(math.inf, self.url)
        self._last_read: StoredObject | None = None
        # A watch reads the history once for as long as the channel stands still.
        self._history: dict[str, StoredObject] = {}

    def store(self) -> Store:
        if self._store is None:
            # The search for credentials may hang too. The grace is for importing the client on a slow device.
            self._store = self.deadline.call(partial(open_store, self.url), grace=5)
        return Store(_DeadlineBackend(self._store.backend, self.deadline, self._history))

    def step(self) -> Step:
        """The step that the store gives as the channel's newest."""
        with absent_or_refused(f'there is no channel "{self.channel}"'):
            stored = self.store().backend.read(self._key, self._last_read)
        if stored is None:
            absent = absent_channel(self.store(), self.channel)
            raise NoRelease(f'Channel "{self.channel}" has no release. {absent}')
        if not stored.data.strip():
            raise StoreUnavailable(f"{self.url}/{self._key} is empty.")
        try:
            step = decode(Step, stored.data, f"{self.url}/{self._key}")
        except IntegrityError as error:  # as when a CDN has cached half of it
            raise BlobMissing(str(error)) from error
        require_trusted(step, self.channel, self.keys)
        if self._last_read and self._last_read.data != stored.data:
            self._history.clear()
        self._last_read = stored
        return step

    def is_old_copy(self, step: Step, seen: Step) -> bool:
        """A higher number with an earlier time is of a store that was since made anew, or of a slow clock."""
        if step.sequence <= seen.sequence or step.time >= seen.time:
            return is_older(step, seen)
        with suppress(IntegrityError, BadInput):
            history = steps_from(self.store(), Head(step, step.encode(), ""))
            return seen not in (each for each, _ in islice(history, step.sequence - seen.sequence + 1))
        return True

    def snapshot(self, step: Step | None) -> Snapshot:
        """A step's release, or for None the pinned one."""
        if cached := self.cached(step):
            return cached
        data = self._fetch(self._offered(step)) if step else self._fetch_pinned()
        with suppress(OSError):
            write_atomic(_manifest_path(hash_bytes(data)), data, durable=True)
        return self._snapshot(data, step)

    def cached(self, step: Step | None) -> Snapshot | None:
        path = _manifest_path(self._offered(step) if step else self.pinned or "")
        with suppress(OSError):
            if hash_bytes(data := path.read_bytes()) == path.name:
                with suppress(OSError):
                    os.utime(path)
                return self._snapshot(data, step)
        return None

    def stable(self, head: Snapshot) -> Snapshot:
        """The release of the devices that a rollout leaves out."""
        return self.snapshot(_without_rollout(head.step)) if head.step and head.rollout else head

    def _offered(self, step: Step) -> str:
        rollout = step.rollout
        return (
            rollout.manifest
            if rollout and self._device_id and rollout.includes(self._device_id)
            else step.manifest
        )

    def earlier(self, head: Snapshot) -> Iterator[tuple[Snapshot, frozenset[str]]]:
        """The releases before `head`, each with the models for which a rollback has undone it."""
        steps = earlier_steps(self.store(), Head(head.step, head.step.encode(), "")) if head.step else ()
        for step, undone in islice(steps, _MOST_STEPS_BACK):
            require_trusted(step, self.channel, self.keys)
            step = _without_rollout(step)
            yield self.cached(step) or self._snapshot(self.store().get_bytes(step.manifest), step), undone

    def _snapshot(self, data: bytes, step: Step | None) -> Snapshot:
        digest = hash_bytes(data)
        manifest, origin = (
            decode(Manifest, data, f"Manifest {digest}"),
            Origin(store=self.url, manifest=digest),
        )
        if step is None:
            return Snapshot(f"Manifest {digest}", origin, manifest)
        came = {"channel": self.channel, "sequence": step.sequence, "trust": public_texts(self.keys)}
        return Snapshot(
            f'Channel "{self.channel}" of {self.url}', origin.model_copy(update=came), manifest, step
        )

    def _fetch(self, digest: str) -> bytes:
        with absent_or_refused("the manifest is missing", BlobRefused):
            try:
                return stream_bytes(self.store(), digest)
            except IntegrityError as error:
                stored = self.store().backend.read(layout.blob_key(digest))
                raise error if stored and stored.data else BlobMissing(str(error)) from None

    def _fetch_pinned(self) -> bytes:
        digest = self.pinned or ""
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
        return stored.data


def _without_rollout(step: Step) -> Step:
    return step.model_copy(update={"rollout": None}) if step.rollout else step


@contextmanager
def absent_or_refused(absence: str, kind: type[BadInput] = BadInput) -> Iterator[None]:
    """S3 tells a reader who may not list the bucket that an absent key is forbidden."""
    try:
        yield
    except BadInput as error:
        if not re.search(r"AccessDenied|\b403\b", str(error)):
            raise
        raise kind(
            f"{error}\nWithout the right s3:ListBucket, this is also the answer if {absence}."
        ) from error


def address(store: StoreLike) -> str:
    """One spelling per store, so that its record is found again."""
    url = store.url if isinstance(store, Store) else store_url(store)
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
