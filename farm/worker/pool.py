"""Where seats come from: the interface, and this machine alone with no Ray."""

import os
import queue
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property

from farm.builder.toolchain import Toolchain, find_gpus
from farm.errors import FarmError
from farm.planner.demand import Demand, Node
from farm.worker.seat import Lost, Message, Seat, drain
from farm.worker.survey import survey_machine
from farm.worker.tasks import Context, Task

# However short --wait is, resources that are free take a while to get.
LEAST_WAIT = 120.0
# How long to wait for messages before looking at the nodes again.
TICK = 0.25


class Pool(ABC):
    """Seats have numbers that the caller chooses, and say `Ready` or `Lost` some time after `open`."""

    title = "this machine"

    def __init__(self, context: Context) -> None:
        self.context = context
        self.demands: set[Demand] = set()

    def expect(self, demands: Iterable[Demand]) -> None:
        """Say, before the first survey, which work is coming, so that nodes get the images for it."""
        self.demands.update(demand for demand in demands if demand.image)

    @abstractmethod
    def nodes(self) -> list[Node]: ...

    def seats_on(self, node: Node, with_gpu: bool) -> int:
        return len(node.gpus) if with_gpu else node.cpus

    def can_supply(self, demand: Demand) -> bool:
        """Whether an autoscaler could add a node with the hardware for this work."""
        return False

    def ask_for(self, wanted: Mapping[Demand, int]) -> None:  # noqa: B027
        """Show an autoscaler how many more seats are wanted, in place of what it was shown before."""

    @abstractmethod
    def open(self, seat: int, node: Node, with_gpu: bool) -> None: ...

    @abstractmethod
    def start(self, seat: int, task: Task, toolchain: Toolchain, memory: int) -> None: ...

    @abstractmethod
    def messages(self, timeout: float) -> list[tuple[int, Message]]: ...

    @abstractmethod
    def release(self, seat: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class ThisMachine(Pool):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._node: Node | None = None
        self._seats: dict[int, Seat] = {}
        self._gpu_of: dict[int, int] = {}
        self._messages: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()

    @cached_property
    def has_gpu(self) -> bool:
        """Cheaper than a survey, which also loads every TensorRT."""
        return bool(self._node.gpus if self._node else find_gpus())

    def nodes(self) -> list[Node]:
        self._node = self._node or survey_machine(self.context, self.demands)
        return [self._node]

    def open(self, seat: int, node: Node, with_gpu: bool) -> None:
        visible = {}
        if with_gpu:
            index = self._gpu_of[seat] = min(set(range(len(node.gpus))) - set(self._gpu_of.values()))
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            visible["CUDA_VISIBLE_DEVICES"] = listed.split(",")[index] if listed else str(index)
        try:
            self._seats[seat] = Seat(self.context, with_gpu, lambda m: self._messages.put((seat, m)), visible)
        except (FarmError, OSError) as error:
            self._messages.put((seat, Lost(str(error))))

    def start(self, seat: int, task: Task, toolchain: Toolchain, memory: int) -> None:
        self._seats[seat].start(task, toolchain)

    def messages(self, timeout: float) -> list[tuple[int, Message]]:
        return drain(self._messages, timeout)

    def release(self, seat: int) -> None:
        self._gpu_of.pop(seat, None)
        if seat in self._seats:
            self._seats.pop(seat).close()

    def close(self) -> None:
        for seat in list(self._seats):
            self.release(seat)
