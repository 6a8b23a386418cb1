"""Which nodes must stay in fp32: those near the end of fp16's range, and the cheapest more that it takes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from farm.graph.accuracy.compare import Comparison
from farm.graph.accuracy.evaluation import Evaluated, Evaluator
from farm.graph.accuracy.findings import UnsoundGraph
from farm.graph.accuracy.rounding_trials import UNDERFLOW, RoundingTrials
from farm.graph.accuracy.source_graph import SourceRun
from farm.graph.accuracy.synthetic import LOUD
from farm.graph.passes.mixed_precision import HalfNode

# A quarter of fp16's range: other inputs reach further than those that were tried.
# A loud input, at ten times the usual level, is such a margin itself.
_NEAR_OVERFLOW, _NEAR_OVERFLOW_IF_LOUD = 16_384, 49_152
# What a guess of scale may keep: the first layers, and beyond those few weights or this share of them.
_FIRST_LAYERS, _FEW_WEIGHTS, _SHARE_OF_WEIGHTS = 4, 1 << 20, 0.05
# Each trial of a search for the user's measure reads all their data.
_EVALUATIONS = 16


class Fp16Search:
    """The search for one graph. `guesses` are runs at scales that its inputs may have, and never fail it.

    Each of `notes` has whether a submit is to repeat it. `rules_lifted` is whether the trials lift the rules
    that guess at magnitudes, and every ordinary run could be compared.
    """

    def __init__(
        self,
        trials: RoundingTrials,
        nodes: Sequence[HalfNode],
        usual: SourceRun,
        guesses: Sequence[SourceRun],
    ) -> None:
        self._usual = usual
        self._trials, self._nodes, self._guesses = trials, nodes, guesses
        self._kept: set[str] = set()
        self.notes: list[tuple[str, bool]] = []
        self.rules_lifted = trials.rules_lifted

    @property
    def kept(self) -> tuple[str, ...]:
        """The ids of the nodes to keep, in the graph's order."""
        return tuple(dict.fromkeys(node.id for node in self._nodes if node.id in self._kept))

    @cached_property
    def _costs(self) -> dict[str, int]:
        """Work in coarse classes, so that products of like cost stay in the graph's order."""
        return {name: int(math.log(cost + 1, 4)) for name, cost in self._trials.costs(self._usual).items()}

    def run(
        self, runs: Sequence[SourceRun], evaluator: Evaluator | None
    ) -> tuple[dict[SourceRun, Comparison], Evaluated | None]:
        """How every run compares with the source in the end, and the scores."""
        ordinary = [run for run in runs if not run.is_edge]
        # An underflow is left only where a comparison can show that it does no harm.
        tiny = _near_underflow(self._nodes, ordinary)
        self._kept = _near_overflow(self._nodes, runs) | _fading(self._nodes, runs)
        self._kept |= set() if self.rules_lifted else tiny
        found, before = self._mend(runs), len(self._kept)
        if not all(found[run].errors for run in ordinary):
            self.rules_lifted = False
            self._kept |= tiny
        for guess in self._guesses:
            self._allow_for(guess)
        evaluated = self._meet(evaluator) if evaluator else None
        if self._kept and all(node.id in self._kept for node in self._nodes):
            self.notes.append(
                ("Every node stays in fp32, so the engine gains nothing over an fp32 one.", True)
            )
        return found if len(self._kept) == before else self._trials.run(self._kept, runs), evaluated

    def _mend(self, runs: Sequence[SourceRun]) -> dict[SourceRun, Comparison]:
        while True:
            found = self._trials.run(self._kept, runs)
            wrong = next((run for run in runs if found[run].cause), None)
            if wrong is None:
                return found
            if not (more := self._for_run(self._kept, wrong)):
                on_samples = wrong.name == "samples" and bool(found[wrong].overflow)
                raise UnsoundGraph(_beyond_help(self._nodes, wrong, found[wrong]), on_samples=on_samples)
            self._kept |= more

    def _allow_for(self, guess: SourceRun) -> None:
        """A network that is made for a scale tames it in its first layers, which have few of its weights."""
        more = _near_overflow(self._nodes, [guess]) - self._kept
        if not self._is_heavy(more) and self._trials.run(self._kept | more, [guess])[guess].cause:
            more |= self._for_run(self._kept | more, guess)
        way_out = "Samples under verify would settle that."
        if more and not self._is_heavy(more):
            self._kept |= more
            self.notes.append(
                (f"In case it takes {guess.name}, {len(more)} of its nodes stay in fp32. {way_out}", False)
            )
        elif more and self._trials.run(self._kept, [guess])[guess].overflow:
            self.notes.append(
                (f"It does not seem to be made for {guess.name}, and overflows on that. {way_out}", True)
            )

    def _is_heavy(self, ids: set[str]) -> bool:
        layers = [node for node in self._nodes if node.is_product and node.weights]
        later = sum(node.weights for node in layers[_FIRST_LAYERS:] if node.id in ids)
        return later > max(_FEW_WEIGHTS, _SHARE_OF_WEIGHTS * sum(node.weights for node in layers))

    def _meet(self, evaluator: Evaluator) -> Evaluated:
        def evaluate(more: set[str]) -> Evaluated:
            return evaluator.run(self._trials.graph(self._kept | more).run)

        while not (evaluated := evaluate(set())).has_reserve:
            if batch := evaluated.overflow:
                run = self._trials.original.run("evaluation", [batch.inputs])
                more = _near_overflow(self._nodes, [run]) - self._kept or self._for_run(self._kept, run)
            else:
                more = self._fewest_more(
                    self._kept, set(), lambda more: evaluate(more).has_reserve, _EVALUATIONS
                )
            if not more:
                break
            self._kept |= more
        return evaluated

    def _for_run(self, kept: set[str], run: SourceRun) -> set[str]:
        """The nodes to keep as well, so that `run` comes out right; none if nothing helps."""

        def suffices(more: set[str]) -> bool:
            return not self._trials.run(kept | more, [run])[run].cause

        tiny = _near_underflow(self._nodes, [run])
        return self._fewest_more(kept, tiny, suffices, self._trials.most_trials(run))

    def _fewest_more(
        self, kept: set[str], suspects: set[str], suffices: Callable[[set[str]], bool], most_trials: int
    ) -> set[str]:
        def order(node: HalfNode) -> tuple[bool, float]:
            # Products go last, by their cost, which is unknown within an If or a Loop. The others keep the
            # graph's order: sorted by cost, hundreds of cheap ones would be tried before the one at fault.
            return node.id not in suspects, self._costs.get(node.id, math.inf) if node.is_product else -1

        ordered = [node.id for node in sorted(self._nodes, key=order) if node.id not in kept]
        return _fewest(ordered, suffices, most_trials) if ordered and suffices(set(ordered)) else set()


def _beyond_help(nodes: Sequence[HalfNode], run: SourceRun, found: Comparison) -> str:
    suspects = _near_overflow(nodes, [run]) or _near_underflow(nodes, [run])
    first = next((node.id for node in nodes if node.id in suspects or not suspects), None)
    where = f' from node "{first}" on' if first else ""
    return (
        f"fp16 goes wrong{where}, and keeping nodes in fp32 does not help: for the {run.name} inputs, "
        f"{found.cause}\nTake that tensor out of io_precision, or build bf16 or fp32."
    )


def _touching(
    nodes: Iterable[HalfNode], runs: Iterable[SourceRun], test: Callable[[SourceRun, float, float], bool]
) -> set[str]:
    """`test` gets a tensor's largest magnitude in a run, and at the shapes that the run stands for."""
    tensors = {
        name
        for run in runs
        for name, largest in run.largest.items()
        if test(run, largest, largest * run.growth.get(name, 1))
    }
    return {node.id for node in nodes if not tensors.isdisjoint(node.tensors)}


def _near_overflow(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    def is_near(run: SourceRun, seen: float, estimated: float) -> bool:
        return max(seen, estimated) > (_NEAR_OVERFLOW_IF_LOUD if run.name == LOUD else _NEAR_OVERFLOW)

    return _touching(nodes, runs, is_near)


def _near_underflow(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    """The nodes with a tensor whose every value is too small to keep its digits."""
    return _touching(nodes, runs, lambda run, seen, estimated: 0 < seen < UNDERFLOW)


def _fading(nodes: Iterable[HalfNode], runs: Iterable[SourceRun]) -> set[str]:
    """Those that will underflow at larger shapes than were run, where no trial can show what that does."""
    return _touching(nodes, runs, lambda run, seen, estimated: 0 < estimated < min(seen, UNDERFLOW))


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
