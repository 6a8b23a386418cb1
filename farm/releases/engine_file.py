"""The plan inside a file that is offered as an engine, and the files that are plainly something else."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from farm.errors import BadInput
from farm.util.files import cache_root

_HEAD_BYTES = 4096
_MAX_HEADER_BYTES = 64 << 20
_MAX_HEADER_DEPTH = 16
_PLAN = re.compile(rb"[fpv]trt")
_BUILD = "To build an engine from a graph:  farm submit --models GRAPH.onnx"
_NAME_IT = "Name the file that TensorRT wrote."
# TensorRT does not document how a plan begins, so only what is known to be no plan is refused.
_OTHER_KINDS = [
    (rb"\Z", "empty", "Build or copy the engine again."),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file:  git lfs pull"),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX graph", _BUILD),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint", f"Unpack or export it. {_NAME_IT}"),
    (rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar", "an archive", "Unpack it."),
    (rb'\x80[\x02-\x05]|.{4}\0{4}\{"|GGUF|\x93NUMPY|\x89HDF', "a file of weights or arrays", _NAME_IT),
    (rb"\x7fELF|MZ\x90", "a program or a library", _NAME_IT),
    (rb"\x89PNG|\xff\xd8\xff|%PDF", "a picture or a document", _NAME_IT),
    (rb"\xff\xfe|\xfe\xff|[^\0-\x08\x0e-\x1a\x1c-\x1f]+\Z", "text", _NAME_IT),
]


@dataclass(frozen=True)
class EngineFile:
    """A file that is offered as an engine. `plan` holds the plan alone, and `head` its first bytes."""

    path: Path
    plan: Path
    head: bytes
    metadata: dict[str, Any] = field(default_factory=dict)


@contextmanager
def open_engine_file(path: Path) -> Iterator[EngineFile]:
    """Ultralytics writes the length of some JSON, the JSON, and then the plan: that plan is copied out."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}.") from error
    with file:
        metadata = _read_header(path, file)
        head = file.read(_HEAD_BYTES)
        _require_plan(f"{path}:" if metadata is None else f"{path}: what follows its header", head)
        if path.suffix.lower() == ".onnx":
            raise BadInput(f"{path}: is named as a graph, not an engine. {_BUILD}")
        if metadata is None:
            yield EngineFile(path, path, head)
            return
        cache_root().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="import-", dir=cache_root()) as folder:
            with (plan := Path(folder, path.name)).open("wb") as copy:
                copy.write(head)
                shutil.copyfileobj(file, copy)
            yield EngineFile(path, plan, head, metadata)


def _read_header(path: Path, file: BinaryIO) -> dict[str, Any] | None:
    """Leaves the file at the start of the plan."""
    size = int.from_bytes(file.read(4), "little")
    if not 2 <= size <= _MAX_HEADER_BYTES or file.read(1) != b"{":
        file.seek(0)
        return None
    try:
        metadata: dict[str, Any] = json.loads(b"{" + file.read(size - 1), parse_constant=str)
        json.dumps(metadata, ensure_ascii=False, allow_nan=False).encode()
        if _depth(metadata) > _MAX_HEADER_DEPTH:
            raise ValueError(f"it is nested deeper than {_MAX_HEADER_DEPTH} levels")
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path}: its JSON header cannot be read ({error}). Export or copy it again."
        ) from None
    return metadata


def _depth(value: object) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, children), default=0)


def _require_plan(subject: str, head: bytes) -> None:
    for pattern, kind, advice in () if _PLAN.match(head) else _OTHER_KINDS:
        if re.match(pattern, head, re.DOTALL):
            raise BadInput(f"{subject} is {kind}, not an engine. {advice}")
