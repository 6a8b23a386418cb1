"""The nodes of a running cluster, each probed as it comes. None is waited for."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import farm
from farm.cluster.actors import NodeProbe
from farm.cluster.labels import Labels
from farm.cluster.protocol import ClusterView, NodeStatus
from farm.errors import BadInput
from farm.planner.requirements import Node, Requirements
from farm.util.progress import Event, Progress
from farm.worker.settings import RunSettings

NODE_ID = "ray.io/node-id"
_HEAD = "node:__internal_head__"
_REFRESH_SECONDS = 1.0


class NodeRegistry:
    """The nodes that are alive, with what a probe found on each. `wake` is called when one answers."""

    def __init__(self, ray: Any, settings: RunSettings, progress: Progress, wake: Callable[[], None]) -> None:
        self._ray, self._settings, self._progress, self._wake = ray, settings, progress, wake
        self._probe = ray.remote(num_cpus=0, max_retries=2, max_calls=1)(_prober())
        self._needs: list[Requirements] = []
        self._alive: dict[str, dict[str, Any]] = {}
        self._statuses: dict[str, NodeStatus] = {}
        self._asked: dict[str, Any] = {}
        self._scalable: list[Labels] = []
        self._refreshed = -_REFRESH_SECONDS

    def expect(self, needs: Iterable[Requirements]) -> None:
        """Further images may give any node a further toolchain, so all are probed again."""
        self._needs = list(needs)
        for name, status in self._statuses.items():
            self._statuses[name] = replace(status, probed=False)
            self._ask(name, patient=False)

    def view(self) -> ClusterView:
        if time.monotonic() - self._refreshed >= _REFRESH_SECONDS:
            self._refresh()
        for name in [name for name, answer in self._asked.items() if answer.done()]:
            self._statuses[name] = self._read(name, self._asked.pop(name))
        return ClusterView(tuple(self._statuses.values()), tuple(self._scalable), len(self._needs))

    def _refresh(self) -> None:
        self._alive = {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}
        self._refreshed = time.monotonic()
        for name in self._statuses.keys() - self._alive.keys():
            del self._statuses[name]
            self._asked.pop(name, None)
        for name in self._alive.keys() - self._statuses.keys():
            self._statuses[name] = _as_ray_knows(self._alive[name])
            self._ask(name, patient=False)

    def _ask(self, name: str, *, patient: bool) -> None:
        arguments = self._ray.cloudpickle.dumps((self._settings, self._needs, patient))
        self._asked[name] = self._probe.options(label_selector={NODE_ID: name}).remote(arguments).future()
        self._asked[name].add_done_callback(lambda _: self._wake())

    def _read(self, name: str, answer: Any) -> NodeStatus:
        known = replace(_as_ray_knows(self._alive[name]), probed=True)
        try:
            found = answer.result()
        except self._ray.exceptions.RayError as error:
            found = f"its probe failed ({str(error).strip().splitlines()[-1]})"
        if not isinstance(found, NodeProbe):
            return self._left_out(known, found)
        self._scalable += [kind for kind in found.scalable if kind not in self._scalable]
        gpus = found.node.gpus if known.gpus else ()
        node = replace(found.node, id=name, cpus=known.node.cpus, memory=known.node.memory, gpus=gpus)
        status = replace(known, node=node, store_problem=found.store_problem, kept=found.kept)
        if not found.store_problem or not (node.cpus or known.gpus) or self._settings.diagnose:
            return status
        if "://" not in self._settings.store:
            raise BadInput(
                f"The store {self._settings.store} is a folder that node {node.name} does not share.\n"
                "Use a bucket (--store s3://bucket/prefix), or a folder that every node mounts at that path."
            )
        if found.store_may_return and not self._statuses[name].retrying:
            self._progress(Event("warning", f"Node {node.name} waits for the store: {found.store_problem}."))
            self._ask(name, patient=True)
            return replace(status, retrying=True)
        return self._left_out(known, f"it cannot use the store: {found.store_problem}")

    def _left_out(self, known: NodeStatus, cause: str) -> NodeStatus:
        name = known.node.name
        self._progress(Event("warning", f"Node {name} is left out: {cause}."))
        return replace(known, node=Node(known.node.id, name, cpus=0, problems=((f"Node {name}", cause),)))


def _as_ray_knows(record: dict[str, Any]) -> NodeStatus:
    resources = record["Resources"]
    cpus, memory, gpus = (int(resources.get(name, 0)) for name in ("CPU", "memory", "GPU"))
    node = Node(record["NodeID"], record["NodeManagerHostname"], cpus=cpus, memory=memory)
    return NodeStatus(node, gpus, dict(record.get("Labels", {})), is_head=_HEAD in resources)


def _prober() -> Callable[[bytes], object]:
    """A function that travels by value, so that it can report a node without this release of farm."""
    version = farm.__version__

    def probe_node(arguments: bytes) -> object:
        import pickle

        try:
            from farm import __version__ as theirs
            from farm.cluster.actors import probe_node
        except ImportError as error:
            return f"it lacks {error.name}; install trt-farm[build] there"
        if theirs != version:
            return f"it has trt-farm {theirs}, and the driver has {version}"
        return probe_node(*pickle.loads(arguments))

    return probe_node
