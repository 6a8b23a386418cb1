"""Workers as Ray actors, on a running cluster or on a Ray of our own."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from farm.builder.toolchain import Toolchain
from farm.cluster import labels
from farm.cluster.actors import WorkerActor
from farm.cluster.connection import connected, on_loopback
from farm.cluster.local_head import LocalHead
from farm.cluster.nodes import NODE_ID, NodeRegistry
from farm.planner.requirements import Node, Requirements
from farm.scheduler.pool import LEAST_WAIT, LocalPool, Pool
from farm.util.progress import Event, Progress
from farm.util.text import format_size
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask, Unschedulable
from farm.worker.worker import Done, Freed, Lost, Message

# Smaller builds are not worth a placement group; the queue still counts their memory.
_RESERVE_FROM = 2 << 30
_MOST_ASKED = 64
_CLOSE_SECONDS = 10


@dataclass
class _Actor:
    """`held` is a task that waits for its `reservation` of memory."""

    handle: Any
    place: dict[str, str]
    poll: Any
    ready: bool = False
    reservation: tuple[str, Any] | None = None
    held: tuple[AnyTask, Toolchain | None] | None = None
    held_since: float = 0


class RayPool(Pool):
    """Workers as actors on a running Ray cluster."""

    title = "the cluster"
    _home: str | None = None

    def __init__(self, settings: RunSettings, address: str, progress: Progress) -> None:
        super().__init__(settings)
        self._address, self._progress = address, progress
        self._stack = ExitStack()
        self._actors: dict[int, _Actor] = {}
        self._closing: dict[Any, Any] = {}
        self._asked: dict[Requirements, list[Any]] = {}
        self._granted = 0.0

    @cached_property
    def _ray(self) -> Any:
        return self._stack.enter_context(connected(self._address))

    @cached_property
    def _registry(self) -> NodeRegistry:
        return NodeRegistry(self._ray, self.settings, self.needs, self._progress)

    @cached_property
    def _worker_class(self) -> Any:
        return self._ray.remote(max_concurrency=3)(WorkerActor)

    def nodes(self) -> list[Node]:
        return self._registry.nodes()

    def workers_on(self, node: Node, with_gpu: bool) -> int:
        return min(len(node.gpus), self._registry.gpus_of(node)) if with_gpu else node.cpus

    def _place(self, node: Node) -> dict[str, str]:
        return {NODE_ID: node.id}

    def can_supply(self, requirements: Requirements) -> bool:
        return any(labels.satisfies(kind, requirements) for kind in self._registry.scalable)

    def ask_for(self, wanted: Mapping[Requirements, int]) -> None:
        """The autoscaler sees pending placement groups, which end with this driver however it ends.

        One that gets its place has done its work, and makes way for a real worker.
        """
        for requirements in self._asked.keys() | set(filter(self.can_supply, wanted)):
            groups, number = (
                self._asked.setdefault(requirements, []),
                min(wanted.get(requirements, 0), _MOST_ASKED),
            )
            for group in list(groups):
                if (granted := self._is_granted(group)) or len(groups) > number:
                    self._granted = time.monotonic() if granted else self._granted
                    groups.remove(group)
                    self._ray.util.remove_placement_group(group)
            while (
                len(groups) < number and time.monotonic() - self._granted > 5 and not self._registry.probing
            ):
                groups.append(
                    self._group({"GPU" if requirements.ccs else "CPU": 1}, labels.selector(requirements))
                )

    def _group(self, bundle: dict[str, int], selector: dict[str, str]) -> Any:
        return self._ray.util.placement_group(
            [bundle], bundle_label_selector=[selector] if selector else None
        )

    def _is_granted(self, group: Any) -> bool:
        return bool(self._ray.util.placement_group_table(group)["state"] == "CREATED")

    def open(self, worker: int, node: Node, with_gpu: bool) -> None:
        place = self._place(node)
        options = self._worker_class.options(
            num_cpus=int(not with_gpu), num_gpus=int(with_gpu), label_selector=place
        )
        handle = options.remote(self.settings, with_gpu, self._home)
        self._actors[worker] = _Actor(handle, place, handle.poll.remote())

    def start(self, worker: int, task: AnyTask, toolchain: Toolchain | None, memory: int) -> None:
        actor = self._actors[worker]
        if memory < _RESERVE_FROM:
            actor.handle.start.remote(task, toolchain)
        else:
            actor.reservation = task.key, self._group({"memory": self._reservable(memory)}, actor.place)
            actor.held, actor.held_since = (task, toolchain), time.monotonic()
            self._progress(Event("note", f"{task.name}: reserving {format_size(memory)} of memory."))

    def _reservable(self, memory: int) -> int:
        return memory

    def _unreserve(self, actor: _Actor) -> None:
        if actor.reservation:
            self._ray.util.remove_placement_group(actor.reservation[1])
            actor.reservation = None

    def _start_held(self) -> Iterator[tuple[int, Message]]:
        """Start the tasks that have got their memory, and give up on those that have waited too long."""
        for worker, actor in self._actors.items():
            if not (actor.held and actor.reservation):
                continue
            task, group = actor.reservation
            if self._is_granted(group):
                actor.handle.start.remote(*actor.held)
                actor.held = None
            elif time.monotonic() - actor.held_since > max(self.settings.options.wait_seconds, LEAST_WAIT):
                self._unreserve(actor)
                actor.held = None
                cause = "Other jobs held the memory that it needs. To wait longer:  --wait"
                yield worker, Done(task, Unschedulable(cause))

    def messages(self, timeout: float) -> list[tuple[int, Message]]:
        self._reap(0)
        if late := list(self._start_held()):
            return late
        polls = {actor.poll: worker for worker, actor in self._actors.items()}
        if not polls:
            time.sleep(timeout)
            return []
        self._ray.wait(list(polls), timeout=timeout)
        answered = self._ray.wait(list(polls), num_returns=len(polls), timeout=0)[0]
        return [
            (polls[poll], message) for poll in answered for message in self._read(self._actors[polls[poll]])
        ]

    def _read(self, actor: _Actor) -> list[Message]:
        try:
            messages: list[Message] = self._ray.get(actor.poll)
        except self._ray.exceptions.RayError as error:
            detail = "" if actor.ready else f" {str(error).strip().splitlines()[-1]}"
            return [Lost(f"Its actor or its node was lost.{detail}")]
        actor.ready, actor.poll = True, actor.handle.poll.remote()
        for message in messages:
            if (
                isinstance(message, Freed | Done)
                and actor.reservation
                and actor.reservation[0] == message.task
            ):
                self._unreserve(actor)
        return messages

    def release(self, worker: int) -> None:
        actor = self._actors.pop(worker)
        self._unreserve(actor)
        if actor.ready:
            self._closing[actor.handle.close.remote()] = actor.handle
        else:
            self._ray.kill(actor.handle)

    def _reap(self, timeout: float) -> None:
        """End the actors that have tidied up; after a real wait, the others too."""
        if self._closing:
            closed = self._ray.wait(list(self._closing), num_returns=len(self._closing), timeout=timeout)[0]
            for answer in list(self._closing) if timeout else closed:
                self._ray.kill(self._closing.pop(answer))

    def close(self) -> None:
        # The cluster may be gone, and whatever ended the run is the error to show.
        with self._stack, suppress(Exception):
            for worker in list(self._actors):
                self.release(worker)
            self._reap(_CLOSE_SECONDS)
            self.ask_for({})


class LocalRay(RayPool):
    """This machine, with each worker in an actor. Ray starts only when a worker is first needed."""

    title = LocalPool.title

    def __init__(self, machine: LocalPool, progress: Progress) -> None:
        super().__init__(machine.settings, "", progress)
        self._machine, self._home = machine, os.path.expanduser("~")

    @cached_property
    def _head(self) -> LocalHead:
        head = LocalHead()
        self._stack.callback(head.stop)
        return head

    def warm_up(self) -> None:
        """Start Ray in the background, for a run that is sure to need it."""
        _ = self._head

    @cached_property
    def _ray(self) -> Any:
        head = self._head
        self._stack.enter_context(on_loopback())
        return self._stack.enter_context(connected(head.address()))

    def nodes(self) -> list[Node]:
        return self._machine.nodes()

    def workers_on(self, node: Node, with_gpu: bool) -> int:
        return self._machine.workers_on(node, with_gpu)

    def _place(self, node: Node) -> dict[str, str]:
        return {}

    def can_supply(self, requirements: Requirements) -> bool:
        return False

    def _reservable(self, memory: int) -> int:
        return min(memory, int(self._ray.cluster_resources()["memory"]))
