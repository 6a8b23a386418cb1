"""What each kind of pull on this machine last gave, and which releases failed its health check."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.deploy.cache import CachedFile, lock
from farm.deploy.channel_state import CHANNELS, STEPS_SUFFIX, read_steps
from farm.deploy.names import ENGINE
from farm.deploy.release_source import manifest_path
from farm.deploy.results import HeldBack
from farm.errors import FarmError
from farm.records import Entry, Manifest, Step, Value, decode
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import canonical, hash_value

_SUFFIX = ".served.json"


def content_of(entry: Entry) -> str:
    """What a server would notice: the hashes of the engine and the side files, and nothing else."""
    return hash_value([entry.sha256, sorted((file.name, file.sha256) for file in entry.files)])


class ServedEngine(Value):
    """An engine that a pull gave, and its release. `step` has only the fields that were signed."""

    entry: Entry
    manifest: str
    step: dict[str, Any] | None = None


class PullMemory(Value):
    """A pull's last good engine of each model, and why each bad release is bad, by a hash of its content.

    `held_back` is set while the newest release is a bad one. `unannounced` models still await `on_change`.
    `unplaced` models have a newer release that a pull set out to put into its folder, and did not.
    """

    good: dict[str, ServedEngine] = {}
    bad: dict[str, str] = {}
    held_back: HeldBack | None = None
    unannounced: tuple[str, ...] = ()
    unplaced: tuple[str, ...] = ()


class LastGood:
    """The file that holds the `PullMemory` of one kind of pull, which `scope` tells from the others."""

    def __init__(self, scope: object) -> None:
        self._path = cache_root() / CHANNELS / f"{hash_value(scope)}{_SUFFIX}"

    def read(self) -> PullMemory:
        return _read(self._path)

    def update(self, change: Callable[[PullMemory], dict[str, object]]) -> None:
        """`change` gives the fields to replace. A cache that cannot be written remembers nothing."""

        def changed() -> PullMemory | None:
            before = self.read()
            after = before.model_copy(update=change(before))
            return after if after.to_json() != before.to_json() else None

        if changed():  # most pulls change nothing, and need no lock
            with suppress(OSError), lock(self._path.name):
                if after := changed():
                    write_atomic(self._path, canonical(after.to_json()), durable=True)


def last_good_digests() -> Iterable[str]:
    """The hashes of all that a start in an outage needs."""
    folder = cache_root() / CHANNELS
    recorded = [served for path in folder.glob(f"*{_SUFFIX}") for served in _read(path).good.values()]
    inferred = [
        each for path in folder.glob(f"*{STEPS_SUFFIX}") for each in _inferred(read_steps(path), recorded)
    ]
    for served in (*recorded, *inferred):
        yield served.manifest
        yield from (blob.sha256 for blob in served.entry.blobs())


def _inferred(steps: Sequence[Step], recorded: Sequence[ServedEngine]) -> Iterator[ServedEngine]:
    """What an outage would serve of a channel's models that have no record, as after trt-farm 0.1.

    A step counts unless a newer one has all of its cached models in the cache too.
    """
    documents = [step.model_dump(mode="json", exclude_unset=True) for step in steps]
    known = {served.entry.model for served in recorded if served.step in documents}
    newer: list[set[str]] = []
    for step in steps:
        entries: Sequence[Entry] = ()
        with suppress(OSError, FarmError):
            entries = decode(Manifest, manifest_path(step.manifest).read_bytes(), step.manifest).engines
        cached = [entry for entry in entries if entry.model not in known and _is_cached(entry)]
        models = {entry.model for entry in cached}
        if not any(models <= others for others in newer):
            newer.append(models)
            yield from (ServedEngine(entry=entry, manifest=step.manifest) for entry in cached)


def _is_cached(entry: Entry) -> bool:
    files = (CachedFile(entry, ENGINE), *(CachedFile(file, file.name) for file in entry.files))
    return all(os.path.exists(file.path) for file in files)


def _read(path: Path) -> PullMemory:
    with suppress(OSError, ValueError):
        return PullMemory.model_validate_json(path.read_bytes())
    return PullMemory()
