"""The scheduler's waiting rules, on a simulated pool and clock."""

import threading
import time
from functools import partial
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
    results = []
    scheduler = Scheduler(pool, wait=900, most=most, progress=silent)
    for gpu in gpus:
        scheduler.add(made_up_task(gpu, NEEDS[gpu], Estimate(1)), results.append)
    scheduler.run()
    return results


def test_a_build_lost_after_longer_than_the_wait_is_still_tried_again(pool):
    pool.lose = 1
    assert run(pool, ["L4"]) == [Completed(None)]


def test_time_held_back_by_concurrency_does_not_count_against_the_autoscaler(pool):
    assert run(pool, ["L4", "T4"], most=1) == [Completed(None)] * 2


def test_work_starts_on_each_node_as_it_comes_while_another_never_does(pool, monkeypatch):
    monkeypatch.setattr(pool, "nodes", lambda: [NODES["L4"]] if pool.now > 10 else [])
    scheduler, heard = Scheduler(pool, wait=9000, most=None, progress=silent), []

    def ended(needs):
        heard.append((needs, pool.now // 1000))
        if NEEDS["L4"] in needs:
            scheduler.add(made_up_task("L4", NEEDS["L4"], Estimate(1)), heard.append)

    scheduler.node_waits.add(NEEDS.values(), ended)
    scheduler.run()
    assert heard == [({NEEDS["L4"]}, 0), Completed(None), ({NEEDS["T4"]}, 9)]


def test_workers_get_their_next_task_while_a_result_is_being_written(pool):
    all_built, heard, written = threading.Event(), [], []

    def finished(key, result):
        heard.append(key)
        if len(heard) == 3:
            all_built.set()
        scheduler.background.add(lambda: (key, all_built.wait(60)), written.append)

    pool._seconds.update(a=1, b=1, c=1)
    scheduler = Scheduler(pool, wait=0, most=1, progress=silent)
    for name in "abc":
        scheduler.add(made_up_task(name, NEEDS["L4"], Estimate(1)), partial(finished, name))
    scheduler.run()
    assert written == [("a", True), ("b", True), ("c", True)]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_run_that_is_ended_still_makes_the_writes_that_wait(pool, error):
    scheduler, written = Scheduler(pool, wait=0, most=None, progress=silent), []

    def fail():
        raise error

    scheduler.background.add(fail, None)
    for number in range(3):
        scheduler.background.add(lambda number=number: time.sleep(0.05) or written.append(number), None)
    with pytest.raises(error):
        scheduler.run()
    assert written == [0, 1, 2]
