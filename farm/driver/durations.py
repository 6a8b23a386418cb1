"""How long builds took before, so that the longest can start first. Losing this costs only time."""

import json
from contextlib import suppress

from farm.errors import FarmError
from farm.planner.plan import Build
from farm.store import layout
from farm.store.store import Store
from farm.util.hashing import hash_value

_KEY = f"{layout.HINTS}durations.json"
_KEPT = 10_000
# A first guess, from the size of the graph: classic TensorRT times its kernels, and RTX does not.
_SECONDS_PER_GIB = {True: 15, False: 300}


def _name(build: Build) -> str:
    """New weights or shapes for a model take about as long as the old."""
    requirements = build.requirements
    return hash_value(
        [
            build.model.name,
            build.model.precision,
            requirements.runtime,
            requirements.gpu,
            requirements.ccs,
        ]
    )[:16]


class Durations:
    """The seconds that each model last took to build, kept in the store as a hint."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seconds: dict[str, float] = {}
        with suppress(ValueError, TypeError, AttributeError):
            stored = store.backend.read(_KEY)
            self._seconds = {
                name: float(value) for name, value in json.loads(stored.data if stored else "{}").items()
            }

    def estimate(self, build: Build) -> float:
        guess = _SECONDS_PER_GIB[not build.requirements.ccs] * (0.05 + build.model.source.size / 2**30)
        return self._seconds.get(_name(build), guess)

    def note(self, build: Build, seconds: float) -> None:
        self._seconds.pop(_name(build), None)
        self._seconds[_name(build)] = round(seconds, 1)

    def save(self) -> None:
        with suppress(FarmError):
            self._store.backend.write(_KEY, json.dumps(dict(list(self._seconds.items())[-_KEPT:])).encode())
