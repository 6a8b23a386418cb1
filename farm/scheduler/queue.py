"""Which waiting task a free worker takes next. Pure, so that a simulation can drive it too."""

import bisect
from collections.abc import Iterator
from itertools import count

from farm.planner.requirements import Node, Requirements
from farm.system.cuda import Gpu
from farm.worker.tasks import AnyTask

# A worker passes over the longest task for one whose graph it has, if that is nearly as long.
_NEARLY = 0.8
_LOOK_AHEAD = 16


class TaskQueue:
    """The tasks that wait. Work that few GPUs can do goes first, and of that the longest."""

    def __init__(self) -> None:
        self._queues: dict[Requirements, list[tuple[float, int, AnyTask]]] = {}
        self._order = count()
        self._reserved: dict[str, int] = {}
        self._graphs: dict[str, set[str]] = {}
        self._fits: dict[tuple[Requirements, str, int, Gpu | None], bool] = {}

    def add(self, task: AnyTask) -> None:
        bisect.insort(
            self._queues.setdefault(task.requirements, []), (task.estimate.seconds, -next(self._order), task)
        )

    def waiting(self) -> dict[Requirements, int]:
        return {requirements: len(queue) for requirements, queue in self._queues.items()}

    def drop(self, requirements: Requirements) -> Iterator[AnyTask]:
        return (task for _, _, task in self._queues.pop(requirements))

    def fits(self, requirements: Requirements, node: Node, gpu: Gpu | None) -> bool:
        # A node gains toolchains when it is asked for further images.
        key = (requirements, node.id, len(node.toolchains), gpu)
        if key not in self._fits:
            self._fits[key] = requirements.takes_gpu(gpu) and requirements.met_by(node)
        return self._fits[key]

    def take(self, node: Node, gpu: Gpu | None, last_graph: str = "") -> AnyTask | None:
        """The next task for a worker, with its memory set aside on the node until `release`."""
        used = self._reserved.get(node.id, 0)
        graphs = self._graphs.setdefault(node.id, set())
        needs = [requirements for requirements in self._queues if self.fits(requirements, node, gpu)]
        for requirements in sorted(needs, key=lambda d: (len(d.ccs), d.gpu is None, -self._queues[d][-1][0])):
            queue = self._queues[requirements]
            # A task larger than the node runs there alone, since the estimate may be too high.
            near = [
                index
                for index in range(len(queue) - 1, max(-1, len(queue) - 1 - _LOOK_AHEAD), -1)
                if not used or used + queue[index][2].estimate.memory <= node.memory
            ]
            if not near:
                continue
            near = [index for index in near if queue[index][0] >= _NEARLY * queue[near[0]][0]]
            ranks = [
                (queue[i][2].estimate.graph == last_graph, queue[i][2].estimate.graph in graphs, i)
                for i in near
            ]
            task = queue.pop(max(ranks)[2])[2]
            if not queue:
                del self._queues[requirements]
            self._reserved[node.id] = used + task.estimate.memory
            graphs.add(task.estimate.graph)
            return task
        return None

    def release(self, node: Node, task: AnyTask) -> None:
        self._reserved[node.id] -= task.estimate.memory
