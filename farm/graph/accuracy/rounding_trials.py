"""The rewritten graph, run with true 16-bit rounding and held against its source."""

from collections.abc import Collection, Sequence
from pathlib import Path

import onnx

from farm.graph.accuracy.compare import Comparison, compare
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.info import Rewrites
from farm.graph.lazy_weights import Weights
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import apply_precision, rewrite_errors

# A GPU rounds in other places than the emulation does, so this share of a check's tolerance must do.
_MARGIN = 0.5
_MOST_TRIALS, _FEWEST_TRIALS = 32, 8


class RoundingTrials:
    """The rewrites of one prepared graph, which differ in the nodes that they keep in fp32.

    `precision` is the coarsest type among them, with that of inputs and outputs and the graph's own.
    """

    def __init__(
        self, path: Path, model: onnx.ModelProto, weights: Weights, rewrites: Rewrites, original: SourceGraph
    ) -> None:
        self._path, self._model, self._weights = path, model, weights
        self._rewrites, self._original = rewrites, original
        self.is_fp16 = rewrites.precision == "fp16"
        types = (rewrites.precision, *dict(rewrites.io_types).values(), original.half_type)
        self.precision = rewrites.quantised or ("bf16" if "bf16" in types else "fp16")

    def run(self, kept: Collection[str], runs: Sequence[SourceRun]) -> dict[SourceRun, Comparison]:
        with rewrite_errors(self._path):
            model = named_nodes(apply_precision(self._model, self._weights, self._rewrites, kept))
        rounding = CpuGraph(model, self._weights, rounding=True)
        return {run: self._compare(rounding, run) for run in runs}

    def most_trials(self, run: SourceRun) -> int:
        """How many a search may take to mend `run`."""
        return self._original.budget.most_runs(run.inputs, _MOST_TRIALS, _FEWEST_TRIALS)

    def _compare(self, rounding: CpuGraph, run: SourceRun) -> Comparison:
        try:
            actual = rounding.run(run.inputs)
        except CannotRun as failure:
            return Comparison({}, f'node "{failure.node}" fails: {failure}.')
        original, expected = self._original, self._original.expected(run)
        found = compare(actual, expected, self.precision, margin=_MARGIN)
        if not found.cause:  # Sensitivity takes several more runs, and could only raise the tolerance.
            return found
        sensitivity = original.stability(run).sensitivity
        found = compare(actual, expected, self.precision, sensitivity=sensitivity, margin=_MARGIN)
        if found.cause and run.name != "samples" and original.is_chaotic_in_inputs(run):
            return compare(actual, original.finite_or_not(run), self.precision, sensitivity=sensitivity)
        return found
