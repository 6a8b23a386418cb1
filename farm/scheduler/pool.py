"""Where workers come from: the interface, and this machine alone with no Ray."""

import os
import queue
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property

from farm.builder.toolchain import Toolchain, find_gpus
from farm.errors import FarmError
from farm.planner.requirements import Node, Requirements
from farm.worker.node_info import probe_machine
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask
from farm.worker.worker import Lost, Message, Worker, drain

# However short --wait is, resources that are free take a while to get.
LEAST_WAIT = 120.0
# How long to wait for messages before looking at the nodes again.
TICK = 0.25


class Pool(ABC):
    """The nodes of a run, and the workers on them.

    Workers have numbers that the caller chooses, and say `Ready` or `Lost` some time after `open`.
    """

    title = "this machine"

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.expected: list[Requirements] = []
        self.needs: set[Requirements] = set()

    def expect(self, needs: Iterable[Requirements]) -> None:
        """Say which work is coming. Nodes get the images for it, and it is worth waking them for."""
        self.expected = list(dict.fromkeys([*self.expected, *needs]))
        self.needs = {requirements for requirements in self.expected if requirements.image}

    @abstractmethod
    def nodes(self) -> list[Node]: ...

    def arriving(self, requirements: Requirements | None = None) -> list[str]:
        """The names of the nodes that have joined but cannot work yet, and may then be fit for this."""
        return []

    def await_probes(self, *, gpus_only: bool = False) -> None:  # noqa: B027
        """Give the nodes that have joined a while to say what they have."""

    def keeper(self, key: str) -> str | None:
        """The node whose outbox has the result of this task, where it matters which."""
        return None

    def workers_on(self, node: Node, with_gpu: bool) -> int:
        return len(node.gpus) if with_gpu else node.cpus

    def can_supply(self, requirements: Requirements) -> bool:
        """Whether an autoscaler could add a node with the hardware for this work."""
        return False

    def ask_for(self, wanted: Mapping[Requirements, int]) -> None:  # noqa: B027
        """Show an autoscaler how many more workers are wanted, in place of what it was shown before."""

    @abstractmethod
    def open(self, worker: int, node: Node, with_gpu: bool) -> None: ...

    @abstractmethod
    def start(self, worker: int, task: AnyTask, toolchain: Toolchain | None, memory: int) -> None: ...

    @abstractmethod
    def messages(self, timeout: float) -> list[tuple[int, Message]]: ...

    @abstractmethod
    def release(self, worker: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class LocalPool(Pool):
    """Workers in this process, with no Ray."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._node: Node | None = None
        self._probed_for = self.needs
        self._workers: dict[int, Worker] = {}
        self._gpu_of: dict[int, int] = {}
        self._messages: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()

    @cached_property
    def has_gpu(self) -> bool:
        """Cheaper than a probe, which also loads every TensorRT."""
        return bool(self._node.gpus if self._node else find_gpus())

    def nodes(self) -> list[Node]:
        if self._node is None or self._probed_for != self.needs:
            self._node, self._probed_for = probe_machine(self.settings, self.needs), self.needs
        return [self._node]

    def open(self, worker: int, node: Node, with_gpu: bool) -> None:
        visible = {}
        if with_gpu:
            index = self._gpu_of[worker] = min(set(range(len(node.gpus))) - set(self._gpu_of.values()))
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            visible["CUDA_VISIBLE_DEVICES"] = listed.split(",")[index] if listed else str(index)
        try:
            self._workers[worker] = Worker(
                self.settings, with_gpu, lambda m: self._messages.put((worker, m)), visible
            )
        except (FarmError, OSError) as error:
            self._messages.put((worker, Lost(str(error))))

    def start(self, worker: int, task: AnyTask, toolchain: Toolchain | None, memory: int) -> None:
        self._workers[worker].start(task, toolchain)

    def messages(self, timeout: float) -> list[tuple[int, Message]]:
        return drain(self._messages, timeout)

    def release(self, worker: int) -> None:
        self._gpu_of.pop(worker, None)
        if worker in self._workers:
            self._workers.pop(worker).close()

    def close(self) -> None:
        for worker in list(self._workers):
            self.release(worker)
