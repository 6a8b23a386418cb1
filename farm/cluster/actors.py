"""What runs on the nodes."""

import os
import queue
from collections.abc import Iterable
from dataclasses import dataclass

from farm.builder.toolchain import Toolchain
from farm.cluster.labels import Labels, scalable_kinds
from farm.errors import FarmError
from farm.planner.requirements import Node, Requirements
from farm.worker.node_info import probe_machine
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask
from farm.worker.worker import Lost, Message, Worker, drain

_POLL_SECONDS = 5


@dataclass(frozen=True)
class NodeProbe:
    """What a node says of itself. `store_problem` says why it cannot use the store."""

    node: Node
    store_problem: str | None
    scalable: list[Labels]


def probe_node(settings: RunSettings, needs: Iterable[Requirements]) -> NodeProbe:
    settings.adopt_store_settings()
    problem = None
    try:
        witness = settings.witness
        if witness and settings.open_store().backend.stat(witness) is None:
            problem = "it has another store at that address"
    except FarmError as error:
        problem = str(error).splitlines()[0].rstrip(".")
    return NodeProbe(probe_machine(settings, needs), problem, scalable_kinds())


class WorkerActor:
    """A worker as a Ray actor. On a local Ray, `home` gives it the user's own home, for tokens and caches."""

    def __init__(self, settings: RunSettings, with_gpu: bool, home: str | None) -> None:
        if home:
            os.environ["HOME"] = home
        settings.adopt_store_settings()
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._worker: Worker | None = None
        try:
            self._worker = Worker(settings, with_gpu, self._messages.put, {})
        except (FarmError, OSError) as error:
            self._messages.put(Lost(str(error)))

    def start(self, task: AnyTask, toolchain: Toolchain | None) -> None:
        assert self._worker is not None
        self._worker.start(task, toolchain)

    def poll(self) -> list[Message]:
        return drain(self._messages, _POLL_SECONDS)

    def close(self) -> None:
        if self._worker:
            self._worker.close()
