"""Waiting out a store that is down, so that an outage does not cost a finished build."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from farm.errors import StoreUnavailable
from farm.util.text import parse_duration

T = TypeVar("T")


def patiently(act: Callable[[], T]) -> T:
    """Try again for up to `FARM_STORE_PATIENCE`, by default two minutes."""
    deadline = time.monotonic() + parse_duration(os.environ.get("FARM_STORE_PATIENCE") or "2m")
    pause = 0.5
    while True:
        try:
            return act()
        except StoreUnavailable:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 10)
