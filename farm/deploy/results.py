"""What a pull returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.deploy.check_summary import CheckSummary, summarize
from farm.deploy.choose import Rejection
from farm.records import Blob, Entry


@dataclass(frozen=True)
class PulledEngine:
    """A checked engine on this machine, with its side files by name. `kernels` describes `kernel_cache`."""

    path: Path
    engine: Entry
    downloaded_bytes: int
    files: Mapping[str, Path]
    kernel_cache: Path | None = None
    kernels: Blob | None = None

    def is_present(self) -> bool:
        return all(path.exists() for path in (self.path, *self.files.values(), self.kernel_cache) if path)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "engine": self.engine.to_json(),
            "downloaded_bytes": self.downloaded_bytes,
            "files": {name: str(path) for name, path in self.files.items()},
            "kernel_cache": str(self.kernel_cache) if self.kernel_cache else None,
        }


@dataclass(frozen=True)
class PullResult:
    """The engines that a pull fetched, all from one manifest, and those that it passed over.

    `sequence` is None for a pinned manifest. `stale`: the store was not heard, and may hold newer.
    """

    manifest: str
    sequence: int | None
    stale: bool
    pulled: tuple[PulledEngine, ...]
    rejected: tuple[Rejection, ...]

    @property
    def checks(self) -> CheckSummary:
        return summarize(pulled.engine for pulled in self.pulled)

    def to_json(self) -> dict[str, Any]:
        return {
            "manifest": self.manifest,
            "sequence": self.sequence,
            "stale": self.stale,
            "pulled": [pulled.to_json() for pulled in self.pulled],
            "rejected": [rejection.to_json() for rejection in self.rejected],
            "checks": self.checks.to_json(),
        }
