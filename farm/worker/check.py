"""The task that checks an engine on a GPU."""

from dataclasses import dataclass

from farm.checks.keys import check_basis, check_key
from farm.records import Blob, CheckRecord, Entry
from farm.store import layout
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Completed, Task


@dataclass(frozen=True)
class CheckTask(Task[CheckRecord]):
    """Run an engine and compare it with its graph. Without a `source` it is only loaded and run.

    `reference` is a private blob. Without it, the check works the reference out itself. `baseline` is
    that of the entry's evaluation. `earlier` has the engine's records that this check may replace.
    """

    kind, activity = CheckRecord, "check"

    entry: Entry
    reference: Blob | None
    baseline: tuple[Blob, ...]
    earlier: tuple[CheckRecord, ...]
    recheck: bool

    @property
    def check_key(self) -> str:
        basis = check_basis(self.entry, self.source is not None)
        return check_key(basis, str(self.requirements.gpu), self.requirements.version)

    @property
    def place(self) -> str:
        return layout.check_key(self.entry.sha256, self.check_key)

    def places(self, record: CheckRecord) -> tuple[str, ...]:
        """A pass clears a failure by taking its place too, as builders may not delete."""
        passed, failed = (layout.check_key(record.engine, record.check.key, failed=f) for f in (False, True))
        before = next((each for each in self.earlier if each.check.key == record.check.key), None)
        if record.failure or before is None:
            return (failed if record.failure else passed,)
        # A pass that compared nothing adds nothing to an earlier one, and never undoes a comparison.
        if record.check.level == "loaded" and (before.check.level == "compared" or not self.recheck):
            return ()
        return (passed, failed) if before.failure else (passed,)

    def describe(self, result: Completed[CheckRecord]) -> str:
        return "failed" if result.record.failure else result.record.check.level

    def run(self, context: TaskContext) -> CheckRecord:
        from farm.worker.comparison import run_check

        return run_check(self.name, self.entry, self.source, self.reference, self.baseline, context)
