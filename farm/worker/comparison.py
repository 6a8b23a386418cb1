"""One check: run an engine on the worker's GPU and compare its outputs with the graph's."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (it gives NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np
from numpy.typing import NDArray

from farm.builder.process import ENGINE_FILE
from farm.errors import EngineFault
from farm.graph.accuracy.cases import Case, make_cases
from farm.graph.accuracy.compare import compare
from farm.graph.accuracy.reference import NoReference, reference_outputs
from farm.graph.info import Source
from farm.records import RTX, Check, CheckRecord, Deviation, Entry, Latency, Verification
from farm.util.progress import Event
from farm.worker.check import CheckTask, check_key
from farm.worker.task_context import TaskContext

Arrays = dict[str, NDArray[Any]]
_KERNELS_FILE = "kernel.cache"


def run_check(task: CheckTask, context: TaskContext) -> CheckRecord:
    assert context.gpu is not None
    entry, verify, version = task.entry, task.entry.verify or Verification(), context.toolchain.version
    check = Check(
        key=check_key(task.basis, context.gpu.name, version),
        cc=context.gpu.cc,
        gpu=context.gpu.name,
        version=version,
        level="loaded",
    )
    context.progress(Event("check", task.name))
    context.fetch(entry, ENGINE_FILE)
    try:
        entry = entry if entry.profiles else _with_signature(entry, _run(entry, context, []))
        cases, expected, note = _cases(entry, task.source, context)
        ran = _run(entry, context, cases)
    except EngineFault as error:
        cause = context.settings.redacted(f"It does not run on {context.gpu.name}: {error}")
        return CheckRecord(engine=entry.sha256, check=check, failure=cause)
    errors: dict[str, Deviation] = {}
    failure = None
    # Without the graph the inputs are made up, and their outputs say nothing of the engine.
    for case, outputs, reference in zip(cases if task.source else (), ran["cases"], expected, strict=False):
        found = compare(_read(outputs), reference, entry.precision, atol=verify.atol, rtol=verify.rtol)
        if found.failure and not failure:
            failure = (
                f"It gives wrong results on {context.gpu.name}, for the {case.name} case: {found.failure}"
            )
        for name, deviation in found.errors.items():
            errors[name] = max(deviation, errors.get(name, deviation), key=lambda each: each.max_abs)
    context.free()
    kernels = (
        context.upload(context.folder / _KERNELS_FILE, task.name)
        if ran["kernel_cache"] and not failure
        else None
    )
    findings = {
        "level": "compared" if any(expected) else "loaded",
        "errors": errors,
        "latency_ms": Latency(**ran["latency_ms"]) if ran["latency_ms"] else None,
        "device_memory": ran["device_memory"],
        "kernel_cache": kernels,
        "note": note,
    }
    return CheckRecord(engine=entry.sha256, check=check.model_copy(update=findings), failure=failure)


def _run(entry: Entry, context: TaskContext, cases: list[Case]) -> dict[str, Any]:
    request, timeout = _request(entry, context, cases), context.settings.options.timeout_seconds
    return context.builder.call(context.toolchain, request, context.folder, timeout=timeout, keep_warm=False)


def _with_signature(entry: Entry, ran: dict[str, Any]) -> Entry:
    """An import has no tensors or shapes on record, so the engine is asked."""
    inputs = [each | {"source_dtype": each["dtype"]} for each in ran["signature"]["inputs"]]
    return Entry.model_validate(
        entry.to_json() | {"inputs": inputs, "profiles": ran["signature"]["profiles"]}
    )


def _cases(
    entry: Entry, source: Source | None, context: TaskContext
) -> tuple[list[Case], Sequence[Arrays | None], str]:
    """The inputs to run, their right outputs where those can be had, and why not otherwise."""
    verify = entry.verify or Verification()
    if source is None:
        return _ones(entry), [], "Not compared: the graph was not at hand."
    graph = context.graph(source)
    inputs = context.fetch(verify.inputs, "inputs.npz") if verify.inputs else None
    outputs = context.fetch(verify.outputs, "outputs.npz") if verify.outputs else None
    cases = make_cases(graph, source.info, entry.profiles, inputs=inputs, outputs=outputs)
    try:
        return cases, reference_outputs(graph, source.info, source.size, cases), ""
    except NoReference as reason:
        given = [case.expected for case in cases]
        return cases, given, f"{'Compared only on the samples' if any(given) else 'Not compared'}: {reason}"


def _ones(entry: Entry) -> list[Case]:
    inputs = {}
    for tensor in entry.inputs:
        sizes = entry.profiles[0][tensor.name].opt
        values = np.reshape(sizes, tensor.shape) if tensor.shape_tensor else np.ones(sizes)
        inputs[tensor.name] = values.astype(tensor.dtype)
    return [Case("opt", 0, inputs, None)]


def _request(entry: Entry, context: TaskContext, cases: list[Case]) -> dict[str, Any]:
    dtypes = {tensor.name: tensor.dtype for tensor in entry.inputs}
    described = []
    for number, case in enumerate(cases):
        inputs = {}
        for index, (name, array) in enumerate(case.inputs.items()):
            path = context.folder / f"input-{number}-{index}"
            path.write_bytes(array.astype(dtypes.get(name, array.dtype)).tobytes())
            inputs[name] = {"path": str(path), "shape": array.shape}
        described.append({"profile": case.profile, "inputs": inputs})
    return {
        "op": "check",
        "engine": str(context.folder / ENGINE_FILE),
        "host_code": entry.built_for.host_code,
        "plugins": [
            str(context.fetch(file, f"plugin-{file.sha256}.so")) for file in entry.files if file.plugin
        ],
        "cases": described,
        "timed_case": _at_opt(cases),
        "out": str(context.folder),
        "kernel_cache": str(context.folder / _KERNELS_FILE)
        if entry.built_for.runtime == RTX and cases
        else None,
    }


def _at_opt(cases: list[Case]) -> int:
    """Latency is taken at the first profile's opt shapes."""
    return next((index for index, case in enumerate(cases) if (case.name, case.profile) == ("opt", 0)), 0)


def _read(outputs: dict[str, dict[str, Any]]) -> Arrays:
    return {
        name: np.fromfile(file["path"], file["dtype"], math.prod(file["shape"])).reshape(file["shape"])
        for name, file in outputs.items()
    }
