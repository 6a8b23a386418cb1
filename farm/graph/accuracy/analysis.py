"""The analysis of a graph before it is built: whether it runs, and what 16 bits do to its outputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from farm.graph import lazy_weights
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.compare import Comparison, worst_errors
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.evaluation import Evaluated, Evaluator
from farm.graph.accuracy.findings import (
    BelowLimit,
    GraphAnalysis,
    GraphTooLarge,
    UnsoundGraph,
    UnsoundWeights,
)
from farm.graph.accuracy.fp16_search import Fp16Search
from farm.graph.accuracy.growth import Growth
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.rounding_trials import RoundingTrials
from farm.graph.accuracy.shapes import Shapes, one_row, small_shapes
from farm.graph.accuracy.soundness import refuse_nan_weights
from farm.graph.accuracy.source_graph import SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.passes.mixed_precision import half_nodes, named_nodes
from farm.graph.passes.pipeline import prepare, rewrite_errors
from farm.graph.trial import GraphTrial
from farm.records import Profile

# However costly a graph is, it is not put in fp16 without this many edge inputs.
_FP16_EDGES = 2
_GIVE_SAMPLES = "Give real inputs:  verify: {inputs: FILE.npz}"


def analyze_graph(
    graph: Path,
    source: Source,
    rewrites: Rewrites,
    profiles: Sequence[Profile],
    *,
    samples: Sequence[Case] = (),
    evaluator: Evaluator | None = None,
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
            fault.on_samples = _gives_nan(graph, source, samples)
            raise
        require_memory(source)
        model = prepare(model, weights, rewrites)
        named, is_fp16 = named_nodes(model), rewrites.precision == "fp16"
        nodes = half_nodes(model, weights, replace(rewrites, measured=True)) if is_fp16 else []
    try:
        original = SourceGraph(named, weights, info, {name for node in nodes for name in node.tensors})
    except CannotRun as reason:
        return GraphAnalysis(note=f"Not analysed: {reason}.", ran=False)
    trials, roundings = (
        partial(RoundingTrials, graph, model, weights, original=original),
        rounds + bool(original.half_type),
    )
    analysis = _Analysis(original, info, roundings)
    analysis.run_samples(samples, "samples")
    if evaluator and not analysis.runs:
        analysis.run_samples(list(islice(evaluator.batches(), 1)), "evaluation")
    maker = InputMaker(info, input_domains(graph), analysis.runs[0].inputs if analysis.runs else None)
    analysis.run_shapes(maker, profiles)
    is_straight = is_fp16 and not any(node.chooses for node in nodes)
    if is_straight and analysis.runs and original.shows_all(analysis.runs[0], maker):
        rewrites = replace(rewrites, measured=True)
    elif is_fp16:
        nodes = half_nodes(model, weights, rewrites)
    own, rewritten = trials(Rewrites()) if original.half_type else None, trials(rewrites) if rounds else None
    last = rewritten or own
    try:
        if last and analysis.runs:
            analysis.run_edges(maker, least=_FP16_EDGES if nodes else 0, is_converted=rounds)
            search = Fp16Search(last, nodes, analysis.usual, analysis.guesses(maker)) if is_fp16 else None
            analysis.measure(own, last, search, evaluator, maker)
            if rewrites.precision and analysis.result.errors:
                analysis.add_share(trials(replace(rewrites, measured=analysis.result.rules_lifted)))
        elif evaluator:
            analysis.score(evaluator.run(original.cpu.run))
    except CannotRun as reason:
        analysis.note(f"Not analysed{f' in {last.precision}' if last else ''}: {reason}.", ran=False)
    analysis.note(original.budget.note)
    return analysis.result


def _gives_nan(graph: Path, source: Source, samples: Sequence[Case]) -> bool:
    """A NaN weight may lie in a row of a table that no real input reads."""
    try:
        outputs = GraphTrial(graph, source).run(samples[0].inputs) if samples else {}
    except CannotRun:
        return False
    return any(np.isnan(array).any() for array in outputs.values())


class _Analysis:
    """The runs of the source graph, and the `result` so far. Each is rounded in `roundings` ways."""

    def __init__(self, original: SourceGraph, info: GraphInfo, roundings: int) -> None:
        self._original, self._info, self._roundings = original, info, roundings
        self.result, self.runs = GraphAnalysis(), list[SourceRun]()
        self._real = list[SourceRun]()
        self._small: SourceRun | None = None

    def note(self, note: str, *, warns: bool = False, ran: bool = True) -> None:
        was = self.result
        self.result = replace(
            was, note=f"{was.note} {note}".strip(), warns=was.warns or warns, ran=was.ran and ran
        )

    def run_samples(self, samples: Sequence[Case], name: str) -> None:
        for case in samples if self._roundings else samples[:1]:
            try:
                if self._original.budget.allows("further samples", case.inputs, 1 + self._roundings):
                    self._real.append(replace(self._original.run(name, [case.inputs]), rows=case.rows))
            except CannotRun as reason:
                return self.note(f"The samples were left out: {reason}.", warns=True)
        self.runs += self._real
        self.result = replace(self.result, inputs="samples" if self._real else "synthetic")

    def run_shapes(self, maker: InputMaker, profiles: Sequence[Profile]) -> None:
        """Each profile's min, which has to work, some small shapes, and from those on its opt and max."""
        failure, estimated = None, []
        for profile in profiles:
            try:
                shapes, small = self._run_small(maker, profile)
            except CannotRun as reason:
                failure = reason
                continue
            growth = Growth(self._original, maker, self._info, profile, doublings=2 if self._roundings else 1)
            self.runs += [*([] if self._small else [small]), *growth.runs(shapes, small)]
            self._small = self._small or small
            estimated += growth.estimated
        if failure and not self._small:
            extent = "Analysed on the samples alone" if self.runs else "Not analysed"
            self.note(f"{extent}: on synthetic inputs, {failure}.", ran=bool(self.runs))
        elif estimated and self._roundings:
            self.note(
                f"Not run at the {' and '.join(dict.fromkeys(estimated))}, but estimated from smaller shapes."
            )

    def _run_small(self, maker: InputMaker, profile: Profile) -> tuple[Shapes, SourceRun]:
        """The small shapes are a guess, at which the graph may fail. Then the min takes their place."""
        least = {name: list(allowed.min) for name, allowed in profile.items()}
        guessed = one_row(self._info, profile, small_shapes(self._info, profile))
        found, failure = [], CannotRun("it is too costly")
        for shapes in [guessed, least] if guessed != least else [least]:
            if self._original.budget.allows(
                "min" if shapes is least else "small shapes", maker.ordinary(shapes), 1
            ):
                try:
                    found.append((shapes, self._original.run("ordinary", maker.attempts(shapes))))
                except CannotRun as reason:
                    failure = reason
                    if shapes is least:
                        self._original.refuse_shapes("the profile's min", shapes, reason)
        if not found:
            raise failure
        return found[0]

    def run_edges(self, maker: InputMaker, *, least: int, is_converted: bool) -> None:
        budget, base = self._original.budget, self._small or self.runs[0]
        if not is_converted:
            self.runs = [
                r for r in self.runs if budget.allows(f"rounding of the {r.name} inputs", r.inputs, 1)
            ]
        self.runs += self._original.edges(maker, base, runs_each=1 + self._roundings, least=least)

    @property
    def usual(self) -> SourceRun:
        """The run on the largest ordinary inputs."""
        return [run for run in self.runs if not run.is_edge][-1]

    def guesses(self, maker: InputMaker) -> list[SourceRun]:
        """The usual inputs at the scales of raw pictures and sound. Samples take their place."""
        return [] if self._real else list(self._original.guesses(maker, self.usual))

    def measure(
        self,
        own: RoundingTrials | None,
        last: RoundingTrials,
        search: Fp16Search | None,
        evaluator: Evaluator | None,
        maker: InputMaker,
    ) -> None:
        """Round as the graph's `own` 16-bit types do, if it has any, and then as the `last` rewrite does."""
        found = own.run((), self.runs) if own else {}
        overflowing = {run: each for run, each in found.items() if each.overflow}
        if own and overflowing:
            self.note(_own_overflow(own.precision, overflowing), warns=True)
        runs = [run for run in self.runs if run not in overflowing]
        if search:
            found, evaluated = search.run(runs, evaluator)
            self.result = replace(self.result, kept_fp32=search.kept, rules_lifted=search.rules_lifted)
            for note, warns in search.notes:
                self.note(note, warns=warns)
        else:
            if last is not own:
                _refuse_overflow(last.precision, found := last.run((), runs))
            evaluated = evaluator.run(last.graph(()).run) if evaluator else None
        if evaluated:
            self.score(evaluated)
        # Beside an overflow, the errors of the other inputs would only reassure.
        if not overflowing:
            self._report({run: found[run] for run in runs}, last.precision, maker)

    def add_share(self, built: RoundingTrials) -> None:
        """The figure only informs, so it is not worth a verdict."""
        with suppress(CannotRun, GraphTooLarge):
            share = built.fp32_share(self.result.kept_fp32, self.usual)
            self.result = replace(self.result, fp32_share=round(share, 4))

    def score(self, evaluated: Evaluated) -> None:
        if evaluated.cause:
            raise BelowLimit(f"it fails its evaluation: {evaluated.cause}\nBuild a wider precision.")
        self.result = replace(self.result, scores=evaluated.scores)

    def _report(self, found: dict[SourceRun, Comparison], precision: str, maker: InputMaker) -> None:
        compared = [run for run in found if found[run].errors]
        if wrong := next((run for run in found if found[run].cause), None):
            self.note(f"In {precision}, for the {wrong.name} inputs, {found[wrong].cause}")
        elif found and not compared:
            self.note("Not compared: noise moves the outputs for synthetic inputs too far. They are finite.")
        telling = next((run for run in compared if self._original.depends_on_inputs(run, maker)), None)
        if compared and not telling:
            return self.note(
                f"Not compared: the outputs do not depend on these inputs. {_GIVE_SAMPLES}", ran=False
            )
        if self._real and telling and telling not in self._real:
            self.result = replace(self.result, inputs="synthetic")
            self.note("The samples tell nothing: their outputs are empty, or those of any input.", warns=True)
        errors = worst_errors(found[run].errors for run in compared)
        self.result = replace(self.result, errors=errors, judged_on=sum(run.rows for run in compared))
        self.note("", ran=bool(found))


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
