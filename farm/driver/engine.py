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
from farm.graph.accuracy.shapes import analysed_profiles
from farm.graph.info import REWRITE_VERSION
from farm.graph.obstacles import sure_failure
from farm.planner.plan import Build
from farm.planner.recipe import profile_sizes
from farm.planner.requirements import Requirements
from farm.records import Analysis, Blob, BuildRecord, Verification
from farm.scheduler.autoscaling import no_node_for
from farm.store.logs import note_log
from farm.store.rollouts import require_no_rollout
from farm.store.whole_models import require_no_part
from farm.util.hashing import hash_value
from farm.util.progress import Event
from farm.worker.analysis import AnalysisTask
from farm.worker.build import BuildTask, build_place
from farm.worker.quantisation import QuantisationTask
from farm.worker.reference import BaselineTask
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
        await build_ahead(run, outcome)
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
    if run.lease and run.before:
        require_no_rollout(run.before.step, "submit")
    alone = (model.name for model in resolved.models if not model.whole)
    require_no_part(alone, run.published.entries, run.options.channel)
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
    if ours and (cause := sure_failure(wanted.model.source.info, wanted.recipe.platform.runtime)):
        return outcome.failed(cause)
    run.is_building |= ours
    return outcome


async def build_ahead(run: Run, outcome: BuildOutcome) -> None:
    """Start one build beside an analysis that cannot change its engine. `build` collects the result.

    A refusal wastes that build, so it is only one, and never one that takes or wakes a GPU.
    """
    wanted, model = outcome.build, outcome.build.model
    if outcome.status != "to-build" or not run.lease or not model.config.analyze or model.baseline:
        return
    assert wanted.recipe is not None
    if wanted.recipe.analysis or wanted.requirements.ccs:
        return
    analysis = analysis_task(wanted)

    async def start() -> None:
        if not await run.cached(analysis.kind, analysis.place):
            run.result(build_task(run, wanted, None), again=run.options.rebuild)

    await run.once(("ahead", analysis.key), start)


async def analyse(run: Run, outcome: BuildOutcome) -> BuildOutcome:
    """Run the graph on a CPU. A cached engine brings its analysis along, unless that is out of date."""
    model, recipe = outcome.build.model, outcome.build.recipe
    if outcome.status not in ("to-build", "cached") or recipe is None:
        return outcome
    baseline = await run.result(baseline_task(outcome.build)) if model.baseline else NOT_RUN
    if baseline is not NOT_RUN and not isinstance(baseline, Completed):
        return outcome.ended_by(replace(baseline, error=f"It cannot be evaluated: {baseline.error}"))
    if outcome.analysis and recipe.analysis:  # It chose this engine's types.
        return outcome
    batches = baseline.record.needs(True) if isinstance(baseline, Completed) else ()
    task = analysis_task(outcome.build, batches) if model.config.analyze else None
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
    if model.evaluation or (outcome.status == "to-build" and recipe.analysis):
        way_out = (
            "" if model.calibration or model.evaluation else "\nTo build it unmeasured, add:  analyze: false"
        )
        return outcome.ended_by(
            replace(result, error=f"Its analysis did not finish: {result.error}{way_out}")
        )
    run.progress(Event("warning", f"{outcome.build.name} was not analysed: {result.error}"))
    return outcome


async def build(run: Run, outcome: BuildOutcome) -> BuildOutcome:
    wanted, model = outcome.build, outcome.build.model
    if outcome.status != "to-build" or not run.lease:
        return outcome
    assert wanted.recipe is not None
    task = build_task(run, wanted, outcome.analysis)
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


def build_task(run: Run, wanted: Build, analysis: Analysis | None) -> BuildTask:
    model, recipe = wanted.model, wanted.recipe
    assert recipe is not None and wanted.key is not None
    estimate = Estimate(
        seconds=run.durations.estimate(wanted),
        memory=int(_MEMORY_FACTOR * model.source.size) + _MEMORY_BASE,
        graph=model.source.sha256 + recipe.parts["rewrites"],
    )
    about = (wanted.key, wanted.name, wanted.requirements, estimate, model.source)
    return BuildTask(*about, recipe, model.shapes.valued, analysis)


def analysis_task(wanted: Build, baseline: tuple[Blob, ...] = ()) -> AnalysisTask:
    """Its key is the same for every target."""
    model, recipe, source = wanted.model, wanted.recipe, wanted.model.source
    assert recipe is not None
    rewrites, profiles = recipe.parts["rewrites"], recipe.profiles
    if not model.verify:
        profiles = analysed_profiles(source.info, recipe.rewrites, profiles)
    key = hash_value(
        [source.sha256, rewrites, profile_sizes(profiles), REWRITE_VERSION, *model.analysis_inputs]
    )
    estimate = Estimate(_BEFORE_ANY_BUILD, analysis_memory(source), source.sha256 + rewrites)
    name, verify = f"{model.name} {model.precision}", model.verify or Verification()
    request = (key, name, Requirements(None), estimate, source, recipe.rewrites, profiles, verify, baseline)
    return QuantisationTask(*request, model.calibration) if model.calibration else AnalysisTask(*request)


def baseline_task(wanted: Build) -> BaselineTask:
    """Its key is the same for every precision."""
    model, baseline = wanted.model, wanted.model.baseline
    assert baseline is not None and model.evaluation is not None
    estimate = Estimate(_BEFORE_ANY_BUILD, analysis_memory(baseline.source), baseline.source.sha256)
    about = (model.evaluation.baseline, model.name, Requirements(None), estimate, baseline.source)
    return BaselineTask(*about, model.shapes.profiles, baseline.data)
