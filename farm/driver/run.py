"""What the stages of one submit share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from farm.driver.check_results import CheckResults
from farm.driver.durations import Durations
from farm.driver.pools import Pools
from farm.driver.references import References
from farm.driver.resolve import ResolvedSubmit
from farm.driver.results import BuildState
from farm.driver.runner import TaskRunner
from farm.graph.info import Source
from farm.planner.plan import Build
from farm.planner.requirements import Requirements
from farm.planner.targets import ResolvedTarget
from farm.records import Entry
from farm.scheduler.scheduler import Scheduler
from farm.store.channels import Release
from farm.store.leases import Lease
from farm.store.signing import Keys
from farm.store.store import Store
from farm.store.task_cache import TaskCache
from farm.util.progress import Progress
from farm.worker.options import RunOptions


@dataclass
class SubmitRun:
    """One submit under way. A plan has no `lease`, and writes nothing.

    `before` and `after` are the channel's releases. Each stage advances the `states` of the builds.
    A build has no state while a node with its requirements is `awaited`, to tell its version.
    """

    resolved: ResolvedSubmit
    store: Store
    keys: Keys
    pools: Pools
    progress: Progress
    before: Release | None
    lease: Lease | None = None
    after: Release | None = None
    builds: list[Build] = field(default_factory=list)
    states: list[BuildState] = field(default_factory=list)
    awaited: set[Requirements] = field(default_factory=set)
    settled: dict[tuple[int, int], ResolvedTarget] = field(default_factory=dict)
    held: set[str] = field(default_factory=set)
    queued: set[BuildState] = field(default_factory=set)
    analysis_listeners: dict[str, list[Callable[[], None]]] = field(default_factory=dict)
    build_listeners: dict[BuildState, Callable[[], None]] = field(default_factory=dict)

    @property
    def options(self) -> RunOptions:
        return self.resolved.options

    @property
    def published(self) -> tuple[Entry, ...]:
        return self.before.manifest.engines if self.before else ()

    @cached_property
    def cache(self) -> TaskCache:
        return TaskCache(self.store, self.keys)

    @cached_property
    def checks(self) -> CheckResults:
        insist = self.options.check_level == "compared"
        return CheckResults(self.cache, again=self.options.rebuild, insist=insist)

    @cached_property
    def durations(self) -> Durations:
        return Durations(self.store)

    @cached_property
    def runner(self) -> TaskRunner:
        def make_scheduler() -> Scheduler:
            pool = self.pools.workers(building=any(state.status == "to-build" for state in self.states))
            options = self.options
            return Scheduler(
                pool, wait=options.wait_seconds, most=options.concurrency, progress=self.progress
            )

        return TaskRunner(make_scheduler, self.cache)

    @cached_property
    def references(self) -> References:
        return References(self.cache, self.runner, self.progress)

    def is_ours(self, build: Build) -> bool:
        """Whether this run may make the engine: an external target's is made on its device."""
        return build.recipe is not None and (self.pools.on_device or not build.external)

    def tunes(self, build: Build) -> bool | None:
        """None if nobody says: then an engine that was tuned stays, and no other is tuned."""
        asked = build.model.config.tune if self.options.tune is None else self.options.tune
        if asked is None and self.options.rebuild:
            model = build.model
            slots = {(model.name, model.precision, model.variant, target) for target in build.target_names}
            return any(entry.tuning and entry.slot[:4] in slots for entry in self.published) or None
        return asked

    def share(self, source: Source) -> None:
        self.pools.share(source, self.store)
