"""The memory that running a graph on a CPU takes, and whether this machine has it."""

import math
from collections.abc import Sequence

from farm.graph.accuracy.findings import GraphTooLarge
from farm.graph.info import Source
from farm.records import Profile
from farm.system.host import available_memory
from farm.util.text import format_size

# Weights inside the graph's file are read, parsed and copied. External data is mapped as it lies.
_INLINE_FACTOR, _EXTERNAL_FACTOR, _BASE = 3, 1.25, 400 << 20
# The most inputs and outputs in one case of a reference, and what working out its tolerances takes for each.
CASE_VALUES, _BYTES_PER_VALUE = 1 << 26, 50


def analysis_memory(source: Source) -> int:
    """An estimate in bytes, for an analysis, which keeps to small shapes."""
    inline = source.files[0].size
    return int(_INLINE_FACTOR * inline + _EXTERNAL_FACTOR * (source.size - inline)) + _BASE


def reference_memory(source: Source, profiles: Sequence[Profile]) -> int:
    """A decoder's cache and logits can outweigh its weights. Even a max that is not run has inputs."""
    shapes = {tensor.name: tensor.shape or () for tensor in source.info.inputs if not tensor.shape_tensor}
    maxima = [
        (shapes[name], sizes.max) for each in profiles for name, sizes in each.items() if name in shapes
    ]
    given = sum(math.prod(sizes) for _, sizes in maxima)
    axes = sorted((axis for pair in maxima for axis in zip(*pair, strict=False)), key=lambda axis: axis[1])
    most = {name: size for name, size in axes if not isinstance(name, int)}
    # A dimension that no input has, like "past + new", is taken to be as long as the longest.
    longest = max(most.values(), default=1)
    computed = sum(
        math.prod(size if isinstance(size, int) else most.get(size, longest) for size in tensor.shape or ())
        for tensor in source.info.outputs
    )
    return analysis_memory(source) + 4 * given + _BYTES_PER_VALUE * min(given + computed, CASE_VALUES)


def require_memory(source: Source) -> None:
    needed, free = analysis_memory(source), available_memory()
    if needed > free:
        raise GraphTooLarge(
            f"the graph is too large to run on this machine's CPU: it needs about {format_size(needed)} "
            f"of memory, and {format_size(free)} is free"
        )
