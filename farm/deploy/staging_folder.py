"""Folders in which a pull prepares new files beside the old. Each is locked while its pull lives."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK = ".farm-staging-", "lock"


@contextmanager
def staging_folder(root: Path) -> Iterator[Path]:
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        while True:  # a sweep by a pull with another cache may take a folder before it is locked
            folder = root / f"{_PREFIX}{uuid.uuid4().hex}"
            folder.mkdir()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                stack.enter_context(FileLock(folder / _LOCK, timeout=0))
            except (Timeout, FileNotFoundError):
                continue
            except (OSError, NotImplementedError):  # where nothing can be locked, nothing is swept
                break
            if (folder / _LOCK).exists():
                break
        yield folder


def sweep_staging(root: Path) -> None:
    """Remove what killed pulls left."""
    from filelock import FileLock

    for folder in root.glob(f"{_PREFIX}*"):
        with suppress(OSError, NotImplementedError):  # a Timeout is an OSError
            with FileLock(folder / _LOCK, timeout=0):
                shutil.rmtree(folder, ignore_errors=True)
            shutil.rmtree(folder)  # Windows keeps the lock's file until it is released
