"""Opens workers, hands them tasks, and tries again after passing faults."""

import heapq
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from farm.planner.requirements import Node, Requirements
from farm.scheduler.autoscaling import NodeWaits, no_node_for, worth_waiting
from farm.scheduler.loop import Promise
from farm.scheduler.outage import KEPT, StoreWatch
from farm.scheduler.pool import LEAST_WAIT, TICK, Pool
from farm.scheduler.queue import TaskQueue
from farm.system.cuda import Gpu
from farm.util.progress import Event, Progress
from farm.worker.tasks import AnyTask, Failed, R, Result, Task, Unschedulable
from farm.worker.worker import Done, Freed, Lost, Message, Ready, StoreUnreachable, Stuck

ATTEMPTS = 3
_BRIEF_TICK = 0.02
# A worker that takes longer than this to open is probably held by another job: look elsewhere too.
_OPENS_WITHIN = 15.0


@dataclass
class _WorkerState:
    """A worker as the scheduler knows it.

    `working` is the task that has the builder; `tasks` also has those that are uploading.
    """

    node: Node
    with_gpu: bool
    opened: float
    ready: bool = False
    gpu: Gpu | None = None
    working: str | None = None
    tasks: dict[str, AnyTask] = field(default_factory=dict)
    last_graph: str = ""
    stuck: bool = False


@dataclass(frozen=True)
class _OnNode(Requirements):
    """Requirements that only one node meets, since it has kept the task's result."""

    node: str = ""

    def takes_hardware(self, node: Node) -> bool:
        return node.id == self.node and super().takes_hardware(node)


class Scheduler:
    """Runs tasks on a pool, with at most `most` workers. `wait` is for nodes to come."""

    def __init__(self, pool: Pool, wait: float, most: int | None, progress: Progress) -> None:
        self._pool, self._progress = pool, progress
        self._wait, self._most = wait, most
        self._queue = TaskQueue()
        self._added: list[AnyTask] = []
        self._tasks: dict[str, AnyTask] = {}
        self._results: dict[str, Promise[Result[Any]]] = {}
        self._attempts: Counter[str] = Counter()
        self._workers: dict[int, _WorkerState] = {}
        self._numbers = count()
        self.node_waits = NodeWaits(pool, wait, progress)
        self.store = StoreWatch(pool.settings, progress)
        # Faults in a row on each node, why workers there did not open, and since when work has had none.
        self._strikes: Counter[str] = Counter()
        self._broken: dict[tuple[str, bool], list[str]] = {}
        self._starving: dict[Requirements, float] = {}

    def add(self, task: Task[R]) -> Promise[Result[R]]:
        """The task's last result, which one of the next turns gives."""
        self._tasks[task.key], self._results[task.key] = task, Promise()
        self._added.append(task)
        return self._results[task.key]

    @property
    def is_busy(self) -> bool:
        waiting = self._added or self._queue.waiting() or self.node_waits.wanted or self.store.holds_work
        return any(worker.tasks for worker in self._workers.values()) or (
            bool(waiting) and not self.store.is_down
        )

    def turn(self, *, more_to_come: bool = False) -> None:
        """Hand out what can start, and wait a moment for the workers' messages.

        With `more_to_come`, the driver may add a task long before another worker could open.
        """
        nodes, unanswered = self._pool.nodes(), self._unanswered()
        alive, probed_again = {node.id for node in nodes}, self._pool.arriving()
        for number, worker in list(self._workers.items()):
            if worker.node.id not in alive and worker.node.name not in probed_again:
                self._handle(number, Lost("Its node left the cluster."))
        for task in self.store.to_run_elsewhere():
            self._queue.add(self._tasks[task.key])
        if self.store.holds_work:
            self._release_idle(set(), keep=False)
            self._pool.ask_for({})
        else:
            self._hand_out(nodes, more_to_come)
        # Whoever awaits what has just ended goes on first, and may have work for the idle workers.
        if self.is_busy and self._unanswered() == unanswered:
            for number, message in self._pool.messages(_BRIEF_TICK if more_to_come else TICK):
                if number in self._workers:
                    self._handle(number, message)

    def _unanswered(self) -> int:
        return len(self._results) + len(self.node_waits.wanted)

    def _hand_out(self, nodes: list[Node], more_to_come: bool) -> None:
        self.node_waits.update(nodes)
        added, self._added = self._added, []
        for task in added:
            if keeper := self._pool.keeper(task.key):
                task = replace(task, requirements=_OnNode(**vars(task.requirements), node=keeper))
            self._queue.add(task)
        usable = self._usable(nodes)
        self._assign({node.id for node in usable})
        self._give_up(nodes)
        self._release_idle({node.id for node in usable}, keep=more_to_come)
        self._open_workers(usable)

    def _could_take(self, requirements: Requirements, node: Node, with_gpu: bool) -> bool:
        if len(self._broken.get((node.id, with_gpu), ())) >= ATTEMPTS or node.id in self.store.cut_off:
            return False
        return any(self._queue.fits(requirements, node, gpu) for gpu in (node.gpus if with_gpu else [None]))

    def _takers(self, requirements: Requirements, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if self._could_take(requirements, node, bool(requirements.ccs))]

    def _usable(self, nodes: list[Node]) -> list[Node]:
        """A node that keeps failing, as with a full disk, rests while sounder ones can do its work."""

        def needed(node: Node) -> bool:
            sounder = [other for other in nodes if self._strikes[other.id] < self._strikes[node.id]]
            return any(
                self._takers(each, [node]) and not self._takers(each, sounder)
                for each in self._queue.waiting()
            )

        nodes = [node for node in nodes if node.id not in self.store.cut_off]
        return [node for node in nodes if self._strikes[node.id] < ATTEMPTS - 1 or needed(node)]

    def _assign(self, usable: set[str]) -> None:
        for number, worker in self._workers.items():
            # One task may upload while the next builds; more would only fill the disk.
            free = worker.ready and not worker.stuck and worker.working is None and len(worker.tasks) < 2
            free = free and worker.node.id in usable
            if free and (task := self._queue.take(worker.node, worker.gpu, worker.last_graph)):
                self._attempts[task.key] += 1
                worker.working, worker.last_graph = task.key, task.estimate.graph
                worker.tasks[task.key] = task
                toolchain = task.requirements.toolchain_on(worker.node)
                memory = min(task.estimate.memory, worker.node.memory)
                self._pool.start(number, self._tasks[task.key], toolchain, memory)

    def _give_up(self, nodes: list[Node]) -> None:
        now, waiting = time.monotonic(), self._queue.waiting()
        self._starving = {
            requirements: since for requirements, since in self._starving.items() if requirements in waiting
        }
        for requirements in waiting:
            takers = self._takers(requirements, nodes)
            ready = (w for w in self._workers.values() if w.ready and w.node.id not in self.store.cut_off)
            if any(self._queue.fits(requirements, w.node, w.gpu) for w in ready):
                self._starving.pop(requirements, None)
                continue
            coming = worth_waiting(requirements, self._pool, self._wait)
            if (takers or coming) and not self._has_room() and any(w.tasks for w in self._workers.values()):
                self._starving.pop(requirements, None)
                continue
            waited = now - self._starving.setdefault(requirements, now)
            if isinstance(requirements, _OnNode) and (not takers or waited > LEAST_WAIT):
                for task in self._queue.drop(requirements):
                    self._queue.add(self._tasks[task.key])
            elif takers and waited > max(self._wait, LEAST_WAIT):
                cause = (
                    f"Other jobs held every worker with {requirements.describe()}. To wait longer:  --wait"
                )
                self._abandon(requirements, Unschedulable(cause))
            elif not takers and waited >= coming:
                self._abandon(requirements, self._why_not(requirements, nodes))
            elif not takers:
                self.node_waits.tell(requirements)

    def _why_not(self, requirements: Requirements, nodes: list[Node]) -> Failed | Unschedulable:
        for node in filter(requirements.met_by, nodes):
            if cause := self.store.cut_off.get(node.id):
                return Failed(f"{node.name} cannot use the store: {cause}")
            if causes := self._broken.get((node.id, bool(requirements.ccs))):
                return Failed(f"No worker could be opened on {node.name}: {causes[-1]}")
        return no_node_for(requirements, self._pool)

    def _abandon(self, requirements: Requirements, result: Failed | Unschedulable) -> None:
        self._starving.pop(requirements, None)
        for task in self._queue.drop(requirements):
            kept = task.key in self.store.kept
            self._finish(task.key, replace(result, error=f"{result.error}\n{KEPT}") if kept else result)

    def _finish(self, key: str, result: Result[Any]) -> None:
        del self._tasks[key]
        self._results.pop(key).set_result(result)

    def _release_idle(self, usable: set[str], *, keep: bool) -> None:
        """On a host with mixed GPUs a worker on the wrong one is kept, so that the next gets another."""
        waiting = self._queue.waiting()
        for number, worker in list(self._workers.items()):
            if worker.tasks or (keep and not worker.stuck):
                continue
            wanted = (
                self._could_take(requirements, worker.node, worker.with_gpu) for requirements in waiting
            )
            if worker.stuck or worker.node.id not in usable or not any(wanted):
                self._pool.release(number)
                del self._workers[number]

    def _open_workers(self, nodes: Sequence[Node]) -> None:
        unmet, now = Counter(self._queue.waiting()), time.monotonic()
        taken = Counter((worker.node.id, worker.with_gpu) for worker in self._workers.values())

        def claim(node: Node, with_gpu: bool) -> bool:
            requirements = next((each for each in +unmet if self._could_take(each, node, with_gpu)), None)
            unmet.subtract([requirements] if requirements else [])
            return requirements is not None

        for worker in self._workers.values():
            if not worker.ready and now - worker.opened < _OPENS_WITHIN:
                claim(worker.node, worker.with_gpu)
            elif worker.ready and not worker.stuck and worker.working is None:
                unmet.subtract(
                    [each for each in +unmet if self._queue.fits(each, worker.node, worker.gpu)][:1]
                )
        # The node with the fewest workers gets the next.
        kinds = {bool(requirements.ccs) for requirements in +unmet}
        places = sorted((taken[n.id, g], index, g) for g in kinds for index, n in enumerate(nodes))
        while places and self._has_room():
            workers, index, with_gpu = heapq.heappop(places)
            node = nodes[index]
            if workers < self._pool.workers_on(node, with_gpu) and claim(node, with_gpu):
                number = next(self._numbers)
                self._workers[number] = _WorkerState(node, with_gpu, now)
                self._pool.open(number, node, with_gpu)
                heapq.heappush(places, (workers + 1, index, with_gpu))
        wanted = {
            each: n for each, n in (+unmet).items() if self._has_room() and not isinstance(each, _OnNode)
        }
        self._pool.ask_for(dict.fromkeys(self.node_waits.wanted, 1) | wanted)

    def _has_room(self) -> bool:
        """`most` counts workers that work or may; one that sits on the wrong GPU does not count."""
        waiting = self._queue.waiting()
        return self._most is None or self._most > sum(
            bool(worker.tasks)
            or not worker.ready
            or any(self._queue.fits(each, worker.node, worker.gpu) for each in waiting)
            for worker in self._workers.values()
        )

    def _handle(self, number: int, message: Message) -> None:
        worker = self._workers[number]
        if isinstance(message, Event):
            self._progress(message)
        elif isinstance(message, Ready):
            worker.ready, worker.gpu = True, message.gpu
            self._broken.pop((worker.node.id, worker.with_gpu), None)
        elif isinstance(message, Freed):
            self._free(worker, message.task)
        elif isinstance(message, Done):
            self._end(worker, message.task, message.result)
        elif isinstance(message, StoreUnreachable):
            self._free(worker, message.task)
            self._attempts[message.task] -= 1
            self.store.unreachable_from(worker.node, worker.tasks.pop(message.task), message)
        elif isinstance(message, Stuck):
            worker.stuck = True
        else:
            if not worker.ready:
                self._broken.setdefault((worker.node.id, worker.with_gpu), []).append(message.cause)
            self._pool.release(number)
            del self._workers[number]
            for task in list(worker.tasks):
                self._end(worker, task, Failed(message.cause, retry=True))

    def _free(self, worker: _WorkerState, key: str) -> None:
        if worker.working == key:
            worker.working = None
            self._queue.release(worker.node, worker.tasks[key])

    def _end(self, worker: _WorkerState, key: str, result: Result[Any]) -> None:
        self._free(worker, key)
        task = worker.tasks.pop(key)
        if isinstance(result, Failed) and result.retry:
            self._strikes[worker.node.id] += 1
            if self._attempts[key] < ATTEMPTS:
                self._progress(Event("warning", f"{task.name}: {result.error} Trying again."))
                self._queue.add(self._tasks[key])
                return
            result = replace(result, error=f"{result.error} (tried {ATTEMPTS} times)")
        else:
            self._strikes[worker.node.id] = 0
        self._finish(key, result)
