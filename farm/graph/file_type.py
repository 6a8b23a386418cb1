"""What a file is when it is not the ONNX graph, or the weights, that it was taken for."""

from pathlib import Path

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


def lookalike(head: bytes, name: str) -> str | None:
    """The cause and the way out, if a file that starts with `head` is of a known other kind."""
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
