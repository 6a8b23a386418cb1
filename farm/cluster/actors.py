"""What runs on the nodes."""

import os
import queue
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from farm.builder.toolchain import Toolchain
from farm.cluster.labels import Labels, scalable_kinds
from farm.errors import FarmError, StoreUnavailable
from farm.planner.requirements import Node, Requirements
from farm.worker.node_info import probe_machine
from farm.worker.outbox import Outbox
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask
from farm.worker.worker import Lost, Message, Worker, drain

_POLL_SECONDS = 5


@dataclass(frozen=True)
class NodeProbe:
    """What a node says of itself: why it cannot use the store, and which results it has `kept`."""

    node: Node
    store_problem: str | None
    store_may_return: bool
    scalable: list[Labels]
    kept: tuple[str, ...]


def probe_node(settings: RunSettings, needs: Iterable[Requirements], patient: bool) -> NodeProbe:
    """Only a `patient` probe waits out a store that is down."""
    settings.adopt_store_settings()
    problem, may_return = None, False
    with ThreadPoolExecutor(1) as pool:
        node = pool.submit(probe_machine, settings, needs)
        try:
            settings.try_store(patient=patient)
        except FarmError as error:
            problem, may_return = str(error).splitlines()[0].rstrip("."), isinstance(error, StoreUnavailable)
    return NodeProbe(node.result(), problem, may_return, scalable_kinds(), Outbox(settings).keys())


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
