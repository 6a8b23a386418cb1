"""Where a pull puts models: the cache itself, on which folders and running programs build."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from farm.deploy.cache import lock_path, locked
from farm.deploy.fetcher import Fetcher
from farm.deploy.formats import FORMATS
from farm.deploy.formats.base import Format
from farm.deploy.record import ChosenModel, RecordKeeper
from farm.deploy.results import PulledModel
from farm.util.deadline import stopping


class Destination:
    """The cache as a destination: a model is in place as soon as the record names it.

    `record` is None where the cache's own serves. `label` tells this destination from others.
    """

    kind = "cache"
    label = ""
    format: Format = FORMATS["plain"]
    record: RecordKeeper | None = None

    def finish_swap(self, stop: threading.Event | None) -> None:
        """Complete what a pull that was killed had begun to put in place."""

    def find(self, model: ChosenModel, fetcher: Fetcher) -> PulledModel | None:
        """The model's files, if they are in place and verified."""
        return fetcher.cached(model)

    def approve(self, models: Sequence[ChosenModel], replaced: Sequence[ChosenModel]) -> None:
        """Refuse models that cannot be put in place. This runs before they are downloaded."""

    def reserved(self, scope: str, stop: threading.Event | None) -> AbstractContextManager[None]:
        """A block in which no other pull stages or swaps."""
        return locked(lock_path(scope), stopping(stop), optional=True)

    def stage(self, models: Sequence[PulledModel], waiting: Callable[[], None]) -> list[PulledModel]:
        """Make verified files of these cached models ready beside the old. A second call mends them."""
        return list(models)

    def on_view(self, staged: Sequence[PulledModel]) -> AbstractContextManager[list[PulledModel]]:
        """The staged models as a health check gets them."""
        return nullcontext(list(staged))

    def swap(self, staged: Sequence[PulledModel], replaced: Sequence[ChosenModel]) -> list[PulledModel]:
        """Put all the staged models in place, or none."""
        return list(staged)

    def refresh(self, model: PulledModel, fetcher: Fetcher) -> PulledModel:
        """Bring up to date what lies beside engines that stay."""
        return fetcher.with_kernels(model)
