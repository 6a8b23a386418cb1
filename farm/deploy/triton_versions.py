"""The version folders of a Triton repository."""

from dataclasses import dataclass
from pathlib import Path

from farm.deploy.triton import TritonExport

_PLAN = "model.plan"


@dataclass(frozen=True)
class VersionedTritonExport(TritonExport):
    """A Triton repository in which each new engine is version 1, or with `rising` the next version.

    A Triton that polls loads a new version before it drops the old. It also reloads a model if any file
    in its folder is touched, so with `rising`, `entry.json` is only written along with an engine.
    """

    rising: bool = False

    @property
    def rewrites_notes(self) -> bool:
        return not self.rising

    def engine_in(self, folder: Path) -> str:
        return f"{_version(folder) or 1}/{_PLAN}"

    def engine_for(self, folder: Path, *, new: bool) -> str:
        return f"{_version(folder) + new if self.rising else 1}/{_PLAN}"


def _version(folder: Path) -> int:
    names = (plan.parent.name for plan in folder.glob(f"*/{_PLAN}"))
    return max((int(name) for name in names if name.isdecimal()), default=0)
