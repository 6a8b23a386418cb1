"""Where a run's work is done: on a cluster, on a Ray of our own, or in this process."""

import threading
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from farm.errors import BadInput, FarmError
from farm.graph.sources.resolve import share, token_for
from farm.planner.requirements import Node
from farm.scheduler.pool import LocalPool, Pool
from farm.store import layout
from farm.store.store import Store
from farm.util.progress import Event, Progress
from farm.worker.settings import RunSettings
from farm.worker.tasks import R, Task

if TYPE_CHECKING:
    from farm.cluster.pool import LocalRay


def store_settings() -> dict[str, str]:
    """What other machines must know to reach the same S3 server."""
    from farm.store.backends.s3_client import own_settings

    return own_settings()


class Pools:
    """The pools that a run can use. Nothing is started, joined or probed until it is needed."""

    def __init__(
        self, settings: RunSettings, address: str | None, progress: Progress, *, on_device: bool
    ) -> None:
        # Other machines lack this one's S3 endpoint, and get a token only with a task that needs it.
        self._token = settings.token
        if address:
            settings = replace(settings, store_settings=store_settings(), token=None)
        self.settings = settings
        self.on_device, self.is_remote, self._progress = on_device, bool(address), progress
        self._starts_ray, self._first = not address and not on_device, threading.Lock()
        self._machine = LocalPool(settings)
        self._local_ray: LocalRay | None = None
        self._unreachable = False
        self._tokens: dict[str, str | None] = {}
        self.pool: Pool = self._machine
        if address:
            from farm.cluster.pool import RayPool

            self.pool = RayPool(settings, address, progress)

    def require_shared_store(self, key: str) -> None:
        """Name an object that every node must see, to show that it has the same store."""
        self.pool.settings = replace(self.pool.settings, lease_key=key)

    def prepared(self, task: Task[R], store: Store) -> Task[R]:
        """The task, made ready for another machine if it goes to one."""
        if not self.is_remote or task.source is None:
            return task
        if task.source.address not in self._tokens:
            share(task.source, store, self._progress)
            self._tokens[task.source.address] = token_for(task.source, self._token)
        needs = task.requirements
        if needs.runtime is None:
            # A node with room to run the graph is preferred. If there is none, the estimate may be too high.
            sizes = [node.memory for node in self.pool.nodes() if needs.met_by(node)]
            if (least := min(task.estimate.memory, max(sizes, default=0))) > min(sizes, default=0):
                needs = replace(needs, memory=least)
        return replace(task, requirements=needs, token=self._tokens[task.source.address])

    def _ray(self) -> "LocalRay":
        from farm.cluster.pool import LocalRay

        self._local_ray = self._local_ray or LocalRay(self._machine, self._progress)
        return self._local_ray

    def warm_up(self, store: Store, *, rebuild: bool) -> None:
        """Start Ray beside other slow work, if nothing can be cached. Only the first call counts."""
        due = self._starts_ray and self._first.acquire(blocking=False)
        with suppress(FarmError):  # The run reports a fault of the store, and waits out one that may pass.
            if due and (rebuild or next(store.backend.list(layout.BUILDS), None) is None):
                self._ray().warm_up()

    def workers(self, *, building: bool) -> Pool:
        """Checks alone need no Ray on this machine."""
        if not (building and self._starts_ray):
            return self.pool
        self._ray().warm_up()
        return self._ray()

    def gpu_nodes(self) -> list[Node]:
        at_hand = self.is_reachable() if self.is_remote else self._machine.has_gpu
        return [node for node in self.pool.nodes() if node.gpus] if at_hand else []

    def is_reachable(self) -> bool:
        """A cluster that is down does not fail a submit that has nothing to build."""
        try:
            if self.is_remote and not self._unreachable:
                self.pool.nodes()
        except BadInput:
            raise
        except FarmError as error:
            self._unreachable = True
            self._progress(Event("warning", f"{error} No further analyses or checks were made."))
        return not self._unreachable

    def await_gpu_nodes(self) -> None:
        """Give GPU nodes that are slow to answer their probe the chance to make a check."""
        if self.is_remote and not self._unreachable:
            self.pool.await_probes(gpus_only=True)

    def close(self) -> None:
        self._first.acquire(blocking=False)  # A thread that is still reading a graph must not start Ray.
        try:
            if self._local_ray:
                self._local_ray.close()
        finally:
            self.pool.close()
