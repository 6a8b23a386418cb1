"""Which files make up a model's folder. A subclass lays it out for another program."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from farm.deploy.formats import FORMATS
from farm.deploy.formats.base import Format
from farm.deploy.names import ENGINE, ENTRY, KERNEL_CACHE, on_disk
from farm.deploy.record import ChosenModel
from farm.deploy.results import PulledEngine, PulledModel
from farm.records import Entry, SideFile

OWN_PREFIX = ".farm-"


class Copy(NamedTuple):
    """A file that holds `header`, and then the bytes of `source`, which have this hash."""

    source: Path
    sha256: str
    header: bytes = b""


@dataclass(frozen=True)
class Layout:
    """The layout of `--out`: `root/<model>/` holds the engine, `entry.json` and the side files.

    A model of several parts has its side files there, and a folder for each part with all else. Without
    `nests_parts`, each part lies in `root` as a model of its own.
    """

    root: Path
    format: Format = FORMATS["plain"]
    nests_parts: ClassVar[bool] = True

    @property
    def staging(self) -> Path:
        """Where new folders are prepared. It has to be on the file system of `root`."""
        return self.root / f"{OWN_PREFIX}staging"

    @property
    def updates_entry(self) -> bool:
        """Whether `entry.json` is kept up to date beside an engine that stays."""
        return True

    def engine_in(self, folder: Path) -> str:
        """Where in `folder` its engine lies."""
        return ENGINE

    def engine_for(self, folder: Path) -> str:
        """Where a new engine goes, in the folder that replaces `folder`."""
        return ENGINE

    def user_files(self, folder: Path) -> set[Path]:
        """The files in a model's folder that the user may have written. `documents` has to carry them on."""
        return set()

    def documents(self, entry: Entry, files: Mapping[str, Path], folder: Path) -> dict[str, bytes]:
        """Further files beside the engine. `folder` is the one in use, with what the user may have edited.

        One that differs is written again, and that is no change of the model.
        """
        return self.format.documents(entry, files)

    def folders(self, model: ChosenModel) -> list[ChosenModel]:
        """The model as the folders in `root` that it takes."""
        if self.nests_parts:
            return [model]
        return [model.model_copy(update={"name": e.model, "entries": (e,)}) for e in model.entries]

    def locate(self, model: ChosenModel, base: Path, *, new: bool = False) -> PulledModel:
        """Where the model's files lie below `base`, or where `new` ones go."""
        top, parts = base / on_disk(model.name), []
        for entry in model.entries:
            folder, in_use = (self.folder_of(model, entry, each) for each in (base, self.root))
            shared: tuple[SideFile, ...] = model.files if self.nests_parts else ()
            files = {f.name: (top if f in shared else folder) / on_disk(f.name) for f in entry.files}
            engine = self.engine_for(in_use) if new else self.engine_in(folder)
            kernels = folder / KERNEL_CACHE
            parts.append(
                PulledEngine(folder / engine, entry, 0, files, kernels if kernels.is_file() else None)
            )
        if not self.nests_parts:
            return PulledModel(
                model, tuple(parts), parts[0].files, self.folder_of(model, model.entries[0], base)
            )
        return PulledModel(model, tuple(parts), {f.name: top / on_disk(f.name) for f in model.files}, top)

    def folder_of(self, model: ChosenModel, entry: Entry, base: Path) -> Path:
        if self.nests_parts and model.has_parts:
            return base / on_disk(model.name) / on_disk(entry.part_name)
        return base / on_disk(entry.model)

    def side_files(self, source: PulledModel, target: PulledModel) -> dict[Path, Copy]:
        shared = source.chosen.files if self.nests_parts else ()
        copies = {target.files[f.name]: Copy(source.files[f.name], f.sha256) for f in shared}
        for old, new in zip(source.parts, target.parts, strict=True):
            copies |= {new.files[f.name]: Copy(old.files[f.name], f.sha256) for f in old.engine.files}
        return copies

    def engines(self, source: PulledModel, target: PulledModel) -> dict[Path, Copy]:
        return {
            new.path: Copy(old.path, old.engine.sha256, self.format.header(old.engine, old.files))
            for old, new in zip(source.parts, target.parts, strict=True)
        }

    def notes(self, source: PulledModel, base: Path) -> dict[Path, Copy | bytes]:
        """The files that can be replaced beside an engine that stays."""
        model, notes = source.chosen, dict[Path, Copy | bytes]()
        for part in source.parts:
            folder, in_use = (self.folder_of(model, part.engine, each) for each in (base, self.root))
            described = part.engine.to_json() | model.origin.to_json()
            notes[folder / ENTRY] = json.dumps(described, indent=2).encode() + b"\n"
            notes |= {folder / n: data for n, data in self.documents(part.engine, part.files, in_use).items()}
            if part.kernel_cache and part.kernels:
                notes[folder / KERNEL_CACHE] = Copy(part.kernel_cache, part.kernels.sha256)
        return notes

    def paths(self, model: ChosenModel) -> set[Path]:
        """Every file that a pull may have written for the model."""
        made = (*self.format.generated, *FORMATS.get(model.origin.format, self.format).generated)
        found, names = self.locate(model, self.root), (ENTRY, KERNEL_CACHE, *made)
        beside = (self.folder_of(model, entry, self.root) / name for entry in model.entries for name in names)
        return {*self.side_files(found, found), *(part.path for part in found.parts), *beside}
