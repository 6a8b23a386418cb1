"""The memory that running a graph on a CPU takes, and whether this machine has it."""

from farm.graph.accuracy.findings import GraphTooLarge
from farm.graph.info import Source
from farm.system.host import available_memory
from farm.util.text import format_size

# Weights inside the graph's file are read, parsed and copied. External data is mapped as it lies.
_INLINE_FACTOR, _EXTERNAL_FACTOR, _BASE = 3, 1.25, 400 << 20


def analysis_memory(source: Source) -> int:
    """An estimate in bytes, for an analysis or a reference."""
    inline = source.files[0].size
    return int(_INLINE_FACTOR * inline + _EXTERNAL_FACTOR * (source.size - inline)) + _BASE


def require_memory(source: Source) -> None:
    needed, free = analysis_memory(source), available_memory()
    if needed > free:
        raise GraphTooLarge(
            f"the graph is too large to run on this machine's CPU: it needs about {format_size(needed)} "
            f"of memory, and {format_size(free)} is free"
        )
