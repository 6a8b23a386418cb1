"""Copying a channel to another store, byte for byte, so that its signatures still hold."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from farm.errors import BadInput, FarmError, IntegrityError, StoreUnavailable
from farm.records import Entry, Manifest, Step, Value, decode
from farm.store import layout
from farm.store.backends.folder import FolderBackend
from farm.store.channels import Head, read_step, require_trusted, steps_from
from farm.store.delta import Delta, Transfer
from farm.store.leases import writing
from farm.store.reachability import digest_of, named_blobs, needed_blobs
from farm.store.references import no_such_channel
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.files import cache_root
from farm.util.hashing import hash_file
from farm.util.progress import Event, Progress

_History = list[tuple[Step, str]]
_ATTEMPTS = 10


class MirrorResult(Value):
    """Where a mirrored channel stands, and what was copied. `steps` counts the new ones.

    Of `copied_bytes`, `reused_bytes` came from engines that the destination had. `downloaded_bytes` is
    what was read from the source for those files, with their chunk indexes.
    """

    channel: str
    manifest: str
    sequence: int
    steps: int
    copied_blobs: int
    copied_bytes: int
    downloaded_bytes: int = 0
    reused_bytes: int = 0


def mirror_channel(
    source: Store, destination: Store, channel: str, keys: Keys, keep: int | None, progress: Progress
) -> MirrorResult:
    """Files first, then manifests, then steps, then the channel: a second run resumes a killed one."""
    key = layout.channel_key(channel)
    if (head := read_step(source, channel)) is None:
        raise no_such_channel(source, channel)
    require_trusted(head.step, channel, keys)
    with writing(destination, progress) as lease:
        there = read_step(destination, channel)
        new = (
            _steps_ahead(source, destination, channel, head, there)
            if there
            else list(islice(steps_from(source, head), keep))
        )
        copier, whole = _Copier(source, destination, progress), list[str]()
        if there and new:
            with suppress(IntegrityError):
                copier.seeds += destination.get_manifest(there.step.manifest).engines
        copier.copy(head.step.manifest)
        if head.step.rollout:
            copier.copy(head.step.rollout.manifest)
        for step, digest in islice(new, 1, keep):
            if not copier.copy_if_whole(step.manifest):
                progress(
                    Event("note", f"Step {step.sequence} is no longer whole, so the copy's history ends.")
                )
                break
            whole.append(digest)
        for digest in reversed(whole):
            destination.put_bytes(source.get_bytes(digest))
        destination.put_bytes(head.data)
        for _ in range(_ATTEMPTS):
            lease.require_held()
            if there and there.digest == head.digest:
                break
            if destination.swap(key, head.data, there.tag if there else None):
                break
            if there := read_step(destination, channel):
                _steps_ahead(source, destination, channel, head, there)
        else:
            raise StoreUnavailable(f'Other writers kept moving "{channel}" in {destination.url}. Try again.')
    return MirrorResult(
        channel=channel,
        manifest=head.step.manifest,
        sequence=head.step.sequence,
        steps=len(whole) + bool(new),
        copied_blobs=copier.blobs,
        copied_bytes=copier.bytes,
        downloaded_bytes=copier.transfer.downloaded,
        reused_bytes=copier.transfer.reused,
    )


def _steps_ahead(source: Store, destination: Store, channel: str, head: Head, there: Head) -> _History:
    """The source's steps since `there`, newest first. Refuses any move but a forward one."""
    where = f'Channel "{channel}" in {destination.url}'
    if there.step.sequence > head.step.sequence:
        raise BadInput(
            f"{where} is at step {there.step.sequence}, ahead of step {head.step.sequence} in {source.url}. "
            "A mirror never moves backwards.\nCheck the order:  farm mirror SOURCE DESTINATION"
        )
    if there.step.signatures and not head.step.signatures:
        raise BadInput(f"{where} is signed, and the one in {source.url} is not. Mirror a signed channel.")
    ahead: _History = []
    for step, digest in steps_from(source, head):
        if there.digest == digest:
            break
        parted = step.sequence == there.step.sequence + 1 and step.parent != there.digest
        if parted or step.sequence <= there.step.sequence:
            raise BadInput(
                f"{where} has a step {there.step.sequence} that {source.url} never had.\n"
                f"Mirror into another store, or give that step up by deleting {layout.channel_key(channel)}."
            )
        ahead.append((step, digest))
    return ahead


class _Copier:
    """Copies manifests with their files, checking each on the way and skipping those that are there.

    Private blobs stay behind. `seeds` are engines in the destination, from which new ones take chunks.
    """

    def __init__(self, source: Store, destination: Store, progress: Progress) -> None:
        self._source, self._destination, self._progress = source, destination, progress
        self._done: set[str] = set()
        self.blobs = self.bytes = 0
        self.transfer, self.seeds = Transfer(), list[Entry]()

    def copy_if_whole(self, digest: str) -> bool:
        if digest in self._done:
            return True
        if self._source.find_bytes(digest) is None:
            return False
        if any(self._size(blob) is None for blob in self._lacking(self._source.get_manifest(digest))):
            return False
        self.copy(digest)
        return True

    def copy(self, digest: str) -> None:
        data = self._source.get_bytes(digest)
        manifest = decode(Manifest, data, f"Manifest {digest}")
        needed = {blob.sha256: blob.size for _, blob in needed_blobs(manifest)}
        sizes = {blob: needed[blob] for blob in self._lacking(manifest)}
        named = {digest_of(key) for key, _ in named_blobs(manifest) if not layout.is_private(key)}
        for blob in named - needed.keys() - self._done:
            size = self._size(blob)
            if size is not None and self._destination.backend.stat(layout.blob_key(blob)) is None:
                sizes[blob] = size
        name, total, before = f"the files of manifest {digest[:12]}", sum(sizes.values()), self.bytes
        engines = {entry.sha256: entry for entry in manifest.engines}
        self.seeds += [entry for entry in engines.values() if entry.sha256 not in sizes]
        with ThreadPoolExecutor(4) as pool:
            transfers = pool.map(self._copy_file, sizes, map(engines.get, sizes))
            for size, transfer in zip(sizes.values(), transfers, strict=True):
                self.blobs, self.bytes = self.blobs + 1, self.bytes + size
                self.transfer += transfer
                self._progress(Event("upload", name, self.bytes - before, total))
        self.seeds += [entry for entry in engines.values() if entry.sha256 in sizes]
        if sizes:
            self._progress(Event("upload", name, finished=True))
        self._destination.put_bytes(data)
        self._done.update(named, [digest])

    def _lacking(self, manifest: Manifest) -> set[str]:
        return self._destination.missing(
            blob for _, blob in needed_blobs(manifest) if blob.sha256 not in self._done
        )

    def _size(self, digest: str) -> int | None:
        info = self._source.backend.stat(layout.blob_key(digest))
        return info.size if info else None

    def _copy_file(self, digest: str, entry: Entry | None) -> Transfer:
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="mirror-", dir=cache_root()) as folder:
            path = Path(folder, "blob")
            transfer = self._from_seed(entry, path) if entry else Transfer()
            try:
                if not transfer.reused:
                    self._source.get_file(digest, path)
                    transfer += Transfer(path.stat().st_size)
            except IntegrityError as error:
                raise IntegrityError(
                    f"{error}\nThe channel in {self._destination.url} did not move."
                ) from error
            self._destination.backend.upload(layout.blob_key(digest), path)
            return transfer

    def _from_seed(self, entry: Entry, path: Path) -> Transfer:
        """Try to put an engine together from the one most like it. With no bytes reused, that failed."""
        alike = [s for s in self.seeds if (s.model, s.precision) == (entry.model, entry.precision)]
        if not alike or not entry.chunks:
            return Transfer()
        seed = max(reversed(alike), key=lambda each: (each.target == entry.target, each.slot == entry.slot))
        delta, backend = Delta(self._source, entry, path), self._destination.backend
        with suppress(FarmError, FileNotFoundError):
            if isinstance(backend, FolderBackend):
                local = backend.root / layout.blob_key(seed.sha256)
            else:
                self._destination.get_file(seed.sha256, local := path.with_name("seed"))
            if delta.apply(entry.chunks, [local]) and hash_file(path) == entry.sha256:
                return Transfer(delta.downloaded, delta.reused)
        return Transfer(delta.downloaded)
