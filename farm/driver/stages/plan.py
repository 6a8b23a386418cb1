"""Settling the exact TensorRT of each build: from the job files, the channel, and then the nodes."""

from collections.abc import Collection, Sequence

from farm.compat.gpus import JETSON_CCS
from farm.compat.versions import is_exact
from farm.driver.run import SubmitRun
from farm.planner.plan import Build, ResolvedModel, plan_builds
from farm.planner.requirements import Node, Requirements
from farm.planner.targets import ResolvedTarget
from farm.planner.version_resolver import VersionResolver
from farm.records import Entry
from farm.scheduler.autoscaling import worth_waiting


def plan(run: SubmitRun) -> None:
    """The builds are planned again only when the channel or the nodes have something to add.

    Those whose node has yet to come are left `awaited`, and hold up no others.
    """
    pool = run.pools.pool
    run.builds = _planned(run, ()) if _sticky(run) else run.resolved.builds
    if run.lease:
        pool.expect(build.requirements for build in filter(run.is_ours, run.builds))
    if not _unsettled(run):
        return
    if run.lease:
        run.pools.warm_up(run.store, rebuild=run.options.rebuild)
    else:
        pool.await_probes()
    nodes = pool.nodes()
    run.builds = _planned(run, nodes)
    if run.lease:
        run.awaited = {
            each for each in _unsettled(run) if worth_waiting(each, pool, run.options.wait_seconds)
        }


def plan_again(run: SubmitRun, ended: Collection[Requirements]) -> None:
    """The wait for a node of each of these has `ended`, whether one came or not."""
    run.awaited.difference_update(ended)
    run.builds = _planned(run, run.pools.pool.nodes())


def _sticky(run: SubmitRun) -> list[Entry]:
    return [each for each in run.published if not (run.options.upgrade and run.resolved.selects(each.target))]


def _planned(run: SubmitRun, nodes: Sequence[Node]) -> list[Build]:
    """A version that is settled stays, whichever nodes come and go."""
    resolver = VersionResolver(_sticky(run), nodes, run.resolved.defaults)

    def settle(model: ResolvedModel, target: ResolvedTarget) -> ResolvedTarget:
        known = run.settled.get((id(model), id(target)))
        if known is None or _needs_a_node(known):
            known = run.settled[id(model), id(target)] = resolver(model, target)
        return known

    return plan_builds(run.resolved.models, settle, run.resolved.selects)


def _unsettled(run: SubmitRun) -> set[Requirements]:
    return {
        build.requirements for build in filter(run.is_ours, run.builds) if _needs_a_node(build.targets[0])
    }


def _needs_a_node(target: ResolvedTarget) -> bool:
    """Whether only a node can tell the exact toolchain."""
    return not is_exact(target.version) or (target.l4t is None and target.cc in JETSON_CCS)
