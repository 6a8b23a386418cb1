"""One run of a driver: where its coroutines get the results of tasks."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar, cast

from farm.checks.verdicts import Verdicts
from farm.driver.durations import Durations
from farm.driver.pools import Pools
from farm.driver.published import Published
from farm.driver.results import BuildOutcome
from farm.errors import StoreUnavailable
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.planner.requirements import Requirements
from farm.records import Blob, EngineArtifact, TaskRecord
from farm.scheduler.loop import Loop, Promise, Work
from farm.scheduler.scheduler import Scheduler
from farm.store.channels import Release, read_channel, require_trusted, require_writable
from farm.store.leases import Lease, writing
from farm.store.signing import Keys
from farm.store.store import Store
from farm.store.task_cache import TaskCache
from farm.util.progress import Event, Progress
from farm.worker.outbox import Outbox, PendingResult
from farm.worker.tasks import Completed, Failed, Result, Task, Unschedulable

R = TypeVar("R", bound=TaskRecord)
T = TypeVar("T")
# The result of any task in a plan, and on a cluster that is down while nothing has to be built.
NOT_RUN = Unschedulable("It was not started.")


@contextmanager
def running(pools: Pools, store: Store, keys: Keys, progress: Progress) -> Iterator["Run"]:
    """A run that may write. Its workers are stopped before its lease ends, as they write under it."""
    with pools.settings.driving(store) as patient, writing(patient, progress) as lease, closing(pools):
        pools.require_shared_store(lease.key)
        yield Run(pools, patient, keys, progress, lease)


class Run(Loop):
    """What the steps of a submit, an analysis or a verify share. A plan has no `lease`, and runs no task."""

    def __init__(
        self, pools: Pools, store: Store, keys: Keys, progress: Progress, lease: Lease | None = None
    ) -> None:
        super().__init__()
        self.pools, self.store, self.keys, self.progress, self.lease = pools, store, keys, progress, lease
        self.options, self.cache = pools.settings.options, TaskCache(store, keys)
        self.is_building = False
        self.for_other_devices: set[Requirements] = set()
        self._scheduler: Scheduler | None = None
        self._wants_scheduler: Promise[Scheduler] | None = None
        self._quiet = Promise[None]()

    @cached_property
    def before(self) -> Release | None:
        """The channel's release, as the run found it."""
        if release := read_channel(self.store, self.options.channel):
            if self.lease:
                require_writable(release, self.options.channel, self.keys)
            require_trusted(release.step, self.options.channel, self.keys)
        return release

    @cached_property
    def published(self) -> Published:
        return Published(self.before.manifest.engines if self.before else ())

    @cached_property
    def verdicts(self) -> Verdicts:
        return Verdicts(self.cache, self.published.entries)

    @cached_property
    def durations(self) -> Durations:
        return Durations(self.store)

    def result(self, task: Task[R], *, again: bool = False) -> Promise[Result[R]]:
        """A task's record: from the task cache or else, and with `again`, from a worker.

        All who ask for one key get one result. A new record is stored before anyone gets it.
        """
        return self.once(task.key, partial(self._result, task, again))

    async def _result(self, task: Task[R], again: bool) -> Result[R]:
        if not again and (found := await self.cached(task.kind, task.place)):
            return Completed(found)
        if not self.lease:
            return NOT_RUN
        scheduler = await self._scheduling()
        if not (self.is_building or self.pools.is_reachable()):
            return NOT_RUN
        pending = self._unwritten(task)
        result: Result[R]
        result = pending.result if pending else await scheduler.add(self.pools.prepared(task, self.store))
        if isinstance(result, Completed):
            with suppress(OSError):
                pending = pending or self._outbox.put(task.key, result)
            write = partial(self._write, task, result.record, pending, again)
            result = replace(result, record=await self.in_thread(write, writes=True))
        ended = "failed" if isinstance(result, Failed) else "unschedulable"
        detail = task.describe(result) if isinstance(result, Completed) else ended
        self.progress(Event(task.activity, task.name, finished=True, detail=detail))
        return result

    async def stored(self, kind: type[R], place: str) -> R | None:
        """A record that this run may have written since it was looked for."""
        return (await self.in_thread(partial(self.cache.read, kind, [place]))).get(place)

    def cached(self, kind: type[R], place: str) -> Promise[R | None]:
        return cast(Promise[R | None], self.in_bulk(self.cache.find, (kind, place)))

    async def has(self, blob: Blob) -> bool:
        return not await self.in_bulk(self._missing, Blob(sha256=blob.sha256, size=blob.size))

    async def with_engine(
        self, outcome: BuildOutcome, engine: EngineArtifact, recipe: Recipe
    ) -> BuildOutcome:
        """The outcome with its engine, once all that GPUs have found out about that is known."""
        await self.load_verdicts(engine.sha256)
        return outcome.with_engine(engine, recipe)

    def load_verdicts(self, engine: str) -> Promise[None]:
        async def load() -> None:
            self.verdicts.learn(await self.in_bulk(self.verdicts.fetch, engine) or ())

        return self.once(("verdicts", engine), load)

    def is_ours(self, build: Build) -> bool:
        """Whether this run may make the engine: an external target's is made on its own device."""
        here = self.pools.on_device and build.requirements not in self.for_other_devices
        return build.recipe is not None and (here or not build.external)

    async def node_for(self, requirements: Requirements) -> None:
        """Wake a node for some work, and wait until it has come or none will."""
        await (await self._scheduling()).node_waits.add(requirements)

    def late_gpus(self) -> Promise[None]:
        """Wait until all other work is done, and the GPU nodes that came meanwhile have been probed."""
        return self._quiet

    def complete(self, work: Work[T]) -> T:
        """Run a coroutine, and all that it starts, to the end.

        If the store goes down, the tasks under way still end, so that their results are kept.
        """
        promise, going = self.start(work), True
        with closing(self):
            while going:
                try:
                    going = self._turn()
                except StoreUnavailable as error:
                    if not self._scheduler:
                        raise
                    self._scheduler.store.give_up(error)
        if self._scheduler and self._scheduler.store.is_down:
            raise self._scheduler.store.error()
        return promise.result()

    def _turn(self) -> bool:
        """Run the coroutines, and then wait for what they await. False once nothing is left."""
        self.advance()
        scheduler = self._scheduler
        if scheduler and scheduler.is_busy:
            scheduler.turn(more_to_come=self.awaits_threads)
        elif self.awaits_threads:
            self.advance(block=True)
        elif self.is_done or (scheduler and scheduler.store.is_down):
            return False
        elif self._wants_scheduler and not scheduler:
            pool, options = self.pools.workers(building=self.is_building), self.options
            self._scheduler = Scheduler(pool, options.wait_seconds, options.concurrency, self.progress)
            self._wants_scheduler.set_result(self._scheduler)
        else:
            self.pools.await_gpu_nodes()
            quiet, self._quiet = self._quiet, Promise()
            quiet.set_result(None)
        return True

    def _scheduling(self) -> Promise[Scheduler]:
        """It starts when the first look-ups have ended: then it is known whether Ray is needed at all."""
        self._wants_scheduler = self._wants_scheduler or Promise()
        return self._wants_scheduler

    def _missing(self, blobs: list[Blob]) -> dict[Blob, bool]:
        gone = self.store.missing(blobs)
        return {blob: blob.sha256 in gone for blob in blobs}

    @cached_property
    def _outbox(self) -> Outbox:
        return Outbox(self.pools.settings, driver=True)

    def _unwritten(self, task: Task[R]) -> PendingResult | None:
        """The task's record, if an earlier run here got it and could not write it."""
        pending = self._outbox.take(task, self.store)
        if pending and not self.cache.whole({task.place: pending.result.record}):
            pending.release(keep=False)
            return None
        return pending

    def _write(self, task: Task[R], record: R, pending: PendingResult | None, again: bool) -> R:
        """Another writer's record counts in the place of ours, unless the task was run `again`."""
        written = False
        try:
            for place in task.places(record):
                record = self.cache.put(place, record, replace=again)
            written = True
            return record
        finally:
            if pending:
                pending.release(keep=not written)
