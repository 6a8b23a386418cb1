"""Calibrating a graph, and choosing the layers that can be quantised and still give its answers."""

import bisect
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from farm.errors import BadInput
from farm.graph import lazy_weights
from farm.graph.accuracy.analysis import analyze_graph
from farm.graph.accuracy.baseline import has_batch, require_numbers
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.compare import TOLERANCES
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.data_files import Batch, DataFile, batch_inputs, batch_range
from farm.graph.accuracy.evaluation import Evaluated, Evaluator
from farm.graph.accuracy.findings import GraphAnalysis, UnsoundGraph
from farm.graph.accuracy.float_tests import Tolerance
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.ranked import selected_outputs, selected_tensors
from farm.graph.accuracy.ties import NearTies
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.passes.io_precision import set_io_types
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import prepare, rewrite_errors
from farm.graph.passes.quantise import Quantiser
from farm.graph.quantisation.samples import Judgement, Spool, judge
from farm.records import Profile

# One batch in so many, and at most so many, play no part in the ranges: they show what clipping costs.
_ONE_IN, _MOST_HELD_OUT = 5, 32
# Rows are run together for speed, but in at least so many batches, each of up to so many rows and values.
_FEWEST_BATCHES, _MOST_ROWS, _MOST_VALUES = 16, 16, 1 << 21
# Each layer is quantised alone and run on this many samples, to rank it.
_RANKING_SAMPLES = 4


@dataclass(frozen=True)
class QuantisedLayers:
    """A choice of layers that passed. `ranges` has those to quantise, as `Quantiser` takes them.

    `unquantised` has the others, the most harmful first. `rms` is each output's error as a share of its own.
    """

    analysis: GraphAnalysis
    ranges: dict[str, float]
    unquantised: tuple[str, ...]
    rms: dict[str, float]
    calibrated_on: int


@dataclass(frozen=True)
class Data:
    """What a graph is quantised with: `files` of `rows` in all, and what else it is judged by."""

    files: Iterable[DataFile]
    rows: int
    samples: Sequence[Case]
    tolerance: Tolerance
    evaluator: Evaluator | None


def quantise_graph(
    graph: Path, source: Source, rewrites: Rewrites, profiles: Sequence[Profile], data: Data, folder: Path
) -> QuantisedLayers:
    """`folder` takes the samples with their outputs. Raises `UnsoundGraph` with the figures."""
    require_memory(source)
    precision = str(rewrites.quantised)
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        quantiser = Quantiser(prepare(model, weights, rewrites), weights, rewrites)
    try:
        calibration = _Calibration(quantiser, weights, folder)
        calibration.run(source.info, profiles, data)
        # What fp16 needs is settled first, so that no layer is blamed for an overflow.
        plain = replace(rewrites, quantised=None, calibrate=False)
        floats = analyze_graph(graph, source, plain, profiles, samples=[calibration.loudest(), *data.samples])
        trials = _Trials(graph, calibration, rewrites, floats.kept_fp32, data)
        ranges, calibrated_on = calibration.ranges()
        left_out, found = trials.search(ranges)
    except CannotRun as reason:
        raise UnsoundGraph(
            f"the graph cannot be calibrated on the CPU: {reason}.\nGive calibration data that it takes, "
            f"or quantise it elsewhere, then:  onnx: {{{precision}: quantised.onnx}}"
        ) from reason
    chosen = _without(ranges, left_out)
    few = 2 * len(chosen) < len(quantiser.layers)
    note = f"Only {len(chosen)} of {len(quantiser.layers)} layers are in {precision}." if few else ""
    analysis = replace(
        floats,
        errors=found.judgement.comparison.errors,
        note=f"{note} {floats.note}".strip(),
        warns=floats.warns and not floats.ran,
        judged_on=found.judgement.samples,
        fp32_share=None,
        rules_lifted=False,
        scores=found.evaluated.scores if found.evaluated else (),
    )
    unquantised = (*left_out, *(layer for layer in quantiser.layers if layer not in ranges))
    return QuantisedLayers(analysis, chosen, unquantised, found.judgement.rms, calibrated_on)


def held_out(count: int) -> set[int]:
    """Which of so many batches give no ranges: some from all over, since data is often sorted."""
    wanted = min(max(count // _ONE_IN, 1), _MOST_HELD_OUT)
    return {(2 * index + 1) * count // (2 * wanted) for index in range(wanted)}


class _Calibration:
    """The fp32 graph's run on each batch of the data: its outputs, and how large each layer's input gets."""

    def __init__(self, quantiser: Quantiser, weights: lazy_weights.Weights, folder: Path) -> None:
        self.quantiser, self.weights, self.cases = quantiser, weights, Spool(folder)
        self._cpu = CpuGraph(quantiser.model, weights, probed=set(quantiser.layers.values()))
        self._ties, self._ranked = NearTies(quantiser.model, weights), selected_outputs(quantiser.model)
        self._largest: list[dict[str, float]] = []
        self.rows: list[int] = []

    def run(self, info: GraphInfo, profiles: Sequence[Profile], data: Data) -> None:
        for batch in self._batches(info, profiles, data):
            case, largest = self.measure(batch)
            self.cases.add(case)
            self._largest.append(largest)
            self.rows.append(batch.rows)
        if self.cases.count < 2:
            raise BadInput(
                "The graph mixes the rows of a file, so the calibration data is one sample.\n"
                "Give a folder with a file for each sample."
            )

    def measure(self, batch: Batch) -> tuple[Case, dict[str, float]]:
        try:
            outputs, largest, _ = self._cpu.measure(batch.inputs)
        except CannotRun as reason:
            raise CannotRun(f"for {batch.place}, {reason}") from reason
        ties = self._ties.of(batch.inputs, require_numbers(outputs, batch))
        return Case(
            batch.place, 0, batch.inputs, outputs, ties=ties, ranked=self._ranked, rows=batch.rows
        ), largest

    def _batches(self, info: GraphInfo, profiles: Sequence[Profile], data: Data) -> Iterator[Batch]:
        """The data need not fit a profile, but the graph may rely on the rows that one allows."""
        least, most = batch_range(info, profiles[0])[0], max(batch_range(info, each)[2] for each in profiles)
        fixed, independent = max(batch_inputs(info).values(), default=1), None
        for file in data.files:
            independent = has_batch(self._cpu, info, file) if independent is None else independent
            if not independent:
                yield from (replace(batch, rows=1) for batch in file.batches(least, most))
                continue
            values = max(math.prod(file.shapes[tensor.name][1:]) for tensor in info.inputs) or 1
            rows = min(data.rows // _FEWEST_BATCHES, _MOST_ROWS, _MOST_VALUES // values, most)
            yield from file.batches(fixed, fixed if fixed > 1 else max(rows, 1))

    def loudest(self) -> Case:
        return self.cases[
            max(range(self.cases.count), key=lambda n: max(self._largest[n].values(), default=0))
        ]

    def ranges(self) -> tuple[dict[str, float], int]:
        """The range of each fast layer that has one, and the number of samples that gave them."""
        used = sorted(set(range(self.cases.count)) - held_out(self.cases.count))
        layers = {
            layer: name for layer, name in self.quantiser.layers.items() if layer not in self.quantiser.slow
        }
        found = {layer: max(self._largest[n][name] for n in used) for layer, name in layers.items()}
        return {layer: most for layer, most in found.items() if 0 < most < math.inf}, sum(
            self.rows[n] for n in used
        )


@dataclass(frozen=True)
class _Outcome:
    """How one choice of layers did. `data` names the samples that it was last judged on."""

    judgement: Judgement
    data: str
    evaluated: Evaluated | None = None

    @property
    def cause(self) -> str | None:
        return self.judgement.comparison.cause or (self.evaluated.cause if self.evaluated else None)

    @property
    def is_good(self) -> bool:
        return not self.cause and (self.evaluated is None or self.evaluated.has_reserve)

    def __str__(self) -> str:
        scores = self.evaluated.scores if self.evaluated else ()
        return ", ".join(score.describe() for score in scores) or str(self.judgement)


class _Trials:
    """The runs of one graph with some layers quantised, held against the graph as it is."""

    def __init__(
        self,
        path: Path,
        calibration: _Calibration,
        rewrites: Rewrites,
        kept_fp32: tuple[str, ...],
        data: Data,
    ) -> None:
        self._path, self._calibration, self._rewrites, self._kept = path, calibration, rewrites, kept_fp32
        self._quantiser, self._weights, self._data = calibration.quantiser, calibration.weights, data
        self._precision = str(rewrites.quantised)
        given = (Batch("the samples of verify", 0, case.rows, case.inputs, {}) for case in data.samples)
        self._samples = [calibration.measure(batch)[0] for batch in given]

    def search(self, ranges: dict[str, float]) -> tuple[list[str], _Outcome]:
        """The layers to leave out, and how the graph does without them."""
        if not ranges:
            slow = (
                " Grouped Convs and kernels over 32 elements are slow in fp8." if self._quantiser.slow else ""
            )
            raise UnsoundGraph(
                f"the graph has no layer for {self._precision}: no Conv, Gemm or MatMul outside keep_fp32 "
                f"multiplies stored weights by values that the calibration data makes other than 0.{slow}\n"
                "Build fp16."
            )
        outcomes = {0: self._judge(ranges)}
        if outcomes[0].is_good:
            return [], outcomes[0]
        order = self._by_harm(ranges)

        def outcome(count: int) -> _Outcome:
            if count not in outcomes:
                outcomes[count] = self._judge(_without(ranges, order[:count]))
            return outcomes[count]

        count = bisect.bisect_left(range(len(order)), True, lo=1, key=lambda count: outcome(count).is_good)
        # With no choice that leaves a reserve, any that meets the limits will do.
        passed = [count] if count < len(order) else sorted(n for n in outcomes if not outcomes[n].cause)
        if passed:
            return order[: passed[0]], outcomes[passed[0]]
        best = outcome(len(order) - 1)
        raise UnsoundGraph(
            f"{self._precision} is too coarse for {best.data}: {best.cause}\n"
            f"With all layers quantised ({len(order)}): {outcomes[0]}.\n"
            f'With only the least harmful, "{order[-1]}": {best}.\n'
            "Give calibration data that is like your real inputs, a measure under evaluate, or build fp16."
        )

    def _judge(self, ranges: Mapping[str, float]) -> _Outcome:
        """Run the very graph that TensorRT would be given, with true rounding, until some samples fail."""
        with rewrite_errors(self._path):
            model = self._quantiser.rewrite(ranges, self._kept)
            if self._rewrites.io_types:
                model = set_io_types(model, dict(self._rewrites.io_types))
        run = CpuGraph(named_nodes(model), self._weights, rounding=True).run
        evaluator, tolerance = self._data.evaluator, self._data.tolerance
        # The user's measure takes the place of the default rule, but not of a tolerance that they gave.
        measured = evaluator and tolerance == TOLERANCES[self._precision]
        exempt = evaluator.reads(self._calibration.cases[0].expected or {}) if evaluator and measured else ()
        # The samples of verify may be of another scale than the rest, so they are judged apart.
        groups = [("the samples of verify", iter(self._samples), ())] if self._samples else []
        found, name = None, ""
        for name, cases, spared in (
            *groups,
            *(("the calibration data", g, exempt) for g in self._calibration.cases.groups()),
        ):
            each = judge(run, cases, self._precision, tolerance, spared)
            found = found.and_also(each) if found else each
            if each.comparison.cause:
                return _Outcome(found, name)
        assert found is not None
        return _Outcome(found, "its evaluation", evaluator.run(run)) if evaluator else _Outcome(found, name)

    def _by_harm(self, ranges: Mapping[str, float]) -> list[str]:
        """The layers, first the one that alone moves an output furthest."""
        spool, rows = self._calibration.cases, self._calibration.rows
        wanted = min(math.ceil(_RANKING_SAMPLES / rows[0]), spool.count)
        groups = [[spool[n * spool.count // wanted] for n in range(wanted)], self._samples[:1]]
        # On a few samples, a class number or a list of detections hides how far its scores have moved.
        decides = groups[0][0].ranked or groups[0][0].ties
        scores = _last_results(self._quantiser.model, ranges) if decides else []
        if scores:
            exact = CpuGraph(_with_outputs(self._quantiser.model, scores), self._weights)
            groups = [[replace(case, expected=exact.run(case.inputs)) for case in each] for each in groups]

        def harm(layer: str) -> float:
            model = _with_outputs(self._quantiser.quantised({layer: ranges[layer]}), scores)
            run = CpuGraph(model, self._weights).run
            found = (
                judge(run, cases, self._precision, TOLERANCES[self._precision]) for cases in groups if cases
            )
            shares = [share for each in found for share in each.rms.items()]
            on_scores = max((share for name, share in shares if name in scores), default=0)
            return on_scores or max(share for _, share in shares)

        return sorted(ranges, key=harm, reverse=True)


def _last_results(model: onnx.ModelProto, layers: Collection[str]) -> list[str]:
    """The results of the last layers before any choice of rows."""
    selected, read, results = selected_tensors(model), set[str](), []
    for node in reversed(model.graph.node):
        is_layer, is_read = node.name in layers and node.output[0] not in selected, read & {*node.output}
        if is_layer and not is_read:
            results.append(node.output[0])
        if is_layer or is_read:
            read.update(filter(None, node.input))
    return results


def _with_outputs(model: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    wider, there = onnx.ModelProto(), {value.name for value in model.graph.output}
    wider.CopyFrom(model)
    wider.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in there)
    return wider


def _without(ranges: Mapping[str, float], layers: Sequence[str]) -> dict[str, float]:
    return {layer: largest for layer, largest in ranges.items() if layer not in layers}
