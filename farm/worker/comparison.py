"""One check: run an engine on the worker's GPU and compare its outputs with the graph's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np

from farm.builder.process import ENGINE_FILE, LOG_FILE
from farm.checks.keys import check_basis, check_key
from farm.compat.profiles import is_exact_profile, opt_shapes, tightest_profile
from farm.errors import EngineFault
from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.compare import Comparison, compare_case, worst_errors
from farm.graph.accuracy.findings import GraphTooLarge
from farm.graph.accuracy.reference import CheckReference, read_reference, without_reference, write_reference
from farm.graph.info import Source
from farm.records import (
    COMPARE_VERSION,
    RTX,
    Blob,
    Check,
    CheckRecord,
    Entry,
    HotLatency,
    Latency,
    Shapes,
    Verification,
)
from farm.util.progress import Event
from farm.worker.engine_requests import call_builder, read_outputs, write_inputs
from farm.worker.reference import REFERENCE_FILE, evaluator_for, fetch_baseline, fetch_ranges, fetch_samples
from farm.worker.task_context import TaskContext
from farm.worker.timing import slowest_layers

_KERNELS_FILE = "kernel.cache"
_POINTS = {"min", "opt", "max"}


def run_check(
    name: str,
    entry: Entry,
    source: Source | None,
    stored: Blob | None,
    baseline: Sequence[Blob],
    context: TaskContext,
) -> CheckRecord:
    """`stored` is the reference, if the driver had one made."""
    assert context.gpu is not None
    version = context.toolchain.version
    check = Check(
        key=check_key(check_basis(entry, source is not None), context.gpu.name, version),
        cc=context.gpu.cc,
        gpu=context.gpu.name,
        version=version,
        level="loaded",
        rule=COMPARE_VERSION,
    )
    context.progress(Event("check", name))
    title = f"# {entry.model} {entry.precision} on {check.gpu} with {context.toolchain.title}\n"
    (context.folder / LOG_FILE).write_text(title, "utf-8")
    context.fetch(entry, ENGINE_FILE)
    try:
        entry = entry if entry.profiles else _with_signature(entry, _run(entry, context, []))
        reference = _reference(entry, source, stored, context)
        reference = replace(reference, cases=_as_served(entry, reference.cases))
        ran = _run(entry, context, reference.cases)
        found = [
            _judge(entry, case, first, others if reference.repeats else [])
            for case, first, others in zip(reference.cases, ran["cases"], ran["other_answers"], strict=True)
        ]
        evaluator = (
            None
            if any(each.failure for each in found)
            else evaluator_for(context, entry.evaluation, baseline)
        )
        evaluated = evaluator and evaluator.judge(_answers(entry, context, baseline))
    except EngineFault as error:
        cause = context.settings.redacted(f"It does not run on {context.gpu.name}: {error}")
        return CheckRecord(engine=entry.sha256, check=check, failure=cause)
    wrong = [
        (case.name, each.failure) for case, each in zip(reference.cases, found, strict=True) if each.failure
    ]
    with (context.folder / LOG_FILE).open("a", encoding="utf-8") as log:
        log.writelines(map(_log_line, reference.cases, found))
    failure = (
        f"It gives wrong results on {check.gpu}, for the {wrong[0][0]} case: {wrong[0][1]}" if wrong else None
    )
    if evaluated and evaluated.cause:
        failure = f"It fails its evaluation on {check.gpu}: {evaluated.cause}"
    errors = worst_errors(each.errors for each in found)
    expects = any(case.expected for case in reference.cases)
    is_compared = evaluated or (errors and reference.tells) or (failure and expects)
    context.free()
    kernels = (
        context.upload(context.folder / _KERNELS_FILE, name) if ran["kernel_cache"] and not failure else None
    )
    findings = {
        "level": "compared" if is_compared else "loaded",
        "scores": evaluated.scores if evaluated else (),
        "inputs": "samples" if evaluated else reference.inputs,
        "errors": errors,
        "latency_ms": Latency(**ran["latency_ms"]) if ran["latency_ms"] else None,
        "hot_latency_ms": tuple(
            HotLatency(**latency, shapes=_sizes(entry, reference.cases[index]))
            for index, latency in zip(_hot(entry, reference.cases), ran["hot_latency_ms"], strict=True)
        ),
        "slowest_layers": slowest_layers(ran["layer_ms"]),
        "device_memory": ran["device_memory"],
        "kernel_cache": kernels,
        "note": " ".join([reference.note, *(f"TensorRT warns: {each}" for each in ran["warnings"])]).strip(),
    }
    return CheckRecord(
        engine=entry.sha256,
        check=check.model_copy(update=findings),
        failure=failure,
        on_samples="samples" in dict(wrong) or bool(evaluated and evaluated.cause),
    )


def _judge(entry: Entry, case: Case, first: dict[str, Any], others: list[dict[str, Any]]) -> Comparison:
    """Every answer has to be right. Where none is known to be, they have to agree."""
    verify, answer = entry.verify or Verification(), read_outputs(first)
    judge = partial(compare_case, precision=entry.precision, atol=verify.atol, rtol=verify.rtol)
    found = judge(case, answer)
    # Flat inputs with no reference amplify the order of a sum.
    standards = [case, *([] if case.is_edge and not case.expected else [replace(case, expected=answer)])]
    for other in () if found.failure else others:
        for standard in standards:
            if (again := judge(standard, read_outputs(other["outputs"]))).cause:
                cause = f"it gives another answer {other['when']}: {again.cause}"
                return Comparison(
                    again.errors, cause, "TensorRT is at fault. Try another version or precision."
                )
    return found


def _answers(entry: Entry, context: TaskContext, baseline: Sequence[Blob]) -> Iterator[tuple[Case, Arrays]]:
    """The engine's outputs for each batch of the evaluation, under the profile that `farm.load` takes."""
    for batches in fetch_baseline(context, baseline):
        served = [
            replace(b, profile=tightest_profile(entry.profiles, _sizes(entry, b)) or 0) for b in batches
        ]
        yield from zip(
            batches, map(read_outputs, _run(entry, context, served, once=True)["cases"]), strict=True
        )


def _run(entry: Entry, context: TaskContext, cases: list[Case], *, once: bool = False) -> dict[str, Any]:
    """With `once`, no case is repeated or timed."""
    inputs = write_inputs(entry, context.folder, (case.inputs for case in cases))
    request = {
        "op": "check",
        "engine": str(context.folder / ENGINE_FILE),
        "cases": [
            {"profile": case.profile, "inputs": files} for case, files in zip(cases, inputs, strict=True)
        ],
        "once": once,
        "timed_case": _at_opt(entry, cases),
        "hot_cases": _hot(entry, cases),
        "out": str(context.folder),
        "kernel_cache": str(context.folder / _KERNELS_FILE)
        if entry.built_for.runtime == RTX and cases and not once
        else None,
    }
    return call_builder(entry, context, request)


def _with_signature(entry: Entry, ran: dict[str, Any]) -> Entry:
    """An import has no tensors or shapes on record, so the engine is asked."""
    inputs = [each | {"source_dtype": each["dtype"]} for each in ran["signature"]["inputs"]]
    return Entry.model_validate(
        entry.to_json() | {"inputs": inputs, "profiles": ran["signature"]["profiles"]}
    )


def _reference(
    entry: Entry, source: Source | None, stored: Blob | None, context: TaskContext
) -> CheckReference:
    if stored:
        return read_reference(context.fetch(stored, REFERENCE_FILE, private=True))
    if source is None:
        return CheckReference(_ones(entry), "synthetic", "Not compared: the graph was not at hand.")
    graph, path = context.graph(source), context.folder / REFERENCE_FILE
    samples = fetch_samples(context, source, entry.profiles, entry.verify or Verification())
    try:
        write_reference(graph, source, entry.profiles, path, samples, fetch_ranges(context, entry.ranges))
    except GraphTooLarge as reason:
        return without_reference(graph, source, entry.profiles, str(reason), samples)
    return read_reference(path)


def _log_line(case: Case, found: Comparison) -> str:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in case.inputs.items())
    errors = ", ".join(f"{name} is {error.max_rel:.3%} off" for name, error in found.errors.items())
    return f"{case.name} case ({shapes}): {found.failure or errors or 'not compared'}\n"


def _ones(entry: Entry) -> list[Case]:
    inputs = {}
    for tensor in entry.inputs:
        sizes = entry.profiles[0][tensor.name].opt
        values = np.reshape(sizes, tensor.shape) if tensor.shape_tensor else np.ones(sizes)
        inputs[tensor.name] = values.astype(tensor.dtype)
    # The inputs are made up, so their outputs say nothing of the engine.
    return [Case("opt", 0, inputs, None, judged=False)]


def _sizes(entry: Entry, case: Case) -> Shapes:
    values = {tensor.name for tensor in entry.inputs if tensor.shape_tensor}
    return {
        name: tuple(array.ravel().tolist()) if name in values else array.shape
        for name, array in case.inputs.items()
    }


def _as_served(entry: Entry, cases: list[Case]) -> list[Case]:
    """Each case once more under the profile that `farm.load` would take, unless it runs there already."""
    served = list(cases)
    for case in cases if len(entry.profiles) > 1 else ():
        profile = tightest_profile(entry.profiles, _sizes(entry, case))
        there = any(c.profile == profile and _is_alike(entry, c, case) for c in served)
        if profile is not None and not there:
            served.append(replace(case, profile=profile))
    return served


def _is_alike(entry: Entry, one: Case, other: Case) -> bool:
    are_points = {one.name, other.name} <= _POINTS
    return one.inputs is other.inputs or (are_points and _sizes(entry, one) == _sizes(entry, other))


def _at_opt(entry: Entry, cases: list[Case]) -> int:
    """Latency is taken at the first profile's opt shapes, under the profile that serves them."""
    if not cases:
        return 0
    opt = opt_shapes(entry.profiles[0])
    wanted = (tightest_profile(entry.profiles, opt), opt)
    return next(
        (i for i, c in enumerate(cases) if c.name in _POINTS and (c.profile, _sizes(entry, c)) == wanted), 0
    )


def _hot(entry: Entry, cases: list[Case]) -> list[int]:
    """The case of each exact profile after the first."""
    return [
        index
        for index, case in enumerate(cases)
        if case.name == "opt" and case.profile and is_exact_profile(entry.profiles[case.profile])
    ]
