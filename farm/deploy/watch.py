"""Following a channel: an update at each interval, and an event whenever the outcome changes."""

import random
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any, Literal

from farm.deploy.advance import Withdrawn, advance
from farm.deploy.assignment import Assignment
from farm.deploy.results import PullResult
from farm.errors import BadInput, FarmError, NoEngineFits, StoreUnavailable
from farm.util.deadline import Stopped
from farm.util.progress import Event, Progress
from farm.util.text import format_size

Kind = Literal["current", "changed", "held_back", "withdrawn", "outage", "waiting", "error", "stopped"]
_JITTER = 0.2


@dataclass(frozen=True)
class WatchEvent:
    """Something that happened to a device that follows a channel. `result` is what it now has, if known."""

    event: Kind
    message: str
    result: PullResult | None = None
    time: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))

    def to_json(self) -> dict[str, Any]:
        about = {"event": self.event, "time": self.time, "message": self.message, "changed": False}
        return about | (self.result.to_json() if self.result else {})


class _NewWarnings:
    """A listener that passes a warning on only if the poll before did not give it too."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._before: set[str] = set()
        self._now: set[str] = set()

    def next_poll(self) -> None:
        self._before, self._now = self._now, set()

    def __call__(self, event: Event) -> None:
        if event.activity == "warning":
            self._now.add(event.name)
        if event.activity != "warning" or event.name not in self._before:
            self._progress(event)


def follow(assignment: Assignment, stop: threading.Event, *, started: bool = False) -> Iterator[WatchEvent]:
    """Advance every `assignment.pause` seconds. With `started`, the caller has made the first poll.

    Only bad input at the first poll ends a watch. Any other fault may be fixed while the device runs.
    """
    with assignment.reporter.running(assignment.pause):
        yield from _polls(assignment, stop, started)
    yield WatchEvent("stopped", "Stopped.")


def _polls(assignment: Assignment, stop: threading.Event, started: bool) -> Iterator[WatchEvent]:
    warnings, last = _NewWarnings(assignment.progress), None
    first = replace(assignment, progress=warnings, stop=stop)
    later = replace(first, recheck=False, forget=False, patient=True)
    # The pause varies, so that devices which started together do not all poll at once.
    while not stop.wait(started * assignment.pause * random.uniform(1 - _JITTER, 1 + _JITTER)):
        try:
            event = _describe(advance(later if started else first))
        except Stopped:
            break
        except Withdrawn as error:
            event = WatchEvent("withdrawn", str(error), error.result)
        except (FarmError, OSError) as error:
            if not started and isinstance(error, BadInput):
                raise
            unfit: Kind = "waiting" if isinstance(error, NoEngineFits) else "error"
            event = WatchEvent("outage" if isinstance(error, StoreUnavailable) else unfit, str(error))
        if (state := _state(event)) != last or event.event == "changed":
            yield event
        last, started = state, True
        warnings.next_poll()


def _describe(result: PullResult) -> WatchEvent:
    step = f"step {result.sequence}" if result.sequence else "the release in place"
    if result.changed:
        models = ", ".join(model.chosen.name for model in result.models if model.changed)
        downloaded = format_size(sum(pulled.downloaded_bytes for pulled in result.pulled))
        reused = format_size(sum(pulled.reused_bytes for pulled in result.pulled))
        return WatchEvent(
            "changed", f"At {step}: {models} ({downloaded} downloaded, {reused} reused).", result
        )
    if result.held_back:
        return WatchEvent("held_back", f"{result.held_back.sentence()} Staying on {step}.", result)
    if result.offline:
        return WatchEvent("outage", f"The store cannot be reached. Staying on {step}.", result)
    if result.withdrawn:
        return WatchEvent("withdrawn", f"At {step}. {result.withdrawal()}", result)
    return WatchEvent("current", f"At {step}, with no new files.", result)


def _state(event: WatchEvent) -> object:
    """What must change for an event to be reported again. The text of one outage or full disk may vary."""
    if event.result is None:
        return event.event, event.event != "outage" and re.sub(r"\S+ \S+ are free", "", event.message)
    result, kind = event.result, event.event
    # After a change, only what is amiss is news.
    amiss = (result.stale or result.withdrawn) and (kind, result.held_back, result.withdrawn)
    return result.manifest, result.sequence, amiss
