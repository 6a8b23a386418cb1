"""One submit, as a list of stages."""

from collections.abc import Callable, Iterable
from contextlib import closing

from farm.driver.pools import Pools
from farm.driver.resolve import ResolvedSubmit
from farm.driver.results import SubmitResult
from farm.driver.run import SubmitRun
from farm.driver.stages.build import build
from farm.driver.stages.check import check, judge
from farm.driver.stages.look_up import look_up
from farm.driver.stages.plan import plan
from farm.driver.stages.publish import publish
from farm.driver.stages.upload import upload
from farm.store.channels import read_channel, require_trusted, require_writable
from farm.store.leases import writing
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.progress import Progress

Stage = Callable[[SubmitRun], object]

PLAN_STAGES: tuple[Stage, ...] = (plan, look_up, judge)
SUBMIT_STAGES: tuple[Stage, ...] = (plan, look_up, upload, build, check, publish)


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
        pools.witness(lease.key)
        release = read_channel(store, channel)
        require_writable(release, channel, keys)
        return _through(SUBMIT_STAGES, SubmitRun(resolved, store, keys, pools, progress, release, lease))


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
        held=tuple(sorted(run.held)),
        exempt={target.config.name: target.exempt for target in targets if target.exempt},
    )
