"""A simulation: the real scheduler and queue on a made-up fleet, and the real planner on made-up models."""

import heapq
import random
import statistics
import time
from collections import Counter
from pathlib import Path

from farm.builder.toolchain import Toolchain
from farm.compat.gpus import MODELS
from farm.config.models import ModelConfig, ShapeOptions, TargetConfig
from farm.graph.info import GraphInfo, GraphTensor, Source, SourceFile
from farm.planner.plan import ResolvedModel, plan_builds
from farm.planner.profiles import resolve_profiles
from farm.planner.requirements import Node, Requirements
from farm.planner.targets import Defaults, resolve_target
from farm.planner.version_resolver import VersionResolver
from farm.scheduler.pool import Pool
from farm.scheduler.scheduler import Scheduler
from farm.system.cuda import Gpu
from farm.util.hashing import hash_value
from farm.util.progress import silent
from farm.worker.build import BuildTask
from farm.worker.settings import RunSettings
from farm.worker.tasks import Completed, Estimate
from farm.worker.worker import Done, Ready

KINDS = ("T4", "A10G", "L4", "L40S", "A100", "H100")
TOOLCHAIN = Toolchain("tensorrt", "10.16.1.11", 13)
OPENING_SECONDS = 2


class SimulatedPool(Pool):
    """Time passes only from one message to the next."""

    def __init__(self, nodes: list[Node], seconds: dict[str, float]) -> None:
        super().__init__(RunSettings(store=""))
        self._nodes, self._seconds, self._due, self.now = nodes, seconds, [], 0.0

    def nodes(self):
        return self._nodes

    def open(self, worker, node, with_gpu):
        heapq.heappush(self._due, (self.now + OPENING_SECONDS, worker, Ready(node.gpus[0])))

    def start(self, worker, task, toolchain, memory):
        heapq.heappush(
            self._due, (self.now + self._seconds[task.key], worker, Done(task.key, Completed(None)))
        )

    def messages(self, timeout):
        self.now, worker, message = heapq.heappop(self._due)
        return [(worker, message)]

    def release(self, worker):
        self._due = sorted(item for item in self._due if item[1] != worker)

    def close(self):
        self._due = []


def made_up_task(key: str, requirements: Requirements, estimate: Estimate) -> BuildTask:
    return BuildTask(key, key, requirements, estimate, None, None, ())


def simulate(gpus: int, builds: int, seed: int = 0) -> tuple[float, float]:
    """When the last build ends, and a time before which no schedule could end.

    Lengths are log-normal around four minutes, and the queue's estimates are up to 30% off. Most
    builds need one model, some any GPU of CC 8.9, and some any GPU from Ampere on.
    """
    chance = random.Random(seed)
    kinds = [KINDS[number % len(KINDS)] for number in range(gpus)]
    nodes = [
        Node(str(number), kind, gpus=(Gpu(kind, MODELS[kind], "", 0),), toolchains=(TOOLCHAIN,))
        for number, kind in enumerate(kinds)
    ]
    exact = [Requirements("tensorrt", ccs=(MODELS[kind],), gpu=kind) for kind in KINDS]
    loose = [
        Requirements("tensorrt", ccs=("8.9",)),
        Requirements("tensorrt", ccs=("8.0", "8.6", "8.9", "9.0")),
    ]
    seconds, work, results = {}, Counter(), []
    pool = SimulatedPool(nodes, seconds)
    scheduler = Scheduler(pool, wait=0, most=None, progress=silent)
    for number, requirements in enumerate(chance.choices(exact + loose, [10] * 6 + [8, 12], k=builds)):
        length = seconds[str(number)] = min(3600, chance.lognormvariate(5.5, 1))
        work[frozenset(node.name for node in nodes if requirements.takes_hardware(node))] += length
        estimate = Estimate(length * chance.uniform(0.7, 1.3), graph=str(number // 6))
        results.append(scheduler.add(made_up_task(str(number), requirements, estimate)))
    while scheduler.is_busy:
        scheduler.turn()
    assert [promise.result() for promise in results] == [Completed(None)] * builds
    # Work that only some kinds of GPU can do cannot end sooner than those GPUs can share it out.
    groups = [
        {kind for bit, kind in enumerate(KINDS) if mask >> bit & 1} for mask in range(1, 1 << len(KINDS))
    ]
    shared = (sum(t for able, t in work.items() if able <= g) / sum(k in g for k in kinds) for g in groups)
    return pool.now, max(*shared, *seconds.values())


def planning_seconds(builds: int) -> float:
    """From models with their graphs at hand to builds with keys."""
    info = GraphInfo((GraphTensor("x", "float32", ("n", 4)),), ())
    targets = [
        TargetConfig(name=kind, runtime="tensorrt", gpu=kind, version=TOOLCHAIN.version) for kind in KINDS[:5]
    ]
    resolved = tuple(each for target in targets for each in resolve_target(target, Defaults()))
    started, jobs = time.perf_counter(), []
    for number in range(builds // len(targets)):
        digest = hash_value(number)
        model = ModelConfig(name=f"m{number}", onnx="m.onnx", dims={"n": [1, 2, 4]})
        source = Source("/m.onnx", None, digest, (SourceFile("m.onnx", digest, 1),), info)
        jobs.append(
            ResolvedModel(
                model, "fp16", 0, "", source, resolve_profiles(model, info.inputs, ShapeOptions()), resolved
            )
        )
    assert len({build.key for build in plan_builds(jobs, VersionResolver((), (), Defaults()))}) == builds
    return time.perf_counter() - started


def run(folder: Path) -> list[dict]:
    ended, bound = max((simulate(200, 5000, seed) for seed in range(3)), key=lambda run: run[0] / run[1])
    few, many = map(
        statistics.median, zip(*([planning_seconds(n) for n in (500, 5000)] for _ in range(5)), strict=True)
    )
    return [
        {
            "work": "simulated: 5,000 builds on 200 GPUs of 6 kinds, the worst of three seeds",
            "baseline": "the lower bound",
            "ours_s": ended,
            "baseline_s": bound,
            "goal": 1 / 1.1,
        },
        {
            "work": "planning 5,000 builds",
            "baseline": "ten times 500 builds",
            "ours_s": many,
            "baseline_s": 10 * few,
            "goal": 0.8,
        },
    ]
