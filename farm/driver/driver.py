"""One submit, as a list of stages."""

from collections.abc import Callable, Collection, Iterable
from contextlib import closing

from farm.deploy.check_summary import summarize
from farm.driver.pools import Pools
from farm.driver.resolve import ResolvedSubmit
from farm.driver.results import BuildState, SubmitResult
from farm.driver.run import SubmitRun
from farm.driver.slower_precisions import warn_of_slower_precisions
from farm.driver.stages.analyze import analyze, look_up_analyses, warn_of_analyses
from farm.driver.stages.build import build, queue_builds, refuse_unsettled
from farm.driver.stages.check import check, judge
from farm.driver.stages.look_up import look_up
from farm.driver.stages.plan import plan, plan_again
from farm.driver.stages.publish import publish
from farm.driver.stages.tune import tune
from farm.driver.stages.upload import upload
from farm.planner.requirements import Requirements
from farm.store.channels import read_channel, require_trusted, require_writable
from farm.store.leases import writing
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.progress import Progress

Stage = Callable[[SubmitRun], object]


def follow_nodes(run: SubmitRun) -> None:
    """A build whose version only a node can tell is queued when that comes, while others run."""

    def catch_up(ended: Collection[Requirements]) -> None:
        plan_again(run, ended)
        for stage in _TO_THE_QUEUE:
            stage(run)

    run.runner.when_nodes_come(run.awaited, catch_up)


_TO_THE_QUEUE: tuple[Stage, ...] = (look_up, refuse_unsettled, look_up_analyses, analyze, queue_builds)
PLAN_STAGES: tuple[Stage, ...] = (plan, look_up, look_up_analyses, judge)
SUBMIT_STAGES: tuple[Stage, ...] = (
    plan,
    upload,
    *_TO_THE_QUEUE,
    follow_nodes,
    build,
    tune,
    check,
    warn_of_analyses,
    publish,
    warn_of_slower_precisions,
)


def run_plan(
    resolved: ResolvedSubmit, store: Store, keys: Keys, pools: Pools, progress: Progress
) -> SubmitResult:
    channel = resolved.options.channel
    if release := read_channel(store, channel):
        require_trusted(release.step, channel, keys)
    return _through(PLAN_STAGES, SubmitRun(resolved, store, keys, pools, progress, release, after=release))


def run_submit(
    resolved: ResolvedSubmit, store: Store, keys: Keys, pools: Pools, progress: Progress
) -> SubmitResult:
    """The workers are stopped before the lease ends, as they write under it."""
    channel = resolved.options.channel
    with writing(store, progress) as lease, closing(pools):
        pools.require_shared_store(lease.key)
        release = read_channel(store, channel)
        require_writable(release, channel, keys)
        return _through(SUBMIT_STAGES, SubmitRun(resolved, store, keys, pools, progress, release, lease))


def run_analyses(
    resolved: ResolvedSubmit, store: Store, keys: Keys, pools: Pools, progress: Progress
) -> list[BuildState]:
    """One state for each model and precision. Where targets differ, it has the converted graph."""
    chosen = {
        (build.model.name, build.model.precision): build
        for build in sorted(
            resolved.builds, key=lambda b: (bool(b.recipe), bool(b.recipe and b.recipe.rewrites.precision))
        )
    }
    builds = [build for build in resolved.builds if build in chosen.values()]
    with writing(store, progress) as lease, closing(pools):
        run = SubmitRun(resolved, store, keys, pools, progress, None, lease)
        run.states = [BuildState(build, "to-build" if build.recipe else "skipped") for build in builds]
        for stage in (look_up_analyses, upload, analyze):
            stage(run)
        run.runner.run()
    return run.states


def _through(stages: Iterable[Stage], run: SubmitRun) -> SubmitResult:
    for stage in stages:
        stage(run)
    targets = (target for state in run.states for target in state.build.targets)
    return SubmitResult(
        manifest=run.after.step.manifest if run.after else None,
        sequence=run.after.step.sequence if run.after else None,
        builds=tuple(state.report() for state in run.states),
        channel=run.options.channel,
        moved=(run.after and run.after.digest) != (run.before and run.before.digest),
        checks=summarize(entry for state in run.states for entry in state.released),
        held=tuple(sorted(run.held)),
        exempt={target.config.name: target.exempt for target in targets if target.exempt},
    )
