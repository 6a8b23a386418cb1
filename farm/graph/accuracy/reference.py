"""What the original graph computes on a CPU: the truth that an engine is compared with."""

import contextlib
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from farm.errors import IntegrityError
from farm.graph import lazy_weights
from farm.graph.accuracy.cases import Case, make_cases, points, user_samples
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.accuracy.findings import InputKind
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.sample_files import Samples, numpy_dtype
from farm.graph.accuracy.shapes import small_shapes
from farm.graph.accuracy.source_graph import DRAWS, SourceGraph, SourceRun
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo, Rewrites, Source
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import rewrite_errors
from farm.graph.passes.quantise import Quantiser, read_ranges
from farm.graph.passes.truncate import truncate
from farm.records import Profile
from farm.util.files import replacing

_ARRAYS = ("inputs", "expected", "sensitivity")


@dataclass(frozen=True)
class CheckReference:
    """The cases of a check with their right outputs, for an engine of any precision on any GPU.

    `inputs` is "samples" if the user's own are among them. `note` says what has no reference, and why.
    """

    cases: list[Case]
    inputs: InputKind
    note: str = ""


def write_reference(
    graph: Path,
    source: Source,
    profiles: Sequence[Profile],
    path: Path,
    *,
    inputs: Path | None = None,
    outputs: Path | None = None,
    ranges: Path | None = None,
) -> str:
    """Compute a reference, save it and give its note. Raises `GraphTooLarge` if memory is short here.

    With `ranges` it is that of the graph as the farm quantised it, which clips what lies beyond them.
    """
    require_memory(source)
    with rewrite_errors(graph):
        model, weights = lazy_weights.load(graph)
        model = named_nodes(model)
        if ranges:
            precision, layers = read_ranges(ranges)
            model = Quantiser(model, weights, Rewrites(quantised=precision)).quantised(layers)
            source = replace(source, info=replace(source.info, quantised=(precision,)))
    try:
        original = _source_graph(model, weights, source.info)
    except CannotRun as reason:
        reference = without_reference(graph, source, profiles, str(reason), inputs=inputs, outputs=outputs)
    else:
        samples = user_samples(source.info, profiles, inputs, outputs)
        reference = _compute(original, graph, source.info, profiles, samples)
    _save(reference, path)
    return reference.note


def _source_graph(model: onnx.ModelProto, weights: lazy_weights.Weights, info: GraphInfo) -> SourceGraph:
    try:
        return SourceGraph(model, weights, info)
    except CannotRun:
        if not info.doubles:
            raise
    # ONNX Runtime lacks some operators in double. The engine has floats in their place too.
    return SourceGraph(truncate(model), weights, info)


def without_reference(
    graph: Path,
    source: Source,
    profiles: Sequence[Profile],
    reason: str,
    *,
    inputs: Path | None = None,
    outputs: Path | None = None,
) -> CheckReference:
    """The cases for a graph that cannot be run, for `reason`. Only the user's outputs are expected."""
    cases = make_cases(graph, source.info, profiles, inputs=inputs, outputs=outputs)
    extent = "Compared only on the samples" if cases[0].expected else "Not compared"
    return CheckReference(cases, "samples" if inputs else "synthetic", f"{extent}: {reason}")


def _compute(
    original: SourceGraph, graph: Path, info: GraphInfo, profiles: Sequence[Profile], samples: Samples | None
) -> CheckReference:
    cases: list[Case] = []
    missed: dict[str, str] = {}
    if samples:
        try:
            sensitivity = original.stability(run := original.run("samples", [samples.inputs])).sensitivity
            cases.append(
                Case("samples", samples.profile, run.inputs, samples.expected or run.outputs, sensitivity)
            )
        except CannotRun as reason:
            if samples.expected:
                cases.append(Case("samples", samples.profile, samples.inputs, samples.expected))
            else:
                missed["samples"] = str(reason)
    kind: InputKind = "samples" if cases else "synthetic"
    maker = InputMaker(info, input_domains(graph), cases[0].inputs if cases else None)
    bases: list[SourceRun] = []
    finite = True  # whether ordinary inputs have given finite outputs so far
    first_at: dict[object, int] = {}
    for name, index, sizes in points(profiles):
        # An exact profile often has the shapes of a range's min or opt.
        if (first := first_at.setdefault(tuple(sizes.items()), len(cases))) < len(cases):
            cases.append(replace(cases[first], name=name, profile=index))
            continue
        if not original.budget.allows(name, inputs := maker.ordinary(sizes), 1 + DRAWS):
            cases.append(Case(name, index, inputs, None, judged=finite))
            continue
        try:
            run = original.run(name, maker.attempts(sizes))
        except CannotRun as reason:
            missed[name], finite = str(reason), False
            cases.append(Case(name, index, inputs, None, judged=False))
        else:
            cases.append(Case(name, index, run.inputs, run.outputs, original.stability(run).sensitivity))
            retried = not all(np.array_equal(run.inputs[key], array) for key, array in inputs.items())
            finite &= not (retried or original.finite_or_not(run))
            bases += [run] if index == 0 else []
    small, wrong = small_shapes(info, profiles[0]), []
    if original.budget.allows("the edge inputs", maker.ordinary(small), 2 + DRAWS):
        with contextlib.suppress(CannotRun):
            bases.insert(0, original.run("small", maker.attempts(small)))
        for edge in original.edges(maker, bases[0], runs_each=1 + DRAWS) if bases else ():
            if original.holds_in_own_types(edge):
                cases.append(_edge_case(original, edge))
            else:
                wrong.append(edge.name)
    extent = f" on {', '.join(missed)}" if any(case.expected for case in cases) else ""
    notes = [f"Not compared{extent}: on the CPU, {reason}." for reason in missed.values()][:1]
    if wrong:
        notes.append(
            f"Left out, as the graph goes wrong on them in its own {original.half_type}: "
            f"the {', '.join(wrong)} inputs."
        )
    return CheckReference(cases, kind, " ".join([*notes, original.budget.note]).strip())


def _edge_case(original: SourceGraph, run: SourceRun) -> Case:
    stability = original.stability(run)
    expected = original.finite_or_not(run) if stability.chaotic else original.expected(run)
    return Case(run.name, 0, run.inputs, expected or None, stability.sensitivity, is_edge=True)


def _save(reference: CheckReference, path: Path) -> None:
    """An .npz file of plain bytes, which `index` describes: NumPy's format does not know bfloat16."""
    stored: dict[str, Any] = {}

    def store(array: NDArray[Any]) -> list[Any]:
        stored[key := str(len(stored))] = array.reshape(-1).view(np.uint8)
        return [key, array.dtype.name, array.shape]

    cases = [
        {
            field: {name: store(array) for name, array in value.items()} if isinstance(value, dict) else value
            for field, value in vars(case).items()
        }
        for case in reference.cases
    ]
    index = json.dumps({"cases": cases, "inputs": reference.inputs, "note": reference.note})
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, index=np.array(index), **stored)


def read_reference(path: Path) -> CheckReference:
    try:
        with np.load(path, allow_pickle=False) as archive:
            index = json.loads(str(archive["index"]))
            for case in index["cases"]:
                for arrays in filter(None, (case[field] for field in _ARRAYS)):
                    for name, (key, dtype, shape) in arrays.items():
                        arrays[name] = archive[key].view(numpy_dtype(dtype)).reshape(shape)
        return CheckReference([Case(**case) for case in index["cases"]], index["inputs"], index["note"])
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise IntegrityError(
            f"{path} is not a reference that this release can read. Run:  farm fsck"
        ) from error
