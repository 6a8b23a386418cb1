"""This machine's copies of sources, below the cache folder.

sources/<source hash>/      a graph and its external data, as real files
sources/loose/<file hash>   downloaded for planning, and moved into its source at the first build
sources/locks/, partial/    one download of a thing at a time, and its bytes so far
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from farm.errors import FarmError
from farm.graph.info import Source, SourceFile
from farm.graph.sources.remote import Remote, RemoteFile
from farm.util.files import cache_root
from farm.util.hashing import hash_value, remembered_hash
from farm.util.progress import Activity, Event, Progress


def _root() -> Path:
    return cache_root() / "sources"


def holds(path: Path, file: SourceFile) -> bool:
    try:
        return path.is_file() and path.stat().st_size == file.size and remembered_hash(path) == file.sha256
    except OSError:
        return False


@contextmanager
def exclusively(key: object) -> Iterator[Path]:
    """Lock `key` against threads and processes, and yield an empty folder that belongs to the lock.

    Its name is fixed, so that the next download clears away what a killed one left.
    """
    name = hash_value(key)
    partial = _root() / "partial" / name

    try:
        (_root() / "locks").mkdir(parents=True, exist_ok=True)
        with FileLock(_root() / "locks" / name):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                yield partial
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise FarmError(
            f"{_root()} cannot take a download: {error.strerror or error}.\n"
            "Make room there, or set FARM_CACHE to another folder."
        ) from error


@contextmanager
def transfer(
    activity: Activity, name: str, total: int | None, progress: Progress
) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports so many more bytes."""
    done = 0

    def moved(count: int) -> None:
        nonlocal done
        done += count
        progress(Event(activity, name, done, total))

    moved(0)
    try:
        yield moved
    finally:
        progress(Event(activity, name, done, total, finished=True))


def download(
    remote: Remote, name: str, expected: RemoteFile | SourceFile, path: Path, progress: Progress
) -> SourceFile:
    """Fetch a file to `path`, and say what arrived."""
    with transfer("download", remote.url(name), expected.size, progress) as moved:
        return SourceFile(name, remote.fetch(name, path, moved, expected.sha256), path.stat().st_size)


def keep_loose(path: Path, file: SourceFile) -> None:
    _move(path, _root() / "loose" / file.sha256)


def assemble(source: Source, fetch: Callable[[SourceFile, Path], None]) -> Path:
    """The graph in the source's own folder. `fetch` writes a file that is lacking, and checks it."""
    folder = _root() / source.sha256
    if not all(holds(folder / file.name, file) for file in source.files):
        with exclusively(source.sha256) as partial:
            for file in source.files:
                if not holds(folder / file.name, file):
                    arriving = partial / file.sha256
                    with suppress(FileNotFoundError):
                        os.replace(_root() / "loose" / file.sha256, arriving)
                    if not holds(arriving, file):
                        fetch(file, arriving)
                    _move(arriving, folder / file.name)
    return folder / source.files[0].name


def _move(path: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    os.replace(path, to)
