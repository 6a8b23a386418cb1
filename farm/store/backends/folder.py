"""A store in a folder."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from farm.errors import BadInput, StoreUnavailable
from farm.records import MAX_RECORD_BYTES
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, Sent, StoredObject
from farm.util.files import TEMPORARY_PREFIX, evict_file, replacing, sync_file, sync_folder, write_atomic
from farm.util.hashing import CHUNK, hash_bytes

_LOCK = ".lock"


class FolderBackend(Backend):
    """A back end in a local or mounted folder: a file for each key."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.url = str(self.root)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise BadInput(f"The store {self.url} cannot be used: {error.strerror}.") from error
        except OSError as error:
            raise StoreUnavailable(f"The store {self.url} failed: {error.strerror or error}.") from error

    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        with suppress(FileNotFoundError), self._explained(), (self.root / key).open("rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_RECORD_BYTES) + 1)
            return StoredObject(data, hash_bytes(data))
        return None

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        with self._explained(), (self.root / key).open("rb") as file:
            left = os.fstat(file.fileno()).st_size if size is None else size
            file.seek(offset)
            while chunk := file.read(min(CHUNK, left)):
                left -= len(chunk)
                yield chunk

    def stat(self, key: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError), self._explained():
            status = (self.root / key).stat()
            if stat.S_ISREG(status.st_mode):
                return ObjectInfo(key, status.st_size, status.st_mtime)
        return None

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        for path in self._files(prefix):
            if path.name != _LOCK and not path.name.startswith(TEMPORARY_PREFIX):
                info = self.stat(path.relative_to(self.root).as_posix())
                if info:
                    yield info

    def _files(self, prefix: str) -> Iterator[Path]:
        def unreadable(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        with self._explained():
            for folder, _, names in os.walk(self.root / prefix, onerror=unreadable):
                yield from (Path(folder, name) for name in sorted(names))

    def write(self, key: str, data: bytes) -> None:
        with self._explained():
            write_atomic(self._place(key), data, durable=True)
        self._sync_folder(key)

    def _place(self, key: str) -> Path:
        """Where to write. A folder of private blobs is closed to other users, such as a web server."""
        if layout.is_private(key):
            folder = (self.root / key).parent
            with suppress(FileExistsError):
                folder.mkdir(parents=True)
                if not (mode := folder.stat().st_mode) & stat.S_IWOTH:
                    with suppress(PermissionError):  # some file systems have no modes
                        folder.chmod(mode & ~stat.S_IRWXO)
        return self.root / key

    def _sync_folder(self, key: str) -> None:
        """Sync a rename, so that a power cut cannot keep a channel's move and lose its blobs."""
        sync_folder((self.root / key).parent)

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        with self._explained():
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / _LOCK):
                current = self.read(key)
                if (current.tag if current else None) != tag:
                    return False
                self.write(key, data)
                return True

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        with self._explained(), replacing(self._place(key)) as temporary:
            with path.open("rb") as source, temporary.open("wb") as copy:
                while chunk := source.read(CHUNK):
                    copy.write(chunk)
                    if sent:
                        sent(len(chunk))
            sync_file(temporary)
        self._sync_folder(key)

    def move(self, key: str, destination: str) -> None:
        with self._explained():
            self._place(destination).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.root / key, self.root / destination)
        with suppress(PermissionError):
            os.utime(self.root / destination)

    def adopt(self, key: str, path: Path, sent: Sent | None = None) -> None:
        try:
            self._link(key, path)
        except OSError:
            self.upload(key, path, sent)
        else:
            if sent:
                sent(path.stat().st_size)

    def _link(self, key: str, path: Path) -> None:
        with replacing(self._place(key)) as temporary:
            temporary.touch()
            if len({(s.st_uid, s.st_gid, s.st_mode) for s in (temporary.stat(), path.stat())}) > 1:
                raise PermissionError("a link would not get the rights that this folder gives new files")
            temporary.unlink()
            os.link(path, temporary)
            sync_file(temporary)
            # The next engine then reuses these pages. A virtual machine may have to ask its host for new
            # ones, which takes ten times as long as the write.
            evict_file(temporary)
        self._sync_folder(key)

    def delete(self, key: str) -> None:
        with self._explained():
            (self.root / key).unlink(missing_ok=True)

    def sweep(self, before: float) -> int:
        removed = 0
        for path in (path for prefix in layout.FOLDERS for path in self._files(prefix)):
            with suppress(FileNotFoundError), self._explained():
                if path.name.startswith(TEMPORARY_PREFIX) and path.stat().st_mtime < before:
                    path.unlink()
                    removed += 1
        for prefix in (layout.ANALYSES, layout.BUILDS, layout.CHECKS, layout.LOGS, layout.REFERENCES):
            for folder in (self.root / prefix).glob("*"):
                with suppress(OSError):  # only empty ones go
                    folder.rmdir()
        return removed
