"""Workers as Ray actors, on a running cluster or on a Ray of our own, reached through a gateway."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from farm.builder.toolchain import Toolchain
from farm.cluster import labels, local_head
from farm.cluster.autoscaler import Bundle
from farm.cluster.links import Link, ProcessLink, connect
from farm.cluster.protocol import ClusterView, Ended, NodeStatus, Relayed
from farm.errors import BadInput, FarmError
from farm.planner.requirements import Node, Requirements
from farm.scheduler.pool import LEAST_WAIT, TICK, LocalPool, Pool
from farm.util.progress import Event, Progress
from farm.worker.settings import RunSettings
from farm.worker.tasks import AnyTask
from farm.worker.worker import Message, drain

# How long the first nodes to answer wait for the others, so that a run usually begins with all in view.
_STRAGGLERS_SECONDS = 10.0


class _ActorPool(Pool):
    """What both pools share: the link to the gateway, which is opened when it is first needed."""

    def __init__(self, settings: RunSettings, progress: Progress) -> None:
        super().__init__(settings)
        self._progress, self._view = progress, ClusterView()
        self._link: Link | None = None
        self._configured: RunSettings | None = None
        self._inbox: list[tuple[int, Message]] = []
        self._failure: FarmError | None = None

    def _connect(self) -> Link:
        raise NotImplementedError

    def _linked(self) -> Link:
        if self._failure:
            raise self._failure
        self._link = self._link or self._connect()
        return self._link

    def _send(self, name: str, *arguments: Any) -> None:
        """The settings hold secrets, so they travel once."""
        if self._configured is not self.settings:
            self._linked().send(("configure", (self.settings,)))
            self._configured = self.settings
        self._linked().send((name, arguments))

    def _receive(self, timeout: float) -> None:
        for report in drain(self._linked().reports, timeout):
            if isinstance(report, Ended):
                self._failure = (BadInput if report.bad_input else FarmError)(
                    report.error or "Ray has ended."
                )
                raise self._failure
            if isinstance(report, ClusterView):
                self._view = report
            elif isinstance(report, Relayed) and report.worker is not None:
                self._inbox.append((report.worker, report.message))
            elif isinstance(report, Relayed) and isinstance(report.message, Event):
                self._progress(report.message)

    def start(self, worker: int, task: AnyTask, toolchain: Toolchain | None, memory: int) -> None:
        self._send("start", worker, task, toolchain, memory)

    def messages(self, timeout: float) -> list[tuple[int, Message]]:
        self._receive(0 if self._inbox else timeout)
        messages, self._inbox = self._inbox, []
        return messages

    def release(self, worker: int) -> None:
        self._send("release", worker)

    def close(self) -> None:
        link, self._link = self._link, None
        self._configured = None
        if link:
            link.close()


class RayPool(_ActorPool):
    """Workers on a running Ray cluster, of which this machine need not be a node."""

    title = "the cluster"

    def __init__(self, settings: RunSettings, address: str, progress: Progress) -> None:
        super().__init__(settings, progress)
        self._address = address
        self._asked: Counter[Bundle] = Counter()

    def _connect(self) -> Link:
        return connect(self._address)

    def statuses(self) -> tuple[NodeStatus, ...]:
        if self._view.needs != len(self.needs):
            self._send("probe", list(self.needs))
            while self._view.needs != len(self.needs):
                self._receive(TICK)
            self._await(lambda: not self._unprobed() or self._has_a_worker(), LEAST_WAIT)
            self._await(lambda: not self._unprobed(), _STRAGGLERS_SECONDS)
        self._receive(0)
        return self._view.nodes

    def _unprobed(self) -> list[NodeStatus]:
        return [status for status in self._view.nodes if not status.probed]

    def _has_a_worker(self) -> bool:
        return any(status.probed and (status.node.cpus or status.node.gpus) for status in self._view.nodes)

    def _await(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._receive(TICK)

    def nodes(self) -> list[Node]:
        return [status.node for status in self.statuses() if status.probed and not status.retrying]

    def await_probes(self, *, gpus_only: bool = False) -> None:
        self.statuses()
        self._await(lambda: not any(status.gpus or not gpus_only for status in self._unprobed()), LEAST_WAIT)

    def arriving(self, requirements: Requirements | None = None) -> list[str]:
        def may_take(status: NodeStatus) -> bool:
            if requirements is None:
                return not status.probed or status.retrying
            if status.probed:
                return status.retrying and requirements.met_by(status.node)
            offers = status.gpus if requirements.ccs else status.node.cpus or not requirements.runtime
            # Only the head can tell what the autoscaler supplies.
            return status.is_head or (bool(offers) and not labels.rules_out(status.labels, requirements))

        return [status.node.name for status in self._view.nodes if may_take(status)]

    def keeper(self, key: str) -> str | None:
        return next((status.node.id for status in self._view.nodes if key in status.kept), None)

    def workers_on(self, node: Node, with_gpu: bool) -> int:
        offered = (status.gpus for status in self._view.nodes if status.node.id == node.id)
        return min(len(node.gpus), next(offered, 0)) if with_gpu else max(node.cpus, 1)

    def open(self, worker: int, node: Node, with_gpu: bool) -> None:
        self._send("open", worker, node.id, 0 if with_gpu else min(node.cpus, 1), int(with_gpu))

    def _bundle(self, requirements: Requirements) -> Bundle | None:
        """Work that needs no TensorRT may wake a GPU node, if the run needs that one anyway."""
        kinds = self._view.scalable
        choices = [requirements, *(() if requirements.runtime else self.expected)]
        for choice in choices:
            if any(labels.satisfies(kind, choice) for kind in kinds):
                return Bundle("GPU" if choice.ccs else "CPU", tuple(labels.selector(choice, kinds).items()))
        return None

    def can_supply(self, requirements: Requirements) -> bool:
        return self._bundle(requirements) is not None

    def ask_for(self, wanted: Mapping[Requirements, int]) -> None:
        asked: Counter[Bundle] = Counter()
        for requirements, number in wanted.items():
            if bundle := self._bundle(requirements):
                if bundle.resource == "GPU" and not requirements.ccs:
                    number = int(not any(map(requirements.takes_hardware, self.nodes())))
                asked[bundle] += number - len(self.arriving(requirements))
        if +asked != self._asked:
            self._asked = +asked
            self._send("ask_for", dict(self._asked))


class LocalRay(_ActorPool):
    """This machine, with each worker in an actor. Ray starts only when a worker is first needed."""

    title = LocalPool.title

    def __init__(self, machine: LocalPool, progress: Progress) -> None:
        super().__init__(machine.settings, progress)
        self._machine, self._folder = machine, ""

    def _connect(self) -> Link:
        folder, environment = local_head.prepare()
        self._folder = str(folder)
        return ProcessLink(["local", self._folder, os.path.expanduser("~")], environment, "the local Ray")

    def warm_up(self) -> None:
        """Start Ray in the background, for a run that is sure to need it."""
        self._linked()

    def nodes(self) -> list[Node]:
        return self._machine.nodes()

    def open(self, worker: int, node: Node, with_gpu: bool) -> None:
        self._send("open", worker, None, int(not with_gpu), int(with_gpu))

    def close(self) -> None:
        super().close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
