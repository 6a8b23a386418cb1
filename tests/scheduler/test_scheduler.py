"""The scheduler's waiting rules, on a simulated pool and clock."""

from types import SimpleNamespace

import pytest

from benchmarks.simulation import TOOLCHAIN, SimulatedPool, made_up_task
from farm.planner.requirements import Node, Requirements
from farm.scheduler.scheduler import Scheduler
from farm.system.cuda import Gpu
from farm.util.progress import silent
from farm.worker.tasks import Completed, Estimate
from farm.worker.worker import Done, Lost

CCS = {"T4": "7.5", "L4": "8.9"}
NODES = {gpu: Node(gpu, gpu, gpus=(Gpu(gpu, cc, "", 0),), toolchains=(TOOLCHAIN,)) for gpu, cc in CCS.items()}
NEEDS = {gpu: Requirements("tensorrt", ccs=(cc,)) for gpu, cc in CCS.items()}


class Scaling(SimulatedPool):
    """An autoscaler supplies what is asked for at once. `lose` ends that many tasks with their actors."""

    lose = 0

    def can_supply(self, requirements):
        return True

    def ask_for(self, wanted):
        self._nodes += [NODES[gpu] for gpu in CCS if NEEDS[gpu] in wanted and NODES[gpu] not in self._nodes]

    def messages(self, timeout):
        if not self._due:
            self.now += 1
            return []
        ((worker, message),) = super().messages(timeout)
        if isinstance(message, Done) and self.lose:
            self.lose -= 1
            return [(worker, Lost("Its actor was lost."))]
        return [(worker, message)]


@pytest.fixture
def pool(monkeypatch):
    pool = Scaling([NODES["L4"]], dict.fromkeys(CCS, 5000))
    for module in ("scheduler", "autoscaling"):
        monkeypatch.setattr(f"farm.scheduler.{module}.time", SimpleNamespace(monotonic=lambda: pool.now))
    return pool


def run(pool, gpus, most=None):
    scheduler = Scheduler(pool, wait=900, most=most, progress=silent)
    promises = [scheduler.add(made_up_task(gpu, NEEDS[gpu], Estimate(1))) for gpu in gpus]
    return [finish(scheduler, promise) for promise in promises]


def finish(scheduler, promise):
    while not promise.done():
        assert scheduler.is_busy
        scheduler.turn()
    return promise.result()


def test_a_build_lost_after_longer_than_the_wait_is_still_tried_again(pool):
    pool.lose = 1
    assert run(pool, ["L4"]) == [Completed(None)]


def test_time_held_back_by_concurrency_does_not_count_against_the_autoscaler(pool):
    assert run(pool, ["L4", "T4"], most=1) == [Completed(None)] * 2


def test_work_starts_on_each_node_as_it_comes_while_another_never_does(pool, monkeypatch):
    monkeypatch.setattr(pool, "nodes", lambda: [NODES["L4"]] if pool.now > 10 else [])
    scheduler = Scheduler(pool, wait=9000, most=None, progress=silent)
    waits = {gpu: scheduler.node_waits.add(needs) for gpu, needs in NEEDS.items()}
    finish(scheduler, waits["L4"])
    assert finish(scheduler, scheduler.add(made_up_task("L4", NEEDS["L4"], Estimate(1)))) == Completed(None)
    assert pool.now // 1000 == 5 and not waits["T4"].done()
    finish(scheduler, waits["T4"])
    assert pool.now // 1000 == 9
