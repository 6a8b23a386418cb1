"""24 MiniLM engines for three compute capabilities, against scripts that call Polygraphy."""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import farm
from farm.graph.sources.resolve import materialise
from farm.system.host import host_cpus
from tests.support.cli import FARM
from tests.support.cluster import ray_cluster
from tests.support.jobs import write_jobs

CCS = ("8.6", "8.9", "12.0")
ENGINES, ROUNDS = 24, int(os.environ.get("ROUNDS", 3))
CORES = host_cpus()


def write_profiles(folder: Path, graph: Path, count: int, batch: str, length: str) -> Path:
    models = {
        f"m{number}": {"onnx": str(graph), "dims": {batch: [1, 8, 32], length: [1, 64 + number, 256]}}
        for number in range(count)
    }
    return write_jobs(models, {"desktop": {"runtime": "tensorrt-rtx", "cc": list(CCS)}}, folder / "job.yaml")


def timed(command: list, environment: dict | None = None, script: str | None = None) -> tuple[float, str]:
    """How long a command takes, and what it prints."""
    os.sync()
    started = time.perf_counter()
    done = subprocess.run(
        command,
        env=os.environ | (environment or {}),
        input=script,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return time.perf_counter() - started, done.stdout


def seconds(command: list, environment: dict | None = None, script: str | None = None) -> float:
    return timed(command, environment, script)[0]


def by_hand(jobs: Path, graph: Path, out: Path, *, each_cc: bool) -> float:
    """The very commands that farm runs: one after another for each CC, or for all CCs on every core."""
    lines = []
    for build in farm.plan(jobs=jobs, store=out / "none").builds:
        for ccs in [[cc] for cc in CCS] if each_cc else [CCS]:
            names = {"model.onnx": str(graph), "model.engine": str(out / f"{len(lines)}.engine")}
            words = [names.get(word, word) for word in build.command[1:] if word not in CCS or word in ccs]
            lines.append(shlex.join(words))
    out.mkdir()
    program = shutil.which("polygraphy", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    command = ["xargs", "-L1", f"-P{1 if each_cc else CORES}", program]
    try:
        return seconds(command, {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}, "\n".join(lines) + "\n")
    finally:
        shutil.rmtree(out)


def run(folder: Path) -> list[dict]:
    graph = materialise(farm.inspect("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"))
    jobs, store = write_profiles(folder, graph, ENGINES, "batch_size", "sequence_length"), folder / "store"
    submit, taken = [*FARM, "submit", "--jobs", jobs, "--store", store], defaultdict(list)
    own = {"FARM_CACHE": str(folder / "cache")}

    def empty() -> None:
        shutil.rmtree(store)
        shutil.rmtree(own["FARM_CACHE"])

    for _ in range(ROUNDS):
        taken["script"].append(by_hand(jobs, graph, folder / "out", each_cc=False))
        taken["first"].append(seconds(submit, own))
        taken["again"] += [seconds(submit, own) for _ in range(3)]
        empty()
        with ray_cluster() as cluster:
            cluster.add("head", num_cpus=CORES, include_log_monitor=True)
            time.sleep(5)  # for Ray's own start-up to end
            taken["cluster"].append(seconds([*submit, "--address", cluster.address], cluster.settings | own))
        empty()
    # Once is enough for a sum of 72 runs.
    taken["naive"].append(by_hand(jobs, graph, folder / "out", each_cc=True))
    median = {name: statistics.median(times) for name, times in taken.items()}
    first, best = (
        f"{ENGINES} MiniLM engines, Ray's start included",
        f"one convert per engine under xargs -P{CORES}",
    )
    rows = [
        (first, "one convert per engine and CC, in turn", "first", "naive", 6),
        (first, best, "first", "script", 1.4),
        ("the same on a running cluster", best, "cluster", "script", 1.2),
        ("the same submit again", "the first", "again", "first", 30),
    ]
    return [
        {
            "work": work,
            "baseline": baseline,
            "ours_s": median[ours],
            "baseline_s": median[theirs],
            "goal": goal,
        }
        for work, baseline, ours, theirs, goal in rows
    ]
