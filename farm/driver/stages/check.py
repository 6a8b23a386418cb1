"""Checking engines on the GPUs at hand, and holding each build to the results."""

from collections.abc import Iterable
from dataclasses import replace

from farm.compat.failures import narrowed, what_is_left
from farm.driver.results import FINISHED, BuildState
from farm.driver.run import SubmitRun
from farm.planner.plan import Build
from farm.records import Analysis, ranges_of


def check(run: SubmitRun) -> None:
    """Make the checks that are still missing. Only `--require-check` wakes a node for one."""
    queue_checks(run, run.states)
    run.runner.run()
    if any(
        run.checks.is_open(entry)
        for state in run.states
        if state.status in FINISHED
        for entry in state.entries
    ):
        run.pools.await_gpu_nodes()
        queue_checks(run, run.states)
        run.runner.run()
    if run.options.check_level:
        lacking = {
            replace(state.build.requirements, ccs=(cc,))
            for state in run.states
            for cc in _short_of_level(run, state)
        }
        run.runner.when_nodes_come(lacking, lambda _: queue_checks(run, run.states))
        run.runner.run()


def prepare_reference(run: SubmitRun, build: Build, analysis: Analysis | None) -> None:
    """Have the reference made during the build, if a GPU is at hand to check the engine."""
    assert build.recipe is not None
    model, ccs = build.model, {*(target.cc for target in build.targets), *build.requirements.ccs}
    if any(gpu.cc in ccs for node in run.pools.gpu_nodes() for gpu in node.gpus):
        run.share(model.source)
        profiles, ranges = build.recipe.all_profiles, ranges_of(analysis)
        run.references.request(model.name, model.source, profiles, model.verify, ranges=ranges)


def queue_checks(run: SubmitRun, states: Iterable[BuildState]) -> None:
    for state in (state for state in states if state.status in FINISHED and not state.awaits_tuning):
        source = state.build.model.source
        for entry in state.entries:
            if state.status == "built" or run.checks.is_open(entry):
                meant = {*entry.built_for.cc, *entry.unchecked}
                for task in run.checks.tasks(entry, source, run.pools.gpu_nodes(), meant):
                    run.share(source)
                    run.checks.queue(task, run.runner, run.references, run.progress)


def judge(run: SubmitRun) -> None:
    """Put the results into the entries. A failure takes from an engine only the devices that it bears on."""
    for state in run.states:
        state.entries = tuple(map(run.checks.applied, state.entries))
        if state.entries and not state.unsound:
            _judge(run, state)


def _judge(run: SubmitRun, state: BuildState) -> None:
    entry, failures = state.entries[0], run.checks.failures(state.entries[0])
    left = tuple(filter(None, (narrowed(each, (r.check for r in failures)) for each in state.entries)))
    # An engine for more GPUs than its targets have may have failed on one of the others.
    own = next((r for r in failures if r.check.cc in state.ccs or not left), None)
    if cause := run.checks.unfinished(entry):
        state.fail(run.checks.explain(entry, own) if own else cause)
        return
    if own:
        kept = f"\nIt is published only for {what_is_left(left[0])}." if left else ""
        state.fail(run.checks.explain(entry, own) + kept)
        state.log = run.checks.log_of(own) or state.log
    state.released = left


def require_level(run: SubmitRun) -> None:
    """Fail the builds that fall short of `--require-check`."""
    for state in run.states:
        if ccs := _short_of_level(run, state):
            notes = [check.note for check in state.entries[0].checks if check.cc in ccs and check.note]
            state.fail(
                f"--require-check {run.options.check_level} is not met on CC {', '.join(ccs)}. "
                + (notes[0] if notes else "No such GPU with this TensorRT was at hand.")
            )


def _short_of_level(run: SubmitRun, state: BuildState) -> list[str]:
    level = run.options.check_level
    if level is None or not (state.released or state.status in FINISHED):
        return []
    entry = run.checks.applied(state.entries[0])
    failed = {
        record.check.cc
        for record in run.checks.failures(entry)
        if record.check.version == entry.built_for.version
    }
    return [cc for cc in state.ccs or entry.built_for.cc if not entry.reaches(level, cc) and cc not in failed]
