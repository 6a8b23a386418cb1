"""What the hub and S3 have in common as homes of graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from farm.errors import BadInput, FarmError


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

    def look(self, name: str) -> RemoteFile:
        """Raises `NoSuchFile` if the file is not there."""

    def fetch(self, name: str, path: Path, moved: Callable[[int], None], expected: str | None) -> str:
        """Write a file to `path` and return its SHA-256. A local copy must match `expected`, if given."""

    def mismatch(self, name: str) -> FarmError:
        """The error for a download with other bytes than were expected."""


class NoSuchFile(BadInput):
    """The repository or bucket is there, but the file is not."""
