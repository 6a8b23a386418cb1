"""One submit: plan, find what is cached, build and check the rest, publish."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from farm.compat.gpus import JETSON_CCS
from farm.driver.build_cache import BuildCache, Found
from farm.driver.cache_miss import CacheMisses
from farm.driver.check_cache import CheckCache
from farm.driver.durations import Durations
from farm.driver.pools import Pools
from farm.driver.publish import held_models, merged
from farm.driver.resolve import ResolvedSubmit
from farm.driver.results import FINISHED, BuildState, SubmitResult
from farm.errors import BadInput
from farm.graph.sources.resolve import share
from farm.planner.plan import Build, plan_builds
from farm.planner.requirements import Node, Requirements
from farm.planner.version_resolver import VersionResolver
from farm.records import Blob, Check, LogRecord, Manifest
from farm.scheduler.autoscaling import await_nodes, no_node_for
from farm.scheduler.queue import Ticket
from farm.scheduler.scheduler import Scheduler
from farm.store import layout
from farm.store.backends.retry import patiently
from farm.store.channels import Release, move_channel, read_channel, require_trusted, require_writable
from farm.store.failed_checks import stands
from farm.store.leases import Lease
from farm.store.signing import Keys
from farm.store.store import Store, describe_file
from farm.util.progress import Event, Progress
from farm.util.text import format_size
from farm.worker.tasks import BuildTask, CheckTask, Result, Task

# A build peaks at about three times its graph, on top of the builder itself.
_MEMORY_FACTOR, _MEMORY_BASE = 3.2, 400 << 20


def upload_files(order: ResolvedSubmit, store: Store) -> None:
    """Side files, plugins and samples go up before any worker or manifest names them."""
    blobs = {file.sha256: file for job in order.jobs for file in job.files}
    samples = (
        blob for job in order.jobs if job.verify for blob in (job.verify.inputs, job.verify.outputs) if blob
    )
    for digest in store.missing([*blobs.values(), *samples]):
        path = Path(order.uploads[digest])
        if (blob := describe_file(path)).sha256 != digest:
            raise BadInput(f"{path} changed during the submit. Run it again.")
        store.put_file(path, blob=blob)


class Driver:
    def __init__(
        self, order: ResolvedSubmit, store: Store, keys: Keys, site: Pools, progress: Progress
    ) -> None:
        self._order, self._store, self._keys, self._site, self._progress = order, store, keys, site, progress
        self._cache = BuildCache(store, keys)
        self._check_cache = CheckCache(
            store, keys, again=order.rebuild, insist=order.require_check == "compared"
        )
        self._release = read_channel(store, order.channel)
        self._published = self._release.manifest.engines if self._release else ()
        self._works: list[BuildState] = []
        self._waiting: dict[str, list[BuildState]] = defaultdict(list)
        self._shared: set[str] = set()

    def plan(self) -> SubmitResult:
        if self._release:
            require_trusted(self._release.step, self._order.channel, self._keys)
        builds = self._builds(())
        if self._unsettled(builds):
            builds = self._builds(self._site.pool.nodes())
        self._look_up(builds)
        self._judge()
        return self._result(self._release, set())

    def submit(self, lease: Lease) -> SubmitResult:
        require_writable(self._release, self._order.channel, self._keys)
        builds, pool = self._builds(()), self._site.pool
        pool.expect(build.requirements for build in builds if self._is_ours(build))
        if unsettled := self._unsettled(builds):
            self._site.warm_up(self._store, rebuild=self._order.rebuild)
            builds = self._builds(await_nodes(pool, unsettled, self._order.wait, self._progress))
        self._look_up(builds)
        self._leave_to_other_devices()
        upload_files(self._order, self._store)
        self._run()
        move = partial(
            move_channel, lease, self._order.channel, self._change, action="submit", keys=self._keys
        )
        return self._result(patiently(lambda: move(known=self._release)), self._held())

    def _held(self) -> set[str]:
        return held_models(self._works, self._order.allow_partial)

    def _change(self, current: Release | None) -> Manifest:
        if current and current.digest != (self._release and self._release.digest):
            # Whoever moved the channel may have found one of these engines wrong.
            self._check_cache.load({entry.sha256 for work in self._works for entry in work.entries}, ())
        failures, manifest = self._judge(), current.manifest if current else Manifest()
        self._require_checks()
        held = self._held()
        moving = [work for work in self._works if work.build.model.config.name not in held]
        wrong = [
            old for old in manifest.engines if old.sha256 in failures and stands(failures[old.sha256], old)
        ]
        return merged(manifest, moving, withdrawn=wrong, prune=self._order.prune)

    def _leave_to_other_devices(self) -> None:
        """A device builds the external versions that it has, and the others wait for theirs."""
        external = [work for work in self._works if work.build.external and self._is_ours(work.build)]
        if any(work.status == "to-build" for work in external):
            foreign = [
                work for work in external if not any(work.build.requirements.offers(self._site.pool.nodes()))
            ]
            for work in foreign if len(foreign) < len(external) else ():
                work.status = "external" if work.status == "to-build" else work.status

    def _builds(self, nodes: Sequence[Node]) -> list[Build]:
        order = self._order
        sticky = [entry for entry in self._published if not (order.upgrade and order.selects(entry.target))]
        return plan_builds(order.jobs, VersionResolver(sticky, nodes, order.defaults), order.selects)

    def _is_ours(self, build: Build) -> bool:
        return build.recipe is not None and (self._site.on_device or not build.external)

    def _unsettled(self, builds: list[Build]) -> set[Requirements]:
        """The needs whose exact toolchain only a node can tell."""
        return {
            build.requirements
            for build in filter(self._is_ours, builds)
            if build.key is None or (build.requirements.l4t is None and build.targets[0].cc in JETSON_CCS)
        }

    def _look_up(self, builds: list[Build]) -> None:
        rebuild, reasons = self._order.rebuild, CacheMisses(self._published)
        found = self._cache.find((b for b in builds if not (rebuild and self._is_ours(b))), self._published)
        for build in builds:
            work = BuildState(build, "skipped", build.skipped)
            if build in found:
                work.fill(found[build], "cached")
            elif build.recipe:
                work.status = "to-build" if self._is_ours(build) else "external"
                work.reason = "--rebuild" if rebuild else reasons.why_not_cached(build)
            self._works.append(work)
        self._check_cache.load({each.engine.sha256 for each in found.values()}, self._published)

    @cached_property
    def _durations(self) -> Durations:
        return Durations(self._store)

    @cached_property
    def _scheduler(self) -> Scheduler:
        order = self._order
        pool = self._site.workers(building=bool(self._waiting))
        return Scheduler(
            pool, self._finished, wait=order.wait, most=order.concurrency, progress=self._progress
        )

    def _run(self) -> None:
        for work in (work for work in self._works if work.status == "to-build"):
            if work.build.key:
                self._waiting[work.build.key].append(work)
            else:
                _refuse(work, no_node_for(work.build.requirements, self._site.pool))
        for key, (work, *_) in self._waiting.items():
            self._scheduler.add(self._ticket(key, work))
        self._check_all()
        if self._waiting:
            self._durations.save()
        if self._order.require_check:
            await_nodes(self._site.pool, self._lacking_checks(), self._order.wait, self._progress)
        if self._waiting or self._order.require_check:
            # Nodes may have come meanwhile.
            self._check_all()

    def _ticket(self, key: str, work: BuildState) -> Ticket[Task]:
        build, source = work.build, work.build.model.source
        assert build.recipe is not None
        self._share(work)
        task = BuildTask(key, work.name, source, build.recipe, build.model.shapes.valued)
        memory = int(_MEMORY_FACTOR * source.size) + _MEMORY_BASE
        graph = source.sha256 + build.recipe.parts["rewrites"]
        return Ticket(task, build.requirements, self._durations.estimate(build), memory, graph)

    def _share(self, work: BuildState) -> None:
        source = work.build.model.source
        if self._site.is_remote and source.is_local and source.sha256 not in self._shared:
            self._shared.add(source.sha256)
            if self._store.missing(Blob(sha256=file.sha256, size=file.size) for file in source.files):
                share(source, self._store, self._progress)

    def _check_all(self) -> None:
        for work in self._works:
            self._check(work)
        self._scheduler.run()

    def _check(self, work: BuildState) -> None:
        for entry in work.entries:
            if work.status == "built" or self._check_cache.is_open(entry):
                nodes, meant = self._site.gpu_nodes(), {*entry.built_for.cc, *entry.unchecked}
                for ticket in self._check_cache.tickets(entry, work.build.model.source, nodes, meant):
                    self._share(work)
                    self._scheduler.add(ticket)

    def _finished(self, task: Task, result: Result) -> None:
        if isinstance(task, CheckTask):
            self._check_cache.record(task, result)
            self._progress(Event("check", task.name, finished=True, detail=result.summary))
        else:
            self._scheduler.background.add(partial(self._record, task, result), partial(self._built, task))

    def _record(self, task: BuildTask, result: Result) -> tuple[Result, bool]:
        """Write a build's record and logs. Gives the first engine, and if it has check_cache."""
        if result.engine:
            record = partial(self._cache.record, task.recipe, result.engine, replace=self._order.rebuild)
            result = replace(result, engine=patiently(record))
        if log := result.log:
            status = "built" if result.engine else "failed"
            for build in (work.build for work in self._waiting[task.id]):
                job = build.model
                note = LogRecord(
                    key=task.id, status=status, log=log, precision=job.precision, targets=build.target_names
                )
                place = layout.log_key(job.config.name, task.id)
                patiently(partial(self._store.backend.write, place, note.encode()))
        engine = result.engine
        return result, bool(
            engine and patiently(partial(self._check_cache.exist, engine.sha256, self._published))
        )

    def _built(self, task: BuildTask, recorded: tuple[Result, bool]) -> None:
        result, judged = recorded
        works, engine = self._waiting[task.id], result.engine
        if engine:
            if judged:
                patiently(partial(self._check_cache.load, {engine.sha256}, self._published))
            self._durations.note(works[0].build, result.seconds)
        for work in works:
            work.logged = result.log is not None
            if engine:
                work.fill(Found(engine, work.build.recipe or task.recipe), "built")
                work.seconds = round(result.seconds, 2)
                self._check(work)
            else:
                _refuse(work, result)
        detail = f"{format_size(engine.size)} in {result.seconds:.1f} s" if engine else works[0].status
        self._progress(Event("build", task.name, finished=True, detail=detail))

    def _judge(self) -> dict[str, Check]:
        """Apply the check_cache, and give the failed check of each engine that has one."""
        failures = {}
        for work in self._works:
            work.entries = tuple(map(self._check_cache.applied, work.entries))
            for entry in work.entries:
                if failure := self._check_cache.failure(entry):
                    work.fail(self._check_cache.explain(entry, failure))
                    failures[entry.sha256] = failure.check
                elif cause := self._check_cache.unfinished(entry):
                    work.fail(cause)
        return failures

    def _short_of_check(self, work: BuildState) -> list[str]:
        level = self._order.require_check
        if level is None or work.status not in FINISHED:
            return []
        entry = self._check_cache.applied(work.entries[0])
        return [cc for cc in work.ccs or entry.built_for.cc if not entry.reaches(level, cc)]

    def _lacking_checks(self) -> set[Requirements]:
        return {
            replace(work.build.requirements, ccs=(cc,))
            for work in self._works
            for cc in self._short_of_check(work)
        }

    def _require_checks(self) -> None:
        for work in self._works:
            if ccs := self._short_of_check(work):
                notes = [check.note for check in work.entries[0].checks if check.cc in ccs and check.note]
                work.fail(
                    f"--require-check {self._order.require_check} is not met on CC {', '.join(ccs)}. "
                    + (notes[0] if notes else "No such GPU with this TensorRT was at hand.")
                )

    def _result(self, release: Release | None, held: set[str]) -> SubmitResult:
        wants = (want for work in self._works for want in work.build.targets)
        return SubmitResult(
            manifest=release.step.manifest if release else None,
            sequence=release.step.sequence if release else None,
            builds=tuple(work.report() for work in self._works),
            channel=self._order.channel,
            moved=(release and release.digest) != (self._release and self._release.digest),
            held=tuple(sorted(held)),
            exempt={want.config.name: want.exempt for want in wants if want.exempt},
        )


def _refuse(work: BuildState, result: Result) -> None:
    work.fail(result.error or "", "unschedulable" if result.unschedulable else "failed")
