"""Progress as plain values, so that the library never prints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Activity = Literal[
    "download", "analyze", "reference", "rewrite", "build", "upload", "check", "time", "note", "warning"
]


@dataclass(frozen=True)
class Event:
    """One report of progress: where the task called `name` stands.

    For a note or a warning, `name` is the message.
    """

    activity: Activity
    name: str
    done: int = 0
    total: int | None = None
    finished: bool = False
    detail: str = ""


Progress = Callable[[Event], None]


def silent(event: Event) -> None:
    """The default listener: only warnings get through, as Python warnings do, by logging."""
    if event.activity == "warning":
        import logging

        logging.getLogger("farm").warning("%s", event.name)
