"""The nodes of a running cluster, each probed once, as they come and go."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import farm
from farm.cluster import actors
from farm.cluster.labels import Labels
from farm.errors import BadInput
from farm.planner.requirements import Node, Requirements
from farm.util.progress import Event, Progress
from farm.worker.settings import RunSettings

NODE_ID = "ray.io/node-id"
_REFRESH_SECONDS = 1.0


class NodeRegistry:
    """The nodes that are alive, with what a probe found on each."""

    def __init__(
        self, ray: Any, settings: RunSettings, needs: Iterable[Requirements], progress: Progress
    ) -> None:
        self._ray, self._settings, self._demands, self._progress = ray, settings, needs, progress
        self._asked: dict[str, Any] = {}
        self._probed: dict[str, Node] = {}
        self._alive: dict[str, dict[str, Any]] = {}
        self._refreshed = 0.0
        self.scalable: list[Labels] = []
        self._probe = ray.remote(num_cpus=0, max_retries=2, max_calls=1)(_prober())
        self._refresh()
        while self._asked:
            ray.wait(list(self._asked.values()), timeout=_REFRESH_SECONDS)
            self._refresh()

    def nodes(self) -> list[Node]:
        if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refresh()
        return [node for name, node in self._probed.items() if name in self._alive]

    @property
    def probing(self) -> bool:
        return bool(self._asked)

    def gpus_of(self, node: Node) -> int:
        return int(self._alive[node.id]["Resources"].get("GPU", 0))

    def _refresh(self) -> None:
        self._alive = {node["NodeID"]: node for node in self._ray.nodes() if node["Alive"]}
        for name in self._alive.keys() - self._probed.keys() - self._asked.keys():
            pinned = self._probe.options(label_selector={NODE_ID: name})
            self._asked[name] = pinned.remote(
                self._ray.cloudpickle.dumps((self._settings, list(self._demands)))
            )
        for name, answer in list(self._asked.items()):
            if name not in self._alive:
                self._ray.cancel(self._asked.pop(name))
            elif self._ray.wait([answer], timeout=0)[0]:
                self._probed[name] = self._read(self._alive[name], self._asked.pop(name))
        self._refreshed = time.monotonic()

    def _read(self, record: dict[str, Any], answer: Any) -> Node:
        name, resources = record["NodeManagerHostname"], record["Resources"]
        try:
            found = self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            found = f"its probe failed ({str(error).strip().splitlines()[-1]})"
        if isinstance(found, actors.NodeProbe):
            self.scalable += found.scalable
            works = resources.get("CPU", 0) >= 1 or resources.get("GPU")
            if found.store_problem and works and "://" not in self._settings.store:
                raise BadInput(
                    f"The store {self._settings.store} is a folder that node {name} does not share.\n"
                    "Use a bucket (--store s3://bucket/prefix), or a folder that every node "
                    "mounts at that path."
                )
            if not found.store_problem or not works:
                return replace(
                    found.node,
                    id=record["NodeID"],
                    cpus=int(resources.get("CPU", 0)),
                    memory=int(resources.get("memory", 0)),
                    gpus=found.node.gpus if resources.get("GPU") else (),
                )
            found = f"it cannot use the store: {found.store_problem}"
        self._progress(Event("warning", f"Node {name} is left out: {found}."))
        return Node(record["NodeID"], name, cpus=0, problems=((f"Node {name}", found),))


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
