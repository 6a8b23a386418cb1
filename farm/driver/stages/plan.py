"""Settling the exact TensorRT of each build: from the job files, the channel, and then the nodes."""

from farm.compat.gpus import JETSON_CCS
from farm.driver.run import SubmitRun
from farm.planner.plan import Build, plan_builds
from farm.planner.version_resolver import VersionResolver
from farm.scheduler.autoscaling import await_nodes


def plan(run: SubmitRun) -> None:
    """The builds are planned again only when the channel or the nodes have something to add."""
    resolved, options, pool = run.resolved, run.options, run.pools.pool
    sticky = [entry for entry in run.published if not (options.upgrade and resolved.selects(entry.target))]
    run.builds = resolved.builds
    if sticky:
        run.builds = plan_builds(
            resolved.models, VersionResolver(sticky, (), resolved.defaults), resolved.selects
        )
    ours = list(filter(run.is_ours, run.builds))
    if run.lease:
        pool.expect(build.requirements for build in ours)
    unsettled = {build.requirements for build in ours if _needs_a_node(build)}
    if not unsettled:
        return
    if run.lease:
        run.pools.warm_up(run.store, rebuild=options.rebuild)
        nodes = await_nodes(pool, unsettled, options.wait_seconds, run.progress)
    else:
        nodes = pool.nodes()
    run.builds = plan_builds(
        resolved.models, VersionResolver(sticky, nodes, resolved.defaults), resolved.selects
    )


def _needs_a_node(build: Build) -> bool:
    """Whether only a node can tell the build's exact toolchain."""
    return build.key is None or (build.requirements.l4t is None and build.targets[0].cc in JETSON_CCS)
