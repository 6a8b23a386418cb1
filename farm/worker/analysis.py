"""The task that runs a graph on the CPU before it is built."""

from dataclasses import dataclass
from pathlib import Path

from farm.deploy.check_summary import describe_analysis
from farm.graph.accuracy.findings import BelowLimit, UnsoundGraph, UnsoundWeights
from farm.graph.info import Rewrites, Source
from farm.records import Analysis, AnalysisRecord, Blob, Profile, Verification
from farm.store import layout
from farm.util.progress import Event
from farm.worker.reference import evaluator_for, fetch_samples
from farm.worker.task_context import TaskContext
from farm.worker.tasks import Completed, Task


@dataclass(frozen=True)
class AnalysisTask(Task[AnalysisRecord]):
    """Measure a graph in one precision. It needs no TensorRT and no GPU. `baseline` is its evaluation's."""

    kind, activity = AnalysisRecord, "analyze"

    source: Source
    rewrites: Rewrites
    profiles: tuple[Profile, ...]
    verify: Verification
    baseline: tuple[Blob, ...]

    @property
    def place(self) -> str:
        return layout.analysis_key(self.key)

    def describe(self, result: Completed[AnalysisRecord]) -> str:
        return describe_analysis(result.record.analysis) if result.record.analysis else "failed"

    def run(self, context: TaskContext) -> AnalysisRecord:
        """A fault of the graph is a result like any other, so that it is not looked for again."""
        graph = context.graph(self.source)
        context.progress(Event("analyze", self.name))
        try:
            record = self._analyse(graph, context)
        except UnsoundGraph as error:
            record = AnalysisRecord(
                key=self.key,
                source=self.source.sha256,
                failure=str(error),
                in_weights=isinstance(error, UnsoundWeights),
                on_samples=error.on_samples,
                in_scores=isinstance(error, BelowLimit),
            )
        context.require_unchanged(self.source, graph)
        return record

    def _analyse(self, graph: Path, context: TaskContext) -> AnalysisRecord:
        from farm.graph.accuracy.analysis import analyze_graph

        samples = fetch_samples(context, self.source, self.profiles, self.verify)
        evaluator = evaluator_for(context, self.verify.evaluation, self.baseline)
        found = analyze_graph(
            graph, self.source, self.rewrites, self.profiles, samples=samples, evaluator=evaluator
        )
        return AnalysisRecord(
            key=self.key, source=self.source.sha256, analysis=Analysis(key=self.key, **vars(found))
        )
