"""The step that has engines checked on the GPUs at hand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from farm.checks.due import gpus_for, judged_on, short_of
from farm.checks.keys import check_basis
from farm.driver.results import FINISHED, BuildOutcome
from farm.driver.run import Run
from farm.graph.accuracy.memory import reference_memory
from farm.graph.accuracy.shapes import ANALYSIS_VERSION
from farm.graph.info import Source
from farm.planner.plan import Build
from farm.planner.recipe import profile_sizes
from farm.planner.requirements import Requirements
from farm.records import (
    COMPARE_VERSION,
    Analysis,
    Blob,
    CheckRecord,
    Entry,
    Profile,
    ReferenceRecord,
    Verification,
    ranges_of,
)
from farm.store import layout
from farm.store.logs import note_log
from farm.util.hashing import hash_value
from farm.util.progress import Event
from farm.worker.check import CheckTask
from farm.worker.reference import ReferenceTask
from farm.worker.tasks import Completed, Estimate, Failed, Result, Unschedulable

Checks = tuple[Result[CheckRecord], ...]
_MEMORY_FACTOR = 4


async def check(run: Run, outcome: BuildOutcome) -> BuildOutcome:
    """Check an engine now, and on the GPUs that come later. Only `--require-check` wakes a node for it."""
    if outcome.status not in FINISHED or not run.lease:
        return outcome
    build = outcome.build
    at_hand = partial(check_at_hand, run, outcome.entries, build.model.source)
    results = await at_hand()
    if any(_is_open(run, entry, build.model.source) for entry in outcome.entries):
        await run.late_gpus()
        results += await at_hand()

    async def on_a_new_node(cc: str) -> Checks:
        await run.node_for(replace(build.requirements, ccs=(cc,)))
        return await at_hand()

    lacking = short_of(run.options.check_level, outcome.entries[0], build.ccs, run.verdicts)
    return replace(outcome, checks=sum(await run.gather(map(on_a_new_node, lacking)), results))


async def check_at_hand(
    run: Run, entries: Sequence[Entry], source: Source | None, *, anywhere: bool = False
) -> Checks:
    """Make the checks that are due: on the CCs that the entries are meant for, or `anywhere` they load."""
    due = {}
    for entry in (entry for entry in entries if anywhere or _is_open(run, entry, source)):
        judged, basis = _judged(run, entry, source), check_basis(entry, source is not None)
        for gpu in gpus_for(entry, run.pools.gpu_nodes()):
            place = (gpu.ccs[0], gpu.version)
            if place not in judged and (anywhere or gpu.ccs[0] in _meant_for(entry)):
                key = hash_value([entry.sha256, basis, *place])
                due[key] = run.once(("check", key), partial(_check_on, run, key, gpu, entry, source))
    return tuple([await promise for promise in due.values()])


def prepare_reference(run: Run, build: Build, analysis: Analysis | None) -> None:
    """Have the reference made during the build, if a GPU is at hand to check the engine."""
    assert build.recipe is not None
    model, ccs = build.model, {*build.ccs, *build.requirements.ccs}
    if any(gpu.cc in ccs for node in run.pools.gpu_nodes() for gpu in node.gpus):
        profiles, ranges = build.recipe.all_profiles, ranges_of(analysis)
        run.result(_reference_task(model.name, model.source, profiles, model.verify, ranges))


def unfinished(checks: Checks) -> str | None:
    """Why a check that was begun gave no verdict."""
    return next(
        (f"Its check did not finish. {each.error}" for each in checks if isinstance(each, Failed)), None
    )


def log_of(failure: CheckRecord, checks: Checks) -> str | None:
    """What `farm logs` takes to show the log of a failure, if it is among the checks that this run made."""
    made = (each.record for each in checks if isinstance(each, Completed) and each.log)
    return _log_name(failure.engine, failure.check.key)[:12] if failure in made else None


async def _check_on(
    run: Run, key: str, gpu: Requirements, entry: Entry, source: Source | None
) -> Result[CheckRecord]:
    reference = None
    if source and entry.profiles:
        made = await run.result(
            _reference_task(entry.model, source, entry.profiles, entry.verify, entry.ranges)
        )
        reference = made.record.reference if isinstance(made, Completed) else None
    baseline: tuple[Blob, ...] = ()
    if source and entry.evaluation:
        if not (found := await run.stored(ReferenceRecord, layout.reference_key(entry.evaluation.baseline))):
            return Failed(f"The data of its evaluation is not in {run.store.url}. Submit it again.")
        baseline = found.needs(True)
    # Checks are short, so they go after any build that wants the same GPU.
    size = (source or entry).size + (reference.size if reference else 0)
    estimate = Estimate(0, _MEMORY_FACTOR * size, source.sha256 if source else "")
    name, earlier = f"{entry.model} {entry.precision} on {gpu.gpu}", tuple(run.verdicts.of(entry))
    task = CheckTask(
        key, name, gpu, estimate, source, entry, reference, baseline, earlier, run.options.rebuild
    )
    result = await run.result(task, again=True)
    if isinstance(result, Unschedulable):
        run.progress(Event("note", f"{name} was not checked. {result.error}"))
        return result
    record = result.record if isinstance(result, Completed) else None
    if record and task.places(record):
        run.verdicts.add(record)
    if result.log:
        log_name = _log_name(entry.sha256, record.check.key if record else task.check_key)
        status = "check passed" if record and not record.failure else "check failed"
        about = (entry.model, log_name, status, result.log, entry.precision, (entry.target,), entry.sha256)
        await run.in_thread(partial(note_log, run.store, *about), writes=True)
    return result


def _reference_task(
    model: str,
    source: Source,
    profiles: tuple[Profile, ...],
    verify: Verification | None,
    ranges: Blob | None,
) -> ReferenceTask:
    verify = verify or Verification()
    key = hash_value(
        [source.sha256, profile_sizes(profiles), verify.samples, ANALYSIS_VERSION, COMPARE_VERSION]
    )
    key = hash_value([key, ranges.sha256]) if ranges else key
    estimate = Estimate(0, reference_memory(source, profiles), source.sha256)
    return ReferenceTask(key, model, Requirements(None), estimate, source, profiles, verify, ranges)


def _judged(run: Run, entry: Entry, source: Source | None) -> set[tuple[str, str]]:
    if run.options.rebuild:
        return set()
    insist = run.options.check_level == "compared"
    return judged_on(entry, run.verdicts, with_graph=source is not None, insist=insist)


def _is_open(run: Run, entry: Entry, source: Source | None) -> bool:
    """Whether some GPU might have more to say, so that it is worth looking for one."""
    judged = {cc for cc, _ in _judged(run, entry, source)}
    return entry.built_for.forward_compatible or not judged >= _meant_for(entry)


def _meant_for(entry: Entry) -> set[str]:
    return {*entry.built_for.cc, *entry.unchecked}


def _log_name(engine: str, check: str) -> str:
    return hash_value([engine, check])
