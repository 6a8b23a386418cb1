"""Pinning the graphs of a submit to their hashes."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from farm.config.addresses import on_disk
from farm.config.models import ModelConfig
from farm.driver.options import BuildOptions
from farm.driver.selection import Precisions
from farm.errors import BadInput, Transient, errors_at
from farm.graph.info import Source
from farm.graph.sources.hub import repository_of
from farm.graph.sources.resolve import resolve
from farm.util.progress import Progress


def about(model: ModelConfig) -> AbstractContextManager[None]:
    """Errors begin with the model's place in its job file, if it has one."""
    return errors_at(model.subject) if model.place else nullcontext()


class Graphs:
    """The graphs of one submit. `sources` has each that was pinned, by its address in the job file."""

    def __init__(self, options: BuildOptions, progress: Progress) -> None:
        self.sources: dict[str, Source] = {}
        self._options, self._progress = options, progress

    def pin(self, wanted: Iterable[tuple[ModelConfig, Precisions]]) -> None:
        """Fetch the graphs that models need for these precisions, side by side and each once."""
        users = {model.graph(each): model for model, precisions in wanted for each in precisions}
        users |= {model.baseline_graph: model for model in users.values() if model.baseline_graph}
        folder, new = self._options.onnx_dir, [address for address in users if address not in self.sources]
        places = _copies([*self.sources, *new], Path(folder).expanduser()) if folder else {}

        def pin(address: str) -> Source:
            with about(users[address]):
                return resolve(
                    places.get(address, address), token=self._options.api_key, progress=self._progress
                )

        pool = ThreadPoolExecutor(8)
        try:
            self.sources |= zip(new, pool.map(pin, new), strict=True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def of(self, model: ModelConfig) -> dict[str, Source]:
        """Those of a model's graphs that are pinned: by precision, or under "" its only one."""
        addresses = model.onnx if isinstance(model.onnx, dict) else {"": model.onnx}
        return {key: self.sources[address] for key, address in addresses.items() if address in self.sources}

    def commits(self, models: Iterable[ModelConfig]) -> dict[str, str]:
        """The one commit at which these models read each repository of the hub."""
        commits: dict[str, str] = {}
        for source in (source for model in models for source in self.of(model).values()):
            place = repository_of(source.address)
            if source.revision and commits.setdefault(place, source.revision) != source.revision:
                raise Transient(
                    f"The graphs at {place} were read at two commits, as it moved.\nSubmit again."
                )
        return commits


def _copies(addresses: Iterable[str], folder: Path) -> dict[str, str]:
    """Repositories may have the same layout, and one file must not stand for two graphs."""
    places = {address: on_disk(address, folder) for address in addresses if "://" in address}
    owners: dict[str, str] = {}
    for address, place in places.items():
        if owners.setdefault(place, address) != address:
            raise BadInput(
                f"--onnx-dir: {place} would stand for both {owners[place]} and {address}.\n"
                "Put each repository in a folder of its name, or select the models of one."
            )
    return places
