"""Work that no node can take yet: waiting for an autoscaler, and saying what is lacking."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from farm.compat.versions import is_exact
from farm.planner.demand import Demand, Node
from farm.util.progress import Event, Progress
from farm.worker.pool import TICK, Pool
from farm.worker.tasks import Result


def may_come(demand: Demand, pool: Pool) -> bool:
    """Another node of a kind that is there already would lack the same toolchain."""
    return pool.can_supply(demand) and not any(map(demand.takes_hardware, pool.nodes()))


def await_nodes(pool: Pool, demands: Iterable[Demand], wait: float, progress: Progress) -> list[Node]:
    """Wake a node for each demand that an autoscaler can supply, to learn what it has.

    Returns every node seen, as the first to come may have idled out by the time that the last is up.
    """
    deadline, seen = time.monotonic() + wait, {node.id: node for node in pool.nodes()}
    coming = [demand for demand in set(demands) if may_come(demand, pool)]
    if coming:
        progress(Event("note", f"Waiting for the autoscaler: {'; '.join(d.describe() for d in coming)}."))
    while coming and time.monotonic() < deadline:
        pool.ask_for(dict.fromkeys(coming, 1))
        pool.messages(TICK)
        seen.update((node.id, node) for node in pool.nodes())
        coming = [demand for demand in coming if not any(map(demand.takes_hardware, seen.values()))]
    pool.ask_for({})
    return list(seen.values())


def no_node_for(demand: Demand, pool: Pool) -> Result:
    nodes = pool.nodes()
    for node in filter(demand.takes_hardware, nodes):
        if problem := dict(node.problems).get(demand.image or ""):
            return Result(error=f"The image {demand.image} failed on {node.name}: {problem}.")
    kinds = Counter(node.describe(with_gpus=bool(demand.ccs)) for node in nodes)
    has = "; ".join(f"{number} x {kind}" if len(nodes) > 1 else kind for kind, number in kinds.items())
    lines = [f"It needs {demand.describe()}, and {pool.title} has {has or 'no node'}."]
    lines += dict.fromkeys(f"{name}: {problem}." for node in nodes for name, problem in node.problems)
    return Result(error="\n".join([*lines, *_ways_out(demand, pool)]), unschedulable=True)


def _ways_out(demand: Demand, pool: Pool) -> list[str]:
    if may_come(demand, pool):
        return ["The autoscaler did not supply such a node in time. To wait longer:  --wait"]
    if any(replace(demand, version="", cuda=None, l4t=None).offers(pool.nodes())):
        ways = [
            "Change the target's version, list an interpreter with it in FARM_TOOLCHAINS, or give --image."
        ]
        # A version that comes from the channel is always exact.
        sticky = "If the target leaves it open, it stays at what the channel has until:  --upgrade"
        return [*ways, sticky] if is_exact(demand.version) else ways
    if any(map(demand.takes_hardware, pool.nodes())):
        extra = "rtx" if demand.runtime.endswith("rtx") else "tensorrt"
        return [f"Install trt-farm[{extra}], list an interpreter in FARM_TOOLCHAINS, or give --image."]
    return [
        "Submit to a cluster that has one (--address), mark the target as built on its device "
        "(external: true), or leave it out (--targets)."
    ]
