"""The rewritten graph, run with true 16-bit rounding and held against its source."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from farm.graph.accuracy.compare import TOLERANCES, Comparison, compare
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.node_work import node_work
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.info import Rewrites
from farm.graph.lazy_weights import Weights
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import apply_precision, rewrite_errors

# A GPU rounds in other places than the emulation does, so this share of a check's tolerance must do.
_MARGIN = 0.5
_MOST_TRIALS, _FEWEST_TRIALS = 32, 8
UNDERFLOW = float(np.finfo(np.float16).smallest_normal)


class RoundingTrials:
    """The rewrites of one prepared graph, which differ in the nodes that they keep in fp32.

    `precision` is the coarsest type among them, with that of inputs and outputs and the graph's own.
    """

    def __init__(
        self, path: Path, model: onnx.ModelProto, weights: Weights, rewrites: Rewrites, original: SourceGraph
    ) -> None:
        self._path, self._model, self._weights = path, model, weights
        self._rewrites, self.original = rewrites, original
        self.rules_lifted = rewrites.measured
        types = (rewrites.precision, *dict(rewrites.io_types).values(), original.half_type)
        self.precision = rewrites.quantised or ("bf16" if "bf16" in types else "fp16")
        self._last: tuple[set[str], CpuGraph] | None = None

    def graph(self, kept: Collection[str]) -> CpuGraph:
        if self._last is None or self._last[0] != set(kept):
            self._last = set(kept), CpuGraph(self._rewritten(kept), self._weights, rounding=True)
        return self._last[1]

    def _rewritten(self, kept: Collection[str]) -> onnx.ModelProto:
        with rewrite_errors(self._path):
            return named_nodes(apply_precision(self._model, self._weights, self._rewrites, kept))

    def costs(self, run: SourceRun) -> dict[str, float]:
        """The work of each node of the source graph."""
        work = node_work(named_nodes(self._model), self._weights, run.inputs)
        return {name: each.cost for name, each in work.items()}

    def fp32_share(self, kept: Collection[str], run: SourceRun) -> float:
        """The share of the work that stays in fp32."""
        work = node_work(self._rewritten(kept), self._weights, run.inputs).values()
        return sum(each.cost for each in work if each.is_fp32) / (sum(each.cost for each in work) or 1)

    def run(self, kept: Collection[str], runs: Sequence[SourceRun]) -> dict[SourceRun, Comparison]:
        return {run: self._compare(self.graph(kept), run) for run in runs}

    def most_trials(self, run: SourceRun) -> int:
        """How many a search may take to mend `run`."""
        return self.original.budget.most_runs(run.inputs, _MOST_TRIALS, _FEWEST_TRIALS)

    def _compare(self, rounding: CpuGraph, run: SourceRun) -> Comparison:
        try:
            actual = rounding.run(run.inputs)
        except CannotRun as failure:
            return Comparison({}, f'node "{failure.node}" fails: {failure}.')
        original, usual = self.original, TOLERANCES[self.precision]
        tolerance = usual._replace(rtol=usual.rtol * _MARGIN)
        # Sensitivity is to relative noise, and says little of values that have lost their digits.
        if any(0 < largest < UNDERFLOW for largest in run.largest.values()):
            tolerance = tolerance._replace(noise=usual.noise * _MARGIN)
        found = compare(actual, original.case(run, sensitive=False), self.precision, tolerance)
        if not found.cause:  # Sensitivity takes several more runs, and could only raise the tolerance.
            return found
        found = compare(actual, case := original.case(run), self.precision, tolerance)
        if found.cause and run.name != "samples" and original.is_chaotic_in_inputs(run):
            return compare(actual, replace(case, expected=original.finite_or_not(run)), self.precision)
        return found
