"""96 builds of a MiniLM-sized BERT on 14 actors against one. Needs 16 cores, and no network."""

import json
import shutil
import statistics
from pathlib import Path

from benchmarks.builds import timed, write_profiles
from tests.support.cli import FARM
from tests.support.networks import bert_like

BUILDS, ACTORS, ROUNDS = 96, 14, 3


def run(folder: Path) -> list[dict]:
    graph = bert_like(folder / "bert.onnx", layers=6, hidden=384, heads=12, vocab=30522)
    jobs, store = write_profiles(folder, graph, BUILDS, "batch", "sequence"), folder / "store"

    def submit(actors: int, models: str = "all") -> tuple[float, float]:
        """The whole command's time, and the median build's."""
        options = ["--jobs", jobs, "--store", store, "--models", models, "--concurrency", str(actors)]
        taken, printed = timed([*FARM, "submit", "--json", *options])
        shutil.rmtree(store)
        return taken, statistics.median(build["seconds"] for build in json.loads(printed)["builds"])

    submit(1, "m0")  # compiles what it imports
    many, crowded = map(statistics.median, zip(*(submit(ACTORS) for _ in range(ROUNDS)), strict=True))
    one, alone = submit(1)
    work = f"{BUILDS} builds on {ACTORS} actors, Ray's start included"
    return [
        {"work": work, "baseline": "1 actor", "ours_s": many, "baseline_s": one, "goal": 10},
        {
            "work": f"one build of {ACTORS} at once",
            "baseline": "alone",
            "ours_s": crowded,
            "baseline_s": alone,
        },
    ]
