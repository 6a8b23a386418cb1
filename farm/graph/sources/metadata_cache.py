"""A cache of what earlier runs found out about graphs. A lost or damaged item only costs time."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from farm.util.files import cache_root, write_atomic
from farm.util.hashing import hash_value

# Raise this whenever inspection would give another result for the same file.
MEMO_VERSION = 7

T = TypeVar("T")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _path(kind: type, key: object) -> Path:
    return cache_root() / "graphs" / f"{hash_value([MEMO_VERSION, kind.__name__, key])}.json"


def recall(kind: type[T], key: object) -> T | None:
    with suppress(OSError, ValueError):
        value: T = _adapter(cast(type, kind)).validate_json(_path(kind, key).read_bytes())
        return value
    return None


def remember(value: T, key: object) -> T:
    kind: type = type(value)
    with suppress(OSError, ValueError):
        write_atomic(_path(kind, key), _adapter(kind).dump_json(value))
    return value
