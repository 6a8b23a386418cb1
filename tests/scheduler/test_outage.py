"""A store that stays down, and tasks that overrun, with real workers, a real S3 server and real builds."""

import os
import signal
import subprocess
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import farm
from farm.errors import StoreUnavailable
from farm.planner.requirements import Requirements
from farm.scheduler.pool import LocalPool
from farm.scheduler.scheduler import Scheduler
from farm.util.progress import silent
from farm.worker.options import RunOptions
from farm.worker.outbox import Outbox
from farm.worker.settings import RunSettings
from farm.worker.tasks import Completed, Estimate
from tests.driver.test_run import TASK, WordRecord, WordTask
from tests.scheduler.test_scheduler import finish
from tests.support import graphs
from tests.support.cli import FARM
from tests.support.cluster import eventually
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.s3 import proxy_for


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("FARM_STORE", s3_url)
        monkeypatch.setenv("FARM_STORE_PATIENCE", "1s")
        yield proxy


def write_models(count):
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({f"m{n}": model(graph, dims={"n": n}, analyze=False) for n in range(1, count + 1)})


def started(events):
    return [event.name for event in events if event.activity == "build" and not event.finished]


@pytest.mark.parametrize(
    ("begins_at", "answer"), [("/blobs/", 503), ("/builds/", (400, "ExpiredToken"))], ids=["engine", "record"]
)
def test_an_outage_stops_the_builds_and_the_next_run_builds_none_again(proxy, begins_at, answer):
    write_models(7)
    down, first, second = [], [], []

    def rule(method, path, headers):
        if method == "PUT" and begins_at in path:
            down.append(path)
        return answer if down else None

    proxy.rule = rule
    with pytest.raises(StoreUnavailable, match="kept on the nodes that built them"):
        farm.build(concurrency=1, progress=first.append)
    proxy.rule = lambda *request: None
    assert 1 <= len(started(first)) < 7 and entries() == []
    assert statuses(farm.build(concurrency=1, progress=second.append)) == ["built"] * 7
    assert len({*started(first), *started(second)}) == len(started(first) + started(second)) == 7
    assert farm.fsck().ok and not list(Path("cache/outbox").glob("*/*"))


def test_a_kept_engine_that_was_damaged_is_built_again(proxy):
    write_models(1)
    proxy.rule = lambda method, path, headers: 503 if method == "PUT" and "/blobs/" in path else None
    (build,) = farm.build().builds
    assert build.status == "failed" and "only upload it" in build.error
    (engine,) = Path("cache/outbox").glob("*/*/0")
    engine.write_bytes(engine.read_bytes()[::-1])
    proxy.rule, events = lambda *request: None, []
    assert farm.build(progress=events.append).ok and len(started(events)) == 1 and farm.fsck().ok


@pytest.mark.parametrize("since", ["nothing", "rebuild", "a week", "a record"])
def test_a_pending_result_that_is_out_of_date_is_not_taken(store, since):
    settings = RunSettings(store.url)
    pending = Outbox(settings).put(TASK.key, Completed(WordRecord(key=TASK.key, word="old")))
    pending.release(keep=True)
    made = time.time() - (8 * 24 * 3600 if since == "a week" else 60)
    for path in (*pending.folder.iterdir(), pending.folder):
        os.utime(path, (made, made))
    if since == "a record":
        store.backend.write(TASK.place, b"{}")
    taken = Outbox(RunSettings(store.url, RunOptions(rebuild=since == "rebuild"))).take(TASK, store)
    assert bool(taken) == (since == "nothing")
    assert pending.folder.exists() == (since in ("nothing", "rebuild"))


def test_ctrl_c_ends_the_wait_for_the_store(proxy):
    write_models(2)
    proxy.rule = lambda method, path, headers: 503 if "builds" in path else None
    with subprocess.Popen([*FARM, "build"], env=os.environ | {"FARM_STORE_PATIENCE": "1h"}) as driver:
        try:
            eventually(lambda: sum("builds" in path for _, path in proxy.requests) > 2, "another try")
            driver.send_signal(signal.SIGINT)
            assert driver.wait(90) == 130
        finally:
            driver.kill()


@dataclass(frozen=True)
class HangingTask(WordTask):
    """It never reaches the builder, as when a download or a reference run hangs."""

    until: threading.Event

    def run(self, context):
        self.until.wait()
        return super().run(context)


def test_the_time_limit_holds_outside_the_builder_too(store):
    over = threading.Event()
    settings = RunSettings(store.url, RunOptions(compilation_mode="container", timeout=2))
    with closing(LocalPool(settings)) as pool:
        scheduler = Scheduler(pool, wait=0, most=1, progress=silent)
        hanging = scheduler.add(HangingTask("a", "a", Requirements(None), Estimate(9), None, over))
        other = scheduler.add(WordTask("b", "b", Requirements(None), Estimate(1), None))
        results = [finish(scheduler, hanging), finish(scheduler, other)]
        over.set()
    assert "time limit of 2 s" in results[0].error and isinstance(results[1], Completed)
