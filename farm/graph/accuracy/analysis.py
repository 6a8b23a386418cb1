"""The analysis of a graph before it is built: whether it runs, and what 16 bits do to its outputs."""

from dataclasses import replace
from pathlib import Path

import onnx

from farm.graph import lazy_weights
from farm.graph.accuracy.compare import worst_errors
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.findings import GraphAnalysis
from farm.graph.accuracy.fp16_search import keep_in_fp32
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.rounding_trials import RoundingTrials
from farm.graph.accuracy.sample_files import Arrays, read_inputs
from farm.graph.accuracy.shapes import AnalysisShapes, Shapes
from farm.graph.accuracy.soundness import refuse_impossible_shapes, refuse_nan_weights
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.passes.mixed_precision import HalfNode, half_nodes, named_nodes
from farm.graph.passes.pipeline import prepare, rewrite_errors

# However costly a graph is, it is not put in fp16 without this many edge inputs.
_FP16_EDGES = 2


def analyze_graph(
    graph: Path,
    source: Source,
    rewrites: Rewrites,
    shapes: AnalysisShapes,
    *,
    samples: Path | Arrays | None = None,
) -> GraphAnalysis:
    """Run the graph at `graph` on the CPU. Only with `rewrites.precision` fp16 are any nodes kept.

    Raises `UnsoundGraph` if it should not be built, and `GraphTooLarge` if memory is short here.
    """
    require_memory(source)
    info, rounds = source.info, bool(rewrites.precision or rewrites.io_types)
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        refuse_nan_weights(model, weights)
        model = prepare(model, weights, rewrites)
        named = named_nodes(model)
        nodes = (
            half_nodes(model, weights, rewrites.keep_fp32, rewrites.half_norms)
            if rewrites.precision == "fp16"
            else []
        )
    try:
        original = SourceGraph(named, weights, info, {name for node in nodes for name in node.tensors})
    except CannotRun as reason:
        return GraphAnalysis(note=f"Not analysed: {reason}.")
    runs, notes = [], []
    if samples:
        try:
            given = read_inputs(info, samples) if isinstance(samples, Path) else samples
            runs.append(original.run("samples", [given]))
        except CannotRun as reason:
            notes.append(f"The samples were left out: {reason}.")
    maker = InputMaker(info, input_domains(graph), runs[0].inputs if runs else None)
    result = GraphAnalysis("samples" if runs else "synthetic")
    try:
        runs += _ordinary_runs(original, named, info, maker, shapes, prefer_small=rounds)[:1]
    except CannotRun as reason:
        notes.append(
            f"{'Analysed on the samples alone' if runs else 'Not analysed'}: on synthetic inputs, {reason}."
        )
    if runs and rounds:
        runs += original.edges(maker, runs[-1], runs_each=2, least=_FP16_EDGES if nodes else 0)
        result = _measure(result, RoundingTrials(graph, model, weights, rewrites, original), nodes, runs)
    return replace(result, note=" ".join(filter(None, [result.note, *notes, original.budget.note])))


def _ordinary_runs(
    original: SourceGraph,
    model: onnx.ModelProto,
    info: GraphInfo,
    maker: InputMaker,
    shapes: AnalysisShapes,
    *,
    prefer_small: bool,
) -> list[SourceRun]:
    """Try the shapes that the graph must take. The first of the runs is the one to measure with."""
    tried: list[Shapes] = []
    runs: list[SourceRun] = []
    failures: list[CannotRun] = []
    for point, each in (
        (None, [shapes["small"]] if prefer_small else []),
        ("min", shapes["smallest"]),
        ("max", shapes["batched"]),
    ):
        for sizes in each:
            name = {"min": "min", "max": "a larger batch"}.get(str(point), "seeded inputs")
            if sizes in tried or not original.budget.allows(name, maker.ordinary(sizes), 1):
                continue
            try:
                runs.append(original.run("ordinary", maker.attempts(sizes)))
                tried.append(sizes)
            except CannotRun as failure:
                failures.append(failure)
                if point:
                    refuse_impossible_shapes(model, info, point, sizes, failure)
    if failures and not runs:
        raise failures[0]
    return runs


def _measure(
    result: GraphAnalysis, trials: RoundingTrials, nodes: list[HalfNode], runs: list[SourceRun]
) -> GraphAnalysis:
    try:
        kept, found = keep_in_fp32(trials, nodes, runs) if trials.is_fp16 else (set(), trials.run((), runs))
    except CannotRun as reason:
        return replace(result, note=f"Not analysed in {trials.precision}: {reason}.")
    causes = (f"for the {run.name} inputs, {each.cause}" for run, each in found.items() if each.cause)
    errors = worst_errors(each.errors for each in found.values())
    if cause := next(causes, None):
        note = f"In {trials.precision}, {cause}"
    elif not errors:
        note = "Not compared: noise moves the outputs for synthetic inputs too far. They are finite."
    elif kept and all(node.id in kept for node in nodes):
        note = "Every node stays in fp32, so the engine gains nothing over an fp32 one."
    else:
        note = ""
    ordered = tuple(dict.fromkeys(node.id for node in nodes if node.id in kept))
    return replace(result, errors=errors, kept_fp32=ordered, note=note)
