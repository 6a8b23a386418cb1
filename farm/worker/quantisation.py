"""The analysis of a graph that the farm quantises: it calibrates, and chooses the layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from farm.planner.quantisation import Calibration
from farm.records import Analysis, AnalysisRecord, Quantisation
from farm.util.progress import Event
from farm.worker.analysis import AnalysisTask
from farm.worker.task_context import TaskContext


@dataclass(frozen=True)
class QuantisationTask(AnalysisTask):
    """An analysis whose result names the ranges with which any node makes the same quantised graph."""

    calibration: Calibration

    def run(self, context: TaskContext) -> AnalysisRecord:
        from farm.graph.accuracy.findings import UnsoundGraph
        from farm.graph.passes.quantise import write_ranges
        from farm.graph.quantisation.search import quantise_graph

        graph, data = context.graph(self.source), self.calibration
        samples = context.fetch(self.samples, "inputs.npz", private=True) if self.samples else None
        context.progress(Event("analyze", self.name))
        try:
            found = quantise_graph(
                graph,
                self.source,
                self.rewrites,
                self.shapes,
                self._files(context),
                data.samples,
                samples=samples,
                atol=data.atol,
                rtol=data.rtol,
            )
        except UnsoundGraph as error:
            return AnalysisRecord(key=self.key, source=self.source.sha256, failure=str(error))
        finally:
            context.require_unchanged(self.source, graph)
        write_ranges(path := context.folder / "ranges.json", str(self.rewrites.quantised), found.ranges)
        quantisation = Quantisation(
            ranges=context.upload(path, self.name),
            layers=len(found.ranges),
            unquantised=found.unquantised,
            calibrated_on=found.calibrated_on,
            judged_on=found.judged_on,
            rms=found.rms,
        )
        analysis = Analysis(key=self.key, quantisation=quantisation, **vars(found.analysis))
        return AnalysisRecord(
            key=self.key, source=self.source.sha256, analysis=analysis, private_calibration=data.files
        )

    def _files(self, context: TaskContext) -> Iterator[Path]:
        """Only one is on this node's disk at a time."""
        for blob in self.calibration.files:
            path = context.fetch(blob, "calibration.npz", private=True)
            yield path
            path.unlink()
