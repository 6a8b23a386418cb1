"""A submit with nothing to do, on S3 behind a proxy that delays every request."""

import os
import statistics
import time
from pathlib import Path

from benchmarks.builds import seconds
from benchmarks.pull import own_server
from tests.support import graphs
from tests.support.cli import FARM
from tests.support.jobs import model, write_jobs
from tests.support.s3 import proxy_for

DELAY, ROUNDS = 0.03, 5


def run(folder: Path) -> list[dict]:
    """Every entry has a graph and an engine of its own."""
    models = {f"m{seed}": model(graphs.matmul(folder / f"{seed}.onnx", seed, size=8)) for seed in range(1000)}
    with own_server(folder, folder / "cache") as endpoint, proxy_for(endpoint) as proxy:
        commands, taken = {}, {100: [], 1000: []}
        for count in taken:
            jobs = write_jobs(dict(list(models.items())[:count]), path=folder / f"{count}.yaml")
            commands[count] = [*FARM, "submit", "--jobs", jobs, "--store", f"s3://engines/{count}"]
            seconds(commands[count])
        os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL_S3"] = proxy.endpoint
        proxy.rule = lambda method, path, headers: time.sleep(DELAY)
        for _ in range(ROUNDS):
            for count, times in taken.items():
                proxy.requests.clear()
                times.append(seconds(commands[count]))
    assert len(proxy.requests) < 100, "the goal is under 100 requests"
    work = f"submit of 1,000 cached entries, 30 ms a request ({len(proxy.requests)} requests)"
    ours, baseline = statistics.median(taken[1000]), statistics.median(taken[100])
    return [{"work": work, "baseline": "100 entries", "ours_s": ours, "baseline_s": baseline, "goal": 1 / 3}]
