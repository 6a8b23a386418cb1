"""The step that builds the candidates for an engine, times them, and takes the fastest that passes."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from statistics import geometric_mean

from farm.checks.due import gpus_for
from farm.driver.check import check_at_hand, prepare_reference, unfinished
from farm.driver.results import FINISHED, BuildOutcome
from farm.driver.run import Run
from farm.planner.candidates import EXACT, PLAIN, candidates, exact_alone, timed_shapes
from farm.planner.plan import Build
from farm.planner.requirements import Requirements
from farm.records import EngineTiming, Shapes, TimingRecord, Trial, Tuning
from farm.scheduler.loop import Work
from farm.util.hashing import hash_value
from farm.util.progress import Event
from farm.worker.tasks import Completed, Estimate
from farm.worker.timing import TIMING_VERSION, TimingTask

# Two loads of one engine differ by about this share, however steady the rounds of each.
LEAST_NOISE = 0.02
MakeCandidate = Callable[[Build], Work[BuildOutcome]]


class _NoWinner(Exception):
    """Why an engine could not be tuned."""


async def tuned_before(run: Run, build: Build) -> BuildOutcome | None:
    """The published winner of an earlier tuning of this build, which then counts as its cached engine."""
    tunings = run.published.tunings_of(build)
    if not tunings or not build.key or run.options.rebuild or _asked(run, build) is False:
        return None
    version = build.requirements.version
    omissions = [tuning.left_out for tuning in tunings.values()]
    for left_out in (each for index, each in enumerate(omissions) if each not in omissions[:index]):
        for candidate in candidates(build, left_out).values():
            won = any(recipe.key(version) in tunings for recipe in candidate.recipes())
            if won and (found := run.published.engine_of(candidate)) and await run.has(found[0]):
                outcome = await run.with_engine(BuildOutcome(build, "cached"), *found)
                return outcome.with_tuning(tunings.get(outcome.entries[0].key))
    return None


def is_to_be_tuned(run: Run, build: Build) -> bool:
    """As `--tune` or the job file says. If neither does, `--rebuild` tunes again what was tuned before."""
    asked = _asked(run, build)
    if asked is None and run.options.rebuild:
        asked = any(entry.tuning for entry in run.published.in_slots_of(build))
    return bool(asked) and run.is_ours(build)


async def tune(run: Run, outcome: BuildOutcome, make: MakeCandidate) -> BuildOutcome:
    """If no candidate wins, keep the engine that was tuned before. If that has failed, take the plain one."""
    build, before = outcome.build, outcome.tuning
    if outcome.status not in (*FINISHED, "to-build") or not run.is_ours(build):
        return outcome
    if not (before or is_to_be_tuned(run, build)):
        return outcome
    builds = candidates(build)
    if len(builds) == 1:
        return replace(outcome, untuned="its shapes are exact, and there is nothing else to try")
    tried = before and ([trial.name for trial in before.candidates], before.shapes)
    to_try = candidates(build, before.left_out) if before and before.left_out else builds
    due = is_to_be_tuned(run, build) and tried != (list(to_try), timed_shapes(build))
    if not run.lease:
        return replace(outcome, untuned="a submit will time its candidates") if due else outcome
    if before and not due:  # It gives way if it fails a check now, as under new tolerances.
        await check_at_hand(run, outcome.entries, build.model.source)
    has_failed = bool(before and run.verdicts.failures(outcome.entries[0]))
    if not (due or has_failed):
        return outcome

    tried_out = {} if before else {PLAIN: outcome}

    async def made(builds: dict[str, Build]) -> dict[str, BuildOutcome]:
        new = [name for name in builds if name not in tried_out]
        tried_out.update(zip(new, await run.gather(make(builds[name]) for name in new), strict=True))
        return {name: tried_out[name] for name in builds}

    async def failing_shapes() -> tuple[Shapes, ...]:
        """One exact profile can spoil every candidate that has it."""
        if EXACT not in builds or not await _why_not_passed(run, tried_out[EXACT]):
            return ()
        if await _why_not_passed(run, tried_out[PLAIN]):  # Then the fault is not in the profiles.
            return ()
        probes = exact_alone(build)
        alone = await made({str(probe.candidate): probe for _, probe in probes})
        causes = await run.gather(_why_not_passed(run, each) for each in alone.values())
        return tuple(shapes for (shapes, _), cause in zip(probes, causes, strict=True) if cause)

    try:
        gpu = await _gpu_for(run, outcome)
        # Most candidates have the profiles of the first, so its reference will most likely be wanted.
        prepare_reference(run, list(builds.values())[1], outcome.analysis)
        tuning = await _choose(run, build, await made(builds), gpu)
        if any(trial.note for trial in tuning.candidates) and (left_out := await failing_shapes()):
            with suppress(_NoWinner):
                tuning = await _choose(run, build, await made(candidates(build, left_out)), gpu)
                tuning = tuning.model_copy(update={"left_out": left_out})
        chosen = outcome.with_engine_of(tried_out[tuning.chosen]).with_tuning(tuning)
    except _NoWinner as reason:
        chosen, then = replace(outcome, untuned=str(reason)), "The engine that was tuned before stays."
        if not before or run.verdicts.failures(outcome.entries[0]):
            chosen = chosen.with_engine_of((await made({PLAIN: build}))[PLAIN])
            lost = any(entry.tuning for entry in run.published.in_slots_of(build))
            then = "The plain engine takes the place of a tuned one." if lost else ""
        run.progress(Event("warning", f"{build.name} was not tuned: {reason}. {then}".rstrip()))
    others = (entry for each in (outcome, *tried_out.values()) for entry in each.entries)
    return replace(chosen, passed_over=tuple(others))


def _asked(run: Run, build: Build) -> bool | None:
    return build.model.config.tune if run.options.tune is None else run.options.tune


async def _gpu_for(run: Run, outcome: BuildOutcome) -> Requirements:
    """A kind of GPU that the engine's targets have, with the TensorRT that built it."""
    entry = outcome.entries[0]
    ccs = outcome.build.ccs or entry.built_for.cc

    def at_hand() -> Requirements | None:
        kinds = gpus_for(entry, run.pools.gpu_nodes())
        own = (kind for kind in kinds if kind.ccs[0] in ccs and kind.version == entry.built_for.version)
        return min(own, key=lambda kind: (kind.ccs, kind.gpu or ""), default=None)

    if at_hand() is None and run.pools.is_remote and run.pools.is_reachable():
        await run.late_gpus()
        await run.node_for(replace(outcome.build.requirements, ccs=ccs))
    if gpu := at_hand():
        return gpu
    raise _NoWinner(f"no GPU of CC {' or '.join(outcome.build.ccs)} with its TensorRT is at hand")


async def _choose(run: Run, build: Build, made: dict[str, BuildOutcome], gpu: Requirements) -> Tuning:
    """Only the fastest is checked. If it fails, the next takes its place. `out` says why each has lost."""
    out = {name: cause for name, each in made.items() if (cause := _why_not_timed(each))}
    engines = {name: each.entries[0].sha256 for name, each in made.items() if name not in out}
    if engines:
        record = await _time(run, build, [made[name] for name in engines], gpu)
        timings = {name: record.engines[engine] for name, engine in engines.items()}
        out |= {name: f"It does not run. {timing.error}" for name, timing in timings.items() if timing.error}
        timings = {name: timing for name, timing in timings.items() if name not in out}
        published = {entry.sha256 for entry in run.published.in_slots_of(build)}
        incumbent = next((name for name in timings if engines[name] in published), None)
        noise = noise_of(record.engines.values())
        for name in ranked(timings, incumbent, noise):
            if cause := await _why_not_passed(run, made[name]):
                out[name] = cause
                continue
            trials = tuple(_trial(each, outcome, record, out.get(each, "")) for each, outcome in made.items())
            shapes = timed_shapes(build)
            return Tuning(gpu=record.gpu, chosen=name, shapes=shapes, noise=noise, candidates=trials)
    name, cause = next(iter(out.items()))
    raise _NoWinner(f"none of its candidates passed ({name}: {cause.rstrip('.')})")


def _why_not_timed(candidate: BuildOutcome) -> str:
    recipe, analysis = candidate.build.recipe, candidate.analysis
    if candidate.status not in FINISHED:
        return f"Not built. {_first_line(candidate.error)}"
    if recipe and recipe.rewrites.half_norms and not (analysis and analysis.errors):
        return "The analysis could not measure it."
    return ""


async def _time(run: Run, build: Build, running: list[BuildOutcome], gpu: Requirements) -> TimingRecord:
    entries = {each.entries[0].sha256: each.entries[0] for each in running}
    model, shapes = build.model, timed_shapes(build)
    samples = model.verify.samples[0] if model.verify else None
    key = hash_value([sorted(entries), shapes, samples, gpu.gpu, gpu.version, TIMING_VERSION])
    estimate = Estimate(0, sum(entry.size for entry in entries.values()), model.source.sha256)
    task = TimingTask(key, build.name, gpu, estimate, model.source, tuple(entries.values()), shapes)
    result = await run.result(task, again=run.options.rebuild)
    if not isinstance(result, Completed):
        raise _NoWinner(f"its candidates could not be timed: {_first_line(result.error).rstrip('.')}")
    return result.record


async def _why_not_passed(run: Run, candidate: BuildOutcome) -> str:
    if candidate.status not in FINISHED:
        return _why_not_timed(candidate)
    checks = await check_at_hand(run, candidate.entries, candidate.build.model.source)
    entry = candidate.entries[0]
    if cause := next((record.failure for record in run.verdicts.failures(entry)), unfinished(checks)):
        return _first_line(cause)
    return "" if run.verdicts.applied(entry).checks else "Its check was not made."


def _trial(name: str, candidate: BuildOutcome, record: TimingRecord, note: str) -> Trial:
    entry = next(iter(candidate.entries), None)
    timing = record.engines.get(entry.sha256) if entry else None
    return Trial(
        name=name,
        key=entry.key if entry else candidate.build.key,
        size=entry.size if entry else None,
        latency_ms=timing.latency_ms if timing else (),
        note=note,
    )


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]


def noise_of(timings: Iterable[EngineTiming]) -> float:
    return max([LEAST_NOISE, *(timing.spread for timing in timings)])


def ranked(timings: Mapping[str, EngineTiming], incumbent: str | None, noise: float) -> list[str]:
    """The names, best first. One goes before the incumbent or an earlier name only by more than the noise."""
    scores = {name: geometric_mean(timing.latency_ms) for name, timing in timings.items()}
    left, order = sorted(scores, key=lambda name: name != incumbent), []
    while left:
        fastest = min(scores[name] for name in left)
        order.append(next(name for name in left if scores[name] <= fastest * (1 + noise)))
        left.remove(order[-1])
    return order
