"""The tasks that work out the right outputs for checks and evaluations, so that no GPU waits for a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from farm.errors import FarmError
from farm.graph.info import Source
from farm.planner.data_set import DataSet
from farm.records import Blob, Evaluation, Profile, ReferenceRecord, Verification
from farm.store import layout
from farm.util.progress import Event
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Task

if TYPE_CHECKING:
    from farm.graph.accuracy.cases import Case
    from farm.graph.accuracy.data_files import DataFile
    from farm.graph.accuracy.evaluation import Evaluator

REFERENCE_FILE = "reference.npz"


@dataclass(frozen=True)
class ReferenceTask(Task[ReferenceRecord]):
    """Run a graph on the CPU at its profiles' shapes. Every precision and GPU is checked against that.

    Only an engine that the farm quantised has one of its own, made with its `ranges`.
    """

    kind, activity = ReferenceRecord, "reference"

    source: Source
    profiles: tuple[Profile, ...]
    verify: Verification
    ranges: Blob | None = None

    @property
    def place(self) -> str:
        return layout.reference_key(self.key)

    def run(self, context: TaskContext) -> ReferenceRecord:
        from farm.graph.accuracy.reference import write_reference

        context.progress(Event("reference", self.name))
        graph, path = context.graph(self.source), context.folder / REFERENCE_FILE
        samples = fetch_samples(context, self.source, self.profiles, self.verify)
        note = write_reference(
            graph, self.source, self.profiles, path, samples, fetch_ranges(context, self.ranges)
        )
        context.require_unchanged(self.source, graph)
        context.free()
        blob = context.upload(path, self.name, private=True)
        return ReferenceRecord(
            key=self.key, source=self.source.sha256, reference=blob, samples=self.verify.samples[0], note=note
        )


@dataclass(frozen=True)
class BaselineTask(Task[ReferenceRecord]):
    """Run the fp32 graph on the data under `evaluate`, once for every precision and GPU."""

    kind, activity = ReferenceRecord, "reference"

    source: Source
    profiles: tuple[Profile, ...]
    data: DataSet

    @property
    def place(self) -> str:
        return layout.reference_key(self.key)

    def run(self, context: TaskContext) -> ReferenceRecord:
        from farm.graph.accuracy.baseline import write_baseline
        from farm.graph.accuracy.cpu import CannotRun
        from farm.graph.accuracy.reference import load_source

        context.progress(Event("reference", self.name))
        try:
            cpu = load_source(graph := context.graph(self.source), self.source, self.profiles).cpu
        except CannotRun as reason:
            raise FarmError(f"{reason}.") from reason
        files, blobs = fetch_data(context, self.source, self.data), []
        for path in write_baseline(cpu, self.source.info, self.profiles, files, context.folder):
            blobs.append(context.store.put_file(path, private=True))
            path.unlink()
        context.require_unchanged(self.source, graph)
        first, *more = blobs
        return ReferenceRecord(
            key=self.key, source=self.source.sha256, reference=first, more=tuple(more), data=self.data.files
        )


def fetch_ranges(context: TaskContext, ranges: Blob | None) -> Path | None:
    return context.fetch(ranges, "ranges.json") if ranges else None


def fetch_samples(
    context: TaskContext, source: Source, profiles: Sequence[Profile], verify: Verification
) -> "list[Case]":
    """The user's inputs under `verify`, with the outputs that they expect."""
    from farm.graph.accuracy.samples import read_samples

    def fetch(kind: str) -> Path | None:
        private, public = getattr(verify, f"private_{kind}"), getattr(verify, kind)
        blob = private or public
        if private and context.store.missing([private], private=True):
            raise FarmError(
                f"Its samples are not in {context.store.url}; a mirror leaves them out. Check it in the "
                "store that it was submitted to."
            )
        return context.fetch(blob, f"{kind}.npz", private=bool(private)) if blob else None

    return read_samples(source.info, profiles, fetch("inputs"), fetch("outputs"))


def fetch_data(context: TaskContext, source: Source, data: DataSet) -> "Iterator[DataFile]":
    """Only one file is on this node's disk at a time."""
    from farm.graph.accuracy.data_files import DataFile

    for blob, name in zip(data.files, data.names, strict=True):
        path = context.fetch(blob, "data.npz", private=True)
        yield DataFile(source.info, path, name)
        path.unlink()


def fetch_baseline(context: TaskContext, baseline: Sequence[Blob]) -> "Iterator[list[Case]]":
    from farm.graph.accuracy.cases import read_cases

    for blob in baseline:
        yield read_cases(context.fetch(blob, "baseline.npz", private=True))[0]


def evaluator_for(
    context: TaskContext, asked: Evaluation | None, baseline: Sequence[Blob]
) -> "Evaluator | None":
    from farm.graph.accuracy.evaluation import Evaluator

    if asked is None or not baseline:
        return None
    code = context.fetch(asked.private_code, "measure.py", private=True) if asked.private_code else None
    return Evaluator(asked, lambda: chain.from_iterable(fetch_baseline(context, baseline)), code)
