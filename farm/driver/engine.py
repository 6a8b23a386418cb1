"""What happens to one build, from its plan to an engine that is ready to be published."""

from dataclasses import replace
from functools import partial

from farm.driver.check import check, prepare_reference
from farm.driver.resolve import ResolvedSubmit, upload_files
from farm.driver.results import BuildOutcome
from farm.driver.run import NOT_RUN, Run
from farm.driver.tune import is_to_be_tuned, tune, tuned_before
from farm.driver.versions import Versions, served_by
from farm.graph.accuracy.memory import analysis_memory
from farm.graph.accuracy.shapes import ANALYSIS_VERSION, analysis_shapes
from farm.graph.info import REWRITE_VERSION
from farm.planner.plan import Build
from farm.planner.requirements import Requirements
from farm.records import BuildRecord
from farm.scheduler.autoscaling import no_node_for
from farm.store.logs import note_log
from farm.util.hashing import hash_value
from farm.util.progress import Event
from farm.worker.analysis import AnalysisTask
from farm.worker.build import BuildTask, build_place
from farm.worker.quantisation import QuantisationTask
from farm.worker.tasks import Completed, Estimate, Unschedulable

# Builds wait for an analysis, so it goes before them however long they are.
_BEFORE_ANY_BUILD = 1e6
# A build peaks at about three times its graph, on top of the builder itself.
_MEMORY_FACTOR, _MEMORY_BASE = 3.2, 400 << 20


async def make_engine(run: Run, versions: Versions, planned: Build) -> list[BuildOutcome]:
    """A step that has nothing to do, as for a cached engine or after a failure, returns its input.

    There is one outcome, unless the settled version tells apart targets that were to share an engine.
    """
    outcomes = []
    for settled in await versions.settle(planned):
        outcome = await tuned_before(run, settled) or await look_up(run, settled)
        outcome = await analyse(run, outcome)
        outcome = await build(run, outcome)
        outcome = await tune(run, outcome, partial(make_candidate, run))
        outcomes.append(await check(run, outcome))
    return outcomes


def make_engines(run: Run, resolved: ResolvedSubmit) -> list[BuildOutcome]:
    """Run all builds side by side.

    Builds may turn out to share an engine once their versions are settled. Each target then keeps only
    the outcome that covers the most targets.
    """
    versions = Versions(run, resolved)
    builds = versions.plan()
    if run.lease:
        upload_files(resolved, run.store)
    made = run.complete(run.gather(make_engine(run, versions, planned) for planned in builds))
    if run.lease and run.is_building:
        run.durations.save()
    outcomes = [outcome for each in made for outcome in each]
    by_size = sorted(outcomes, key=lambda outcome: len(outcome.build.targets))
    widest = set({target: outcome for outcome in by_size for target in served_by(outcome.build)}.values())
    return [outcome for outcome in outcomes if outcome in widest]


async def make_candidate(run: Run, candidate: Build) -> BuildOutcome:
    return await build(run, await analyse(run, await look_up(run, candidate)))


async def look_up(run: Run, wanted: Build) -> BuildOutcome:
    """Find an engine that was built before: in the channel, or else in the task cache."""
    if wanted.recipe is None:
        return BuildOutcome(wanted, "skipped", reason=wanted.skipped)
    ours, rebuild = run.is_ours(wanted), run.options.rebuild
    if wanted.key and not (ours and rebuild):
        if (found := run.published.engine_of(wanted)) and await run.has(found[0]):
            return await run.with_engine(BuildOutcome(wanted, "cached"), *found)
        version = wanted.requirements.version
        places = [(each, run.cached(BuildRecord, build_place(each, version))) for each in wanted.recipes()]
        for recipe, promise in places:
            if record := await promise:
                return await run.with_engine(BuildOutcome(wanted, "cached"), record.engine, recipe)
    reason = "--rebuild" if rebuild else run.published.why_not_cached(wanted)
    outcome = BuildOutcome(wanted, "to-build" if ours else "external", reason=reason)
    if ours and run.lease and wanted.key is None:
        # No node could settle its TensorRT, so it is not worth an analysis.
        return outcome.ended_by(no_node_for(wanted.requirements, run.pools.pool))
    run.is_building |= ours
    return outcome


async def analyse(run: Run, outcome: BuildOutcome) -> BuildOutcome:
    """Run the graph on a CPU. A cached engine brings its analysis along, unless that is out of date."""
    model, recipe = outcome.build.model, outcome.build.recipe
    if outcome.status not in ("to-build", "cached") or recipe is None:
        return outcome
    if outcome.analysis and recipe.analysis:  # It chose this engine's types.
        return outcome
    task = analysis_task(outcome.build) if model.config.analyze else None
    if task and outcome.analysis and outcome.analysis.key == task.key:
        return outcome
    outcome = outcome.with_analysis(None)
    if task is None or (result := await run.result(task, again=run.options.rebuild)) is NOT_RUN:
        return outcome
    if isinstance(result, Completed):
        if result.record.analysis:
            return outcome.with_analysis(result.record.analysis)
        return replace(outcome, refusal=result.record).failed(
            f"The analysis found that {result.record.failure}"
        )
    if outcome.status == "to-build" and recipe.analysis:
        way_out = "" if model.calibration else "\nTo build it unmeasured, add:  analyze: false"
        return outcome.ended_by(
            replace(result, error=f"Its analysis did not finish: {result.error}{way_out}")
        )
    run.progress(Event("warning", f"{outcome.build.name} was not analysed: {result.error}"))
    return outcome


async def build(run: Run, outcome: BuildOutcome) -> BuildOutcome:
    wanted, model = outcome.build, outcome.build.model
    if outcome.status != "to-build" or not run.lease:
        return outcome
    assert wanted.recipe is not None and wanted.key is not None
    estimate = Estimate(
        seconds=run.durations.estimate(wanted),
        memory=int(_MEMORY_FACTOR * model.source.size) + _MEMORY_BASE,
        graph=model.source.sha256 + wanted.recipe.parts["rewrites"],
    )
    task = BuildTask(
        wanted.key,
        wanted.name,
        wanted.requirements,
        estimate,
        model.source,
        wanted.recipe,
        model.shapes.valued,
        outcome.analysis,
    )
    if not (wanted.candidate or is_to_be_tuned(run, wanted)):
        prepare_reference(run, wanted, outcome.analysis)
    result = await run.result(task, again=run.options.rebuild)
    if not isinstance(result, Unschedulable) and result.log:
        status = "built" if isinstance(result, Completed) else "failed"
        about = (model.name, task.key, status, result.log, model.precision, wanted.target_names)
        await run.in_thread(partial(note_log, run.store, *about), writes=True)
        outcome = replace(outcome, log=task.key[:12])
    if not isinstance(result, Completed):
        return outcome.ended_by(result)
    run.durations.note(wanted, result.seconds)
    outcome = replace(outcome, status="built", seconds=round(result.seconds, 2))
    return await run.with_engine(outcome, result.record.engine, wanted.recipe)


def analysis_task(wanted: Build) -> AnalysisTask:
    """Its key is the same for every target, and for all shapes that come to the same small ones."""
    model, recipe, source = wanted.model, wanted.recipe, wanted.model.source
    assert recipe is not None
    shapes, rewrites = analysis_shapes(source.info, recipe.profiles), recipe.parts["rewrites"]
    samples = model.verify.private_inputs if model.verify else None
    parts = [source.sha256, rewrites, shapes, samples and samples.sha256, ANALYSIS_VERSION, REWRITE_VERSION]
    key = hash_value([*parts, model.calibration.digest] if model.calibration else parts)
    estimate = Estimate(_BEFORE_ANY_BUILD, analysis_memory(source), source.sha256 + rewrites)
    name = f"{model.name} {model.precision}"
    request = (key, name, Requirements(None), estimate, source, recipe.rewrites, shapes, samples)
    return QuantisationTask(*request, model.calibration) if model.calibration else AnalysisTask(*request)
