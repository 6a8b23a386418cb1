"""The timing cache that classic builds share through the store. It only saves time, so it fails no build."""

from contextlib import suppress

from farm.compat.gpus import gpu_model
from farm.errors import FarmError
from farm.planner.recipe import Recipe
from farm.store import layout
from farm.util.backoff import Backoff
from farm.util.hashing import hash_value
from farm.worker.task_context import TaskContext


class SharedTimingCache:
    """One build's copy, in `file`, of the cache for its GPU model, toolchain and compatibility flags."""

    def __init__(self, recipe: Recipe, context: TaskContext) -> None:
        assert context.gpu is not None
        owner = [gpu_model(context.gpu.name), context.toolchain.version, context.toolchain.cuda]
        self._key = f"{layout.HINTS}timing/{hash_value([owner, recipe.parts['compatibility flags']])}.cache"
        self._context = context
        self._tag: str | None = None
        self.file = context.folder / "timing.cache"

    def fetch(self) -> bool:
        """Tells whether the store has one."""
        with suppress(FarmError):
            if shared := self._context.store.backend.read(self._key):
                self.file.write_bytes(shared.data)
                self._tag = shared.tag
        return self._tag is not None

    def publish(self) -> None:
        """Replace the version that was fetched. What other builds have added since is merged in first."""
        context, other = self._context, self.file.with_name("other-timing.cache")
        request = {"op": "merge_timings", "into": str(self.file), "other": str(other)}
        with suppress(FarmError, FileNotFoundError):
            for _ in Backoff(5):
                if context.store.backend.swap(self._key, self.file.read_bytes(), self._tag):
                    return
                newer = context.store.backend.read(self._key)
                self._tag = newer.tag if newer else None
                if newer:
                    other.write_bytes(newer.data)
                    context.builder.call(context.toolchain, request, context.folder)
