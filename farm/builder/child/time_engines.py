"""Time several engines in turn, so that whatever drifts in the GPU's speed bears on all of them alike."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from farm.builder.child.engine_runner import EngineRunner, load_engine
from farm.builder.child.gpu import CudaDevice
from farm.builder.child.run_engine import sample_times, timing_turn
from farm.errors import EngineFault

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 15, 30.0
_TURN_SECONDS, _TURN_RUNS = 0.02, 20

_Work = Callable[[], None]


def time_engines(request: dict[str, Any]) -> dict[str, Any]:
    """Load all the engines, then go round them, giving each a short turn at each of its cases.

    request: {runtime, host_code, built_for, plugins, lock, engines: [{engine, cases}]}, as for `run_engine`,
             and perhaps kernel_cache, a file of RTX's kernels to start from
    result:  {engines: [{rounds: [[milliseconds for each case]]} or {error}]}
    """
    results: list[dict[str, Any]] = []
    works: list[tuple[list[_Work], list[list[float]]]] = []
    with ExitStack() as resources:
        gpu, cache = CudaDevice(resources), request.get("kernel_cache")
        kernels = Path(cache).read_bytes() if cache else None
        for each in request["engines"]:
            try:
                prepared, kernels = _prepare(request | each, gpu, resources, kernels)
            except EngineFault as error:
                results.append({"error": str(error)})
            else:
                results.append({"rounds": []})
                works.append((prepared, results[-1]["rounds"]))
        with timing_turn(request):
            for work in (work for prepared, _ in works for work in prepared):
                _turn(gpu, work)
            deadline = time.monotonic() + _SECONDS
            for number in range(_MOST_ROUNDS):
                if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
                    break
                for prepared, rounds in works[:: -1 if number % 2 else 1]:
                    rounds.append([_turn(gpu, work) for work in prepared])
    return {"engines": results}


def _turn(gpu: CudaDevice, work: _Work) -> float:
    return median(sample_times(gpu, work, _TURN_SECONDS, _TURN_RUNS))


def _prepare(
    request: dict[str, Any], gpu: CudaDevice, resources: ExitStack, kernels: bytes | None
) -> tuple[list[_Work], bytes | None]:
    """The call of each case, with a context of its own, and RTX's kernels, for the next engine."""
    loaded = load_engine(request, request["host_code"])
    resources.callback(loaded.close)
    runner = EngineRunner(loaded, gpu)
    resources.callback(runner.close)
    runner.prepare(Path(request["engine"]), resources, kernels)
    works = []
    for index, case in enumerate(request["cases"]):
        if index:
            runner = runner.with_new_context()
            resources.callback(runner.close)
        works.append(runner.replay(case, resources))
    return works, loaded.kernel_cache()
