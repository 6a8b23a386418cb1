"""Following a channel: an update at each interval, and an event whenever the outcome changes."""

import random
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any, Literal

from farm.deploy.results import PullResult
from farm.deploy.updater import Updater
from farm.errors import BadInput, FarmError, NoEngineFits, StoreUnavailable
from farm.util.deadline import Stopped
from farm.util.progress import Event, Progress
from farm.util.text import format_size

Kind = Literal["current", "changed", "held_back", "outage", "waiting", "error", "stopped"]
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


def jittered(interval: float) -> float:
    """An interval that varies, so that devices which started together do not all poll at once."""
    return interval * random.uniform(1 - _JITTER, 1 + _JITTER)


class NewWarnings:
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


def follow(updater: Updater, interval: float, stop: threading.Event) -> Iterator[WatchEvent]:
    """Only bad input at the first poll ends a watch. Any other fault may be fixed while the device runs."""
    warnings, last = NewWarnings(updater.puller.progress), None
    updater = replace(updater, puller=replace(updater.puller, progress=warnings))
    while not stop.is_set():
        try:
            event = _describe(updater.update())
        except Stopped:
            break
        except (FarmError, OSError) as error:
            if last is None and isinstance(error, BadInput):
                raise
            unfit: Kind = "waiting" if isinstance(error, NoEngineFits) else "error"
            event = WatchEvent("outage" if isinstance(error, StoreUnavailable) else unfit, str(error))
        if (state := _state(event)) != last or event.event == "changed":
            yield event
        last = state
        warnings.next_poll()
        updater = replace(updater, puller=replace(updater.puller, recheck=False))
        stop.wait(jittered(interval))
    yield WatchEvent("stopped", "Stopped.")


def _describe(result: PullResult) -> WatchEvent:
    step = f"step {result.sequence}"
    if result.held_back:
        return WatchEvent("held_back", f"{result.held_back.sentence()} Staying on {step}.", result)
    if result.offline:
        return WatchEvent("outage", f"The store cannot be reached. Staying on {step}.", result)
    if not result.changed:
        return WatchEvent("current", f"At {step}, with no new files.", result)
    models = ", ".join(pulled.engine.model for pulled in result.pulled if pulled.changed)
    downloaded = format_size(sum(pulled.downloaded_bytes for pulled in result.pulled))
    reused = format_size(sum(pulled.reused_bytes for pulled in result.pulled))
    return WatchEvent("changed", f"At {step}: {models} ({downloaded} downloaded, {reused} reused).", result)


def _state(event: WatchEvent) -> object:
    """What must change for an event to be reported again. The text of one outage or full disk may vary."""
    if event.result is None:
        return event.event, event.event != "outage" and re.sub(r"\S+ \S+ are free", "", event.message)
    return event.result.manifest, event.result.sequence, event.result.stale, event.result.held_back
