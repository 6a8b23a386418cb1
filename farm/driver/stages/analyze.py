"""Running each graph on the CPU before it is built: once for each precision, never for each target."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from farm.deploy.check_summary import describe_analysis
from farm.driver.results import FINISHED, BuildState
from farm.driver.run import SubmitRun
from farm.errors import BadInput, FarmError
from farm.graph.accuracy.memory import analysis_memory
from farm.graph.accuracy.shapes import analysis_shapes
from farm.planner.analysis import analysis_key
from farm.planner.requirements import Requirements
from farm.records import AnalysisRecord
from farm.util.progress import Event
from farm.worker.analysis import AnalysisTask, analysis_place
from farm.worker.quantisation import QuantisationTask
from farm.worker.tasks import Completed, Estimate, Result

# Builds wait for an analysis, so it goes before them however long they are.
_BEFORE_ANY_BUILD = 1e6


def look_up_analyses(run: SubmitRun) -> None:
    """A cached engine brings its analysis along, unless it is older or the samples have changed."""
    for state in (state for state in run.states if state.status in ("to-build", "cached")):
        key = analysis_key(state.build)
        shaped_it = state.analysis and state.build.recipe and state.build.recipe.analysis
        if not shaped_it and (state.analysis is None or state.analysis.key != key):
            state.set_analysis(None)
            state.awaited_analysis = key
    waiting = [(state, state.awaited_analysis) for state in run.states if state.awaited_analysis]
    places = () if run.options.rebuild else (analysis_place(key) for _, key in waiting)
    records = run.cache.find(AnalysisRecord, places)
    for state, key in waiting:
        if record := records.get(analysis_place(key)):
            _take(state, record)


def analyze(run: SubmitRun) -> None:
    """This only queues them, so that each build can start when its own analysis has ended."""
    waiting = [state for state in run.states if state.awaited_analysis]
    if not waiting or not _has_workers(run):
        return
    for state in waiting:
        key = str(state.awaited_analysis)
        # An analysis that this run has made already is taken at once, by all that wait for it.
        if state.awaited_analysis and key not in run.analysis_listeners:
            run.analysis_listeners[key] = []
            _queue(run, _task(key, state))


def after_analysis(run: SubmitRun, state: BuildState, then: Callable[[], None]) -> None:
    """Call `then` once the state has its analysis, or has failed by it."""
    if state.awaited_analysis:
        run.analysis_listeners[state.awaited_analysis].append(then)
    else:
        then()


def warn_of_analyses(run: SubmitRun) -> None:
    """Every submit repeats these, as a cached engine is no better than it was."""
    warnings = []
    for state in run.states:
        model, analysis = state.build.model, state.analysis
        if analysis is None or state.status not in FINISHED:
            continue
        subject = f'Model "{model.name}" in {model.precision}'
        narrowed = state.build.recipe and state.build.recipe.rewrites.io_types
        if not analysis.ran and (model.precision != "fp32" or narrowed):
            warnings.append(f"{subject} is unmeasured, and may overflow. {analysis.note}")
        elif analysis.warns:
            warnings.append(f"{subject}: {analysis.note}")
    for warning in dict.fromkeys(warnings):
        run.progress(Event("warning", warning))


def _has_workers(run: SubmitRun) -> bool:
    """A cluster that is down does not fail a submit that has nothing to build."""
    if not run.pools.is_remote or any(state.status == "to-build" for state in run.states):
        return True
    try:
        run.pools.pool.nodes()
    except BadInput:
        raise
    except FarmError as error:
        run.progress(Event("warning", f"{error} The graphs of the cached engines were not analysed."))
        return False
    return True


def _task(key: str, state: BuildState) -> AnalysisTask:
    model, recipe = state.build.model, state.build.recipe
    assert recipe is not None
    source = model.source
    request = (
        key,
        f"{model.name} {model.precision}",
        Requirements(None),
        Estimate(_BEFORE_ANY_BUILD, analysis_memory(source), source.sha256 + recipe.parts["rewrites"]),
        source,
        recipe.rewrites,
        analysis_shapes(source.info, recipe.profiles),
        model.verify.private_inputs if model.verify else None,
    )
    return QuantisationTask(*request, model.calibration) if model.calibration else AnalysisTask(*request)


def _queue(run: SubmitRun, task: AnalysisTask) -> None:
    """A node with room for it is preferred. If there is none, the estimate may still be too high."""
    run.share(task.source)
    if run.pools.is_remote:
        sizes = [node.memory for node in run.pools.pool.nodes() if task.requirements.met_by(node)]
        least = min(task.estimate.memory, max(sizes, default=0))
        if least > min(sizes, default=0):
            task = replace(task, requirements=replace(task.requirements, memory=least))
    run.runner.add(task, partial(_ended, run, task), again=run.options.rebuild)


def _ended(run: SubmitRun, task: AnalysisTask, result: Result[AnalysisRecord]) -> None:
    for state in (state for state in run.states if state.awaited_analysis == task.key):
        if isinstance(result, Completed):
            _take(state, result.record)
        elif state.status == "to-build" and state.build.recipe and state.build.recipe.analysis:
            state.awaited_analysis = None
            cause = f"Its analysis did not finish: {result.error}"
            if not state.build.model.calibration:
                cause += "\nTo build it unmeasured, add:  analyze: false"
            state.refuse(replace(result, error=cause))
        else:
            # This engine's bytes do not depend on the analysis, and its entry will show none.
            state.awaited_analysis = None
            run.progress(Event("warning", f"{state.name} was not analysed: {result.error}"))
    analysis = result.record.analysis if isinstance(result, Completed) else None
    run.progress(
        Event(
            "analyze", task.name, finished=True, detail=describe_analysis(analysis) if analysis else "failed"
        )
    )
    for listener in run.analysis_listeners.pop(task.key):
        listener()


def _take(state: BuildState, record: AnalysisRecord) -> None:
    state.awaited_analysis = None
    if record.analysis:
        state.set_analysis(record.analysis)
    else:
        state.unsound = record
        state.fail(f"The analysis found that {record.failure}")
