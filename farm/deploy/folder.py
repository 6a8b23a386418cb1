"""A folder as a destination: real files for each model, verified, synced and replaced whole."""

import ctypes
import hashlib
import json
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from farm.deploy.cache import CacheChanged, NoRoom, has_room, locked
from farm.deploy.choose import kernel_cache
from farm.deploy.destination import Destination
from farm.deploy.fetcher import Fetcher
from farm.deploy.layout import OWN_PREFIX, Copy, Layout
from farm.deploy.names import ENTRY, on_disk
from farm.deploy.record import Change, ChosenModel, DestinationRecord, Origin, RecordFile
from farm.deploy.results import PulledModel
from farm.errors import BadInput, FarmError
from farm.records import Entry
from farm.util.deadline import stopping
from farm.util.files import TEMPORARY_PREFIX, replacing, sync_folder
from farm.util.hashing import CHUNK, hash_file, remembered_hash

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _FolderRecord(RecordFile):
    """It stays in memory until there is a model in the folder, so that a failed pull leaves nothing."""

    _unwritten: DestinationRecord | None = None

    def read(self) -> DestinationRecord:
        record = super().read()
        return record if record.placed else self._unwritten or record

    def update(self, change: Change) -> None:
        if (changed := change(self.read())).placed:
            super().update(change)
        else:
            self._unwritten = changed


class Folder(Destination):
    """The destination of `--out` and `--triton`. What is in it needs nothing from the cache."""

    kind = "folder"
    record: RecordFile

    def __init__(self, layout: Layout) -> None:
        self._layout, self._root, self._new = layout, layout.root, layout.staging / "new"
        self.label, self.format = str(self._root), layout.format
        self.record = _FolderRecord(self._root / f"{OWN_PREFIX}pull.json", self._described)

    def finish_swap(self, stop: threading.Event | None) -> None:
        """The record is written before the swap, so it tells which staged folders had passed."""
        if not (self._layout.staging.exists() or self._staged_files()):
            return
        with self.reserved("", stop):
            for name, model in self._folders(self.record.read().placed).items():
                if not self._whole(model, self._root, True) and self._is_staged(model):
                    self._exchange(name)
            sync_folder(self._root)

    def find(self, model: ChosenModel, fetcher: Fetcher) -> PulledModel | None:
        return self._whole(model, self._root, fetcher.recheck)

    def approve(self, models: Sequence[ChosenModel], replaced: Sequence[ChosenModel]) -> None:
        """Refuse to replace anything that an earlier pull did not write."""
        if self._root.exists() and not self._root.is_dir():
            raise BadInput(f"{self._root} is a file. Give a folder to pull into.")
        new, old = self._folders(models), self._folders(replaced)
        for name in new | old:
            folder, known = self._root / on_disk(name), (new.get(name), old.get(name))
            if name.startswith(OWN_PREFIX):
                raise BadInput(f'A pull keeps names like "{name}" for its own files. Rename the model.')
            if folder.is_symlink() or folder.is_file():
                raise BadInput(
                    f"{folder} is a file or a link, where a pull would put a folder. Move it away."
                )
            # Another pull may replace the folder while it is listed, so a foreign file must be seen twice.
            if self._foreign(folder, *known) and (found := self._foreign(folder, *known)):
                raise BadInput(
                    f"{folder} holds {min(found).relative_to(folder).as_posix()}, which is no part of this "
                    "kind of pull, and a pull replaces the whole folder.\n"
                    "Move that away, or pull into another folder."
                )

    @contextmanager
    def reserved(self, scope: str, stop: threading.Event | None) -> Iterator[None]:
        # A folder that is up to date may be read-only.
        with locked(self._root / f"{OWN_PREFIX}swap.lock", stopping(stop), optional=True):
            try:
                yield
            except OSError as error:
                raise FarmError(f"{self._root} cannot be written: {error.strerror or error}.") from error
            finally:
                self._clear_staging()

    def stage(self, models: Sequence[PulledModel], waiting: Callable[[], None]) -> list[PulledModel]:
        contents: dict[Path, Copy | bytes] = {}
        with _reading_cache():
            for model in models:
                target = self._layout.locate(model.chosen, self._new, new=True)
                contents |= self._layout.side_files(model, target) | self._layout.engines(model, target)
                contents |= self._layout.notes(model, self._new)
            contents = {self._staged_at(path): content for path, content in contents.items()}
            # A health check may have left files, or changed some.
            for path in self._staged_files():
                if path not in contents or not _holds(path, contents[path], True):
                    path.unlink()
            lacking = {path: content for path, content in contents.items() if not path.exists()}
            size = sum(each.source.stat().st_size for each in lacking.values() if isinstance(each, Copy))
        if lacking:
            self._root.mkdir(parents=True, exist_ok=True)
        if size and not has_room(self._root, size):
            raise NoRoom(
                self._root, size, "The new files are copied beside the old ones. Free some room there."
            )
        for path, content in lacking.items():
            _write(path, content, waiting)
        for folder, _, _ in os.walk(self._layout.staging):
            sync_folder(Path(folder))
        return [self._layout.locate(model.chosen, self._new) for model in models]

    def swap(self, staged: Sequence[PulledModel], replaced: Sequence[ChosenModel]) -> list[PulledModel]:
        with ExitStack() as undo:
            for name in self._folders([*(model.chosen for model in staged), *replaced]):
                self._exchange(name)
                undo.callback(self._exchange, name)
            undo.pop_all()
        sync_folder(self._root)
        return [self._layout.locate(model.chosen, self._root) for model in staged]

    def refresh(self, model: PulledModel, fetcher: Fetcher) -> PulledModel:
        parts = []
        try:
            for part in model.parts:
                kernels = kernel_cache(part.engine, fetcher.query.device)
                if part.kernel_cache and not kernels:
                    part.kernel_cache.unlink()
                held = kernels and part.kernel_cache and remembered_hash(part.kernel_cache) == kernels.sha256
                parts.append(part if held else fetcher.kernels_for(part))
            for path, note in self._layout.notes(replace(model, parts=tuple(parts)), self._root).items():
                kept = path.name == ENTRY and not self._layout.updates_entry and read_entry(path)
                if not kept and not _holds(path, note, False):
                    _write(path, note, stopping(None))
        except OSError as error:
            fetcher.warn(f"{model.folder} has the right engine, but cannot be written: {error.strerror}.")
        return self._layout.locate(model.chosen, self._root)

    def _staged_at(self, path: Path) -> Path:
        """Where a file of the staging folder lies until the swap."""
        return path

    def _staged_files(self) -> set[Path]:
        return listing(self._new)

    def _is_staged(self, model: ChosenModel) -> bool:
        return self._whole(model, self._new, True) is not None

    def _clear_staging(self) -> None:
        for staging in (self._layout.staging, *self._root.glob(f"{OWN_PREFIX}staging-*")):
            shutil.rmtree(staging, ignore_errors=True)

    def _folders(self, models: Sequence[ChosenModel]) -> dict[str, ChosenModel]:
        return {each.name: each for model in models for each in self._layout.folders(model)}

    def _whole(self, model: ChosenModel, base: Path, recheck: bool) -> PulledModel | None:
        found = self._layout.locate(model, base)
        # A header is made from the side files, so those come first.
        for copies in (self._layout.side_files, self._layout.engines):
            if not all(_holds(path, copy, recheck) for path, copy in copies(found, found).items()):
                return None
        return found

    def _foreign(self, folder: Path, model: ChosenModel | None, replaced: ChosenModel | None) -> set[Path]:
        listed, earlier = listing(folder), [*filter(None, [replaced]), *self._described_in(folder)]
        # An `entry.json` marks the folder as ours even if it is cut short.
        if earlier or any(path.name == ENTRY for path in listed):
            listed -= {path for each in (model, *earlier) if each for path in self._layout.paths(each)}
        listed -= self._layout.user_files(folder)
        return {path for path in listed if not path.name.startswith(TEMPORARY_PREFIX)}

    def _described(self) -> DestinationRecord:
        """The record as far as `entry.json` tells it, for a folder that has lost its own or never had one."""
        placed = [model for folder in sorted(self._root.glob("*")) for model in self._described_in(folder)]
        origin = max((model.origin for model in placed), key=lambda o: o.sequence or 0, default=Origin())
        signed = (origin.sequence or 0) if origin.trust else 0
        return DestinationRecord(
            store=origin.store, channel=origin.channel, trust=origin.trust, signed=signed, placed=placed
        )

    def _described_in(self, folder: Path) -> Iterator[ChosenModel]:
        if (found := read_entry(folder / ENTRY)) and on_disk(found[0].model) == folder.name:
            yield ChosenModel(name=found[0].model, entries=[found[0]], origin=found[1])
            return
        parts = {each[0].model: each for each in map(read_entry, folder.glob(f"*/{ENTRY}")) if each}
        for entry, origin in list(parts.values())[:1]:
            if entry.whole and on_disk(entry.whole.name) == folder.name and {*entry.whole.models} <= {*parts}:
                entries = [parts[name][0] for name in entry.whole.models]
                yield ChosenModel(name=entry.whole.name, entries=entries, origin=origin)

    def _exchange(self, name: str) -> None:
        """One atomic exchange where the system has it. Elsewhere the folder is absent for a moment."""
        staged, folder, aside = (
            self._new / on_disk(name),
            self._root / on_disk(name),
            self._new.with_name("old"),
        )
        if _atomic_exchange(staged, folder):
            return
        with ExitStack() as undo:
            for source, target in ((folder, aside), (staged, folder), (aside, staged)):
                if source.exists():
                    source.rename(target)
                    undo.callback(target.rename, source)
            undo.pop_all()


def _atomic_exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)


def read_entry(path: Path) -> tuple[Entry, Origin] | None:
    with suppress(OSError, ValueError, TypeError):
        fields = dict(json.loads(path.read_bytes()))
        origin = Origin(**{name: fields.pop(name) for name in Origin.model_fields if name in fields})
        return Entry.model_validate(fields), origin
    return None


def listing(folder: Path) -> set[Path]:
    """Everything below a folder but real folders."""
    return {
        path
        for parent, folders, files in os.walk(folder)
        for path in (Path(parent, name) for name in (*folders, *files))
        if path.is_symlink() or not path.is_dir()
    }


def _holds(path: Path, content: Copy | bytes, recheck: bool) -> bool:
    with suppress(OSError):
        if path.is_symlink():
            return False
        if isinstance(content, bytes):
            return path.read_bytes() == content
        with path.open("rb") as file:
            header = file.read(len(content.header))
        hashed = hash_file if recheck else remembered_hash
        return header == content.header and hashed(path, len(header)) == content.sha256
    return False


@contextmanager
def _reading_cache() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise CacheChanged from error


def _write(path: Path, content: Copy | bytes, waiting: Callable[[], None]) -> None:
    """Write a file through to the disk. A copy gets its name only if the bytes read had the right hash."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(content.header if isinstance(content, Copy) else content)
        if isinstance(content, Copy):
            seen = hashlib.sha256()
            with _reading_cache(), content.source.open("rb") as source:
                while chunk := source.read(CHUNK):
                    waiting()
                    seen.update(chunk)
                    file.write(chunk)
            if seen.hexdigest() != content.sha256:
                with suppress(OSError):  # a disk can rot with no change of the file's times
                    content.source.unlink()
                raise CacheChanged
        file.flush()
        os.fsync(file.fileno())
