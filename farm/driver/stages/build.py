"""Building what is not cached. Each engine is checked as soon as it is built, while its GPU is at hand."""

from collections import defaultdict
from functools import partial

from farm.driver.results import BuildState
from farm.driver.run import SubmitRun
from farm.driver.stages.check import queue_checks
from farm.records import BuildRecord, CheckRecord, LogRecord
from farm.scheduler.autoscaling import no_node_for
from farm.store import layout
from farm.util.progress import Event
from farm.util.text import format_size
from farm.worker.build import BuildTask
from farm.worker.tasks import Completed, Estimate, Result, Unschedulable

# A build peaks at about three times its graph, on top of the builder itself.
_MEMORY_FACTOR, _MEMORY_BASE = 3.2, 400 << 20


def build(run: SubmitRun) -> None:
    _leave_to_other_devices(run)
    by_key: dict[str, list[BuildState]] = defaultdict(list)
    for state in (state for state in run.states if state.status == "to-build"):
        if state.build.key:
            by_key[state.build.key].append(state)
        else:
            state.refuse(no_node_for(state.build.requirements, run.pools.pool))
    if not by_key:
        return
    for key, states in by_key.items():
        _queue(run, key, states)
    queue_checks(run, run.states)
    run.runner.run()
    run.durations.save()


def _leave_to_other_devices(run: SubmitRun) -> None:
    """A device builds the external versions that it has, and the others wait for theirs."""
    external = [state for state in run.states if state.build.external and run.is_ours(state.build)]
    if any(state.status == "to-build" for state in external):
        nodes = run.pools.pool.nodes()
        foreign = [state for state in external if not any(map(state.build.requirements.met_by, nodes))]
        for state in foreign if len(foreign) < len(external) else ():
            if state.status == "to-build":
                state.status = "external"


def _queue(run: SubmitRun, key: str, states: list[BuildState]) -> None:
    build, model = states[0].build, states[0].build.model
    assert build.recipe is not None
    run.share(model.source)
    estimate = Estimate(
        seconds=run.durations.estimate(build),
        memory=int(_MEMORY_FACTOR * model.source.size) + _MEMORY_BASE,
        graph=model.source.sha256 + build.recipe.parts["rewrites"],
    )
    task = BuildTask(
        key, states[0].name, build.requirements, estimate, model.source, build.recipe, model.shapes.valued
    )

    def ended(result: Result[BuildRecord]) -> None:
        run.runner.background.add(
            partial(_file, run, key, states, result), partial(_finish, run, states, result)
        )

    run.runner.add(task, ended, again=run.options.rebuild)


def _file(
    run: SubmitRun, key: str, states: list[BuildState], result: Result[BuildRecord]
) -> list[CheckRecord]:
    """Note where the build's log is, and fetch the checks that the same engine has had before."""
    if not isinstance(result, Unschedulable) and result.log:
        for build in (state.build for state in states):
            note = LogRecord(
                key=key,
                status="built" if isinstance(result, Completed) else "failed",
                log=result.log,
                precision=build.model.precision,
                targets=build.target_names,
            )
            run.store.backend.write(layout.log_key(build.model.name, key), note.encode())
    return (
        run.checks.fetch({result.record.engine.sha256}, run.published)
        if isinstance(result, Completed)
        else []
    )


def _finish(
    run: SubmitRun, states: list[BuildState], result: Result[BuildRecord], checks: list[CheckRecord]
) -> None:
    if isinstance(result, Completed):
        engine = result.record.engine
        run.checks.learn(checks)
        run.durations.note(states[0].build, result.seconds)
        for state in states:
            assert state.build.recipe is not None
            state.fill(engine, state.build.recipe, "built")
            state.seconds, state.logged = round(result.seconds, 2), result.log is not None
        queue_checks(run, states)
        detail = f"{format_size(engine.size)} in {result.seconds:.1f} s"
    else:
        for state in states:
            state.refuse(result)
        detail = states[0].status
    run.progress(Event("build", states[0].name, finished=True, detail=detail))
