"""A folder of real files for each model, replaced as a whole."""

import ctypes
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from farm.deploy.cache import lock
from farm.deploy.names import ENGINE, ENTRY, KERNEL_CACHE
from farm.deploy.results import PulledEngine
from farm.errors import BadInput
from farm.records import Entry
from farm.util.files import write_atomic
from farm.util.hashing import hash_bytes, hash_file, remembered_hash

_STAGING = ".farm-staging-"
_ABANDONED_AFTER = 3600
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class _Copy(NamedTuple):
    source: Path
    sha256: str


@dataclass(frozen=True)
class Export:
    """The layout of `--out`: `root/<model>/` holds the engine, `entry.json` and the side files."""

    root: Path
    engine_name = ENGINE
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
        # Another pull may replace the folder between two looks at it.
        if self._foreign(folder) and (foreign := self._foreign(folder)):
            raise BadInput(
                f"{folder} holds {min(foreign)}, which is no part of this kind of pull, and a pull replaces "
                "the whole folder.\nMove that away, or pull into another folder."
            )

    def write(self, models: Sequence[PulledEngine], recheck: bool) -> tuple[PulledEngine, ...]:
        """Copy every model first and then put them in place, so that a full disk changes none."""
        self.root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with suppress(OSError):  # a cache may be read-only
                stack.enter_context(lock(hash_bytes(os.fsencode(self.root.resolve()))))
            self._sweep()
            staged = []
            for pulled in models:
                self.approve(pulled.engine)
                folder, contents = self.root / pulled.engine.model, self._contents(pulled)
                if not _holds(folder, contents, recheck):
                    staged.append((stack.enter_context(self._staged(contents)), folder))
            for new, folder in staged:
                _put_in_place(new, folder)
        return tuple(self._moved(pulled) for pulled in models)

    def _contents(self, pulled: PulledEngine) -> dict[str, _Copy | bytes]:
        contents: dict[str, _Copy | bytes] = {self.engine_name: _Copy(pulled.path, pulled.engine.sha256)}
        contents |= {file.name: _Copy(pulled.files[file.name], file.sha256) for file in pulled.engine.files}
        if pulled.kernel_cache and pulled.kernels:
            contents[KERNEL_CACHE] = _Copy(pulled.kernel_cache, pulled.kernels.sha256)
        return contents | self.documents(pulled.engine)

    def _moved(self, pulled: PulledEngine) -> PulledEngine:
        folder = self.root / pulled.engine.model
        return replace(
            pulled,
            path=folder / self.engine_name,
            files={name: folder / name for name in pulled.files},
            kernel_cache=folder / KERNEL_CACHE if pulled.kernel_cache else None,
        )

    def _foreign(self, folder: Path) -> set[str]:
        try:
            earlier = Entry.model_validate_json((folder / ENTRY).read_bytes())
        except (OSError, ValueError):
            return _listing(folder)
        return _listing(folder) - {self.engine_name, *self.other_names, *(f.name for f in earlier.files)}

    @contextmanager
    def _staged(self, contents: dict[str, _Copy | bytes]) -> Iterator[Path]:
        staging = self.root / f"{_STAGING}{uuid.uuid4().hex}"
        try:
            for name, content in contents.items():
                path = staging / "new" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    # If a power cut emptied entry.json, later pulls would refuse the folder as foreign.
                    write_atomic(path, content, durable=True)
                else:
                    shutil.copyfile(content.source, path)
            yield staging / "new"
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _sweep(self) -> None:
        """Remove what killed pulls left. A young folder may belong to a pull with another cache."""
        for staging in self.root.glob(f"{_STAGING}*"):
            with suppress(OSError):
                if time.time() - staging.stat().st_mtime > _ABANDONED_AFTER:
                    shutil.rmtree(staging)


def _listing(folder: Path) -> set[str]:
    """Everything below a folder but real folders."""
    return {
        path.relative_to(folder).as_posix()
        for parent, folders, files in os.walk(folder)
        for path in (Path(parent, name) for name in (*folders, *files))
        if path.is_symlink() or not path.is_dir()
    }


def _holds(folder: Path, contents: dict[str, _Copy | bytes], recheck: bool) -> bool:
    def same(path: Path, content: _Copy | bytes) -> bool:
        if path.is_symlink():
            return False
        if isinstance(content, bytes):
            return path.read_bytes() == content
        return (hash_file if recheck else remembered_hash)(path) == content.sha256

    # The small documents come last in `contents`, and tell soonest.
    with suppress(OSError):
        return _listing(folder) == {*contents} and all(
            same(folder / n, contents[n]) for n in reversed(contents)
        )
    return False


def _put_in_place(new: Path, folder: Path) -> None:
    """One atomic exchange where the system has it. Elsewhere the folder is absent for a moment."""
    if not folder.exists():
        new.rename(folder)
    elif not _exchange(new, folder):
        old = folder.rename(new.with_name("old"))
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
