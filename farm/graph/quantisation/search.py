"""Calibrating a graph, and choosing the layers that can be quantised within a tolerance."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from farm.graph import lazy_weights
from farm.graph.accuracy.analysis import analyze_graph
from farm.graph.accuracy.compare import Comparison, compare, row_changes
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.findings import GraphAnalysis, UnsoundGraph
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.sample_files import Arrays, read_inputs
from farm.graph.accuracy.shapes import AnalysisShapes
from farm.graph.info import Rewrites, Source
from farm.graph.passes.io_precision import set_io_types
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import prepare, rewrite_errors
from farm.graph.passes.quantise import Quantiser
from farm.graph.quantisation.data import held_out, samples_in

# Each layer is quantised alone and run on this many of the calibration samples, to rank it.
_RANKING_SAMPLES = 4


@dataclass(frozen=True)
class QuantisedLayers:
    """A choice of layers that passed. `ranges` has those to quantise, as `Quantiser` takes them.

    `unquantised` has the others, the most harmful first. The errors in `analysis`, and `rms` as a share
    of each output's own, are those on the held-out samples.
    """

    analysis: GraphAnalysis
    ranges: dict[str, float]
    unquantised: tuple[str, ...]
    rms: dict[str, float]
    calibrated_on: int
    judged_on: int


def quantise_graph(
    graph: Path,
    source: Source,
    rewrites: Rewrites,
    shapes: AnalysisShapes,
    files: Iterable[Path],
    count: int,
    *,
    samples: Path | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> QuantisedLayers:
    """`files` hold `count` samples in all, and each is read once. Raises `UnsoundGraph` with the figures."""
    require_memory(source)
    precision = str(rewrites.quantised)
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        model = prepare(model, weights, rewrites)
        quantiser = Quantiser(model, weights, rewrites)
    try:
        stream = (sample for file in files for sample in samples_in(source.info, file))
        ranges, ranking, judging = _calibrate(quantiser, weights, stream, held_out(count))
        calibrated_on = count - len(judging)
        judging += [read_inputs(source.info, samples)] if samples else []
        # What fp16 needs is settled first, so that no layer is blamed for an overflow.
        plain = replace(rewrites, quantised=None, calibrate=False)
        floats = analyze_graph(graph, source, plain, shapes, samples=judging[-1])
        trials = _Trials(graph, quantiser, weights, rewrites, floats.kept_fp32, judging, atol, rtol)
        left_out, found = _search(trials, ranges, ranking, precision)
    except CannotRun as reason:
        raise UnsoundGraph(
            f"the graph cannot be calibrated on the CPU: {reason}.\nGive calibration data that it takes, "
            f"or quantise it elsewhere, then:  onnx: {{{precision}: quantised.onnx}}"
        ) from reason
    chosen = _without(ranges, left_out)
    few = 2 * len(chosen) < len(quantiser.layers)
    note = f"Only {len(chosen)} of {len(quantiser.layers)} layers are in {precision}." if few else ""
    notes = " ".join(filter(None, [note, floats.note]))
    return QuantisedLayers(
        GraphAnalysis("samples", found.comparison.errors, floats.kept_fp32, notes),
        chosen,
        (*left_out, *(layer for layer in quantiser.layers if layer not in ranges)),
        found.rms,
        calibrated_on,
        len(judging),
    )


def _calibrate(
    quantiser: Quantiser, weights: lazy_weights.Weights, samples: Iterable[Arrays], held: set[int]
) -> tuple[dict[str, float], list[Arrays], list[Arrays]]:
    """The range of each layer that has one, a few of the samples that gave them, and the held-out ones."""
    cpu = CpuGraph(quantiser.model, weights, probed=set(quantiser.layers.values()))
    largest = dict.fromkeys(quantiser.layers.values(), 0.0)
    ranking: list[Arrays] = []
    judging: list[Arrays] = []
    for index, sample in enumerate(samples):
        if index in held:
            judging.append(sample)
            continue
        found = cpu.measure(sample)
        _refuse_nan(found.outputs)
        for name, value in found.largest.items():
            largest[name] = max(largest[name], value)
        if len(ranking) < _RANKING_SAMPLES:
            ranking.append(sample)
    ranges = {
        layer: largest[name] for layer, name in quantiser.layers.items() if 0 < largest[name] < math.inf
    }
    return ranges, ranking, judging


def _refuse_nan(outputs: Arrays) -> None:
    if any(np.isnan(array).any() for array in outputs.values()):
        raise CannotRun("it gives NaN for a sample")


@dataclass(frozen=True)
class _Outcome:
    """How one choice of layers did on the held-out samples."""

    comparison: Comparison
    rms: dict[str, float]

    def __str__(self) -> str:
        return "; ".join(
            f'"{name}" is off by {error.max_rel:.2%} at most and {self.rms[name]:.2%} in RMS'
            for name, error in self.comparison.errors.items()
        )


class _Trials:
    """The runs of one graph with some layers quantised, held against the graph as it is."""

    def __init__(
        self,
        path: Path,
        quantiser: Quantiser,
        weights: lazy_weights.Weights,
        rewrites: Rewrites,
        kept_fp32: tuple[str, ...],
        judging: list[Arrays],
        atol: float | None,
        rtol: float | None,
    ) -> None:
        self._path, self._quantiser, self._weights, self._rewrites = path, quantiser, weights, rewrites
        self._kept, self._judging, self._atol, self._rtol = kept_fp32, judging, atol, rtol
        self._expected = _pooled(CpuGraph(quantiser.model, weights), judging)
        _refuse_nan(self._expected)

    def judge(self, ranges: Mapping[str, float]) -> _Outcome:
        """Run the very graph that TensorRT would be given, with true rounding."""
        with rewrite_errors(self._path):
            model = self._quantiser.rewrite(ranges, self._kept)
            if self._rewrites.io_types:
                model = set_io_types(model, dict(self._rewrites.io_types))
        actual = _pooled(CpuGraph(named_nodes(model), self._weights, rounding=True), self._judging)
        precision = str(self._rewrites.quantised)
        found = compare(actual, self._expected, precision, atol=self._atol, rtol=self._rtol)
        return _Outcome(found, _rms(actual, self._expected))

    def by_harm(self, ranges: Mapping[str, float], samples: Sequence[Arrays]) -> list[str]:
        """The layers, first the one that alone moves an output furthest."""
        expected = _pooled(CpuGraph(self._quantiser.model, self._weights), samples)

        def harm(layer: str) -> float:
            alone = CpuGraph(self._quantiser.quantised({layer: ranges[layer]}), self._weights)
            return max(_rms(_pooled(alone, samples), expected).values())

        return sorted(ranges, key=harm, reverse=True)


def _search(
    trials: _Trials, ranges: dict[str, float], ranking: list[Arrays], precision: str
) -> tuple[list[str], _Outcome]:
    """The layers to leave out, and how the graph does without them."""
    if not ranges:
        raise UnsoundGraph(
            f"the graph has no layer for {precision}: no Conv, Gemm or MatMul outside keep_fp32 multiplies "
            "stored weights by values that the calibration data makes other than 0.\nBuild fp16."
        )
    whole = trials.judge(ranges)
    if not whole.comparison.cause:
        return [], whole
    order = trials.by_harm(ranges, ranking)
    too_few, enough = 0, len(order) - 1
    best = trials.judge(_without(ranges, order[:enough])) if enough else whole
    if cause := best.comparison.cause:
        raise UnsoundGraph(
            f"{precision} is too coarse for the held-out samples: {cause}\n"
            f"With all layers quantised ({len(order)}): {whole}.\n"
            f'With only the least harmful, "{order[-1]}": {best}.\n'
            "Give calibration data that covers more, raise atol or rtol under verify, or build fp16."
        )
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if (found := trials.judge(_without(ranges, order[:middle]))).comparison.cause:
            too_few = middle
        else:
            enough, best = middle, found
    return order[:enough], best


def _without(ranges: Mapping[str, float], layers: Sequence[str]) -> dict[str, float]:
    return {layer: largest for layer, largest in ranges.items() if layer not in layers}


def _pooled(cpu: CpuGraph, samples: Sequence[Arrays]) -> Arrays:
    """Each output of all samples as one array of rows. Alone, a sample's output may be near 0 by chance."""
    runs = [cpu.run(sample) for sample in samples]
    pooled = {}
    for name in runs[0]:
        widths = {run[name].shape[-1:] for run in runs}
        row = widths.pop() if len(widths) == 1 and runs[0][name].size else ()
        pooled[name] = np.concatenate([run[name].reshape(-1, *row) for run in runs])
    return pooled


def _rms(actual: Arrays, expected: Arrays) -> dict[str, float]:
    """An output of another shape, or one that should be all zeros and is not, counts as wholly off."""
    shares = {
        name: row_changes(actual[name], want)[1] if actual[name].shape == want.shape else math.inf
        for name, want in expected.items()
    }
    return {name: share if math.isfinite(share) else 1.0 for name, share in shares.items()}
