"""Building the candidates for an engine, timing them, and taking the fastest that passes its check."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from farm.driver.check_results import fitting
from farm.driver.ranking import noise_of, ranked
from farm.driver.results import FINISHED, BuildState
from farm.driver.run import SubmitRun
from farm.driver.stages.analyze import analyze, look_up_analyses
from farm.driver.stages.build import after_build, build, queue_builds
from farm.driver.stages.check import prepare_reference, queue_checks
from farm.driver.stages.look_up import find_engines
from farm.planner.candidates import PLAIN, candidates, timed_shapes
from farm.planner.requirements import Requirements
from farm.records import TimingRecord, Trial, Tuning
from farm.util.hashing import hash_value
from farm.util.progress import Event
from farm.worker.tasks import Completed, Estimate, Result
from farm.worker.timing import TIMING_VERSION, TimingTask, timing_place


@dataclass
class _Contest:
    """The candidates for one build of the submit, by name, and what has been found out about them.

    `gpu` is where they are timed. `order` has those still in the running, best first, and `notes` says why
    the others are out.
    """

    state: BuildState
    entrants: dict[str, BuildState]
    gpu: Requirements | None
    record: TimingRecord | None = None
    order: list[str] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)

    @property
    def leader(self) -> BuildState:
        return self.entrants[self.order[0]]


def tune(run: SubmitRun) -> None:
    _reopen_failed(run)
    states = [state for state in run.states if state.awaits_tuning and state.status in FINISHED]
    if not states:
        return
    _await_gpus(run, states)
    contests = [_open(run, state) for state in states]
    with _working_on(run, [each for contest in contests for each in contest.entrants.values()]):
        find_engines(run, [each for each in run.states if each not in states])
        for stage in (look_up_analyses, analyze, queue_builds):
            stage(run)
        for contest in contests:
            _time_when_built(run, contest)
        build(run)
        _check_leaders(run, contests)
    for contest in contests:
        _close(run, contest)


def _reopen_failed(run: SubmitRun) -> None:
    """An engine that was tuned before gives way if it fails a check now, as under new tolerances."""
    tuned = [state for state in run.states if state.tuning and not state.awaits_tuning]
    if tuned:
        queue_checks(run, tuned)
        run.runner.run()
    for state in tuned:
        state.awaits_tuning = run.is_ours(state.build) and bool(run.checks.failures(state.entries[0]))


def _gpu_for(run: SubmitRun, state: BuildState) -> Requirements | None:
    """A kind of GPU at hand that the engine's targets have, with the TensorRT that built it."""
    entry = state.entries[0]
    kinds = [
        kind
        for kind in fitting(entry, run.pools.gpu_nodes())
        if kind.ccs[0] in (state.ccs or entry.built_for.cc) and kind.version == entry.built_for.version
    ]
    return min(kinds, key=lambda kind: (kind.ccs, kind.gpu or ""), default=None)


def _await_gpus(run: SubmitRun, states: list[BuildState]) -> None:
    if not run.pools.is_remote:
        return
    run.pools.await_gpu_nodes()
    lacking = {
        replace(state.build.requirements, ccs=state.ccs or state.entries[0].built_for.cc)
        for state in states
        if _gpu_for(run, state) is None
    }
    if run.pools.is_reachable:
        run.runner.when_nodes_come(lacking, lambda _: None)
        run.runner.run()


def _open(run: SubmitRun, state: BuildState) -> _Contest:
    gpu = _gpu_for(run, state)
    # With nowhere to time others, an engine that was tuned before stays, unless it has failed.
    if gpu is None and not (state.tuning and run.checks.failures(state.entries[0])):
        return _Contest(state, {PLAIN: state}, None)
    builds = candidates(state.build) if gpu else {PLAIN: state.build}
    entrants = {name: BuildState(each, "skipped", awaits_tuning=True) for name, each in builds.items()}
    return _Contest(state, entrants if state.tuning else entrants | {PLAIN: state}, gpu)


@contextmanager
def _working_on(run: SubmitRun, states: list[BuildState]) -> Iterator[None]:
    """Have the other stages take candidates for the submit's builds."""
    own, run.states = run.states, states
    try:
        yield
    finally:
        run.states = own


def _time_when_built(run: SubmitRun, contest: _Contest) -> None:
    waiting = set(contest.entrants.values())

    def ended(state: BuildState) -> None:
        waiting.remove(state)
        if not waiting:
            _queue_timing(run, contest)

    # Most candidates have the profiles of the first, so its reference will most likely be wanted.
    for state in list(contest.entrants.values())[1:2]:
        prepare_reference(run, state.build, contest.state.analysis)
    for state in contest.entrants.values():
        after_build(run, state, partial(ended, state))


def _queue_timing(run: SubmitRun, contest: _Contest) -> None:
    if contest.gpu is None:
        contest.state.untuned = f"no GPU of CC {' or '.join(contest.state.ccs)} with its TensorRT is at hand"
        return
    for name, each in contest.entrants.items():
        if each.status not in FINISHED:
            contest.notes[name] = f"Not built. {_first_line(each.error)}"
        elif each.build.recipe and each.build.recipe.rewrites.half_norms and not _is_measured(each):
            contest.notes[name] = "The analysis could not measure it."
    running = [each for name, each in contest.entrants.items() if name not in contest.notes]
    if not running:
        return
    entries = {each.entries[0].sha256: each.entries[0] for each in running}
    model, shapes = contest.state.build.model, timed_shapes(contest.state.build)
    samples = model.verify.samples[0] if model.verify else None
    key = hash_value([sorted(entries), shapes, samples, contest.gpu.gpu, contest.gpu.version, TIMING_VERSION])
    place = timing_place(key)
    record = run.cache.find(TimingRecord, () if run.options.rebuild else [place]).get(place)
    # What kept an engine from running may have passed, as a want of memory does.
    if record and not any(timing.error for timing in record.engines.values()):
        _rank(run, contest, Completed(record))
        return
    run.share(model.source)
    estimate = Estimate(0, sum(entry.size for entry in entries.values()), model.source.sha256)
    name = contest.state.name
    task = TimingTask(key, name, contest.gpu, estimate, tuple(entries.values()), model.source, shapes)
    run.runner.add(task, partial(_timed, run, contest), again=run.options.rebuild or bool(record))


def _is_measured(state: BuildState) -> bool:
    return bool(state.analysis and state.analysis.errors)


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]


def _timed(run: SubmitRun, contest: _Contest, result: Result[TimingRecord]) -> None:
    _rank(run, contest, result)
    detail = f"{len(contest.order)} candidates" if contest.record else "failed"
    run.progress(Event("time", contest.state.name, finished=True, detail=detail))


def _rank(run: SubmitRun, contest: _Contest, result: Result[TimingRecord]) -> None:
    if not isinstance(result, Completed):
        contest.state.untuned = f"its candidates could not be timed: {_first_line(result.error).rstrip('.')}"
        return
    contest.record, timings = result.record, {}
    for name, each in contest.entrants.items():
        if name not in contest.notes:
            if (timing := result.record.engines[each.entries[0].sha256]).error:
                contest.notes[name] = f"It does not run. {timing.error}"
            else:
                timings[name] = timing
    published = {(entry.slot, entry.sha256) for entry in run.published}
    incumbents = (
        name
        for name in timings
        if any((e.slot, e.sha256) in published for e in contest.entrants[name].entries)
    )
    contest.order = ranked(timings, next(incumbents, None), noise_of(result.record.engines.values()))


def _check_leaders(run: SubmitRun, contests: list[_Contest]) -> None:
    """Only the leader of each contest is checked. If it fails, the next takes its place."""
    while contests := [contest for contest in contests if contest.order]:
        for contest in contests:
            contest.leader.awaits_tuning = False
        queue_checks(run, [contest.leader for contest in contests])
        run.runner.run()
        contests = [contest for contest in contests if _drops_leader(run, contest)]


def _drops_leader(run: SubmitRun, contest: _Contest) -> bool:
    entry = contest.leader.entries[0]
    causes = [*(record.failure for record in run.checks.failures(entry)), run.checks.unfinished(entry)]
    if not any(causes) and run.checks.applied(entry).checks:
        return False
    contest.notes[contest.order.pop(0)] = _first_line(next(filter(None, causes), "Its check was not made."))
    return True


def _close(run: SubmitRun, contest: _Contest) -> None:
    """With no winner, a sound engine that was tuned before stays. Else the plain one is judged as ever."""
    state = contest.state
    state.awaits_tuning = False
    if contest.order:
        state.take(contest.leader, _tuning(contest))
        return
    first = next((f" ({name}: {note.rstrip('.')})" for name, note in contest.notes.items()), "")
    state.untuned = state.untuned or f"none of its candidates passed{first}"
    if state.tuning and not run.checks.failures(state.entries[0]):
        outcome = "The engine that was tuned before stays."
    else:
        state.take(contest.entrants[PLAIN], None)
        slots = {entry.slot for entry in state.entries}
        lost = any(entry.tuning and entry.slot in slots for entry in run.published)
        outcome = "The plain engine takes the place of a tuned one." if lost else ""
    run.progress(Event("warning", f"{state.name} was not tuned: {state.untuned}. {outcome}".rstrip()))


def _tuning(contest: _Contest) -> Tuning:
    record = contest.record
    assert record is not None
    trials = []
    for name, each in contest.entrants.items():
        entry = next(iter(each.entries), None)
        timing = record.engines.get(entry.sha256) if entry else None
        trials.append(
            Trial(
                name=name,
                key=entry.key if entry else each.build.key,
                size=entry.size if entry else None,
                latency_ms=timing.latency_ms if timing else (),
                note=contest.notes.get(name, ""),
            )
        )
    return Tuning(
        gpu=record.gpu,
        chosen=contest.order[0],
        shapes=timed_shapes(contest.state.build),
        noise=noise_of(record.engines.values()),
        candidates=tuple(trials),
    )
