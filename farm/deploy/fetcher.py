"""From the chosen models to verified files in the cache."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from farm.deploy.cache import CacheChanged, CachedFile
from farm.deploy.choose import EngineQuery, kernel_cache
from farm.deploy.names import ENGINE, KERNEL_CACHE
from farm.deploy.record import ChosenModel
from farm.deploy.release_source import BlobRefused, ReleaseSource, absent_or_refused
from farm.deploy.results import PulledEngine, PulledModel
from farm.errors import FarmError, StoreUnavailable
from farm.records import Blob, Entry
from farm.store.delta import Transfer
from farm.util.progress import Event, Progress


class NotCached(StoreUnavailable):
    """The cache lacks a file, and the store is not to be asked."""


class Fetcher:
    """Fetches for one pull, and counts the bytes of each engine. `online` ends with an outage."""

    def __init__(self, source: ReleaseSource, query: EngineQuery, recheck: bool, progress: Progress) -> None:
        self._source, self.query, self.recheck, self._progress = source, query, recheck, progress
        self.online = True
        self._transfers: dict[str, Transfer] = defaultdict(Transfer)
        self._rechecked: set[Path] = set()

    def fetch(self, models: Iterable[ChosenModel]) -> list[PulledModel]:
        pulled = [self.with_kernels(_gathered(model, self._download)) for model in models]
        # A trim or a fault may have taken one model while the next was on its way.
        if not all(self.cached(model.chosen) for model in pulled):
            raise CacheChanged
        return pulled

    def cached(self, model: ChosenModel) -> PulledModel | None:
        try:
            return _gathered(model, self._look_up)
        except NotCached:
            return None

    def with_kernels(self, model: PulledModel) -> PulledModel:
        return replace(model, parts=tuple(map(self.kernels_for, model.parts)))

    def kernels_for(self, part: PulledEngine) -> PulledEngine:
        """The engine with its kernel cache from the cache, if one is to be had."""
        if kernels := kernel_cache(part.engine, self.query.device):
            try:
                path = self._download(part.engine, kernels, KERNEL_CACHE)
                return replace(part, kernel_cache=path, kernels=kernels)
            except NotCached:
                pass
            except FarmError as error:
                self.warn(
                    f'"{part.engine.model}" comes without its kernel cache, so it will start slower: {error}'
                )
                self._source.deadline.restart()
        return replace(part, kernel_cache=None, kernels=None)

    def counted(self, model: PulledModel) -> PulledModel:
        """The model with the bytes that this pull has fetched for it."""
        sizes = (self._transfers[part.engine.model] for part in model.parts)
        parts = (
            replace(part, downloaded_bytes=size.downloaded, reused_bytes=size.reused, changed=model.changed)
            for part, size in zip(model.parts, sizes, strict=True)
        )
        return replace(model, parts=tuple(parts))

    def warn(self, message: str) -> None:
        self._progress(Event("warning", message))

    def _look_up(self, entry: Entry, blob: Blob, name: str) -> Path:
        file = CachedFile(blob, name)
        if not file.is_intact(self.recheck and file.path not in self._rechecked):
            raise NotCached(f'The cache lacks {name} of "{entry.model}".')
        self._rechecked.add(file.path)
        return file.path

    def _download(self, entry: Entry, blob: Blob, name: str) -> Path:
        try:
            return self._look_up(entry, blob, name)
        except NotCached:
            if not self.online:
                raise
        file = CachedFile(blob, name)
        title = f"{entry.model} { {ENGINE: entry.precision, KERNEL_CACHE: 'kernel cache'}.get(name, name) }"
        with absent_or_refused("the file is missing", BlobRefused):
            size = file.fetch(self._source.store, title, self._progress, self.recheck, self._source.deadline)
        self._transfers[entry.model] += size
        self._rechecked.add(file.path)
        return file.path


def _gathered(model: ChosenModel, get: Callable[[Entry, Blob, str], Path]) -> PulledModel:
    parts = tuple(
        PulledEngine(
            get(entry, entry, ENGINE), entry, 0, {f.name: get(entry, f, f.name) for f in entry.files}
        )
        for entry in model.entries
    )
    return PulledModel(model, parts, {f.name: get(model.entries[0], f, f.name) for f in model.files})
