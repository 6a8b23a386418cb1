"""All that a pull, a watch or a load was asked to do."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from farm.deploy.choose import EngineQuery
from farm.deploy.destination import Destination
from farm.deploy.hooks import Hooks
from farm.deploy.release_source import ReleaseSource
from farm.deploy.reporter import Reporter
from farm.util.progress import Progress


@dataclass(frozen=True)
class Assignment:
    """Which models a destination is to have, from where, and how it copes with faults.

    `scope` tells this kind of pull from others. Refused files are first tried again after `pause` seconds.
    Nobody waits for a `patient` pull, so it bears with a slow download for longer.
    """

    source: ReleaseSource
    query: EngineQuery
    patterns: Sequence[str]
    destination: Destination
    scope: list[object]
    hooks: Hooks
    offline: bool
    may_fall_back: bool
    recheck: bool
    forget: bool
    progress: Progress
    deadline: float
    pause: float
    reporter: Reporter
    patient: bool = False
    stop: threading.Event | None = None
