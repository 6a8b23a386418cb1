"""The one record of a destination: what it follows, what is in place, and what it has refused.

A folder holds its own record, and a running program has its own in memory. The cache has one for each
channel. That is the record of pulls into the cache, and also has a copy of what the other destinations
took, since those may be new at each start.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from farm.deploy.cache import locked
from farm.records import Entry, SideFile, Step, Value
from farm.util.files import cache_root, sync_file, sync_folder
from farm.util.hashing import canonical, hash_bytes, hash_value

CHANNELS = "channels"
_RECORD = ".record.json"
_KEPT_REFUSALS = 100
_PAUSE_GROWTH, _LONGEST_PAUSE = 4, 86400


class Origin(Value):
    """The release that a model came from, and the public keys under which its step was accepted.

    A pinned manifest has no channel and no step. `format` is the one in which the model was pulled.
    """

    store: str = ""
    channel: str | None = None
    sequence: int | None = None
    manifest: str = ""
    trust: tuple[str, ...] = ()
    format: str = "plain"

    @property
    def title(self) -> str:
        if self.sequence:
            return f"step {self.sequence}"
        return f"manifest {self.manifest[:12]}" if self.manifest else "the release in place"


class ChosenModel(Value):
    """A model's engines for one device: one engine, or one for each part.

    The other fields are set once it is in place. `scope` is the kind of pull that took it, and `before`
    has the hashes of what it replaced. It is `unannounced` until `--on-change` has succeeded.
    """

    name: str
    entries: tuple[Entry, ...]
    origin: Origin = Origin()
    scope: str = ""
    before: tuple[str, ...] = ()
    unannounced: bool = False
    withdrawn: bool = False

    @property
    def has_parts(self) -> bool:
        """A part that was pulled by its own name counts as a model of one graph."""
        return self.entries[0].model != self.name

    @property
    def files(self) -> tuple[SideFile, ...]:
        """The model's side files, without those that only a part has."""
        first = self.entries[0]
        return first.whole.files if first.whole and self.has_parts else first.files

    @property
    def content(self) -> str:
        """A hash of the engines and side files. A new check or label leaves it as it is."""

        def listed(files: Iterable[SideFile]) -> list[tuple[str, str]]:
            return sorted((file.name, file.sha256) for file in files)

        return hash_value([listed(self.files), [(e.model, e.sha256, listed(e.files)) for e in self.entries]])

    @property
    def digests(self) -> tuple[str, ...]:
        """What the cache needs in order to serve it."""
        return (self.origin.manifest, *(blob.sha256 for entry in self.entries for blob in entry.blobs()))


def named(models: Iterable[ChosenModel], patterns: Iterable[str]) -> list[ChosenModel]:
    """The models that the patterns stand for, in their order. A part counts only where its model does not."""
    models, found = list(models), dict[str, ChosenModel]()
    for pattern in patterns:
        matched = [
            each for each in models if pattern in (each.name, "all") or fnmatchcase(each.name, pattern)
        ]
        parts = {entry.model for each in matched if each.has_parts for entry in each.entries}
        found |= {each.name: each for each in matched if each.name not in parts}
    return list(found.values())


class RefusedFiles(Value):
    """Why some files were refused, how often, and when last. `engine` is set if that one did not load."""

    reason: str
    engine: str | None = None
    tries: int
    time: float

    def is_due(self, first_pause: float, *, urgent: bool) -> bool:
        """Whether to try again. If it is `urgent`, the pause grows only once. A clock may be set back."""
        pause = min(first_pause * _PAUSE_GROWTH ** min(self.tries - 1, 1 if urgent else 32), _LONGEST_PAUSE)
        return not 0 <= time.time() - self.time < pause


class DestinationRecord(Value):
    """What a destination remembers from one pull to the next.

    `newest` is the newest step seen, and `signed` the highest number of one that a trusted key signed.
    `refused` goes by a hash of the files and the check. `wanted` has what pulls are still fetching.
    """

    store: str = ""
    channel: str | None = None
    trust: tuple[str, ...] = ()
    newest: Step | None = None
    signed: int = 0
    placed: tuple[ChosenModel, ...] = ()
    refused: dict[str, RefusedFiles] = {}
    wanted: dict[str, tuple[str, ...]] = {}

    def changed(self, **fields: object) -> "DestinationRecord":
        return self.model_copy(update=fields)

    def after_seeing(self, store: str, channel: str, step: Step, signed: bool) -> "DestinationRecord":
        same = (self.store, self.channel) == (store, channel)
        newest = self.newest if same and self.newest and is_older(step, self.newest) else step
        floor = max(self.signed if same else 0, step.sequence if signed else 0)
        return self.changed(store=store, channel=channel, newest=newest, signed=floor)

    def after_placing(self, models: Sequence[ChosenModel], scope: str) -> "DestinationRecord":
        placed = {(model.scope, model.name): model for model in self.placed}
        for model in models:
            old = placed.get((scope, model.name), model)
            before = old.before if old.content == model.content else old.digests
            placed[scope, model.name] = model.model_copy(update={"scope": scope, "before": before})
        return self.changed(placed=tuple(placed.values()))

    def after_refusing(self, key: str, refusal: RefusedFiles | None) -> "DestinationRecord":
        refused = [pair for pair in self.refused.items() if pair[0] != key]
        refused += [(key, refusal)] if refusal else []
        return self.changed(refused=dict(sorted(refused, key=lambda pair: pair[1].time)[-_KEPT_REFUSALS:]))


def is_older(step: Step, than: Step) -> bool:
    """A lower number with a later time is no old copy, but a store that was made anew."""
    if than.parent == hash_bytes(step.encode()):  # whatever the clocks of the writers said
        return True
    return step.sequence <= than.sequence and (step.time, step.sequence) < (than.time, than.sequence)


Change = Callable[[DestinationRecord], DestinationRecord]


class RecordKeeper:
    """Keeps a record in memory."""

    def __init__(self) -> None:
        self._record = DestinationRecord()

    def read(self) -> DestinationRecord:
        return self._record

    def update(self, change: Change) -> None:
        self._record = change(self._record)


class RecordFile(RecordKeeper):
    """Keeps a record in a file that processes share. `otherwise` stands in for one that cannot be read."""

    def __init__(self, path: Path, otherwise: Callable[[], DestinationRecord] = DestinationRecord) -> None:
        super().__init__()
        self.path, self._otherwise, self._data = path, otherwise, b""

    def read(self) -> DestinationRecord:
        with suppress(OSError, ValueError):
            if (data := self.path.read_bytes()) != self._data or not data:
                self._record, self._data = DestinationRecord.model_validate_json(data), data
            return self._record
        return self._otherwise()

    def update(self, change: Change) -> None:
        was = self.read()
        if change(was).to_json() == was.to_json():  # most pulls change nothing, and need no lock
            return
        with locked(self.path.with_suffix(".lock")):
            draft = self.path.with_suffix(".new")  # a fixed name, so that killed pulls leave no pile
            draft.write_bytes(canonical(change(self.read()).to_json()))
            sync_file(draft)
            draft.replace(self.path)
            sync_folder(self.path.parent)


def cache_record(store: str, channel: str | None) -> RecordFile:
    return RecordFile(cache_root() / CHANNELS / f"{hash_value([store, channel])}{_RECORD}")


def cache_records() -> list[DestinationRecord]:
    return [RecordFile(path).read() for path in (cache_root() / CHANNELS).glob(f"*{_RECORD}")]
