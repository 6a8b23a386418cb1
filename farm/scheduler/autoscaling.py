"""Work that no node can take yet: waiting for an autoscaler, and saying what is lacking."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from farm.compat.versions import is_exact
from farm.planner.requirements import Node, Requirements
from farm.records import RTX
from farm.scheduler.pool import TICK, Pool
from farm.util.progress import Event, Progress
from farm.worker.tasks import Failed, Unschedulable


def may_come(requirements: Requirements, pool: Pool) -> bool:
    """Another node of a kind that is there already would lack the same toolchain."""
    return pool.can_supply(requirements) and not any(map(requirements.takes_hardware, pool.nodes()))


def await_nodes(pool: Pool, needs: Iterable[Requirements], wait: float, progress: Progress) -> list[Node]:
    """Wake a node for each kind of work that an autoscaler can supply, to learn what it has.

    Returns every node seen, as the first to come may have idled out by the time that the last is up.
    """
    deadline, seen = time.monotonic() + wait, {node.id: node for node in pool.nodes()}
    coming = [requirements for requirements in set(needs) if may_come(requirements, pool)]
    if coming:
        progress(
            Event("note", f"Waiting for the autoscaler: {'; '.join(each.describe() for each in coming)}.")
        )
    while coming and time.monotonic() < deadline:
        pool.ask_for(dict.fromkeys(coming, 1))
        pool.messages(TICK)
        seen.update((node.id, node) for node in pool.nodes())
        coming = [
            requirements
            for requirements in coming
            if not any(map(requirements.takes_hardware, seen.values()))
        ]
    pool.ask_for({})
    return list(seen.values())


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
