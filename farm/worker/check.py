"""The task that checks an engine on a GPU, and the key of its result."""

from dataclasses import dataclass

from farm.compat.gpus import gpu_model
from farm.graph.accuracy.shapes import COMPARE_VERSION
from farm.graph.info import Source
from farm.records import Blob, CheckRecord, Entry, Verification
from farm.store import layout
from farm.util.hashing import hash_value
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Task


def check_basis(entry: Entry, with_graph: bool = True, *, rule: int | None = None) -> str:
    """A hash of all that a check's result depends on, but for the engine, the GPU and the runtime.

    `rule` is an earlier `COMPARE_VERSION`.
    """
    verify = entry.verify or Verification()
    graph = entry.source.sha256 if entry.source and with_graph else None
    settings = [graph, entry.precision, verify.samples, verify.atol, verify.rtol]
    return hash_value([*settings, rule or COMPARE_VERSION])


def check_key(basis: str, gpu: str, version: str) -> str:
    return hash_value([basis, gpu_model(gpu), version])


@dataclass(frozen=True)
class CheckTask(Task[CheckRecord]):
    """Run an engine and compare it with its graph. Without a `source` it is only loaded and run.

    `reference` is a private blob. Without it, the check works the reference out itself.
    """

    entry: Entry
    source: Source | None
    basis: str
    reference: Blob | None = None

    def place(self, record: CheckRecord) -> str:
        return layout.check_key(record.engine, record.check.key, failed=bool(record.failure))

    def run(self, context: TaskContext) -> CheckRecord:
        from farm.worker.comparison import run_check

        return run_check(self, context)
