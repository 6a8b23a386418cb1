"""Downloading graphs from the hub or S3, and this machine's copies of them in the cache folder.

sources/<source hash>/      a graph and its external data, as real files
sources/loose/<file hash>   a side file, or a download that moves into its source at the first build
sources/locks/, partial/    the lock and the unfinished bytes of each download
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from farm.errors import BadInput, FarmError
from farm.graph.info import Source, SourceFile
from farm.util.files import cache_root, locked_draft
from farm.util.hashing import hash_value, remembered_hash
from farm.util.progress import Progress, transfer


@dataclass(frozen=True)
class RemoteFile:
    """What a server says of a file. The same `identity` means the same bytes."""

    identity: tuple[str, ...]
    sha256: str | None = None
    size: int | None = None


class Remote(Protocol):
    """The folder of a graph. `graph` is that file's name, and all names are relative to the folder."""

    graph: str

    def url(self, name: str) -> str: ...

    def names(self) -> list[str]:
        """The files in and below the folder."""

    def stat(self, name: str) -> RemoteFile:
        """Raises `NoSuchFile` if the file is not there."""

    def fetch(self, name: str, path: Path, moved: Callable[[int], None], expected: str | None) -> str:
        """Write a file to `path` and return its SHA-256. A local copy must match `expected`, if given."""

    def mismatch(self, name: str) -> FarmError:
        """The error for a download with other bytes than were expected."""


class NoSuchFile(BadInput):
    """The repository or bucket is there, but the file is not."""


def _root() -> Path:
    return cache_root() / "sources"


def holds(path: Path, file: SourceFile) -> bool:
    try:
        return path.is_file() and path.stat().st_size == file.size and remembered_hash(path) == file.sha256
    except OSError:
        return False


@contextmanager
def exclusively(key: object) -> Iterator[Path]:
    """Lock the download that `key` names, and yield an empty folder for it."""
    name = hash_value(key)
    try:
        with locked_draft(_root() / "locks" / name, _root() / "partial" / name) as partial:
            yield partial
    except OSError as error:
        raise FarmError(
            f"{_root()} cannot take a download: {error.strerror or error}.\n"
            "Make room there, or set FARM_CACHE to another folder."
        ) from error


def download(
    remote: Remote, name: str, expected: RemoteFile | SourceFile, path: Path, progress: Progress
) -> SourceFile:
    """Fetch a file to `path`, and say what arrived."""
    with transfer("download", remote.url(name), expected.size, progress) as moved:
        return SourceFile(name, remote.fetch(name, path, moved, expected.sha256), path.stat().st_size)


def loose_path(file: SourceFile) -> Path:
    return _root() / "loose" / file.sha256


def keep_loose(path: Path, file: SourceFile) -> None:
    _move(path, loose_path(file))


def assemble(source: Source, fetch: Callable[[SourceFile, Path], None]) -> Path:
    """The graph in the source's own folder. `fetch` writes a file that is lacking, and checks it."""
    folder = _root() / source.sha256
    if not all(holds(folder / file.name, file) for file in source.files):
        with exclusively(source.sha256) as partial:
            for file in source.files:
                if not holds(folder / file.name, file):
                    arriving = partial / file.sha256
                    with suppress(FileNotFoundError):
                        os.replace(loose_path(file), arriving)
                    if not holds(arriving, file):
                        fetch(file, arriving)
                    _move(arriving, folder / file.name)
    return folder / source.files[0].name


def _move(path: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    os.replace(path, to)
