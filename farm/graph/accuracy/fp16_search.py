"""Which nodes must stay in fp32: those near the ends of fp16's range, and the fewest more that it takes."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from farm.graph.accuracy.compare import Comparison
from farm.graph.accuracy.findings import UnsoundGraph
from farm.graph.accuracy.rounding_trials import RoundingTrials
from farm.graph.accuracy.source_graph import SourceRun
from farm.graph.passes.mixed_precision import HalfNode

# A quarter of fp16's range: other inputs reach further than those that were tried.
_NEAR_OVERFLOW = 16_384
_NEAR_UNDERFLOW = float(np.finfo(np.float16).smallest_normal)


def keep_in_fp32(
    trials: RoundingTrials, nodes: Sequence[HalfNode], runs: Sequence[SourceRun]
) -> tuple[set[str], dict[SourceRun, Comparison]]:
    """The ids of the nodes to keep, and how every run then compares with the source."""
    # On a quiet input the first layers of any graph underflow, and seldom does it matter.
    kept = _near_overflow(nodes, runs) | _near_underflow(nodes, [run for run in runs if not run.is_edge])
    while True:
        found = trials.run(kept, runs)
        wrong = next((run for run in runs if found[run].cause), None)
        if wrong is None:
            return kept, found
        if not (more := _widen(trials, [node for node in nodes if node.id not in kept], kept, wrong)):
            on_samples = wrong.name == "samples" and bool(found[wrong].overflow)
            raise UnsoundGraph(_beyond_help(nodes, wrong, found[wrong]), on_samples=on_samples)
        kept |= more


def _widen(trials: RoundingTrials, left: Sequence[HalfNode], kept: set[str], run: SourceRun) -> set[str]:
    """The nodes to keep as well, so that `run` comes out right; none if nothing helps."""
    tiny = _near_underflow(left, [run])
    # A product is what fp16 speeds up most, so it is the last to go.
    ordered = [node.id for node in sorted(left, key=lambda node: (node.id not in tiny, node.is_product))]

    def suffices(more: set[str]) -> bool:
        return not trials.run(kept | more, [run])[run].cause

    return _fewest(ordered, suffices, trials.most_trials(run)) if left and suffices(set(ordered)) else set()


def _beyond_help(nodes: Sequence[HalfNode], run: SourceRun, found: Comparison) -> str:
    suspects = _near_overflow(nodes, [run]) or _near_underflow(nodes, [run])
    first = next((node.id for node in nodes if node.id in suspects or not suspects), None)
    where = f' from node "{first}" on' if first else ""
    return (
        f"fp16 goes wrong{where}, and keeping nodes in fp32 does not help: for the {run.name} inputs, "
        f"{found.cause}\nTake that tensor out of io_precision, or build bf16 or fp32."
    )


def _touching(
    nodes: Iterable[HalfNode], runs: Iterable[SourceRun], test: Callable[[float], bool]
) -> set[str]:
    tensors = {name for run in runs for name, largest in run.largest.items() if test(largest)}
    return {node.id for node in nodes if not tensors.isdisjoint(node.tensors)}


def _near_overflow(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    return _touching(nodes, runs, lambda largest: largest > _NEAR_OVERFLOW)


def _near_underflow(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    """The nodes with a tensor whose every value is too small to keep its digits."""
    return _touching(nodes, runs, lambda largest: 0 < largest < _NEAR_UNDERFLOW)


def _fewest(candidates: Sequence[str], suffices: Callable[[set[str]], bool], most_trials: int) -> set[str]:
    """A small set of `candidates` that suffices, given that some are needed and all would do.

    This is Junker's QuickXplain: it halves the candidates, and finds k of n in about k log n trials.
    It prefers early candidates. After `most_trials` it keeps all that it has not ruled out.
    """
    trials = 0

    def needed(kept: set[str], among: Sequence[str], may_suffice: bool) -> set[str]:
        nonlocal trials
        if trials >= most_trials:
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
