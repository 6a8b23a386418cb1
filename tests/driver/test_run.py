"""A new kind of task, which needs no TensorRT and no GPU, through the real scheduler, workers and cache."""

import asyncio
from dataclasses import dataclass, replace

import pytest

import farm
from farm.driver.pools import Pools
from farm.driver.run import running
from farm.errors import FarmError
from farm.planner.requirements import Requirements
from farm.records import TaskRecord
from farm.store.signing import Keys, load_keys
from farm.store.task_cache import TaskCache
from farm.util.progress import silent
from farm.worker.options import RunOptions
from farm.worker.settings import RunSettings
from farm.worker.tasks import Estimate, Failed, Task
from tests.support import graphs
from tests.support.jobs import model, statuses, write_jobs


class WordRecord(TaskRecord):
    key: str
    word: str

    def is_named(self, names):
        return names == [self.key]


@dataclass(frozen=True)
class WordTask(Task):
    kind, activity = WordRecord, "build"

    @property
    def place(self):
        return f"words/{self.key}.json"

    def run(self, context):
        if not self.name:
            raise FarmError("It has no word.")
        return WordRecord(key=self.key, word=self.name)


TASK = WordTask("a", "first", Requirements(None), Estimate(), None)


def run(cache, *tasks, keys=None, **options):
    # In this mode a node offers none of its own toolchains.
    settings = RunSettings(cache.store.url, RunOptions(compilation_mode="container"))
    with running(Pools(settings, None, silent, on_device=True), cache.store, keys or Keys(), silent) as run:

        async def result(task):
            return await run.result(task, **options)

        results = run.complete(run.gather(map(result, tasks)))
    return [result if isinstance(result, Failed) else result.record.word for result in results]


def test_a_key_is_run_once_and_keeps_its_first_record(store):
    cache, second = TaskCache(store, Keys()), replace(TASK, name="second")
    assert run(cache, TASK, second) == ["first", "first"]
    assert run(cache, second) == ["first"]
    assert run(cache, second, again=True) == ["second"]
    assert run(cache, replace(TASK, key="b", name="")) == [Failed("It has no word.")]
    assert list(cache.read(WordRecord, ["words/a.json", "words/b.json"])) == ["words/a.json"]


@pytest.mark.parametrize("fault", ["unsigned", "moved", "damaged"])
def test_a_record_that_cannot_be_relied_on_is_as_good_as_none(store, fault):
    keys = load_keys(farm.keygen("key").private_key)
    cache, record = TaskCache(store, keys), WordRecord(key="a", word="planted")
    moved = keys.sign(WordRecord(key="b", word="planted"))
    planted = {"unsigned": record.encode(), "moved": moved.encode(), "damaged": b"{"}
    store.backend.write("words/a.json", planted[fault])
    assert cache.read(WordRecord, ["words/a.json"]) == {}
    assert run(cache, TASK, keys=keys) == ["first"]
    assert cache.read(WordRecord, ["words/a.json"])["words/a.json"].signatures


def test_a_submit_plans_once_for_each_thing_that_it_learns(monkeypatch):
    from farm.planner.plan import plan_builds

    plans = []
    for module in ("resolve", "versions"):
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


def test_a_build_works_where_an_event_loop_is_running_as_in_a_notebook():
    write_jobs({"m": model(graphs.relu("m.onnx"), analyze=False)})

    async def cell():
        return farm.build()

    assert statuses(asyncio.run(cell())) == ["built"]
