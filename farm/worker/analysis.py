"""The task that runs a graph on the CPU before it is built."""

from dataclasses import dataclass
from functools import partial

from farm.deploy.check_summary import describe_analysis
from farm.graph.accuracy.shapes import AnalysisShapes
from farm.graph.info import Rewrites, Source
from farm.records import Analysis, AnalysisRecord, Blob
from farm.store import layout
from farm.util.progress import Event
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Completed, Task


@dataclass(frozen=True)
class AnalysisTask(Task[AnalysisRecord]):
    """Measure a graph in one precision. It needs no TensorRT and no GPU. `samples` is a private blob."""

    kind, activity = AnalysisRecord, "analyze"

    source: Source
    rewrites: Rewrites
    shapes: AnalysisShapes
    samples: Blob | None

    @property
    def place(self) -> str:
        return layout.analysis_key(self.key)

    def describe(self, result: Completed[AnalysisRecord]) -> str:
        return describe_analysis(result.record.analysis) if result.record.analysis else "failed"

    def run(self, context: TaskContext) -> AnalysisRecord:
        """A fault of the graph is a result like any other, so that it is not looked for again."""
        from farm.graph.accuracy.analysis import analyze_graph
        from farm.graph.accuracy.findings import UnsoundGraph, UnsoundWeights

        graph = context.graph(self.source)
        samples = context.fetch(self.samples, "inputs.npz", private=True) if self.samples else None
        context.progress(Event("analyze", self.name))
        record = partial(AnalysisRecord, key=self.key, source=self.source.sha256)
        try:
            found = analyze_graph(graph, self.source, self.rewrites, self.shapes, samples=samples)
            result = record(analysis=Analysis(key=self.key, **vars(found)))
        except UnsoundGraph as error:
            in_weights = isinstance(error, UnsoundWeights)
            result = record(failure=str(error), in_weights=in_weights, on_samples=error.on_samples)
        context.require_unchanged(self.source, graph)
        return result
