"""What workers report, as JSON. Unlike a pickle, reading it runs no code."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from farm.records import Blob, TaskRecord, Value


def encode(value: object) -> str:
    """Dataclasses and records, on one line."""

    def tagged(item: Any) -> dict[str, Any]:
        if isinstance(item, Value):
            return {"$": type(item).__name__, "value": item.to_json()}
        return {"$": type(item).__name__, "value": {f.name: getattr(item, f.name) for f in fields(item)}}

    return json.dumps(value, default=tagged, separators=(",", ":"))


def _kinds_of(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(kind for child in children for kind in _kinds_of(child))]


def decode(text: str, classes: Iterable[type]) -> Any:
    """Only `classes`, blobs and the records of tasks can come of it. Lists come as tuples."""
    known: dict[str, Any] = {kind.__name__: kind for kind in (*classes, Blob, *_kinds_of(TaskRecord))}

    def restored(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(restored, item))
        if not isinstance(item, dict):
            return item
        if "$" not in item:
            return {key: restored(each) for key, each in item.items()}
        kind = known[item["$"]]
        return (
            kind.model_validate(item["value"]) if issubclass(kind, Value) else kind(**restored(item["value"]))
        )

    return restored(json.loads(text))
