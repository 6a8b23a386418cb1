"""A run's workers as Ray actors, seen from the gateway."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from farm.builder.toolchain import Toolchain
from farm.cluster.actors import WorkerActor
from farm.cluster.autoscaler import is_granted, placement_group
from farm.cluster.nodes import NODE_ID
from farm.scheduler.pool import LEAST_WAIT
from farm.util.progress import Event
from farm.util.text import format_size
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask, Unschedulable
from farm.worker.worker import Done, Freed, Lost, Message, StoreUnreachable

# Smaller builds are not worth a placement group; the queue still counts their memory.
_RESERVE_FROM = 2 << 30
_CLOSE_SECONDS = 10
# An actor answers every few seconds. One that is silent this long past a task's time limit is frozen.
_FROZEN_AFTER = 30.0


@dataclass
class _Actor:
    """One actor and its open call. `held` is a task that waits for its `reservation` of memory."""

    handle: Any
    settings: RunSettings
    place: dict[str, str]
    poll: Any = None
    polled: float = 0
    ready: bool = False
    reservation: tuple[str, Any] | None = None
    held: tuple[AnyTask, Toolchain | None] | None = None
    held_since: float = 0


class ActorSet:
    """The actors of one run, by the numbers that its scheduler gave them. `wake` is called when one speaks.

    `home` is set for a local Ray.
    """

    def __init__(self, ray: Any, home: str | None, wake: Callable[[], None]) -> None:
        self._ray, self._home, self._wake = ray, home, wake
        self._class = ray.remote(max_concurrency=3)(WorkerActor)
        self._actors: dict[int, _Actor] = {}
        self._closing: dict[Any, tuple[Any, float]] = {}
        self._notes: list[tuple[int, Message]] = []

    def open(self, worker: int, settings: RunSettings, node: str | None, cpus: int, gpus: int) -> None:
        place = {NODE_ID: node} if node else {}
        options = self._class.options(num_cpus=cpus, num_gpus=gpus, label_selector=place)
        self._actors[worker] = _Actor(options.remote(settings, bool(gpus), self._home), settings, place)
        self._poll(self._actors[worker])

    def _poll(self, actor: _Actor) -> None:
        actor.poll, actor.polled = actor.handle.poll.remote().future(), time.monotonic()
        actor.poll.add_done_callback(lambda _: self._wake())

    def start(self, worker: int, task: AnyTask, toolchain: Toolchain | None, memory: int) -> None:
        actor = self._actors[worker]
        if memory < _RESERVE_FROM:
            actor.handle.start.remote(task, toolchain)
            return
        most = int(self._ray.cluster_resources()["memory"]) if self._home else memory
        actor.reservation = task.key, placement_group(self._ray, {"memory": min(memory, most)}, actor.place)
        actor.held, actor.held_since = (task, toolchain), time.monotonic()
        self._notes.append(
            (worker, Event("note", f"{task.name}: reserving {format_size(memory)} of memory."))
        )

    def _unreserve(self, actor: _Actor) -> None:
        if actor.reservation:
            self._ray.util.remove_placement_group(actor.reservation[1])
        actor.reservation = actor.held = None

    def messages(self) -> list[tuple[int, Message]]:
        self._reap(0)
        found, self._notes = self._notes, []
        for worker, actor in self._actors.items():
            found += [(worker, message) for message in (*self._start_held(actor), *self._read(actor))]
        return found

    def _start_held(self, actor: _Actor) -> Iterator[Message]:
        """Start a task that has got its memory, or give up on one that has waited too long."""
        if not (actor.held and actor.reservation):
            return
        key, group = actor.reservation
        if is_granted(self._ray, group):
            actor.handle.start.remote(*actor.held)
            actor.held = None
        elif time.monotonic() - actor.held_since > max(actor.settings.options.wait_seconds, LEAST_WAIT):
            self._unreserve(actor)
            yield Done(
                key, Unschedulable("Other jobs held the memory that it needs. To wait longer:  --wait")
            )

    def _read(self, actor: _Actor) -> list[Message]:
        if actor.poll is None:
            return []
        if not actor.poll.done():
            limit = actor.settings.options.timeout_seconds + _FROZEN_AFTER
            frozen = actor.ready and time.monotonic() - actor.polled > limit
            return self._lose(actor, "Its actor stopped answering.") if frozen else []
        try:
            messages: list[Message] = actor.poll.result()
        except self._ray.exceptions.RayError as error:
            detail = "" if actor.ready else f" {str(error).strip().splitlines()[-1]}"
            return self._lose(actor, f"Its actor or its node was lost.{detail}")
        actor.ready = True
        self._poll(actor)
        ended = {message.task for message in messages if isinstance(message, Freed | Done | StoreUnreachable)}
        if actor.reservation and actor.reservation[0] in ended:
            self._unreserve(actor)
        return messages

    def _lose(self, actor: _Actor, cause: str) -> list[Message]:
        actor.poll, actor.ready = None, False
        return [Lost(cause)]

    def release(self, worker: int) -> None:
        actor = self._actors.pop(worker)
        self._unreserve(actor)
        if actor.ready:
            self._closing[actor.handle.close.remote()] = actor.handle, time.monotonic() + _CLOSE_SECONDS
        else:
            self._ray.kill(actor.handle)

    def _reap(self, timeout: float) -> None:
        """End the actors that have tidied up, or have had their time for it."""
        if self._closing:
            closed = self._ray.wait(list(self._closing), num_returns=len(self._closing), timeout=timeout)[0]
            for answer, (handle, deadline) in list(self._closing.items()):
                if answer in closed or time.monotonic() >= deadline:
                    self._ray.kill(handle)
                    del self._closing[answer]

    def close(self) -> None:
        for worker in list(self._actors):
            self.release(worker)
        self._reap(_CLOSE_SECONDS)
