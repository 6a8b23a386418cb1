"""A model repository for Triton Inference Server, which may be serving from it during a pull."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from farm.deploy.folder import Folder, listing, read_entry
from farm.deploy.formats import FORMATS
from farm.deploy.formats.base import Format
from farm.deploy.formats.triton_config import CONFIG, PLAN, named_files, triton_config
from farm.deploy.layout import OWN_PREFIX, Layout
from farm.deploy.names import ENTRY, on_disk
from farm.deploy.record import ChosenModel
from farm.deploy.results import PulledModel
from farm.records import Entry
from farm.util.files import sync_folder
from farm.util.hashing import hash_bytes

_LOOSE = f"{OWN_PREFIX}staged-"


@dataclass(frozen=True)
class TritonLayout(Layout):
    """A folder for each model and each part. A new engine is version 1, or with `rising` the next.

    A Triton that polls loads a new version before it drops the old. It also reloads a model if any file
    in its folder is touched, so with `rising`, `entry.json` is only written along with an engine.
    """

    format: Format = FORMATS["triton"]
    rising: bool = False
    nests_parts = False

    @property
    def updates_entry(self) -> bool:
        return not self.rising

    def engine_in(self, folder: Path) -> str:
        return f"{_version(folder) or 1}/{PLAN}"

    def engine_for(self, folder: Path) -> str:
        return f"{_version(folder) + 1 if self.rising else 1}/{PLAN}"

    def user_files(self, folder: Path) -> set[Path]:
        named = {folder / on_disk(name) for name in (CONFIG, *named_files(folder / CONFIG))}
        return {path for path in listing(folder) & named if not path.is_symlink()}

    def documents(self, entry: Entry, files: Mapping[str, Path], folder: Path) -> dict[str, bytes]:
        pulled = {folder / on_disk(name) for name in (*files, ENTRY, self.engine_in(folder))}
        kept = {str(p.relative_to(folder)): p.read_bytes() for p in self.user_files(folder) - pulled}
        earlier, _ = read_entry(folder / ENTRY) or (None, None)
        return kept | {CONFIG: triton_config(entry, folder / CONFIG, earlier)}


def _version(folder: Path) -> int:
    names = (plan.parent.name for plan in folder.glob(f"*/{PLAN}"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


class TritonRepository(Folder):
    """Stages new files loose in the repository, and gathers them in folders only for the swap.

    Triton takes any folder there for a model, even a hidden one, and does not start if that fails to load.
    The folder above is no place for them either, since the repository may be a mount point.
    """

    def swap(self, staged: Sequence[PulledModel], replaced: Sequence[ChosenModel]) -> list[PulledModel]:
        try:
            self._gather([model.chosen for model in staged])
            return super().swap(staged, replaced)
        finally:
            self._clear_staging()

    @contextmanager
    def on_view(self, staged: Sequence[PulledModel]) -> Iterator[list[PulledModel]]:
        """A health check gets a repository of links to the loose files."""
        with tempfile.TemporaryDirectory(prefix="farm-") as view:
            for model in staged:
                for name, loose in self._loose_files(model.chosen).items():
                    (view / name).parent.mkdir(parents=True, exist_ok=True)
                    (view / name).symlink_to(loose)
            yield [self._layout.locate(model.chosen, Path(view)) for model in staged]

    def _staged_at(self, path: Path) -> Path:
        return self._root / f"{_LOOSE}{hash_bytes(os.fsencode(path.relative_to(self._new)))}"

    def _staged_files(self) -> set[Path]:
        return set(self._root.glob(f"{_LOOSE}*"))

    def _loose_files(self, model: ChosenModel) -> dict[Path, Path]:
        """The model's staged files, by their places in a repository."""
        layout = self._layout
        paths = {part.path for part in layout.locate(model, self._root, new=True).parts} | layout.paths(model)
        for entry in model.entries:
            paths |= layout.user_files(layout.folder_of(model, entry, self._root))
        names = (path.relative_to(self._root) for path in paths)
        return {name: loose for name in names if (loose := self._staged_at(self._new / name)).exists()}

    def _gather(self, models: Sequence[ChosenModel]) -> None:
        for name, loose in [pair for model in models for pair in self._loose_files(model).items()]:
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            loose.rename(self._new / name)
        for folder, _, _ in os.walk(self._layout.staging):
            sync_folder(Path(folder))

    def _is_staged(self, model: ChosenModel) -> bool:
        self._gather([model])
        return super()._is_staged(model)

    def _clear_staging(self) -> None:
        """Deleting a large file takes time, so the folder is emptied and removed first."""
        with suppress(OSError):
            for path in listing(self._new):
                path.rename(self._staged_at(path))
        super()._clear_staging()
        for path in self._staged_files():
            with suppress(OSError):
                path.unlink()
