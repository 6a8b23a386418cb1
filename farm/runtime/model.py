"""A model of several engines, such as an encoder and a decoder."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NoReturn

from farm.errors import BadInput
from farm.runtime.engine import Engine
from farm.util.text import suggest


class LoadedModel(Mapping[str, Engine]):
    """The parts of a model by name, all from one release. `farm.load` makes one.

    They share one stream and one scratch buffer. `files` has the path of each of the model's side files.
    """

    def __init__(self, name: str, parts: Mapping[str, Engine], files: Mapping[str, Path]) -> None:
        self.name, self._parts, self.files = name, dict(parts), dict(files)

    def __getitem__(self, part: str) -> Engine:
        if part not in self._parts:
            raise KeyError(f'"{self.name}" has no part "{part}". {suggest(str(part), self._parts)}')
        return self._parts[part]

    def __call__(self, *inputs: object, **named: object) -> NoReturn:
        raise BadInput(f'"{self.name}" has several parts. Call one, like model["{next(iter(self))}"](...).')

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    @property
    def loaded(self) -> bool:
        return all(part.loaded for part in self.values())

    def hold(self) -> AbstractContextManager["LoadedModel"]:
        """A block in which the model stays on one release. Only with `watch=True` does it ever change."""
        return nullcontext(self)

    def load(self) -> None:
        for part in self.values():
            part.load()

    def unload(self) -> None:
        for part in self.values():
            part.unload()

    def __enter__(self) -> "LoadedModel":
        self.load()
        return self

    def __exit__(self, *exception: object) -> None:
        self.unload()

    def __repr__(self) -> str:
        return f"<LoadedModel {self.name}: {', '.join(self)}>"
