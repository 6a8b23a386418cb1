"""What the original graph computes on a CPU: the truth that an engine is compared with."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from farm.graph import lazy_weights
from farm.graph.accuracy.cases import Case, points, read_cases, write_cases
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.ranked import selected_outputs
from farm.graph.accuracy.shapes import doubled, small_shapes
from farm.graph.accuracy.source_graph import DRAWS, SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.accuracy.work_budget import WorkBudget
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.obstacles import fitted_to
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import prepare, rewrite_errors
from farm.graph.passes.quantise import Quantiser, read_ranges
from farm.graph.passes.truncate import truncate
from farm.graph.read_structure import read_structure
from farm.graph.scope import RANDOM_OPERATORS
from farm.graph.walk import all_nodes
from farm.records import InputKind, Profile


@dataclass(frozen=True)
class CheckReference:
    """The cases of a check with their right outputs, for an engine of any precision on any GPU.

    `inputs` is "samples" if the user's own are among them. `note` says what has no reference, and why.
    Unless it `tells`, no output depends on the inputs. Unless it `repeats`, two runs may rightly differ.
    """

    cases: list[Case]
    inputs: InputKind
    note: str = ""
    tells: bool = True
    repeats: bool = True


def write_reference(
    graph: Path,
    source: Source,
    profiles: Sequence[Profile],
    path: Path,
    samples: Sequence[Case] = (),
    ranges: Path | None = None,
) -> str:
    """Compute a reference, save it and give its note. Raises `GraphTooLarge` if memory is short here.

    With `ranges` it is that of the graph as the farm quantised it, which clips what lies beyond them.
    """
    try:
        original = load_source(graph, source, profiles, ranges)
        if _draws_random_numbers(graph):
            raise CannotRun("the graph draws random numbers")
    except CannotRun as reason:
        reference = without_reference(graph, source, profiles, str(reason), samples)
    else:
        reference = _compute(original, graph, source.info, profiles, samples)
    write_cases(path, **vars(reference))
    return reference.note


def read_reference(path: Path) -> CheckReference:
    cases, about = read_cases(path)
    return CheckReference(cases, **about)


def load_source(
    graph: Path, source: Source, profiles: Sequence[Profile], ranges: Path | None = None
) -> SourceGraph:
    """The graph as it is written, but for what it needs to take the shapes of `profiles`."""
    require_memory(source)
    info = source.info
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        model = named_nodes(prepare(model, weights, fitted_to(info, profiles)))
        if ranges:
            precision, layers = read_ranges(ranges)
            model = Quantiser(model, weights, Rewrites(quantised=precision)).quantised(layers)
            info = replace(info, quantised=(precision,))
    try:
        return SourceGraph(model, weights, info)
    except CannotRun:
        if not info.doubles:
            raise
    # ONNX Runtime lacks some operators in double. The engine has floats in their place too.
    return SourceGraph(truncate(model), weights, info)


def _draws_random_numbers(graph: Path) -> bool:
    return any(node.op_type.startswith(RANDOM_OPERATORS) for node in all_nodes(read_structure(graph)))


def without_reference(
    graph: Path, source: Source, profiles: Sequence[Profile], reason: str, samples: Sequence[Case] = ()
) -> CheckReference:
    """The cases for a graph that cannot be run, for `reason`. Only the user's outputs are expected."""
    maker = InputMaker(source.info, input_domains(graph), samples[0].inputs if samples else None)
    made = (Case(name, index, maker.ordinary(sizes), None) for name, index, sizes in points(profiles))
    ranked = selected_outputs(read_structure(graph))
    cases = [replace(case, ranked=ranked) for case in (*samples, *made)]
    note = f"{'Compared only on the samples' if cases[0].expected else 'Not compared'}: {reason}"
    return CheckReference(
        cases, "samples" if samples else "synthetic", note, repeats=not _draws_random_numbers(graph)
    )


def _held_points(
    budget: WorkBudget, info: GraphInfo, profiles: Sequence[Profile]
) -> Iterator[tuple[str, int, dict[str, tuple[int, ...]], bool]]:
    """Each of `points`, and whether there is room for its outputs. If not, the largest that fits comes first.

    Its batch grows before its lengths, since an opt often has one row.
    """
    for name, index, sizes in points(profiles):
        if not (is_held := budget.holds(sizes)):
            budget.left_out.append(name)
            profile = profiles[index]
            steps = [{n: list(r.opt if name == "max" else r.min) for n, r in profile.items()}]
            for batch in (True, False):
                steps += takewhile(budget.holds, doubled(info, profile, steps[-1], name, batch=batch))
            if len(steps) > 1:
                yield f"near {name}", index, {n: tuple(shape) for n, shape in steps[-1].items()}, True
        yield name, index, sizes, is_held


def _compute(
    original: SourceGraph, graph: Path, info: GraphInfo, profiles: Sequence[Profile], samples: Sequence[Case]
) -> CheckReference:
    cases: list[Case] = []
    runs: list[SourceRun] = []
    missed: dict[str, str] = {}
    for given in samples:
        try:
            if not original.budget.allows("further samples", given.inputs, 1 + DRAWS):
                cases.append(given)
                continue
            runs.append(original.run("samples", [given.inputs]))
            case = original.case(runs[-1], given.profile)
            cases.append(replace(case, expected=given.expected or case.expected, rows=given.rows))
        except CannotRun as reason:
            if given.expected:
                cases.append(given)
            else:
                missed["samples"] = str(reason)
    maker = InputMaker(info, input_domains(graph), cases[0].inputs if cases else None)
    is_real = bool(cases) and (not runs or any(original.depends_on_inputs(run, maker) for run in runs))
    blank, runs = bool(cases) and not is_real, []
    finite = True  # whether ordinary inputs have given finite outputs so far
    first_at: dict[object, int] = {}
    for name, index, sizes, is_held in _held_points(original.budget, info, profiles):
        # An exact profile often has the shapes of a range's min or opt.
        if (first := first_at.setdefault(tuple(sizes.items()), len(cases))) < len(cases):
            cases.append(replace(cases[first], name=name, profile=index))
            continue
        inputs = maker.ordinary(sizes)
        if not (is_held and original.budget.allows(name, inputs, 1 + DRAWS)):
            cases.append(Case(name, index, inputs, None, judged=finite))
            continue
        try:
            runs.append(run := original.run(name, maker.attempts(sizes)))
        except CannotRun as reason:
            missed[name], finite = str(reason), False
            cases.append(Case(name, index, inputs, None, judged=False))
        else:
            cases.append(original.case((steady := original.steadier(run, maker)) or run, index))
            if steady:  # A guess of scale must not fail an engine, but for an overflow.
                cases.append(Case(f"loud {name}", index, run.inputs, original.finite_or_not(run) or None))
            retried = not all(np.array_equal(run.inputs[key], array) for key, array in inputs.items())
            finite &= not (retried or original.finite_or_not(run))
    small, wrong, bases = small_shapes(info, profiles[0]), [], runs[:1]
    if original.budget.allows("the edge inputs", maker.ordinary(small), 2 + DRAWS):
        with contextlib.suppress(CannotRun):
            bases = [original.run("small", maker.attempts(small))]
        for edge in original.edges(maker, bases[0], runs_each=1 + DRAWS) if bases else ():
            if not original.holds_in_own_types(edge):
                wrong.append(edge.name)
            elif original.stability(edge).chaotic:
                cases.append(replace(original.case(edge), expected=original.finite_or_not(edge) or None))
            else:
                cases.append(original.case(edge))
                runs += [edge] if cases[-1].expected else []
    tells = is_real or any(original.depends_on_inputs(run, maker) for run in runs)
    extent = f" on {', '.join(missed)}" if any(case.expected for case in cases) else ""
    notes = [f"Not compared{extent}: on the CPU, {reason}." for reason in missed.values()][:1]
    if runs and not tells:
        notes.append("Not compared: the outputs do not depend on these inputs.")
    elif blank:
        notes.append("The samples tell nothing: their outputs are empty, or those of any input.")
    if wrong:
        notes.append(
            f"Left out, as the graph goes wrong on them in its own {original.half_type}: "
            f"the {', '.join(wrong)} inputs."
        )
    note = " ".join([*notes, original.budget.note]).strip()
    return CheckReference(cases, "samples" if is_real else "synthetic", note, tells)
