"""Run an engine on given inputs in the toolchain that built it, and time it."""

import fcntl
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from farm.builder.child.engine_runner import DIRT, Answer, EngineRunner, load_engine
from farm.builder.child.gpu import CudaDevice
from farm.errors import BadInput, EngineFault, GpuError
from farm.system.engine_loader import LoadedEngine

_WARM_UP_SECONDS, _WARM_UP_RUNS = 0.2, 20
_TIMED_SECONDS, _TIMED_RUNS = 1.8, 1000
_PROFILED_RUNS = 5


def run_engine(request: dict[str, Any]) -> dict[str, Any]:
    """Run every case on device 0. Errors have TensorRT's or CUDA's words.

    request: {runtime, engine, host_code, built_for, plugins, lock,
              cases: [{profile, inputs: {name: {path, shape}}}], once, timed_case, hot_cases, out,
              kernel_cache}
    result:  {cases: [{name: {path, shape, dtype}}], other_answers: [[{when, outputs: the same}]],
              latency_ms: {median, p99}, hot_latency_ms: [the same], layer_ms: {name: time},
              device_memory, kernel_cache, warnings,
              signature: {inputs, outputs, profiles}, or null if there are cases}

    The files of tensors hold raw bytes in C order, in the engine's types. Unless each case is run only
    `once`, it is repeated in all the ways that a device runs it, and any other bytes are among its
    `other_answers`.
    """
    cases, answers = request["cases"], _Answers(Path(request["out"]), len(request["cases"]))
    is_check = bool(cases) and not request.get("once")
    with ExitStack() as resources:
        gpu = CudaDevice(resources)
        if request.get("built_for", {}).get("forward_compatible"):
            _require_embedded_runtime(load_engine(request, False))
        loaded = load_engine(request, request["host_code"])
        resources.callback(loaded.close)
        runner = EngineRunner(loaded, gpu)
        resources.callback(runner.close)
        runner.prepare(Path(request["engine"]), resources)
        for index, case in enumerate(cases):
            with ExitStack() as buffers:
                runner.bind(case, buffers)
                runner.enqueue()
                answers.add(index, "at first", runner.answer())
        if is_check:
            _repeat(runner, cases, answers)
        cached = bool(request["kernel_cache"]) and runner.save_kernels(request["kernel_cache"])
        latencies = {}
        for index in dict.fromkeys(
            [request["timed_case"], *request.get("hot_cases", ())] if is_check else ()
        ):
            with ExitStack() as buffers:
                work = runner.replay(request["cases"][index], buffers)
                with timing_turn(request):
                    latencies[index] = _latency(gpu, work)
        result = {
            "signature": None if cases else loaded.describe(),
            "warnings": loaded.warnings,
            "latency_ms": latencies.get(request["timed_case"]),
            "hot_latency_ms": [latencies[index] for index in request.get("hot_cases", ()) if is_check],
            "layer_ms": _layer_times(runner, request) if is_check else {},
            "device_memory": runner.device_memory,
            "kernel_cache": cached,
        }
    if is_check:
        _run_as_loaded(request, cached, answers)
    firsts = [first["outputs"] for first, *_ in answers.saved]
    return result | {"cases": firsts, "other_answers": [others for _, *others in answers.saved]}


class _Answers:
    """The distinct answers to each case, as files."""

    def __init__(self, folder: Path, count: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._seen = folder, set[tuple[int, bytes]]()
        self.saved: list[list[dict[str, Any]]] = [[] for _ in range(count)]

    def add(self, case: int, when: str, answer: Answer) -> None:
        digest = b"".join(hashlib.sha256(answer[name][2]).digest() for name in sorted(answer))
        if (case, digest) not in self._seen:
            self._seen.add((case, digest))
            outputs = {}
            for index, (name, (shape, dtype, data)) in enumerate(answer.items()):
                path = (
                    self._folder / f"answer{len(self._seen)}-output{index}.bin"
                )  # a name may be no file name
                path.write_bytes(data)
                outputs[name] = {"path": str(path), "shape": shape, "dtype": dtype}
            self.saved[case].append({"when": when, "outputs": outputs})


def _repeat(runner: EngineRunner, cases: list[dict[str, Any]], answers: _Answers) -> None:
    """Each case follows the one after it this time, so that its shapes change in the other direction."""
    for index in (*range(len(cases) - 2, -1, -1), len(cases) - 1):
        with ExitStack() as buffers:
            runner.bind(cases[index], buffers)
            runner.soil()
            runner.enqueue()
            answers.add(index, "after other inputs, with dirty scratch memory", runner.answer())
    for index, case in enumerate(cases):
        with ExitStack() as buffers:
            # A context must not change once it is captured.
            buffers.callback(runner.renew_context)
            replay = runner.replay(case, buffers)
            answers.add(index, "when it is run again", runner.answer())
            runner.soil()
            replay()
            answers.add(index, "as a CUDA graph", runner.answer())


def _layer_times(runner: EngineRunner, request: dict[str, Any]) -> dict[str, float]:
    """The median of each layer, in the timed case. A layer in a loop reports more than once in a run."""
    times = {}
    # The times only inform, so they are not worth a verdict.
    with suppress(EngineFault), ExitStack() as buffers:
        runner.renew_context()
        runner.bind(request["cases"][request["timed_case"]], buffers)
        with timing_turn(request):
            times = runner.layer_times(_PROFILED_RUNS)
    return {name: float(np.median(each)) * len(each) / _PROFILED_RUNS for name, each in times.items()}


def _run_as_loaded(request: dict[str, Any], has_kernels: bool, answers: _Answers) -> None:
    """Through the code of `farm.load`, if the toolchain has the packages that it needs."""
    plugins = [] if request.get("built_for", {}).get("embeds_plugins") else request["plugins"]
    kernels = request["kernel_cache"] if has_kernels else None
    try:
        runtime = import_module("farm.runtime.engine")
        engine = runtime.Engine(
            request["engine"], kernel_cache=kernels, plugins=plugins, allow_host_code=True
        )
    except (ImportError, BadInput, GpuError) as error:
        return print(f"Not run as farm.load would: {error}")
    with ExitStack() as resources:
        gpu = CudaDevice(resources)
        resources.callback(engine.unload)
        types = {tensor.name: tensor.dtype for tensor in engine.inputs}
        for index, case in enumerate(request["cases"]):
            given = case["inputs"].items()
            inputs = {
                name: np.fromfile(file["path"], types[name]).reshape(file["shape"]) for name, file in given
            }
            for outputs in engine._until_replayed(inputs, partial(gpu.fill, byte=DIRT)):
                answer = {name: (list(a.shape), a.dtype.name, a.tobytes()) for name, a in outputs.items()}
                answers.add(index, "in farm.load", answer)


def _require_embedded_runtime(without_host_code: LoadedEngine) -> None:
    """TensorRT refuses an engine that embeds a runtime, unless host code is allowed."""
    accepted = without_host_code.engine is not None
    without_host_code.close()
    if accepted:
        raise EngineFault(
            "It is labelled forward-compatible, but embeds no runtime, so a newer TensorRT would refuse it."
        )


@contextmanager
def timing_turn(request: dict[str, Any]) -> Iterator[None]:
    """Hold the file `lock`, so that two runs of farm on one machine never time on a GPU at once."""
    with ExitStack() as held:
        if path := request.get("lock"):
            fcntl.flock(held.enter_context(open(path, "rb")), fcntl.LOCK_EX)
        yield


def sample_times(gpu: CudaDevice, work: Callable[[], None], seconds: float, runs: int) -> list[float]:
    deadline = time.monotonic() + seconds
    times = [gpu.milliseconds(work)]
    while len(times) < runs and time.monotonic() < deadline:
        times.append(gpu.milliseconds(work))
    return times


def _latency(gpu: CudaDevice, work: Callable[[], None]) -> dict[str, float]:
    times = sample_times(gpu, work, _WARM_UP_SECONDS, _WARM_UP_RUNS)
    if min(times) < _TIMED_SECONDS * 1000:
        times = sample_times(gpu, work, _TIMED_SECONDS, _TIMED_RUNS)
    return {"median": float(np.median(times)), "p99": float(np.percentile(times, 99))}
