"""What a pull returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from farm.deploy.check_summary import CheckSummary, summarize
from farm.deploy.choose import Rejection
from farm.deploy.record import ChosenModel
from farm.records import Blob, Entry


@dataclass(frozen=True)
class PulledEngine:
    """A checked engine on this machine, with its side files by name. `kernels` describes `kernel_cache`.

    `reused_bytes` were copied from other cached engines. `changed`: the engine or a side file is not
    the one that this pull gave before.
    """

    path: Path
    engine: Entry
    downloaded_bytes: int
    files: Mapping[str, Path]
    kernel_cache: Path | None = None
    kernels: Blob | None = None
    reused_bytes: int = 0
    changed: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "engine": self.engine.to_json(),
            "downloaded_bytes": self.downloaded_bytes,
            "reused_bytes": self.reused_bytes,
            "changed": self.changed,
            "files": {name: str(path) for name, path in self.files.items()},
            "kernel_cache": str(self.kernel_cache) if self.kernel_cache else None,
        }


@dataclass(frozen=True)
class PulledModel:
    """A model on this machine: one engine or one for each part, and its side files.

    It has a `folder` with `--out` or `--triton`.
    """

    chosen: ChosenModel
    parts: tuple[PulledEngine, ...]
    files: Mapping[str, Path]
    folder: Path | None = None
    changed: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.chosen.name,
            "engines": [part.engine.model for part in self.parts],
            "files": {name: str(path) for name, path in self.files.items()},
            "folder": str(self.folder) if self.folder else None,
        }


@dataclass(frozen=True)
class HeldBack:
    """A release that the device does not take: it failed the health check, or its engine was withdrawn."""

    manifest: str
    sequence: int | None
    reason: str

    def sentence(self) -> str:
        release = f"Step {self.sequence}" if self.sequence else f"Manifest {self.manifest[:12]}"
        return f"{release} is held back: {self.reason}."


@dataclass(frozen=True)
class PullResult:
    """What a destination has after a pull, what it has not taken, and why.

    `models` are in place, from step `sequence` of `channel`. A pinned manifest has neither. An `offline`
    pull got them from this machine, in an outage or because it was told to. `held_back` is a newer release
    that was not taken. `withdrawn` names the models that stay although the channel has taken them back.
    """

    manifest: str
    sequence: int | None
    offline: bool
    models: tuple[PulledModel, ...]
    rejected: tuple[Rejection, ...]
    held_back: HeldBack | None = None
    withdrawn: tuple[str, ...] = ()
    channel: str | None = None

    @property
    def pulled(self) -> tuple[PulledEngine, ...]:
        return tuple(part for model in self.models for part in model.parts)

    @property
    def stale(self) -> bool:
        """Whether the pull was `offline` or a release is `held_back`. It says nothing of the weights."""
        return self.offline or self.held_back is not None

    @property
    def changed(self) -> bool:
        return any(pulled.changed for pulled in self.pulled)

    @property
    def checks(self) -> CheckSummary:
        return summarize(pulled.engine for pulled in self.pulled)

    def withdrawal(self) -> str:
        names = ", ".join(f'"{name}"' for name in self.withdrawn)
        return f"The channel has withdrawn {names}, and no earlier release can stand in. The files stay."

    def to_json(self) -> dict[str, Any]:
        return {
            "channel": self.channel,
            "manifest": self.manifest,
            "sequence": self.sequence,
            "stale": self.stale,
            "offline": self.offline,
            "changed": self.changed,
            "held_back": asdict(self.held_back) if self.held_back else None,
            "withdrawn": list(self.withdrawn),
            "models": [model.to_json() for model in self.models],
            "pulled": [pulled.to_json() for pulled in self.pulled],
            "rejected": [rejection.to_json() for rejection in self.rejected],
            "checks": self.checks.to_json(),
        }
