"""The plain format, on which the others build."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from farm.compat.profiles import lies_in
from farm.records import RTX, Entry, Profile


@dataclass(frozen=True)
class Format:
    """The form in which a program reads an engine. This one is the bare plan, for TensorRT's own API.

    Objections and cautions are phrases, before which the caller puts the engine's name. `generated` names
    the files that are made for it. `files` are always an engine's side files, as pulled.
    """

    name: ClassVar[str] = "plain"
    title: ClassVar[str] = "TensorRT"
    loads_rtx: ClassVar[bool] = True
    generated: ClassVar[tuple[str, ...]] = ()

    def objection(self, entry: Entry) -> str | None:
        """Why the program cannot load the engine, if it cannot."""
        if entry.built_for.runtime == RTX and not self.loads_rtx:
            return f"is a TensorRT-RTX engine, which {self.title} does not load"
        return None

    def profiles(self, entry: Entry) -> tuple[Profile, ...]:
        """The shapes at which the program can run the engine."""
        return entry.profiles

    def cautions(self, entry: Entry) -> Iterator[str]:
        """What may go wrong although the engine loads."""
        served = self.profiles(entry)
        if not all(any(lies_in(profile, other) for other in served) for profile in entry.profiles):
            ranges = (", ".join(f"{n} {list(r.min)} to {list(r.max)}" for n, r in p.items()) for p in served)
            yield f"takes fewer shapes in {self.title} than it was built for: {'; '.join(ranges)}."

    def advice(self, entry: Entry, files: Mapping[str, Path]) -> str | None:
        """What the program has to be told in order to load the engine."""
        return None

    def header(self, entry: Entry, files: Mapping[str, Path]) -> bytes:
        """What stands before the plan in the engine's file."""
        return b""

    def documents(self, entry: Entry, files: Mapping[str, Path]) -> dict[str, bytes]:
        """Further files to write beside the engine."""
        return {}


def plugin_paths(entry: Entry, files: Mapping[str, Path]) -> str:
    """The libraries that must be opened before the engine, as Triton and ONNX Runtime take them."""
    names = () if entry.built_for.embeds_plugins else (file.name for file in entry.files if file.plugin)
    return ";".join(str(files[name]) for name in names)
