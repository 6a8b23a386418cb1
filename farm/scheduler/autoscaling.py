"""Work that no node can take yet: waiting for an autoscaler, and saying what is lacking."""

import time
from collections import Counter
from dataclasses import replace

from farm.compat.versions import is_exact
from farm.planner.requirements import Node, Requirements
from farm.records import RTX
from farm.scheduler.loop import Promise
from farm.scheduler.pool import LEAST_WAIT, Pool
from farm.util.progress import Event, Progress
from farm.worker.tasks import Failed, Unschedulable


def may_come(requirements: Requirements, pool: Pool) -> bool:
    """Another node of a kind that is there already would lack the same toolchain."""
    return pool.can_supply(requirements) and not any(map(requirements.takes_hardware, pool.nodes()))


def worth_waiting(requirements: Requirements, pool: Pool, wait: float) -> float:
    """For how many seconds a node for this work may yet come."""
    if pool.arriving(requirements):
        return max(wait, LEAST_WAIT)
    return wait if may_come(requirements, pool) else 0


class NodeWaits:
    """Those who wait to learn what a node has, before they can make tasks for it."""

    def __init__(self, pool: Pool, wait: float, progress: Progress) -> None:
        self._pool, self._wait, self._progress = pool, wait, progress
        self.wanted: dict[Requirements, tuple[float, Promise[None]]] = {}
        self._told: set[Requirements] = set()

    def add(self, requirements: Requirements) -> Promise[None]:
        """It ends when a node for this work is there, or when none will be."""
        return self.wanted.setdefault(requirements, (time.monotonic(), Promise()))[1]

    def tell(self, requirements: Requirements) -> None:
        if requirements not in self._told and not self._pool.arriving(requirements):
            self._told.add(requirements)
            self._progress(Event("note", f"Waiting for the autoscaler: {requirements.describe()}."))

    def update(self, nodes: list[Node]) -> None:
        for requirements, (since, promise) in list(self.wanted.items()):
            limit = worth_waiting(requirements, self._pool, self._wait)
            if any(map(requirements.met_by, nodes)) or time.monotonic() - since >= limit:
                del self.wanted[requirements]
                promise.set_result(None)
            else:
                self.tell(requirements)


def no_node_for(requirements: Requirements, pool: Pool) -> Failed | Unschedulable:
    nodes = pool.nodes()
    for node in filter(requirements.takes_hardware, nodes):
        if problem := dict(node.problems).get(requirements.image or ""):
            return Failed(f"The image {requirements.image} failed on {node.name}: {problem}.")
    kinds = Counter(node.describe(with_gpus=bool(requirements.ccs)) for node in nodes)
    has = "; ".join(f"{number} x {kind}" if len(nodes) > 1 else kind for kind, number in kinds.items())
    lines = [f"It needs {requirements.describe()}, and {pool.title} has {has or 'no node'}."]
    lines += dict.fromkeys(f"{name}: {problem}." for node in nodes for name, problem in node.problems)
    return Unschedulable("\n".join([*lines, *_ways_out(requirements, pool)]))


def _ways_out(requirements: Requirements, pool: Pool) -> list[str]:
    if late := pool.arriving(requirements):
        return [f"These nodes were not ready in time: {', '.join(late)}. To wait longer:  --wait"]
    if may_come(requirements, pool):
        return ["The autoscaler did not supply such a node in time. To wait longer:  --wait"]
    if any(map(replace(requirements, version="", cuda=None, l4t=None).met_by, pool.nodes())):
        ways = [
            "Change the target's version, list an interpreter with it in FARM_TOOLCHAINS, or give --image."
        ]
        # A version that comes from the channel is always exact.
        sticky = "If the target leaves it open, it stays at what the channel has until:  --upgrade"
        return [*ways, sticky] if is_exact(requirements.version) else ways
    if any(map(requirements.takes_hardware, pool.nodes())):
        extra = "rtx" if requirements.runtime == RTX else "tensorrt"
        return [f"Install trt-farm[{extra}], list an interpreter in FARM_TOOLCHAINS, or give --image."]
    return [
        "Submit to a cluster that has one (--address), mark the target as built on its device "
        "(external: true), or leave it out (--targets)."
    ]
