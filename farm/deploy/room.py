"""Whether a disk has room for what a pull is about to write."""

import errno
import shutil
from pathlib import Path

from farm.errors import FarmError
from farm.util.text import format_size


class NoRoom(FarmError):
    """The error of a disk that is too full for a release."""

    def __init__(self, folder: Path, size: int, way_out: str) -> None:
        free = format_size(shutil.disk_usage(folder).free)
        super().__init__(f"{folder} has no room for {format_size(size)}: {free} are free.\n{way_out}")


def has_room(folder: Path, size: int) -> bool:
    usage = shutil.disk_usage(folder)
    return size <= usage.free or usage.total == 0  # some file systems do not tell


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
