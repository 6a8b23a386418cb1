"""Building what is not cached. Each engine is checked as soon as it is built, while its GPU is at hand."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from farm.driver.results import BuildState
from farm.driver.run import SubmitRun
from farm.driver.stages.analyze import after_analysis
from farm.driver.stages.check import prepare_reference, queue_checks
from farm.records import BuildRecord, CheckRecord
from farm.scheduler.autoscaling import no_node_for
from farm.store.logs import note_log
from farm.util.progress import Event
from farm.util.text import format_size
from farm.worker.build import BuildTask
from farm.worker.tasks import Completed, Estimate, Result, Unschedulable

# A build peaks at about three times its graph, on top of the builder itself.
_MEMORY_FACTOR, _MEMORY_BASE = 3.2, 400 << 20


def refuse_unsettled(run: SubmitRun) -> None:
    """A build whose TensorRT no node could settle has no key, and is not worth an analysis."""
    for state in run.states:
        if state.status == "to-build" and state.build.key is None:
            state.refuse(no_node_for(state.build.requirements, run.pools.pool))


def queue_builds(run: SubmitRun) -> None:
    by_key: dict[str, list[BuildState]] = defaultdict(list)
    for state in run.states:
        if state.status == "to-build" and state not in run.queued:
            run.queued.add(state)
            by_key[str(state.build.key)].append(state)
    for key, states in by_key.items():
        # Models with one key may differ in their samples, and so in their analyses.
        for state in list(states):
            after_analysis(run, state, partial(_queue, run, key, states))
    if by_key or run.awaited:
        queue_checks(run, run.states)


def build(run: SubmitRun) -> None:
    run.runner.run()
    if run.queued:
        run.durations.save()


def after_build(run: SubmitRun, state: BuildState, then: Callable[[], None]) -> None:
    """Call `then` once the state has its engine, or has failed."""

    def analysed() -> None:
        if state.status == "to-build":
            run.build_listeners[state] = then
        else:
            then()

    if state.status == "to-build":
        after_analysis(run, state, analysed)
    else:
        then()


def _queue(run: SubmitRun, key: str, sharing: list[BuildState]) -> None:
    """Queue one task for the states that share a key, when the last of them has its analysis."""
    states = [state for state in sharing if state.status == "to-build"]
    if not states or any(state.awaited_analysis for state in states):
        return
    sharing.clear()
    build, model = states[0].build, states[0].build.model
    assert build.recipe is not None
    run.share(model.source)
    estimate = Estimate(
        seconds=run.durations.estimate(build),
        memory=int(_MEMORY_FACTOR * model.source.size) + _MEMORY_BASE,
        graph=model.source.sha256 + build.recipe.parts["rewrites"],
    )
    task = BuildTask(
        key,
        states[0].name,
        build.requirements,
        estimate,
        model.source,
        build.recipe,
        model.shapes.valued,
        states[0].analysis,
    )

    def ended(result: Result[BuildRecord]) -> None:
        run.runner.background.add(
            partial(_file, run, key, states, result), partial(_finish, run, states, result)
        )

    run.runner.add(task, ended, again=run.options.rebuild)
    if not states[0].awaits_tuning:
        prepare_reference(run, build, states[0].analysis)


def _file(
    run: SubmitRun, key: str, states: list[BuildState], result: Result[BuildRecord]
) -> list[CheckRecord]:
    """Note where the build's log is, and fetch the checks that the same engine has had before."""
    if not isinstance(result, Unschedulable) and result.log:
        for build in (state.build for state in states):
            status = "built" if isinstance(result, Completed) else "failed"
            note_log(
                run.store,
                build.model.name,
                key,
                status,
                result.log,
                build.model.precision,
                build.target_names,
            )
    return (
        run.checks.fetch({result.record.engine.sha256}, run.published)
        if isinstance(result, Completed)
        else []
    )


def _finish(
    run: SubmitRun, states: list[BuildState], result: Result[BuildRecord], checks: list[CheckRecord]
) -> None:
    for state in states if not isinstance(result, Unschedulable) and result.log else ():
        state.log = str(state.build.key)[:12]
    if isinstance(result, Completed):
        engine = result.record.engine
        run.checks.learn(checks)
        run.durations.note(states[0].build, result.seconds)
        for state in states:
            assert state.build.recipe is not None
            state.fill(engine, state.build.recipe, "built")
            state.seconds = round(result.seconds, 2)
        queue_checks(run, states)
        detail = f"{format_size(engine.size)} in {result.seconds:.1f} s"
    else:
        for state in states:
            state.refuse(result)
        detail = states[0].status
    run.progress(Event("build", states[0].name, finished=True, detail=detail))
    for state in states:
        if listener := run.build_listeners.pop(state, None):
            listener()
