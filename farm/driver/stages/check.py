"""Checking engines on the GPUs at hand, and holding each build to the results."""

from collections.abc import Iterable
from dataclasses import replace

from farm.driver.results import FINISHED, BuildState
from farm.driver.run import SubmitRun
from farm.records import Check
from farm.scheduler.autoscaling import await_nodes


def check(run: SubmitRun) -> None:
    """Make the checks that are still missing. Only `--require-check` wakes a node for one."""
    queue_checks(run, run.states)
    run.runner.run()
    if run.options.check_level:
        lacking = {
            replace(state.build.requirements, ccs=(cc,))
            for state in run.states
            for cc in _short_of_level(run, state)
        }
        await_nodes(run.pools.pool, lacking, run.options.wait_seconds, run.progress)
        queue_checks(run, run.states)
        run.runner.run()


def queue_checks(run: SubmitRun, states: Iterable[BuildState]) -> None:
    for state in states:
        source = state.build.model.source
        for entry in state.entries:
            if state.status == "built" or run.checks.is_open(entry):
                meant = {*entry.built_for.cc, *entry.unchecked}
                for task in run.checks.tasks(entry, source, run.pools.gpu_nodes(), meant):
                    run.share(source)
                    run.checks.queue(task, run.runner, run.progress)


def judge(run: SubmitRun) -> dict[str, Check]:
    """Put the results into the entries, and give the failed check of each engine that has one."""
    failures = {}
    for state in run.states:
        state.entries = tuple(map(run.checks.applied, state.entries))
        for entry in state.entries:
            if failure := run.checks.failure(entry):
                state.fail(run.checks.explain(entry, failure))
                failures[entry.sha256] = failure.check
            elif cause := run.checks.unfinished(entry):
                state.fail(cause)
    return failures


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
    if level is None or state.status not in FINISHED:
        return []
    entry = run.checks.applied(state.entries[0])
    return [cc for cc in state.ccs or entry.built_for.cc if not entry.reaches(level, cc)]
