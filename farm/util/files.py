"""Files that appear whole or not at all, and the folder for caches."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_PREFIX = ".tmp-"


def cache_root() -> Path:
    """`FARM_CACHE`, else the user's cache folder."""
    if chosen := os.environ.get("FARM_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return Path(platformdirs.user_cache_dir("trt-farm", appauthor=False))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a unique name beside `path`, which takes its place if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked_draft(lock: Path, draft: Path) -> Iterator[Path]:
    """Hold `lock` against threads and processes, and yield `draft` as an empty folder that goes afterwards.

    The draft's name is fixed, so that the next holder of the lock removes what a killed one left.
    """
    from filelock import FileLock

    lock.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def write_atomic(path: Path, data: bytes, *, durable: bool = False) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def sync_file(path: Path) -> None:
    """Wait until a file's bytes are on the disk. Windows needs it open for writing."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def evict_file(path: Path) -> None:
    """Free the memory that caches a synced file."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_folder(path: Path) -> None:
    """Wait until the names in a folder are on the disk, as after a rename."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def misplaced(path: Path) -> str | None:
    """Advice for a missing file that a job file has named as seen from the working folder."""
    parts = path.relative_to(Path.cwd()).parts if path.is_relative_to(Path.cwd()) else ()
    for depth in range(1, len(parts)):
        if (found := Path(*parts[depth:])).is_file():
            return f"Paths in a job file start at its folder. Did you mean {'../' * depth}{found.as_posix()}?"
    return None
