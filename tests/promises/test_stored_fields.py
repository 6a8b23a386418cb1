"""The fields of stored records, which may only grow. stored_fields.txt has a line for each released one."""

import typing
from pathlib import Path

import pydantic

from farm.records import BuildRecord, CheckRecord, Entry, Manifest, Step
from farm.store.logs import LogRecord


def members(name, kind, seen=()):
    """The fields of a record, and of the values that it holds."""
    for inner in typing.get_args(kind):
        yield from members(name, inner, seen)
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel) and kind not in seen:
        for field, info in kind.model_fields.items():
            yield f"{name}.{field}"
            yield from members(f"{name}.{field}", info.annotation, (*seen, kind, Entry))


def test_no_released_field_is_taken_away():
    kinds = (Manifest, Entry, Step, BuildRecord, CheckRecord, LogRecord)
    now = {line for kind in kinds for line in members(kind.__name__, kind)}
    released = Path(__file__).with_name("stored_fields.txt").read_text().split()
    assert sorted(set(released) - now) == []
