"""Which waiting task a free worker takes."""

from benchmarks.simulation import made_up_task, simulate
from farm.builder.toolchain import Toolchain
from farm.planner.requirements import Node, Requirements
from farm.scheduler.queue import TaskQueue
from farm.worker.tasks import Estimate

CPU = Requirements("tensorrt-rtx")
NODE = Node("a", "a", cpus=4, memory=10, toolchains=(Toolchain("tensorrt-rtx", "1.7.1.116"),))


def test_the_longest_starts_first_unless_one_as_long_has_its_graph_at_hand():
    queue = TaskQueue()
    for name, seconds, graph in [("short", 1, "a"), ("long", 100, "b"), ("nearly", 90, "a")]:
        queue.add(made_up_task(name, CPU, Estimate(seconds, graph=graph)))
    assert [queue.take(NODE, None, "a").key for _ in range(3)] == ["nearly", "long", "short"]


def test_large_builds_queue_for_memory_and_a_huge_one_runs_alone():
    queue = TaskQueue()
    for name, memory in [("huge", 50), ("large", 7), ("other", 6), ("small", 3)]:
        queue.add(made_up_task(name, CPU, Estimate(10**memory, memory)))
    huge = queue.take(NODE, None)
    assert (huge.key, queue.take(NODE, None)) == ("huge", None)
    queue.release(NODE, huge)
    assert [queue.take(NODE, None).key for _ in range(2)] == ["large", "small"]
    assert queue.take(NODE, None) is None


def test_a_simulated_fleet_ends_near_the_lower_bound():
    """In simulated time, so the machine's speed plays no part."""
    ended, bound = simulate(gpus=24, builds=400)
    assert bound <= ended <= 1.1 * bound
