"""Which of a graph's obstacles apply to one runtime, and their wording in messages."""

import re
from collections.abc import Iterable

from farm.builder.log_parser import NO_OPERATOR
from farm.compat.versions import surely_before
from farm.graph.info import GraphInfo, Obstacle

_MOST_NODES_IN_ERRORS = 50


def obstacles_for(info: GraphInfo, runtime: str, version: str = "") -> tuple[Obstacle, ...]:
    """`version` may be a prefix. What only some of its releases refuse is left out."""
    return tuple(
        obstacle
        for obstacle in info.obstacles
        if (until := obstacle.runtimes.get(runtime)) == "" or (until and surely_before(version, until))
    )


def repairs_for(info: GraphInfo, runtime: str, version: str) -> tuple[str, ...]:
    return tuple(sorted({each.repair for each in obstacles_for(info, runtime, version) if each.repair}))


def describe_obstacle(obstacle: Obstacle, most: int | None = None) -> str:
    nodes = [name[1:] if re.fullmatch(r"#\d+", name) else f'"{name}"' for name in obstacle.nodes]
    cause = obstacle.cause + (f" The pass {obstacle.repair} repairs that." if obstacle.repair else "")
    if len(nodes) == 1:
        return f"{obstacle.operator} node {nodes[0]}: {cause}"
    rest = f"\n  and {len(nodes) - most} more, which farm inspect lists" if most and len(nodes) > most else ""
    return f"{obstacle.operator}, {len(nodes)} nodes: {cause}\n  {', '.join(nodes[:most])}{rest}"


def explain_failure(cause: str, obstacles: Iterable[Obstacle], *, with_plugins: bool) -> str:
    """Every obstacle to a failed build, and TensorRT's own `cause` if that is about something else."""
    left = [
        each for each in obstacles if not each.repair and not (with_plugins and each.cause == NO_OPERATOR)
    ]
    lines = [describe_obstacle(obstacle, _MOST_NODES_IN_ERRORS) for obstacle in left]
    covered = any(
        cause.startswith(f"{each.operator} node") or any(f'"{name}' in cause for name in each.nodes)
        for each in left
    )
    return "\n".join(lines if covered else [cause, *lines])
