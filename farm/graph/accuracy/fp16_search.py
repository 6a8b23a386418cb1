"""Which nodes must stay in fp32: those near the ends of fp16's range, and the fewest more that it takes."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from farm.graph.accuracy.source_graph import SourceRun
from farm.graph.passes.mixed_precision import HalfNode

# A quarter of fp16's range: other inputs reach further than those that were tried.
_NEAR_OVERFLOW = 16_384
_NEAR_UNDERFLOW = float(np.finfo(np.float16).smallest_normal)
# Each trial rewrites and runs the graph. After this many, what has not been ruled out stays in fp32.
_TRIALS = 32


def _touching(
    nodes: Iterable[HalfNode], runs: Iterable[SourceRun], test: Callable[[float], bool]
) -> set[str]:
    tensors = {name for run in runs for name, largest in run.largest.items() if test(largest)}
    return {node.id for node in nodes if not tensors.isdisjoint(node.tensors)}


def near_overflow(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    return _touching(nodes, runs, lambda largest: largest > _NEAR_OVERFLOW)


def near_underflow(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    """The nodes with a tensor whose every value is too small to keep its digits."""
    return _touching(nodes, runs, lambda largest: 0 < largest < _NEAR_UNDERFLOW)


def fewest(candidates: Sequence[str], suffices: Callable[[set[str]], bool]) -> set[str]:
    """A small set of `candidates` that suffices, given that some are needed and all would do.

    This is Junker's QuickXplain: it halves the candidates, and finds k of n in about k log n trials.
    It prefers early candidates.
    """
    trials = 0

    def needed(kept: set[str], among: Sequence[str], may_suffice: bool) -> set[str]:
        nonlocal trials
        if trials >= _TRIALS:
            return set(among)
        if may_suffice:
            trials += 1
            if suffices(kept):
                return set()
        if len(among) <= 1:
            return set(among)
        early, late = among[: len(among) // 2], among[len(among) // 2 :]
        of_late = needed(kept | set(early), late, True)
        return of_late | needed(kept | of_late, early, bool(of_late))

    return needed(set(), candidates, False)
