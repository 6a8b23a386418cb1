"""The loop that opens workers, hands them tasks, and tries again after passing faults."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from farm.planner.requirements import Node, Requirements
from farm.scheduler.autoscaling import may_come, no_node_for
from farm.scheduler.background import BackgroundWrites
from farm.scheduler.pool import LEAST_WAIT, TICK, Pool
from farm.scheduler.queue import TaskQueue
from farm.system.cuda import Gpu
from farm.util.progress import Event, Progress
from farm.worker.tasks import AnyTask, Failed, Result, Unschedulable
from farm.worker.worker import Done, Freed, Lost, Message, Ready

ATTEMPTS = 3
# How long an interrupted run waits for the records of its finished builds.
_LAST_WRITES = 15.0
# A worker that takes longer than this to open is probably held by another job: look elsewhere too.
_OPENS_WITHIN = 15.0


@dataclass
class _WorkerState:
    """`working` is the task that has the builder; `tasks` also has those that are uploading."""

    node: Node
    with_gpu: bool
    opened: float
    ready: bool = False
    gpu: Gpu | None = None
    working: str | None = None
    tasks: dict[str, AnyTask] = field(default_factory=dict)
    last_graph: str = ""


class Scheduler:
    """The loop that runs tasks on a pool, with at most `most` workers. `wait` is for nodes to come."""

    def __init__(
        self,
        pool: Pool,
        *,
        wait: float,
        most: int | None,
        progress: Progress,
    ) -> None:
        self._pool, self._progress = pool, progress
        self._wait, self._most = wait, most
        self._queue = TaskQueue()
        self._listeners: dict[str, Callable[[Result[Any]], None]] = {}
        self._attempts: Counter[str] = Counter()
        self._workers: dict[int, _WorkerState] = {}
        self._numbers = count()
        self.background = BackgroundWrites()
        # Faults in a row on each node, why workers there did not open, and since when work has had none.
        self._strikes: Counter[str] = Counter()
        self._broken: dict[tuple[str, bool], list[str]] = {}
        self._starving: dict[Requirements, float] = {}

    def add(self, task: AnyTask, then: Callable[[Result[Any]], None]) -> None:
        """`then` hears the task's last result. It may add tasks, at once or after `background` writes."""
        self._listeners[task.key] = then
        self._queue.add(task)

    def run(self) -> None:
        try:
            self._loop()
        finally:
            self.background.finish(_LAST_WRITES)

    def _loop(self) -> None:
        while self._is_busy() or self.background.pending:
            nodes = self._pool.nodes()
            alive = {node.id for node in nodes}
            for number in [number for number, worker in self._workers.items() if worker.node.id not in alive]:
                self._hear(number, Lost("Its node left the cluster."))
            usable = self._usable(nodes)
            self._assign({node.id for node in usable})
            self._give_up(nodes)
            self._release_idle({node.id for node in usable})
            self._open_workers(usable)
            for number, message in self._pool.messages(TICK) if self._is_busy() else ():
                if number in self._workers:
                    self._hear(number, message)
            self.background.collect(0 if self._is_busy() else TICK)

    def _is_busy(self) -> bool:
        return bool(self._queue.waiting()) or any(worker.tasks for worker in self._workers.values())

    def _could_take(self, requirements: Requirements, node: Node, with_gpu: bool) -> bool:
        if len(self._broken.get((node.id, with_gpu), ())) >= ATTEMPTS:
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

        return [node for node in nodes if self._strikes[node.id] < ATTEMPTS - 1 or needed(node)]

    def _assign(self, usable: set[str]) -> None:
        for number, worker in self._workers.items():
            # One task may upload while the next builds; more would only fill the disk.
            free = (
                worker.ready and worker.working is None and len(worker.tasks) < 2 and worker.node.id in usable
            )
            if free and (task := self._queue.take(worker.node, worker.gpu, worker.last_graph)):
                self._attempts[task.key] += 1
                worker.working, worker.last_graph = task.key, task.estimate.graph
                worker.tasks[task.key] = task
                toolchain = task.requirements.toolchain_on(worker.node)
                self._pool.start(number, task, toolchain, min(task.estimate.memory, worker.node.memory))

    def _give_up(self, nodes: list[Node]) -> None:
        now, waiting = time.monotonic(), self._queue.waiting()
        self._starving = {
            requirements: since for requirements, since in self._starving.items() if requirements in waiting
        }
        for requirements in waiting:
            if any(w.ready and self._queue.fits(requirements, w.node, w.gpu) for w in self._workers.values()):
                self._starving.pop(requirements, None)
                continue
            takers, coming = self._takers(requirements, nodes), may_come(requirements, self._pool)
            if (takers or coming) and not self._has_room() and any(w.tasks for w in self._workers.values()):
                self._starving.pop(requirements, None)
                continue
            if coming and requirements not in self._starving:
                self._progress(Event("note", f"Waiting for the autoscaler: {requirements.describe()}."))
            waited = now - self._starving.setdefault(requirements, now)
            if takers and waited > max(self._wait, LEAST_WAIT):
                cause = (
                    f"Other jobs held every worker with {requirements.describe()}. To wait longer:  --wait"
                )
                self._abandon(requirements, Unschedulable(cause))
            elif not takers and not (coming and waited < self._wait):
                self._abandon(requirements, self._why_not(requirements, nodes))

    def _why_not(self, requirements: Requirements, nodes: list[Node]) -> Failed | Unschedulable:
        for node in filter(requirements.met_by, nodes):
            if causes := self._broken.get((node.id, bool(requirements.ccs))):
                return Failed(f"No worker could be opened on {node.name}: {causes[-1]}")
        return no_node_for(requirements, self._pool)

    def _abandon(self, requirements: Requirements, result: Result[Any]) -> None:
        self._starving.pop(requirements, None)
        for task in self._queue.drop(requirements):
            self._listeners.pop(task.key)(result)

    def _release_idle(self, usable: set[str]) -> None:
        """On a host with mixed GPUs a worker on the wrong one is kept, so that the next gets another."""
        waiting = self._queue.waiting()
        for number, worker in list(self._workers.items()):
            # A pending write may bring a check, and is over long before another worker could open.
            if worker.tasks or (worker.with_gpu and self.background.pending):
                continue
            wanted = (
                self._could_take(requirements, worker.node, worker.with_gpu) for requirements in waiting
            )
            if worker.node.id not in usable or not any(wanted):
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
            elif worker.ready and worker.working is None:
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
        self._pool.ask_for(+unmet if self._has_room() else {})

    def _has_room(self) -> bool:
        """`most` counts workers that work or may; one that sits on the wrong GPU does not count."""
        waiting = self._queue.waiting()
        return self._most is None or self._most > sum(
            bool(worker.tasks)
            or not worker.ready
            or any(self._queue.fits(each, worker.node, worker.gpu) for each in waiting)
            for worker in self._workers.values()
        )

    def _hear(self, number: int, message: Message) -> None:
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
                self._queue.add(task)
                return
            result = replace(result, error=f"{result.error} (tried {ATTEMPTS} times)")
        else:
            self._strikes[worker.node.id] = 0
        self._listeners.pop(key)(result)
