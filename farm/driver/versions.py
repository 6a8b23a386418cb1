"""Settling the exact TensorRT of each build: from the job files, the channel, and then the nodes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from farm.compat.gpus import JETSON_CCS
from farm.compat.versions import is_exact
from farm.driver.resolve import ResolvedSubmit
from farm.driver.run import Run
from farm.planner.plan import Build, ResolvedModel, plan_builds
from farm.planner.requirements import Node, Requirements
from farm.planner.targets import ResolvedTarget
from farm.planner.version_resolver import VersionResolver
from farm.scheduler.autoscaling import worth_waiting


class Versions:
    """The builds of a submit, which are planned again only when the channel or a node has something to add.

    A version that is settled stays, whichever nodes come and go.
    """

    def __init__(self, run: Run, resolved: ResolvedSubmit) -> None:
        self._run, self._resolved = run, resolved
        self._settled: dict[tuple[int, int], ResolvedTarget] = {}
        self._awaited: set[Requirements] = set()
        upgrades = resolved.selects if run.options.upgrade else lambda target: False
        self._sticky = [entry for entry in run.published.entries if not upgrades(entry.target)]

    def plan(self) -> list[Build]:
        """The builds, as far as the nodes that are there can tell. `settle` waits for further nodes."""
        run, pool = self._run, self._run.pools.pool
        builds = self._planned(()) if self._sticky else self._resolved.builds
        if run.lease:
            pool.expect(build.requirements for build in builds if run.is_ours(build))
        if self._unsettled(builds):
            if run.lease:
                run.pools.warm_up(run.store, rebuild=run.options.rebuild)
            else:
                pool.await_probes()
            builds = self._planned(pool.nodes())
        if run.lease:
            wait = run.options.wait_seconds
            self._awaited = {each for each in self._unsettled(builds) if worth_waiting(each, pool, wait)}
        # A device builds the external versions that it has, and leaves the others to theirs.
        external = {build.requirements for build in builds if build.external and run.is_ours(build)}
        foreign = {each for each in external if len(external) > 1 and not any(map(each.met_by, pool.nodes()))}
        run.for_other_devices = foreign if foreign != external else set()
        return builds

    async def settle(self, build: Build) -> list[Build]:
        """The build at its exact version, for which it waits for a node if it must.

        Versions decide which targets can share an engine, so it may come back split, or with more targets.
        """
        if build.requirements not in self._awaited or not self._run.is_ours(build):
            return [build]
        builds = await self._run.once(build.requirements, partial(self._planned_for, build.requirements))
        return [each for each in builds[build.model] if served_by(each) & served_by(build)]

    async def _planned_for(self, requirements: Requirements) -> dict[ResolvedModel, list[Build]]:
        await self._run.node_for(requirements)
        builds = defaultdict(list)
        for build in self._planned(self._run.pools.pool.nodes()):
            builds[build.model].append(build)
        return builds

    def _planned(self, nodes: Sequence[Node]) -> list[Build]:
        resolver = VersionResolver(self._sticky, nodes, self._resolved.defaults)

        def settle(model: ResolvedModel, target: ResolvedTarget) -> ResolvedTarget:
            known = self._settled.get((id(model), id(target)))
            if known is None or _needs_a_node(known):
                known = self._settled[id(model), id(target)] = resolver(model, target)
            return known

        return plan_builds(self._resolved.models, settle, self._resolved.selects)

    def _unsettled(self, builds: list[Build]) -> set[Requirements]:
        return {b.requirements for b in builds if self._run.is_ours(b) and _needs_a_node(b.targets[0])}


def served_by(build: Build) -> set[object]:
    """Its model and targets, by names that stay when a version is settled."""
    return {(build.model, target.config.name, target.written, target.cc) for target in build.targets}


def _needs_a_node(target: ResolvedTarget) -> bool:
    """Whether only a node can tell the exact toolchain."""
    return not is_exact(target.version) or (target.l4t is None and target.cc in JETSON_CCS)
