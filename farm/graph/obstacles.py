"""Which of a graph's obstacles apply to one runtime, and their wording in messages."""

import re
from collections.abc import Iterable, Sequence

from farm.builder.log_parser import NO_OPERATOR
from farm.compat.versions import surely_before
from farm.graph.info import SIZE_OF_ONE, SQUEEZE_REPAIR, STAYS_IN_FP32, GraphInfo, Obstacle, Rewrites
from farm.records import RTX, Profile

# More would bury the advice.
_MOST_NODES_IN_ERRORS = 3


def obstacles_for(info: GraphInfo, runtime: str, version: str = "") -> tuple[Obstacle, ...]:
    """`version` may be a prefix. What only some of its releases refuse is left out."""
    return tuple(
        obstacle
        for obstacle in info.obstacles
        if (until := obstacle.runtimes.get(runtime)) == "" or (until and surely_before(version, until))
    )


def repairs_for(
    info: GraphInfo, runtime: str, version: str, *, stays_in_fp32: bool = True
) -> tuple[str, ...]:
    """The repairs that do not depend on a model's shapes. `fitted_to` has the others."""
    conditions = (None, STAYS_IN_FP32) if stays_in_fp32 else (None,)
    found = obstacles_for(info, runtime, version)
    return tuple(sorted({each.repair for each in found if each.repair and each.when in conditions}))


def fitted_to(info: GraphInfo, profiles: Sequence[Profile]) -> Rewrites:
    """The rewrites without which a graph would not take the shapes in `profiles`, on any runtime."""
    dynamic, opened = {}, []
    for tensor in (tensor for tensor in info.inputs if tensor.shape and not tensor.shape_tensor):
        for axis, size in enumerate(tensor.shape or ()):
            ranges = (profile[tensor.name] for profile in profiles)
            ends = {
                end for each in ranges for end in (*each.min[axis : axis + 1], *each.max[axis : axis + 1])
            }
            if not isinstance(size, int) or axis in tensor.numbered:
                dynamic[tensor.name, axis] = ends
            elif axis == 0 and ends != {size}:
                opened.append(tensor.name)
    conditions = (
        (None, SIZE_OF_ONE) if any(min(ends, default=2) <= 1 for ends in dynamic.values()) else (None,)
    )
    if not any(each.repair == SQUEEZE_REPAIR and each.when in conditions for each in info.obstacles):
        return Rewrites(open_batch=tuple(opened))
    fixed = tuple((*place, min(ends)) for place, ends in dynamic.items() if len(ends) == 1)
    return Rewrites(open_batch=tuple(opened), repairs=(SQUEEZE_REPAIR,), fix_dims=fixed)


def sure_failure(info: GraphInfo, runtime: str) -> str | None:
    """The obstacles for which no build is tried, in the words of `farm inspect`."""
    found = obstacles_for(info, runtime) if runtime == RTX else ()
    return "\n".join(describe_obstacle(each, _MOST_NODES_IN_ERRORS) for each in found if each.stops) or None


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
