"""The analysis of a graph before it is built: whether it runs, and what 16 bits do to its outputs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from farm.graph import lazy_weights
from farm.graph.accuracy.compare import Comparison, worst_errors
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.findings import GraphAnalysis, UnsoundGraph, UnsoundWeights
from farm.graph.accuracy.fp16_search import keep_in_fp32
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.rounding_trials import RoundingTrials
from farm.graph.accuracy.sample_files import Arrays, read_inputs
from farm.graph.accuracy.shapes import AnalysisShapes
from farm.graph.accuracy.soundness import refuse_impossible_min, refuse_nan_weights
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.passes.mixed_precision import HalfNode, half_nodes, named_nodes
from farm.graph.passes.pipeline import prepare, rewrite_errors
from farm.graph.trial import GraphTrial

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
    info, rounds = source.info, bool(rewrites.precision or rewrites.io_types)
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        try:
            refuse_nan_weights(model, weights)
        except UnsoundWeights as fault:
            fault.on_samples = isinstance(samples, Path) and _gives_nan(graph, source, samples)
            raise
        require_memory(source)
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
        return GraphAnalysis(note=f"Not analysed: {reason}.", ran=False)
    result, runs = GraphAnalysis(), []
    if samples:
        try:
            given = read_inputs(info, samples) if isinstance(samples, Path) else samples
            runs.append(original.run("samples", [given]))
            result = GraphAnalysis("samples")
        except CannotRun as reason:
            result = _noted(result, f"The samples were left out: {reason}.", warns=True)
    maker = InputMaker(info, input_domains(graph), runs[0].inputs if runs else None)
    roundings = rounds + bool(original.half_type)
    try:
        runs += _ordinary_runs(original, named, info, maker, shapes, prefer_small=bool(roundings))[:1]
    except CannotRun as reason:
        extent = "Analysed on the samples alone" if runs else "Not analysed"
        result = _noted(replace(result, ran=bool(runs)), f"{extent}: on synthetic inputs, {reason}.")
    if runs and roundings:
        trials = partial(RoundingTrials, graph, model, weights, original=original)
        base, least = runs[-1], _FP16_EDGES if nodes else 0
        if not rounds:
            runs = [
                r for r in runs if original.budget.allows(f"rounding of the {r.name} inputs", r.inputs, 1)
            ]
        runs += original.edges(maker, base, runs_each=1 + roundings, least=least)
        own = trials(Rewrites()) if original.half_type else None
        result = _measure(result, own, trials(rewrites) if rounds else None, nodes, runs)
    return _noted(result, original.budget.note)


def _gives_nan(graph: Path, source: Source, samples: Path) -> bool:
    """A NaN may lie in a row of a table that no real input reads."""
    try:
        outputs = GraphTrial(graph, source).run(read_inputs(source.info, samples))
    except CannotRun:
        return False
    return any(np.isnan(array).any() for array in outputs.values())


def _noted(result: GraphAnalysis, note: str, *, warns: bool = False) -> GraphAnalysis:
    return replace(result, note=f"{result.note} {note}".strip(), warns=result.warns or warns)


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
    guessed = [shapes["small"]] if prefer_small else []
    runs: list[SourceRun] = []
    failures: list[CannotRun] = []
    for sizes in (*guessed, *(each for each in shapes["smallest"] if each not in guessed)):
        is_min = sizes in shapes["smallest"]
        if not original.budget.allows("min" if is_min else "seeded inputs", maker.ordinary(sizes), 1):
            continue
        try:
            runs.append(original.run("ordinary", maker.attempts(sizes)))
        except CannotRun as failure:
            failures.append(failure)
            if is_min:
                refuse_impossible_min(model, info, sizes, failure)
    if failures and not runs:
        raise failures[-1]
    return runs


def _measure(
    result: GraphAnalysis,
    own: RoundingTrials | None,
    rewritten: RoundingTrials | None,
    nodes: list[HalfNode],
    runs: list[SourceRun],
) -> GraphAnalysis:
    """Round as the graph's `own` 16-bit types do, if it has any, then as a `rewritten` graph does."""
    trials = rewritten or own
    assert trials is not None
    kept: set[str] = set()
    try:
        found = own.run((), runs) if own and runs else {}
        overflowing = {run: each for run, each in found.items() if each.overflow}
        if own and overflowing:
            result = _noted(result, _own_overflow(own.precision, overflowing), warns=True)
        runs = [run for run in runs if run not in overflowing]
        if rewritten and rewritten.is_fp16:
            kept, found = keep_in_fp32(rewritten, nodes, runs)
        elif rewritten:
            _refuse_overflow(rewritten.precision, found := rewritten.run((), runs))
    except CannotRun as reason:
        return _noted(replace(result, ran=False), f"Not analysed in {trials.precision}: {reason}.")
    # Beside an overflow, the errors of the other inputs would only reassure.
    errors = {} if overflowing else worst_errors(found[run].errors for run in runs)
    if wrong := next((run for run in runs if found[run].cause), None):
        result = _noted(result, f"In {trials.precision}, for the {wrong.name} inputs, {found[wrong].cause}")
    elif runs and not errors and not overflowing:
        note = "Not compared: noise moves the outputs for synthetic inputs too far. They are finite."
        result = _noted(result, note)
    if kept and all(node.id in kept for node in nodes):
        note = "Every node stays in fp32, so the engine gains nothing over an fp32 one."
        result = _noted(result, note, warns=True)
    ordered = tuple(dict.fromkeys(node.id for node in nodes if node.id in kept))
    return replace(result, errors=errors, kept_fp32=ordered, ran=bool(runs or overflowing))


def _own_overflow(precision: str, found: dict[SourceRun, Comparison]) -> str:
    """Raise if the samples are among these runs. Synthetic inputs may lie where no real one does."""
    for run, each in found.items():
        if run.name == "samples":
            raise UnsoundGraph(
                f"the graph goes wrong in its own {precision}: for the samples, {each.overflow}\n"
                "Export it in fp32, and ask for that precision in the job file.",
                on_samples=True,
            )
    names = ", ".join(run.name for run in found)
    return (
        f"In its own {precision}, the graph gives NaN or infinity for the {names} inputs. "
        "If real inputs can be like those, export it in fp32."
    )


def _refuse_overflow(precision: str, found: dict[SourceRun, Comparison]) -> None:
    for run, each in found.items():
        if each.overflow:
            raise UnsoundGraph(
                f"the graph goes wrong once it is rewritten to {precision}: for the {run.name} inputs, "
                f"{each.overflow}\nTake that tensor out of io_precision, name the nodes at fault in "
                "keep_fp32, or build fp32.",
                on_samples=run.name == "samples",
            )
