"""A new kind of task, which needs no TensorRT and no GPU, through the real scheduler, workers and cache."""

from contextlib import closing
from dataclasses import dataclass, replace

import pytest

import farm
from farm.driver.runner import TaskRunner
from farm.errors import FarmError
from farm.planner.requirements import Requirements
from farm.records import TaskRecord
from farm.scheduler.pool import LocalPool
from farm.scheduler.scheduler import Scheduler
from farm.store.signing import Keys, load_keys
from farm.store.task_cache import TaskCache
from farm.util.progress import silent
from farm.worker.options import RunOptions
from farm.worker.settings import RunSettings
from farm.worker.tasks import Estimate, Failed, Task
from tests.support import graphs
from tests.support.jobs import model, write_jobs


class WordRecord(TaskRecord):
    key: str
    word: str

    def is_named(self, names):
        return names == [self.key]


@dataclass(frozen=True)
class WordTask(Task):
    def place(self, record):
        return f"words/{self.key}.json"

    def run(self, context):
        if not self.name:
            raise FarmError("It has no word.")
        return WordRecord(key=self.key, word=self.name)


TASK = WordTask("a", "first", Requirements(None), Estimate())


def run(cache, *tasks, **options):
    # In this mode a node offers none of its own toolchains.
    settings, results = RunSettings(cache.store.url, RunOptions(compilation_mode="container")), []
    with closing(LocalPool(settings)) as pool:
        runner = TaskRunner(lambda: Scheduler(pool, wait=0, most=1, progress=silent), cache)
        for task in tasks:
            runner.add(task, results.append, **options)
        runner.run()
    return [result if isinstance(result, Failed) else result.record.word for result in results]


def test_a_key_is_run_once_and_keeps_its_first_record(store):
    cache, second = TaskCache(store, Keys()), replace(TASK, name="second")
    assert run(cache, TASK, second) == ["first", "first"]
    assert run(cache, second) == ["first"]
    assert run(cache, second, again=True) == ["second"]
    assert run(cache, replace(TASK, key="b", name="")) == [Failed("It has no word.")]
    assert list(cache.find(WordRecord, ["words/a.json", "words/b.json"])) == ["words/a.json"]


@pytest.mark.parametrize("fault", ["unsigned", "moved", "damaged"])
def test_a_record_that_cannot_be_relied_on_is_as_good_as_none(store, fault):
    keys = load_keys(farm.keygen("key").private_key)
    cache, record = TaskCache(store, keys), WordRecord(key="a", word="planted")
    moved = keys.sign(WordRecord(key="b", word="planted"))
    planted = {"unsigned": record.encode(), "moved": moved.encode(), "damaged": b"{"}
    store.backend.write("words/a.json", planted[fault])
    assert cache.find(WordRecord, ["words/a.json"]) == {}
    assert run(cache, TASK) == ["first"]
    assert cache.find(WordRecord, ["words/a.json"])["words/a.json"].signatures


def test_a_submit_plans_once_for_each_thing_that_it_learns(monkeypatch):
    from farm.planner.plan import plan_builds

    plans = []
    for module in ("resolve", "stages.plan"):
        monkeypatch.setattr(
            f"farm.driver.{module}.plan_builds", lambda *a: plans.append(a) or plan_builds(*a)
        )
    graph = graphs.relu("m.onnx")
    # The job file alone; then the job file and this machine's TensorRT.
    for version, count in (("1.7.1.116", 1), ("1", 2)):
        write_jobs({"m": model(graph)}, {"t": {"runtime": "rtx", "cc": 8.9, "version": version}})
        plans.clear()
        farm.plan()
        assert len(plans) == count
