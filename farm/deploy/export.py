"""A folder of real files for each model, replaced as a whole."""

import ctypes
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from farm.deploy.cache import NoRoom, has_room, lock
from farm.deploy.names import ENGINE, ENTRY, KERNEL_CACHE
from farm.deploy.results import PulledEngine, PullResult
from farm.errors import BadInput
from farm.records import Entry
from farm.util.files import write_atomic
from farm.util.hashing import hash_bytes, hash_file, remembered_hash

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_STAGING, _LOCK = ".farm-staging-", "lock"


class _Copy(NamedTuple):
    """A file to take from the cache."""

    source: Path
    sha256: str


_Contents = dict[str, _Copy | bytes]
# Called with the staged release, the models that change and the staging folder. Raising stops the swap.
BeforeSwap = Callable[[PullResult, Sequence[str], Path], None]


@dataclass(frozen=True)
class _ExportPlan:
    """What to write for one model: its `whole` folder, or only small files beside an engine that stays."""

    pulled: PulledEngine
    engine: str
    contents: _Contents
    whole: bool
    changed: bool

    @property
    def model(self) -> str:
        return self.pulled.engine.model

    def below(self, root: Path) -> PulledEngine:
        folder = root / self.model
        return replace(
            self.pulled,
            path=folder / self.engine,
            files={name: folder / name for name in self.pulled.files},
            kernel_cache=folder / KERNEL_CACHE if self.pulled.kernel_cache else None,
        )

    def carry_out(self, staged: Path, folder: Path, old: Path) -> None:
        if self.whole:
            for stray in _listing(staged) - self.contents.keys():  # a health check may have left some
                (staged / stray).unlink()
            _put_in_place(staged, folder, old / self.model)
            return
        for name in self.contents:
            os.replace(staged / name, folder / name)
        if not self.pulled.kernel_cache:
            (folder / KERNEL_CACHE).unlink(missing_ok=True)


@dataclass(frozen=True)
class Export:
    """The layout of `--out`: `root/<model>/` holds the engine, `entry.json` and the side files."""

    root: Path
    other_names: ClassVar[tuple[str, ...]] = (ENTRY, KERNEL_CACHE)

    def documents(self, entry: Entry) -> dict[str, bytes]:
        """The files that are made here and not pulled."""
        return {ENTRY: json.dumps(entry.to_json(), indent=2).encode() + b"\n"}

    def approve(self, entry: Entry) -> None:
        """Refuse to replace anything that an earlier pull did not write."""
        folder = self.root / entry.model
        if self.root.exists() and not self.root.is_dir():
            raise BadInput(f"{self.root} is a file. Give a folder to pull into.")
        if not os.path.lexists(folder):
            return
        if folder.is_symlink() or not folder.is_dir():
            raise BadInput(f"{folder} is a file or a link, where a pull would put a folder. Move it away.")
        # Another pull may replace the folder while it is listed, so a foreign file must be seen twice.
        if self._foreign(folder) and (foreign := self._foreign(folder)):
            raise BadInput(
                f"{folder} holds {min(foreign)}, which is no part of this kind of pull, and a pull replaces "
                "the whole folder.\nMove that away, or pull into another folder."
            )

    @property
    def updates_entry(self) -> bool:
        """Whether `entry.json` is kept up to date beside an engine that stays."""
        return True

    def engine_in(self, folder: Path) -> str:
        """Where in a model's folder its engine lies."""
        return ENGINE

    def engine_for(self, folder: Path, *, new: bool) -> str:
        """Where in a model's folder this pull puts its engine, which may be a `new` one."""
        return ENGINE

    def find(self, entry: Entry) -> PulledEngine | None:
        """The entry's engine and side files, if they are in place."""
        folder = self.root / entry.model
        engine, files = self.engine_in(folder), {file.name: folder / file.name for file in entry.files}
        kernels = folder / KERNEL_CACHE if (folder / KERNEL_CACHE).exists() else None
        found = PulledEngine(folder / engine, entry, 0, files, kernels)
        return found if _holds(folder, _copies(found, engine), False) else None

    def write(self, result: PullResult, recheck: bool, before_swap: BeforeSwap) -> PullResult:
        """Copy every model first and then put them in place, so that a full disk changes none."""
        self.root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with suppress(OSError):  # a cache may be read-only
                stack.enter_context(lock(hash_bytes(os.fsencode(self.root.resolve()))))
            _sweep_staging(self.root)
            plans = [self._plan(pulled, recheck) for pulled in result.pulled]
            # A folder that is up to date may be read-only.
            writes = any(plan.contents for plan in plans)
            staging = stack.enter_context(staging_folder(self.root)) if writes else self.root
            new = staging / "new"
            self._stage(plans, new)
            trial = tuple(plan.below(new if plan.whole else self.root) for plan in plans)
            before_swap(replace(result, pulled=trial), [plan.model for plan in plans if plan.changed], new)
            for plan in plans:
                plan.carry_out(new / plan.model, self.root / plan.model, staging / "old")
        return replace(result, pulled=tuple(plan.below(self.root) for plan in plans))

    def _plan(self, pulled: PulledEngine, recheck: bool) -> _ExportPlan:
        self.approve(pulled.engine)
        folder = self.root / pulled.engine.model
        present, notes = self.engine_in(folder), _Contents(self.documents(pulled.engine))
        if pulled.kernel_cache and pulled.kernels:
            notes[KERNEL_CACHE] = _Copy(pulled.kernel_cache, pulled.kernels.sha256)
        copies = _copies(pulled, present)
        changed = _listing(folder) - {*self.other_names} != copies.keys() or not _holds(
            folder, copies, recheck
        )
        engine = self.engine_for(folder, new=changed)
        contents = _copies(pulled, engine) | notes
        if changed or _listing(folder) - {KERNEL_CACHE} != contents.keys() - {KERNEL_CACHE}:
            return _ExportPlan(pulled, engine, contents, whole=True, changed=changed)
        kept = () if self.updates_entry else (ENTRY,)
        outdated = {
            n: note for n, note in notes.items() if n not in kept and not _holds(folder, {n: note}, recheck)
        }
        return _ExportPlan(pulled, engine, outdated, whole=False, changed=False)

    def _stage(self, plans: Sequence[_ExportPlan], new: Path) -> None:
        files = [
            (new / plan.model / name, content) for plan in plans for name, content in plan.contents.items()
        ]
        size = sum(content.source.stat().st_size for _, content in files if isinstance(content, _Copy))
        if size and not has_room(self.root, size):
            raise NoRoom(
                self.root, size, "The new files are copied beside the old ones. Free some room there."
            )
        for path, content in files:
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                # If a power cut emptied entry.json, later pulls would refuse the folder as foreign.
                write_atomic(path, content, durable=True)
            else:
                shutil.copyfile(content.source, path)

    def _foreign(self, folder: Path) -> set[str]:
        try:
            earlier = Entry.model_validate_json((folder / ENTRY).read_bytes())
        except (OSError, ValueError):
            return _listing(folder)
        return _listing(folder) - {
            self.engine_in(folder),
            *self.other_names,
            *(f.name for f in earlier.files),
        }


@contextmanager
def staging_folder(root: Path) -> Iterator[Path]:
    """A folder in which to prepare new files beside the old. It is locked for as long as its pull lives."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        while True:  # a sweep by a pull with another cache may take a folder before it is locked
            folder = root / f"{_STAGING}{uuid.uuid4().hex}"
            folder.mkdir()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
            except (Timeout, FileNotFoundError):
                continue
            except (OSError, NotImplementedError):  # a file system with no locks, on which nothing is swept
                break
            if (folder / _LOCK).exists():
                break
        yield folder


def _sweep_staging(root: Path) -> None:
    """Remove what killed pulls left."""
    from filelock import FileLock

    for folder in root.glob(f"{_STAGING}*"):
        with suppress(OSError, NotImplementedError):  # a Timeout is an OSError
            with FileLock(folder / _LOCK, timeout=0):
                shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(folder)  # Windows keeps the lock's file until it is released


def _listing(folder: Path) -> set[str]:
    """Everything below a folder but real folders."""
    return {
        path.relative_to(folder).as_posix()
        for parent, folders, files in os.walk(folder)
        for path in (Path(parent, name) for name in (*folders, *files))
        if path.is_symlink() or not path.is_dir()
    }


def _copies(pulled: PulledEngine, engine: str) -> _Contents:
    """The side files, and the engine under the name `engine`."""
    files: _Contents = {
        file.name: _Copy(pulled.files[file.name], file.sha256) for file in pulled.engine.files
    }
    return files | {engine: _Copy(pulled.path, pulled.engine.sha256)}


def _holds(folder: Path, contents: _Contents, recheck: bool) -> bool:
    def same(path: Path, content: _Copy | bytes) -> bool:
        if path.is_symlink():
            return False
        if isinstance(content, bytes):
            return path.read_bytes() == content
        return (hash_file if recheck else remembered_hash)(path) == content.sha256

    with suppress(OSError):
        return all(same(folder / name, content) for name, content in contents.items())
    return False


def _put_in_place(new: Path, folder: Path, old: Path) -> None:
    """One atomic exchange where the system has it. Elsewhere the folder is absent for a moment."""
    if not folder.exists():
        new.rename(folder)
    elif not _exchange(new, folder):
        old.parent.mkdir(exist_ok=True)
        folder.rename(old)
        try:
            new.rename(folder)
        except BaseException:
            old.rename(folder)
            raise


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return bool(rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0)
