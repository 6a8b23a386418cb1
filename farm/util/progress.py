"""Progress as plain values, so that the library never prints."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

Activity = Literal[
    "download", "inspect", "analyze", "reference", "build", "upload", "check", "time", "note", "warning"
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


@contextmanager
def transfer(
    activity: Activity, name: str, total: int | None, progress: Progress
) -> Iterator[Callable[[int], None]]:
    """Report a download or an upload. Any thread may call the yielded function with further bytes."""
    done, counting = 0, threading.Lock()

    def moved(count: int) -> None:
        nonlocal done
        with counting:
            done += count
            progress(Event(activity, name, done, total))

    moved(0)
    try:
        yield moved
    except BaseException:
        progress(Event(activity, name, done, total, finished=True, detail="failed"))
        raise
    progress(Event(activity, name, done, total, finished=True))
