"""Where a run's work is done: on a cluster, on a Ray of our own, or in this process."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from farm.errors import BadInput, FarmError
from farm.graph.info import Source
from farm.graph.sources.resolve import share
from farm.planner.requirements import Node
from farm.records import Blob
from farm.scheduler.pool import LocalPool, Pool
from farm.store import layout
from farm.store.store import Store
from farm.util.progress import Event, Progress
from farm.worker.options import RunOptions
from farm.worker.settings import RunSettings

if TYPE_CHECKING:
    from farm.cluster.pool import LocalRay


def store_settings() -> dict[str, str]:
    """What other machines must know to reach the same S3 server."""
    from farm.store.backends.s3_client import own_settings

    return own_settings()


def settings_for(store: Store, options: RunOptions, address: str | None, api_key: str | None) -> RunSettings:
    """Other machines have neither this one's S3 endpoint nor its user's login to the hub."""
    if not address:
        return RunSettings(store.url, options, token=api_key)
    from huggingface_hub import get_token

    return RunSettings(store.url, options, store_settings=store_settings(), token=api_key or get_token())


class Pools:
    """The pools that a run can use. Nothing is started, joined or probed until it is needed."""

    def __init__(
        self, settings: RunSettings, address: str | None, progress: Progress, *, on_device: bool
    ) -> None:
        self.on_device, self.is_remote, self._progress = on_device, bool(address), progress
        self._starts_ray, self._first = not address and not on_device, threading.Lock()
        self._machine = LocalPool(settings)
        self._local_ray: LocalRay | None = None
        self._unreachable = False
        self._shared: set[str] = set()
        self.pool: Pool = self._machine
        if address:
            from farm.cluster.pool import RayPool

            self.pool = RayPool(settings, address, progress)

    def require_shared_store(self, key: str) -> None:
        """Name an object that every node must see, to show that it has the same store."""
        self.pool.settings = replace(self.pool.settings, lease_key=key)

    def share(self, source: Source, store: Store) -> None:
        """Put a local graph into the store, if a task for it goes to another machine."""
        if self.is_remote and source.is_local and source.sha256 not in self._shared:
            self._shared.add(source.sha256)
            if store.missing(Blob(sha256=file.sha256, size=file.size) for file in source.files):
                share(source, store, self._progress)

    def _ray(self) -> "LocalRay":
        from farm.cluster.pool import LocalRay

        self._local_ray = self._local_ray or LocalRay(self._machine, self._progress)
        return self._local_ray

    def warm_up(self, store: Store, *, rebuild: bool) -> None:
        """Start Ray during a download or a probe, if nothing can be cached. Only the first call counts."""
        due = self._starts_ray and self._first.acquire(blocking=False)
        if due and (rebuild or next(store.backend.list(layout.BUILDS), None) is None):
            self._ray().warm_up()

    def workers(self, *, building: bool) -> Pool:
        """Checks alone need no Ray on this machine."""
        if not (building and self._starts_ray):
            return self.pool
        self._ray().warm_up()
        return self._ray()

    def gpu_nodes(self) -> list[Node]:
        """Checks are made where they can be, so a cluster that is down does not fail a cached submit."""
        if self._unreachable or not (self.is_remote or self._machine.has_gpu):
            return []
        try:
            return [node for node in self.pool.nodes() if node.gpus]
        except BadInput:
            raise
        except FarmError as error:
            self._unreachable = True
            self._progress(Event("warning", f"{error} No further checks were made."))
            return []

    @property
    def is_reachable(self) -> bool:
        return not self._unreachable

    def await_gpu_nodes(self) -> None:
        """Give GPU nodes that are slow to answer their probe the chance to make a check."""
        if self.is_remote and not self._unreachable:
            self.pool.await_probes(gpus_only=True)

    def close(self) -> None:
        try:
            if self._local_ray:
                self._local_ray.close()
        finally:
            self.pool.close()
