"""The shapes at which a graph is analysed."""

from collections.abc import Iterator, Sequence

from farm.graph.consistent_shapes import consistent_shapes
from farm.graph.info import GraphInfo, Rewrites, names_batch
from farm.records import Profile, Range

# Raise this whenever the same graph and inputs could get another analysis: it is in keys.
ANALYSIS_VERSION = 2

# Long enough for special tokens, words and padding in one row.
_LENGTH = 16

# The sizes of every input, or for a shape tensor its values.
Shapes = dict[str, list[int]]


def analysed_profiles(
    info: GraphInfo, rewrites: Rewrites, profiles: Sequence[Profile]
) -> tuple[Profile, ...]:
    """Where nothing is rounded, only the ends of a range are tried, so one analysis serves every opt."""
    if rewrites.precision or rewrites.io_types or rewrites.quantised or info.precision != "fp32":
        return tuple(profiles)
    return tuple(
        {name: Range(min=r.min, opt=r.max, max=r.max) for name, r in each.items()} for each in profiles
    )


def small_shapes(info: GraphInfo, profile: Profile) -> Shapes:
    """Shapes within the profile that are cheap to run, yet have room for an input's edges."""
    batch = batch_axes(info, profile)
    lengths = {sizes for place, sizes in _ranges(profile).items() if place not in batch}
    shapes = consistent_shapes(profile, lambda *sizes: _LENGTH if sizes in lengths else sizes[0])
    return {name: list(shape) for name, shape in shapes.items()}


def one_row(info: GraphInfo, profile: Profile, shapes: Shapes) -> Shapes:
    """One row tells as much as many, also where the profile asks for more."""
    batch = batch_axes(info, profile)
    return {
        name: [1 if (name, a) in batch else size for a, size in enumerate(s)] for name, s in shapes.items()
    }


def doubled(info: GraphInfo, profile: Profile, start: Shapes, bound: str, *, batch: bool) -> Iterator[Shapes]:
    """Shapes from `start` on, in which the batch or else all other sizes double up to the opt or the max."""
    ranges, rows = _ranges(profile), batch_axes(info, profile)
    goal = 1 if bound == "opt" else 2
    while True:
        wanted = {}
        for (name, axis), sizes in sorted(ranges.items(), key=lambda item: (item[0] in rows) == batch):
            size = start[name][axis]
            grows = ((name, axis) in rows) == batch and size < sizes[goal]
            wanted[sizes] = min(max(2 * size, 1), sizes[goal]) if grows else size
        within = consistent_shapes(profile, lambda *sizes: wanted[sizes])  # noqa: B023
        shapes = {name: list(shape) for name, shape in within.items()}
        for name, axis in rows:  # which may start below the profile's min
            shapes[name][axis] = min(shapes[name][axis], max(wanted[ranges[name, axis]], 1))
        if shapes == start:
            return
        yield (start := shapes)


def _ranges(profile: Profile) -> dict[tuple[str, int], tuple[int, int, int]]:
    return {
        (name, axis): sizes
        for name, allowed in profile.items()
        for axis, sizes in enumerate(zip(allowed.min, allowed.opt, allowed.max, strict=True))
    }


def batch_axes(info: GraphInfo, profile: Profile) -> set[tuple[str, int]]:
    """The dimensions that are named so. In a graph without any, the leading ones that start at 1."""
    data = [tensor for tensor in info.inputs if tensor.shape and not tensor.shape_tensor]
    sizes = {(tensor.name, axis): size for tensor in data for axis, size in enumerate(tensor.shape or ())}
    named = {place for place, size in sizes.items() if names_batch(size)}
    leading = {(name, axis) for name, axis in sizes if axis == 0 and profile[name].min[0] == 1}
    return (named or leading) & _ranges(profile).keys()
