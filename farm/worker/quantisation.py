"""The analysis of a graph that the farm quantises: it calibrates, and chooses the layers."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from farm.planner.quantisation import Calibration
from farm.records import Analysis, AnalysisRecord, Quantisation
from farm.worker.analysis import AnalysisTask
from farm.worker.reference import evaluator_for, fetch_data, fetch_samples
from farm.worker.task_context import TaskContext


@dataclass(frozen=True)
class QuantisationTask(AnalysisTask):
    """An analysis whose result names the ranges with which any node makes the same quantised graph."""

    calibration: Calibration

    def _analyse(self, graph: Path, context: TaskContext) -> AnalysisRecord:
        from farm.graph.accuracy.compare import tolerance_for
        from farm.graph.passes.quantise import write_ranges
        from farm.graph.quantisation.search import Data, quantise_graph

        calibration = self.calibration
        data = Data(
            fetch_data(context, self.source, calibration.data),
            calibration.data.rows,
            fetch_samples(context, self.source, self.profiles, self.verify),
            tolerance_for(str(self.rewrites.quantised), calibration.atol, calibration.rtol),
            evaluator_for(context, self.verify.evaluation, self.baseline),
        )
        with TemporaryDirectory(dir=context.folder) as folder:
            found = quantise_graph(graph, self.source, self.rewrites, self.profiles, data, Path(folder))
        write_ranges(path := context.folder / "ranges.json", str(self.rewrites.quantised), found.ranges)
        quantisation = Quantisation(
            ranges=context.upload(path, self.name),
            layers=len(found.ranges),
            unquantised=found.unquantised,
            calibrated_on=found.calibrated_on,
            judged_on=found.analysis.judged_on,
            rms=found.rms,
        )
        analysis = Analysis(key=self.key, quantisation=quantisation, **vars(found.analysis))
        return AnalysisRecord(
            key=self.key,
            source=self.source.sha256,
            analysis=analysis,
            private_calibration=calibration.data.files,
        )
