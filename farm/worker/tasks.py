"""What the driver sends to a worker and what comes back: small values, never a graph or an engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from farm.builder.env_file import redact
from farm.compat.gpus import gpu_model
from farm.graph.info import Source
from farm.planner.recipe import Recipe
from farm.records import Blob, Check, EngineArtifact, Entry
from farm.util.hashing import hash_value

MODES = ("auto", "container", "python")
_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD")


@dataclass(frozen=True)
class RunSettings:
    """What holds for a whole run.

    `witness` is an object that the driver wrote, by which a node can tell that it sees the same
    store. `store_settings` are the driver's S3 endpoint and region, for nodes that have none.
    """

    store: str
    witness: str | None = None
    store_settings: Mapping[str, str] = field(default_factory=dict)
    mode: str = "auto"
    use_local_images: bool = False
    timeout: float = 4 * 3600
    wait: float = 0
    timing_caches: bool = True
    token: str | None = field(default=None, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    def redacted(self, text: str) -> str:
        own = (value for name, value in os.environ.items() if any(word in name for word in _SECRET_WORDS))
        return redact(text, [self.token or "", *self.environment.values(), *(v for v in own if len(v) >= 16)])

    def adopt_store_settings(self) -> None:
        for name, value in self.store_settings.items():
            os.environ.setdefault(name, value)


@dataclass(frozen=True)
class BuildTask:
    id: str
    name: str
    source: Source
    recipe: Recipe
    valued: tuple[str, ...]


def check_key(basis: str, gpu: str, version: str) -> str:
    return hash_value([basis, gpu_model(gpu), version])


@dataclass(frozen=True)
class CheckTask:
    """Without a `source` the engine can only be loaded and run. `basis` goes into the check's key."""

    id: str
    name: str
    entry: Entry
    source: Source | None
    basis: str


Task = BuildTask | CheckTask


@dataclass(frozen=True)
class Result:
    """A check that ran has a `check`, and if the engine did not pass, an `error` too.

    `retry` marks a fault that may pass; `unschedulable`, a task that no node could take.
    """

    engine: EngineArtifact | None = None
    check: Check | None = None
    error: str | None = None
    retry: bool = False
    unschedulable: bool = False
    log: Blob | None = None
    seconds: float = 0.0

    @property
    def summary(self) -> str:
        """A check's outcome, for a line of progress."""
        if self.unschedulable:
            return f"not made. {self.error}"
        return self.check.level if self.check and not self.error else "failed"
