"""Checks of a graph's file and its external data that need no onnx."""

import os
import posixpath
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from farm.errors import BadInput
from farm.util.files import misplaced
from farm.util.text import nearest

_EXPORT = "Export the model to ONNX first, with torch.onnx.export or:  optimum-cli export onnx"
_MAGIC: tuple[tuple[tuple[bytes, ...], str], ...] = (
    ((b"PK\x03\x04",), f"is a zip archive, such as a PyTorch checkpoint, not an ONNX graph.\n{_EXPORT}"),
    (
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        f"is a Python pickle, such as a PyTorch checkpoint, not an ONNX graph.\n{_EXPORT}",
    ),
    (
        (b"vtrt", b"ftrt", b"ptrt"),
        "is a TensorRT engine, not an ONNX graph.\n"
        "Name the graph that it was built from, or adopt the engine with:  farm import",
    ),
    ((b"GGUF",), f"is a GGUF file, not an ONNX graph.\n{_EXPORT}"),
    ((b"\x89HDF",), "is an HDF5 file, such as a Keras model, not an ONNX graph.\nExport it to ONNX first."),
    ((b"\x1f\x8b",), "is a gzip archive, not an ONNX graph.\nUnpack it first."),
)


@contextmanager
def reading_graph(path: Path, shown: str) -> Iterator[None]:
    """Refuse a path that is no regular file, and explain a failure to read it."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = min(path.glob("*.onnx"), default=path / "model.onnx").name
            raise BadInput(f"{shown}: is a folder.\nName the ONNX file in it, like {Path(shown) / inside}")
        if not stat.S_ISREG(mode):
            raise BadInput(f"{shown}: is not a regular file.\nSave the graph to a file, and name that.")
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        match = nearest(path.name, {other.name for other in path.parent.glob("*.onnx")} - {path.name})
        advice = f'Did you mean "{match}"?' if match else "Correct the path, or export the model there."
        advice = misplaced(path) or advice
        raise BadInput(f"{shown}: the file does not exist.\n{advice}") from error
    except OSError as error:
        raise BadInput(f"{shown}: cannot be read: {error.strerror}.") from error


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def lfs_pointer(head: bytes, name: str) -> str | None:
    """The cause and the way out, if a file that starts with `head` is a Git LFS pointer."""
    if not head.startswith(b"version https://git-lfs.github.com/spec/"):
        return None
    return (
        "is a Git LFS pointer, not the file itself.\n"
        f'In its repository, run:  git lfs pull --include "{name}"'
    )


def other_file_type(head: bytes, name: str) -> str | None:
    """The cause and the way out, if a file that starts with `head` is known not to be ONNX."""
    if not head:
        return "is empty.\nExport or download it again."
    if cause := lfs_pointer(head, name):
        return cause
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return (
            "is a web page (HTML or XML), not an ONNX graph.\n"
            "Download the file itself, not the page about it, or name it as hf://org/repo/path."
        )
    # The header's length, as eight bytes, comes first and may look like any other magic number.
    if head[4:9] == b"\0\0\0\0{":
        return f"is a safetensors file, which holds weights but no ONNX graph.\n{_EXPORT}"
    if head[4:8] in (b"ORTM", b"TFL3"):
        return "is an ONNX Runtime (.ort) or TensorFlow Lite file, not an ONNX graph.\nName the .onnx file."
    return next((cause for magic, cause in _MAGIC if head.startswith(magic)), None)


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
        if not any(real.is_relative_to(os.path.realpath(home)) for home in _allowed_folders(folder)):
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


def _allowed_folders(folder: Path) -> list[Path]:
    """Where a link in `folder` may lead. A snapshot in the hub's cache is made of links to its blobs."""
    for parent in Path(os.path.realpath(folder)).parents:
        if parent.name == "snapshots" and parent.parent.name.startswith(("models--", "datasets--")):
            blobs = (parent.parent / "blobs", parent.parent.parent / "blobs")
            return [folder, *(home for home in blobs if not home.is_symlink())]
    return [folder]
