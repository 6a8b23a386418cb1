"""Time several engines in turn, so that whatever drifts in the GPU's speed bears on all of them alike."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from farm.builder.child.engine_runner import EngineRunner, load_engine
from farm.builder.child.gpu import CudaDevice
from farm.builder.child.run_engine import sample_times, timing_turn
from farm.errors import EngineFault

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 15, 30.0
_TURN_SECONDS, _TURN_RUNS = 0.02, 20

# Runs one case for a short while, and gives its milliseconds.
_Turn = Callable[[], float]


def time_engines(request: dict[str, Any]) -> dict[str, Any]:
    """Load all the engines, then go round them, giving each a short turn at each of its cases.

    request: {runtime, host_code, built_for, plugins, lock, engines: [{engine, cases}]}, as for `run_engine`;
             an engine may have a kernel_cache, a file of RTX's kernels to start from
    result:  {engines: [{rounds: [[milliseconds for each case]]} or {error}]}
    """
    results: list[dict[str, Any]] = []
    timed: list[tuple[list[_Turn], list[list[float]]]] = []
    with ExitStack() as resources:
        gpu, kernels = CudaDevice(resources), None
        for each in request["engines"]:
            if cache := each.get("kernel_cache"):
                kernels = Path(cache).read_bytes()
            try:
                turns, kernels = _prepare(request | each, gpu, resources, kernels)
            except EngineFault as error:
                results.append({"error": str(error)})
            else:
                results.append({"rounds": []})
                timed.append((turns, results[-1]["rounds"]))
        with timing_turn(request):
            for turn in (turn for turns, _ in timed for turn in turns):
                turn()
            deadline = time.monotonic() + _SECONDS
            for number in range(_MOST_ROUNDS):
                if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
                    break
                for turns, rounds in timed[:: -1 if number % 2 else 1]:
                    rounds.append([turn() for turn in turns])
    return {"engines": results}


def _turn(gpu: CudaDevice, work: Callable[[], None]) -> float:
    return median(sample_times(gpu, work, _TURN_SECONDS, _TURN_RUNS))


def _turn_after_switch(gpu: CudaDevice, runner: EngineRunner, case: dict[str, Any]) -> float:
    with ExitStack() as buffers:
        work = runner.replay(case, buffers)
        gpu.wait()
        return _turn(gpu, work)


def _prepare(
    request: dict[str, Any], gpu: CudaDevice, resources: ExitStack, kernels: bytes | None
) -> tuple[list[_Turn], bytes | None]:
    """The turn of each case, and RTX's kernels, for the next engine."""
    loaded = load_engine(request, request["host_code"])
    resources.callback(loaded.close)
    runner = EngineRunner(loaded, gpu)
    resources.callback(runner.close)
    runner.prepare(Path(request["engine"]), resources, kernels)
    turns: list[_Turn] = []
    for case in request["cases"]:
        if loaded.borrows_scratch:
            if turns:  # a captured context must not change
                runner = runner.with_new_context()
                resources.callback(runner.close)
            turns.append(partial(_turn, gpu, runner.replay(case, resources)))
        else:  # nothing is captured, and TensorRT 8.6 gives a profile to one context only
            with ExitStack() as buffers:  # so that a fault fails this engine alone
                runner.replay(case, buffers)
                gpu.wait()
            turns.append(partial(_turn_after_switch, gpu, runner, case))
    return turns, loaded.kernel_cache()
