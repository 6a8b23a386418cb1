"""The shapes at which a graph is analysed: all that an analysis knows of the profiles.

Engines whose profiles differ only in their larger shapes get the same value, and so share an analysis.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, TypedDict

from farm.graph.info import GraphInfo, GraphTensor
from farm.records import Profile

# Raise this whenever the same graph and inputs could get another analysis: it is in keys.
ANALYSIS_VERSION = 1

# Long enough for special tokens, words and padding in one row.
_LENGTH = 16

Shapes = dict[str, list[int]]


class AnalysisShapes(TypedDict):
    """Sets of shapes, each with the sizes of every input, or for a shape tensor its values.

    The graph must take each of `smallest`, the profiles' min, and of `batched`, the same with twice the
    batch where a profile allows that. It is measured at `small` if it takes that, else at a min.
    """

    smallest: list[Shapes]
    batched: list[Shapes]
    small: Shapes


class _Axis(NamedTuple):
    """A dimension's range. Those that are equal as values get equal sizes."""

    sizes: tuple[int, int, int]
    is_batch: bool


def analysis_shapes(info: GraphInfo, profiles: Sequence[Profile]) -> AnalysisShapes:
    smallest: list[Shapes] = []
    batched: list[Shapes] = []
    for profile in profiles:
        least = {tensor.name: list(profile[tensor.name].min) for tensor in info.inputs}
        doubled = _shapes(info, profile, batch_factor=2, length=0)
        if least not in smallest:
            smallest.append(least)
        if doubled != least and doubled not in batched:
            batched.append(doubled)
    small = small_shapes(info, profiles[0])
    # One row tells as much as many, also where the profile asks for more.
    for name, axes in _axes(info, profiles[0]).items():
        small[name] = [1 if axis.is_batch else size for axis, size in zip(axes, small[name], strict=True)]
    return {"smallest": smallest, "batched": batched, "small": small}


def small_shapes(info: GraphInfo, profile: Profile) -> Shapes:
    """Shapes within the profile that are cheap to run, yet have room for an input's edges."""
    return _shapes(info, profile, batch_factor=1, length=_LENGTH)


def _axes(info: GraphInfo, profile: Profile) -> dict[str, list[_Axis]]:
    named = any(_names_batch(size) for tensor in info.inputs for size in tensor.shape or ())

    def is_batch(tensor: GraphTensor, axis: int) -> bool:
        if tensor.shape_tensor or not tensor.shape or axis >= len(tensor.shape):
            return False
        if named:
            return _names_batch(tensor.shape[axis])
        return axis == 0 and not isinstance(tensor.shape[0], int) and profile[tensor.name].min[0] == 1

    return {
        tensor.name: [
            _Axis(sizes, is_batch(tensor, axis))
            for axis, sizes in enumerate(zip(allowed.min, allowed.opt, allowed.max, strict=True))
        ]
        for tensor in info.inputs
        for allowed in [profile[tensor.name]]
    }


def _names_batch(size: object) -> bool:
    return isinstance(size, str) and "batch" in size.lower()


def _shapes(info: GraphInfo, profile: Profile, *, batch_factor: int, length: int) -> Shapes:
    axes = _axes(info, profile)
    chosen: dict[_Axis, int] = {}
    for axis in sorted({axis for each in axes.values() for axis in each}, key=lambda a: (a.sizes[::-1], a)):
        least, _, most = axis.sizes
        wanted = _derived(axis, chosen) or (least * batch_factor if axis.is_batch else length)
        chosen[axis] = min(max(wanted, least), most)
    return {name: [chosen[axis] for axis in each] for name, each in axes.items()}


def _derived(axis: _Axis, chosen: dict[_Axis, int]) -> int | None:
    """The size of an axis whose range is the sum of two others, or another's plus a number."""
    varying = [other for other in chosen if other.sizes[0] < other.sizes[2]]
    for first, second in combinations(varying, 2):
        if all(a + b == c for a, b, c in zip(first.sizes, second.sizes, axis.sizes, strict=True)):
            return chosen[first] + chosen[second]
    for other in varying:
        offsets = {size - base for size, base in zip(axis.sizes, other.sizes, strict=True)}
        if len(offsets) == 1 and offsets != {0}:
            return chosen[other] + offsets.pop()
    return None
