"""Showing and trimming this machine's cache. Only items whose name is a hash are ever removed."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from farm.deploy.cache import ENGINES, LOCKS, PARTIAL, lock_path, locked
from farm.deploy.in_use import digests_in_use
from farm.deploy.record import cache_records
from farm.deploy.release_source import MANIFESTS
from farm.deploy.upgrade import served_files, served_models
from farm.errors import FarmError
from farm.records import Manifest, decode
from farm.util.files import cache_root
from farm.util.hashing import hash_value

_FOLDERS = (ENGINES, MANIFESTS, "sources", "sources/loose", "rewrites", "graphs", "hashes")
_ITEM = re.compile(r"[0-9a-f]{64}(\.json)?")
_REMOVED = ".removed-"


@dataclass(frozen=True)
class CacheItem:
    """One thing in this machine's cache. `name` says what a pulled file is, if a cached manifest tells."""

    kind: str
    path: Path
    size: int
    used: float
    name: str = ""

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path)}


@dataclass(frozen=True)
class CacheState:
    """The contents of this machine's cache. `busy` lists the items that a trim spared as in use."""

    path: Path
    items: tuple[CacheItem, ...]
    removed: tuple[CacheItem, ...]
    busy: tuple[CacheItem, ...]

    def to_json(self) -> dict[str, Any]:
        lists = {"items": self.items, "removed": self.removed, "busy": self.busy}
        totals = {"path": str(self.path), "size": sum(item.size for item in self.items)}
        return totals | {name: [item.to_json() for item in items] for name, items in lists.items()}


def trim(max_size: int | None = None, older_than: float | None = None, *, clear: bool = False) -> CacheState:
    """Remove what was unused for `older_than` seconds, then the least recently used down to `max_size`.

    Downloads that were broken off go first. The last good engines and the loaded ones go only with `clear`.
    """
    max_size = 0 if clear else max_size
    needed = set() if clear else _needed(spare_before=False, spare_wanted=False)
    # Manifests go last: they are small, and without them no engine can be served in an outage.
    items = sorted(_items(), key=lambda item: (not _is_partial(item), item.kind == MANIFESTS, item.used))
    size, now = sum(item.size for item in items), time.time()
    kept, removed, busy = [], [], []
    for item in items:
        too_old = older_than is not None and now - item.used >= older_than
        too_much = max_size is not None and (size > max_size or max_size == 0)
        if (
            (too_old or too_much)
            and (item.path.name not in needed or _is_partial(item))
            and _remove(item.path, _lock_of(item))
        ):
            removed.append(item)
            size -= item.size
        else:
            kept.append(item)
            busy += [item] if too_old or too_much else []
    if max_size is not None or older_than is not None:
        for folder in _FOLDERS:
            for renamed in (cache_root() / folder).glob(f"{_REMOVED}*"):
                _erase(renamed)
    return CacheState(cache_root(), tuple(kept), tuple(removed), tuple(busy))


def free_unneeded(*, spare_before: bool = True) -> bool:
    """Remove the pulled files that no destination has, had before, or is fetching. True if there were any."""
    needed, freed = _needed(spare_before=spare_before, spare_wanted=True), False
    for folder in (ENGINES, MANIFESTS):
        for path in (cache_root() / folder).glob("*"):
            if path.name.startswith(_REMOVED):
                _erase(path)
            elif _ITEM.fullmatch(path.name) and path.name not in needed:
                freed |= _remove(path, lock_path(path.name))
    for lock in (cache_root() / LOCKS).glob("*"):  # those that a killed pull or trt-farm 0.2 has left
        with suppress(OSError), locked(lock, _give_up):
            pass
    return freed


def _needed(*, spare_before: bool, spare_wanted: bool) -> set[str]:
    records = cache_records()
    models = [model for record in records for model in record.placed]
    models += [model for path in served_files() for model in served_models(path)]
    needed = digests_in_use().union(*(model.digests for model in models))
    for step in filter(None, (record.newest for record in records)):
        needed |= {step.manifest, (step.rollout or step).manifest}
    if spare_before:
        needed.update(*(model.before for model in models))
    if spare_wanted:
        needed.update(*(digests for record in records for digests in record.wanted.values()))
    return needed


def _is_partial(item: CacheItem) -> bool:
    return item.kind == ENGINES and (item.path / PARTIAL).exists() and not any(item.path.glob("file/*"))


def _items() -> Iterator[CacheItem]:
    names = _names()
    for folder in _FOLDERS:
        for path in (cache_root() / folder).glob("*"):
            if _ITEM.fullmatch(path.name) and not path.is_symlink():
                with suppress(OSError):  # it went away meanwhile
                    below = [Path(parent, name) for parent, _, files in os.walk(path) for name in files]
                    found = [file.lstat() for file in below or [path]]
                    size = sum(status.st_size for status in found)
                    # A pull sets the mtime at each use. A build only reads, which sets the atime.
                    pulled = folder in (ENGINES, MANIFESTS)
                    used = max(max(s.st_mtime, 0 if pulled else s.st_atime) for s in found)
                    yield CacheItem(folder.partition("/")[0], path, size, used, names.get(path.name, ""))


def _names() -> dict[str, str]:
    names = {}
    for path in (cache_root() / MANIFESTS).glob("*"):
        with suppress(OSError, FarmError):
            for entry in decode(Manifest, path.read_bytes(), str(path)).engines:
                names[entry.sha256] = f"{entry.model} {entry.precision} for {entry.target}"
                names |= {file.sha256: f"{entry.model} {file.name}" for file in entry.files}
                kernels = (check.kernel_cache for check in entry.checks if check.kernel_cache)
                names |= {blob.sha256: f"{entry.model} kernel cache" for blob in kernels}
    return names


def _lock_of(item: CacheItem) -> Path:
    """The lock that the item's writer holds. Small items are written in one go, and need none."""
    if item.kind == "rewrites":
        return item.path.with_suffix(".lock")
    if item.kind == "sources":
        return cache_root() / "sources" / "locks" / hash_value(item.path.name)
    return lock_path(item.path.name)


def _remove(path: Path, lock: Path) -> bool:
    """Rename first, so that nobody sees half an item. Windows refuses that for a file in use."""
    renamed = path.with_name(f"{_REMOVED}{uuid.uuid4().hex}")
    try:
        with locked(lock, _give_up), suppress(FileNotFoundError):
            path.rename(renamed)
    except OSError:
        return False
    _erase(renamed)
    return True


def _give_up() -> None:
    raise BlockingIOError


def _erase(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
