"""The analysis of a graph before it is built: whether it runs, and what 16 bits do to its outputs."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from farm.graph import lazy_weights
from farm.graph.accuracy.compare import Comparison, compare, worst_errors
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.findings import GraphAnalysis, UnsoundGraph
from farm.graph.accuracy.fp16_search import fewest, near_overflow, near_underflow
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.sample_files import read_inputs
from farm.graph.accuracy.shapes import AnalysisShapes, Shapes
from farm.graph.accuracy.soundness import blames_shapes, refuse_nan_weights
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.passes.mixed_precision import HalfNode, half_nodes, named_nodes
from farm.graph.passes.pipeline import apply_precision, prepare, rewrite_errors

# A GPU rounds in other places than the emulation does, so this share of the default tolerance must do.
_MARGIN = 0.5


def analyze_graph(
    graph: Path,
    source: Source,
    rewrites: Rewrites,
    shapes: AnalysisShapes,
    *,
    samples: Path | None = None,
) -> GraphAnalysis:
    """Run the graph at `graph` on the CPU. Only with `rewrites.precision` fp16 are any nodes kept.

    Raises `UnsoundGraph` if it should not be built, and `GraphTooLarge` if memory is short here.
    """
    require_memory(source)
    info = source.info
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        refuse_nan_weights(model, weights)
        model = prepare(model, weights, rewrites)
        flat = named_nodes(model)
        nodes = half_nodes(model, weights, rewrites.keep_fp32) if rewrites.precision == "fp16" else []
    notes: list[str] = []
    try:
        original = SourceGraph(flat, weights, info, {name for node in nodes for name in node.tensors})
    except CannotRun as reason:
        return GraphAnalysis(note=f"Not analysed: {reason}.")
    runs = []
    if samples:
        try:
            runs.append(original.run("samples", [read_inputs(info, samples)]))
        except CannotRun as reason:
            notes.append(f"The samples were left out: {reason}.")
    maker = InputMaker(info, input_domains(graph), runs[0].inputs if runs else None)
    result = GraphAnalysis("samples" if runs else "synthetic")
    try:
        base = _check_shapes(original, flat, info, maker, shapes, measure=bool(rewrites.precision))
    except CannotRun as reason:
        if not runs:
            return GraphAnalysis(note=" ".join([*notes, f"Not analysed: on synthetic inputs, {reason}."]))
        notes.append(f"Synthetic inputs were left out: {reason}.")
        base = runs[0]
    if not rewrites.precision:
        return GraphAnalysis(result.inputs, note=" ".join(notes))
    runs = list(dict.fromkeys([*runs, base, *original.edges(maker, base)]))
    trials = _Trials(graph, model, weights, rewrites, original)
    try:
        kept: set[str] = set()
        if nodes:
            kept = near_overflow(nodes, [*runs, *_raw_pixels(original, maker, base)])
            kept |= near_underflow(nodes, [run for run in runs if not run.is_edge])
        found = trials.run(kept, runs)
        while rewrites.precision == "fp16" and (wrong := [run for run in runs if found[run].failure]):
            kept |= _widened(trials, nodes, kept, wrong[0], found[wrong[0]])
            found = trials.run(kept, runs)
    except CannotRun as reason:
        return GraphAnalysis(note=f"Not analysed in {rewrites.precision}: {reason}.")
    notes += _remarks(
        rewrites.precision, found, all_kept=bool(kept) and len(kept) == len({n.id for n in nodes})
    )
    errors = worst_errors(each.errors for each in found.values())
    ordered = tuple(dict.fromkeys(node.id for node in nodes if node.id in kept))
    return GraphAnalysis(result.inputs, errors, ordered, " ".join(notes))


def _check_shapes(
    original: SourceGraph,
    model: onnx.ModelProto,
    info: GraphInfo,
    maker: InputMaker,
    shapes: AnalysisShapes,
    *,
    measure: bool,
) -> SourceRun:
    """Refuse a profile that the graph cannot take. The result is a run to measure with."""
    data = [tensor.name for tensor in info.inputs if not tensor.shape_tensor]
    done: list[tuple[Shapes, SourceRun | CannotRun]] = []

    def attempt(sizes: Shapes) -> SourceRun | CannotRun:
        for known, outcome in done:
            if known == sizes:
                return outcome
        try:
            done.append((sizes, original.run("ordinary", maker.attempts(sizes))))
        except CannotRun as failure:
            done.append((sizes, failure))
        return done[-1][1]

    for point, each in (("min", shapes["smallest"]), ("max", shapes["batched"])):
        for sizes in each:
            if isinstance(failure := attempt(sizes), CannotRun) and blames_shapes(model, data, failure):
                raise UnsoundGraph(_cannot_take(point, sizes, failure))
    outcomes = [*([attempt(shapes["small"])] if measure else []), *(outcome for _, outcome in done)]
    for outcome in outcomes:
        if isinstance(outcome, SourceRun):
            return outcome
    raise done[0][1] if isinstance(done[0][1], CannotRun) else AssertionError


def _cannot_take(point: str, sizes: Shapes, failure: CannotRun) -> str:
    given = ", ".join(f'"{name}" {shape}' for name, shape in sizes.items())
    fails = f'with {given}, node "{failure.node}" fails: {failure}.'
    if point == "min":
        return f"the graph cannot take the profile's min: {fails}\nGive shapes that the graph takes."
    return (
        f"the graph cannot take the profile's max, as it takes no larger batch than min: {fails}\n"
        "Export it with a dynamic batch, or give the batch one size."
    )


def _raw_pixels(original: SourceGraph, maker: InputMaker, base: SourceRun) -> list[SourceRun]:
    """Most graphs are not meant for these, so they only count toward ranges."""
    if (inputs := maker.raw_pixels(base.inputs)) is not None:
        with contextlib.suppress(CannotRun):
            return [original.run("raw pixels", [inputs])]
    return []


@dataclass
class _Trials:
    """Runs of the rewritten graph with true rounding, compared with the source's."""

    path: Path
    model: onnx.ModelProto
    weights: lazy_weights.Weights
    rewrites: Rewrites
    original: SourceGraph

    def run(self, kept: Collection[str], runs: Sequence[SourceRun]) -> dict[SourceRun, Comparison]:
        with rewrite_errors(self.path):
            model = named_nodes(apply_precision(self.model, self.weights, self.rewrites, kept))
        rounding = CpuGraph(model, self.weights, rounding=True)
        return {run: self._compare(rounding, run) for run in runs}

    def _compare(self, rounding: CpuGraph, run: SourceRun) -> Comparison:
        try:
            actual = rounding.run(run.inputs)
        except CannotRun as failure:
            return Comparison({}, f'node "{failure.node}" fails: {failure}.')
        precision, expected = str(self.rewrites.precision), self.original.expected(run)
        found = compare(actual, expected, precision, margin=_MARGIN)
        if not found.failure:
            return found
        stability = self.original.stability(run)
        if stability.chaotic and run.name != "samples":
            expected = self.original.finite_or_not(run)
        return compare(actual, expected, precision, sensitivity=stability.sensitivity, margin=_MARGIN)


def _widened(
    trials: _Trials, nodes: Sequence[HalfNode], kept: set[str], run: SourceRun, found: Comparison
) -> set[str]:
    """The nodes to keep as well, so that `run` comes out right."""
    left = [node for node in nodes if node.id not in kept]
    tiny = near_underflow(left, [run])
    # A product is what fp16 speeds up most, so it is the last to go.
    ordered = [node.id for node in sorted(left, key=lambda node: (node.id not in tiny, node.is_product))]

    def suffices(more: set[str]) -> bool:
        return not trials.run(kept | more, [run])[run].failure

    if left and suffices(set(ordered)):
        return fewest(ordered, suffices)
    large = near_overflow(nodes, [run])
    first = next((node.id for node in (*(n for n in nodes if n.id in large), *left, *nodes)), None)
    where = f' from node "{first}" on' if first else ""
    raise UnsoundGraph(
        f"fp16 goes wrong{where}, for the {run.name} inputs: {found.cause}\n"
        "Keeping nodes in fp32 does not help. Build bf16 or fp32, with inputs and outputs in those types."
    )


def _remarks(precision: str, found: dict[SourceRun, Comparison], *, all_kept: bool) -> list[str]:
    notes = [
        f"In {precision}, for the {run.name} inputs, {each.cause}"
        for run, each in found.items()
        if each.failure
    ][:1]
    if not any(each.errors for each in found.values()):
        notes.append(
            "The outputs are too unstable on synthetic inputs to compare, and were only seen to be finite."
        )
    if all_kept:
        notes.append("Every node stays in fp32, so this engine gains nothing over an fp32 one.")
    return notes
