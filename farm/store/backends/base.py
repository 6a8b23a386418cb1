"""The small interface that a folder, a bucket and a web server all offer."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

Sent = Callable[[int], None]


@dataclass(frozen=True)
class StoredObject:
    """A small object, and the tag to quote when replacing exactly this version of it."""

    data: bytes
    tag: str


@dataclass(frozen=True)
class ObjectInfo:
    """An object as a listing shows it."""

    key: str
    size: int
    modified: float


class Backend(ABC):
    """A place that holds objects under keys like `a/b`. Each appears whole or not at all.

    Faults that may pass are raised as `StoreUnavailable`, and missing rights as `BadInput`.
    """

    url: str

    @abstractmethod
    def read(self, key: str) -> StoredObject | None:
        """A small object, cut just past the size limit of records; None if it is not there."""

    @abstractmethod
    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        """An object or a range of it, in chunks. `FileNotFoundError` if it is not there."""

    @abstractmethod
    def stat(self, key: str) -> ObjectInfo | None: ...

    @abstractmethod
    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Every object below `prefix`, which is empty or ends in a slash."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        """Write only if the object still has `tag`, or for None is absent. False: someone else won."""

    @abstractmethod
    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        """Write a file of any size; `sent` hears each further number of bytes."""

    def adopt(self, key: str, path: Path, sent: Sent | None = None) -> None:
        """Upload a file that nobody will write to again, which may spare a copy."""
        self.upload(key, path, sent)

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object, if it is there."""

    def move(self, key: str, destination: str) -> None:
        """Give an object another key. It counts as written now."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "object")
            with copy.open("wb") as file:
                file.writelines(self.stream(key))
            self.upload(destination, copy)
        self.delete(key)

    def honours_conditions(self) -> bool:
        """Whether `swap` really refuses a writer that lost."""
        return True

    def keeps_versions(self) -> bool:
        """Whether answers so far have shown that `delete` only hides an object, and frees no space."""
        return False

    def sweep(self, before: float) -> int:
        """Remove what killed writers left half-written before that time, and say how many."""
        return 0
