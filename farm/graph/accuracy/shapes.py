"""The shapes at which a graph is analysed: all that an analysis knows of the profiles.

Engines whose profiles differ only in their larger shapes get the same value, and so share an analysis.
"""

from collections.abc import Sequence
from typing import TypedDict

from farm.graph.consistent_shapes import consistent_shapes
from farm.graph.info import GraphInfo, names_batch
from farm.records import Profile

# Raise this whenever the same graph and inputs could get another analysis: it is in keys.
ANALYSIS_VERSION = 1
# Raise this whenever a check's cases or verdicts could change: it is in the keys of references and checks.
COMPARE_VERSION = 2

# Long enough for special tokens, words and padding in one row.
_LENGTH = 16

Shapes = dict[str, list[int]]


class AnalysisShapes(TypedDict):
    """Sets of shapes, each with the sizes of every input, or for a shape tensor its values.

    The graph must take each of `smallest`, the profiles' min. `small` is a guess, at which it may fail:
    it is measured there if it takes that, else at a min.
    """

    smallest: list[Shapes]
    small: Shapes


def analysis_shapes(info: GraphInfo, profiles: Sequence[Profile]) -> AnalysisShapes:
    smallest: list[Shapes] = []
    for profile in profiles:
        least = {name: list(allowed.min) for name, allowed in profile.items()}
        if least not in smallest:
            smallest.append(least)
    small = small_shapes(info, profiles[0])
    # One row tells as much as many, also where the profile asks for more.
    for name, axis in _batch_axes(info, profiles[0]):
        small[name][axis] = 1
    return {"smallest": smallest, "small": small}


def small_shapes(info: GraphInfo, profile: Profile) -> Shapes:
    """Shapes within the profile that are cheap to run, yet have room for an input's edges."""
    batch = _batch_axes(info, profile)
    lengths = {sizes for place, sizes in _ranges(profile).items() if place not in batch}
    shapes = consistent_shapes(profile, lambda *sizes: _LENGTH if sizes in lengths else sizes[0])
    return {name: list(shape) for name, shape in shapes.items()}


def _ranges(profile: Profile) -> dict[tuple[str, int], tuple[int, int, int]]:
    return {
        (name, axis): sizes
        for name, allowed in profile.items()
        for axis, sizes in enumerate(zip(allowed.min, allowed.opt, allowed.max, strict=True))
    }


def _batch_axes(info: GraphInfo, profile: Profile) -> set[tuple[str, int]]:
    """The dimensions that are named so. In a graph without any, the leading ones that start at 1."""
    data = [tensor for tensor in info.inputs if tensor.shape and not tensor.shape_tensor]
    sizes = {(tensor.name, axis): size for tensor in data for axis, size in enumerate(tensor.shape or ())}
    named = {place for place, size in sizes.items() if names_batch(size)}
    leading = {(name, axis) for name, axis in sizes if axis == 0 and profile[name].min[0] == 1}
    return (named or leading) & _ranges(profile).keys()
