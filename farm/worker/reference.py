"""The task that works out a check's inputs and their right outputs, so that no GPU waits for the CPU."""

from dataclasses import dataclass
from pathlib import Path

from farm.errors import FarmError
from farm.graph.info import Source
from farm.records import Blob, Profile, ReferenceRecord, Verification
from farm.store import layout
from farm.util.progress import Event
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Task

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
        return f"{layout.REFERENCES}{self.key}.json"

    def run(self, context: TaskContext) -> ReferenceRecord:
        from farm.graph.accuracy.reference import write_reference

        context.progress(Event("reference", self.name))
        graph, path = context.graph(self.source), context.folder / REFERENCE_FILE
        samples, ranges = fetch_samples(context, self.verify), fetch_ranges(context, self.ranges)
        note = write_reference(graph, self.source, self.profiles, path, ranges=ranges, **samples)
        context.require_unchanged(self.source, graph)
        context.free()
        blob = context.upload(path, self.name, private=True)
        return ReferenceRecord(
            key=self.key, source=self.source.sha256, reference=blob, samples=self.verify.samples[0], note=note
        )


def fetch_ranges(context: TaskContext, ranges: Blob | None) -> Path | None:
    return context.fetch(ranges, "ranges.json") if ranges else None


def fetch_samples(context: TaskContext, verify: Verification) -> dict[str, Path | None]:
    """The files of the user's `inputs` and expected `outputs`."""

    def fetch(kind: str) -> Path | None:
        private, public = getattr(verify, f"private_{kind}"), getattr(verify, kind)
        blob = private or public
        if private and context.store.missing([private], private=True):
            raise FarmError(
                f"Its samples are not in {context.store.url}; a mirror leaves them out. Check it in the "
                "store that it was submitted to."
            )
        return context.fetch(blob, f"{kind}.npz", private=bool(private)) if blob else None

    return {kind: fetch(kind) for kind in ("inputs", "outputs")}
