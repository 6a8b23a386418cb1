"""The rules for external data: it lies in the graph's folder, and is long enough."""

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from farm.errors import BadInput
from farm.graph.file_type import lfs_pointer, read_head


def data_file_name(location: str, shown: str) -> str:
    """A tensor's `location` as a plain relative path."""
    name = posixpath.normpath(location)
    either = PureWindowsPath(location)  # reads both kinds of separator, and drives
    if name == "." or "\0" in name:
        cause = "has no usable file name"
    elif either.anchor:
        cause = "is an absolute path"
    elif ".." in either.parts:
        cause = 'uses "..", which can lead outside the model\'s folder'
    else:
        return name
    raise BadInput(
        f'{shown}: its external data "{location}" {cause}.\n'
        "Save the model again with its data beside it:  "
        'onnx.save(model, path, save_as_external_data=True, location="weights.bin")'
    )


def missing_data(name: str, shown: str) -> BadInput:
    return BadInput(f'{shown}: its external data "{name}" is missing.\nPut that file beside the graph.')


def check_length(name: str, size: int, needed: int, shown: str) -> None:
    if size < needed:
        raise BadInput(
            f'{shown}: its external data "{name}" is too short: {size} bytes, and the graph reads {needed}.\n'
            "Copy or download it again, from the same export as the graph."
        )


def check_data_files(folder: Path, needed: Mapping[str, int], shown: str) -> None:
    """Refuse unless each named file is in `folder` and has at least that many bytes."""
    for name, length in needed.items():
        path = folder / name
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(os.path.realpath(home)) for home in _homes(folder)):
            raise BadInput(
                f'{shown}: its external data "{name}" leads outside the model\'s folder, by a symbolic '
                f"link to {real}.\nPut the file itself beside the graph."
            )
        try:
            if not path.is_file():
                raise missing_data(name, shown)
            if cause := lfs_pointer(read_head(path), path.name):
                raise BadInput(f'{shown}: its external data "{name}" {cause}')
            check_length(name, path.stat().st_size, length, shown)
        except OSError as error:
            raise BadInput(
                f'{shown}: its external data "{name}" cannot be read: {error.strerror}.'
            ) from error


def _homes(folder: Path) -> list[Path]:
    """Where a folder's files may really lie: in it, or for a snapshot of the hub's cache in its blobs."""
    for parent in Path(os.path.realpath(folder)).parents:
        if parent.name == "snapshots" and parent.parent.name.startswith(("models--", "datasets--")):
            blobs = (parent.parent / "blobs", parent.parent.parent / "blobs")
            return [folder, *(home for home in blobs if not home.is_symlink())]
    return [folder]
