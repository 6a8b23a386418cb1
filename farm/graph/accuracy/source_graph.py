"""The user's graph as the judge of inputs: which ones it takes, and what it gives for them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from farm.graph.accuracy.arrays import Arrays, is_float, is_signal
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.compare import compare, rms_share
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.emulation import Noise, own_half_type
from farm.graph.accuracy.ranked import Answer, in_reference_order, selected_outputs
from farm.graph.accuracy.shapes import Shapes
from farm.graph.accuracy.soundness import refuse_shapes
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.accuracy.ties import NearTies
from farm.graph.accuracy.work_budget import WorkBudget
from farm.graph.info import GraphInfo
from farm.graph.lazy_weights import Weights
from farm.graph.walk import all_graphs

# Noise of this relative size on the inputs moves the outputs about as far as fp16 does.
_NOISE, DRAWS = 1e-3, 3
# TF32 rounds both sides of every product, so not even an fp32 engine is free of this much.
_PRODUCT_NOISE = 4e-4
# Where that noise moves an output's RMS by more, a wrong engine cannot be told from a right one.
_CHAOTIC, _CHAOTIC_IF_QUANTISED = 0.02, 0.1


@dataclass(eq=False)
class SourceRun:
    """Inputs that the graph takes, its outputs for them, and the largest magnitude in each probed tensor.

    It holds `rows` samples. If it stands for larger shapes, `growth` has the factors by which those would
    grow.
    """

    name: str
    inputs: Arrays
    outputs: Arrays
    largest: dict[str, float]
    is_edge: bool = False
    rows: int = 1
    growth: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Stability:
    """How noise moves a run's outputs: for each value in `sensitivity`, and whether too far to compare."""

    sensitivity: Arrays
    chaotic: bool


class SourceGraph:
    """A flattened graph on the CPU, widened to fp32. Making one raises `CannotRun` if it does not load.

    `half_type` is the 16-bit type that it has as it is written, if any.
    """

    def __init__(
        self, model: onnx.ModelProto, weights: Weights, info: GraphInfo, probed: Collection[str] = ()
    ) -> None:
        self._model, self._weights, self._info = model, weights, info
        self.cpu = CpuGraph(model, weights, probed=probed)
        self._ranked, self._near_ties = selected_outputs(model), NearTies(model, weights)
        self.budget, self.half_type = WorkBudget(), own_half_type(model)
        self._stability: dict[SourceRun, Stability] = {}
        self._ties: dict[SourceRun, Arrays] = {}

    def run(self, name: str, attempts: Iterable[Arrays]) -> SourceRun:
        """The first of `attempts` that runs and gives no NaN."""
        failures = []
        for inputs in attempts:
            try:
                outputs, largest, multiplications = self.cpu.measure(inputs)
            except CannotRun as failure:
                failures.append(failure)
                continue
            self.budget.record(inputs, outputs, multiplications.total())
            if not _any(np.isnan, outputs):
                return SourceRun(name, inputs, outputs, largest)
            failures.append(CannotRun("the graph gives NaN"))
        raise failures[-1]

    def refuse_shapes(self, what: str, shapes: Shapes, failure: CannotRun) -> None:
        refuse_shapes(self._model, self._info, what, shapes, failure)

    def guesses(self, maker: InputMaker, base: SourceRun) -> Iterator[SourceRun]:
        for name, inputs in maker.guesses(base.inputs):
            with suppress(CannotRun):
                if self.budget.allows(name, inputs, 2):
                    yield replace(self.run(name, [inputs]), growth=base.growth)

    def depends_on_inputs(self, run: SourceRun, maker: InputMaker) -> bool:
        """Whether its outputs hold anything, and some other inputs of its shapes give others."""
        others = chain([maker.redrawn(run.inputs)], (inputs for _, inputs in maker.edges(run.inputs)))
        for inputs in others if any(array.any() for array in run.outputs.values()) else ():
            with suppress(CannotRun):
                outputs = self.cpu.run(inputs)
                if not all(np.array_equal(outputs[name], array) for name, array in run.outputs.items()):
                    return True
        return False

    def shows_all(self, run: SourceRun, maker: InputMaker) -> bool:
        """Whether runs show all of the graph at work: it has no branches, and no output stands still."""
        if len(list(all_graphs(self._model))) > 1:
            return False
        try:
            outputs = self.cpu.run(maker.redrawn(run.inputs))
        except CannotRun:
            return False
        return not any(np.array_equal(outputs[name], array) for name, array in run.outputs.items())

    def case(self, run: SourceRun, profile: int = 0, *, sensitive: bool = True) -> Case:
        """What an engine has to give for a run's inputs."""
        if run not in self._ties:
            self._ties[run] = self._near_ties.of(run.inputs, self._expected(run), flat=run.is_edge)
        sensitivity = self.stability(run).sensitivity if sensitive else {}
        leeway = (sensitivity, self._ties[run], self._ranked)
        return Case(
            run.name, profile, run.inputs, self._expected(run), *leeway, is_edge=run.is_edge, rows=run.rows
        )

    def edges(
        self, maker: InputMaker, base: SourceRun, *, runs_each: int, least: int = 0
    ) -> Iterator[SourceRun]:
        """The edge inputs that the graph takes: the first `least`, and those that the budget allows."""
        for index, (name, inputs) in enumerate(maker.edges(base.inputs)):
            if not self.budget.allows(name, inputs, runs_each, regardless=index < least):
                continue
            try:
                run = self.run(name, [inputs])
            except CannotRun:
                continue
            run.is_edge = True
            if _any(np.isinf, base.outputs) or not _any(np.isinf, run.outputs):
                yield run

    def _expected(self, run: SourceRun) -> Arrays:
        """The outputs that a right engine must agree with. At an edge, ties decide the others."""
        if not run.is_edge:
            return run.outputs
        steady = {n: a for n, a in run.outputs.items() if is_float(a.dtype) and n not in self._ranked}
        return steady | self.finite_or_not(run)

    def finite_or_not(self, run: SourceRun) -> Arrays:
        """What to expect where values cannot be compared: the outputs that are rightly not finite."""
        return {name: array for name, array in run.outputs.items() if _any(np.isinf, {name: array})}

    def stability(self, run: SourceRun) -> Stability:
        if run not in self._stability:
            self._stability[run] = self._measure_stability(run, self._noisy_throughout)
        return self._stability[run]

    def steadier(self, run: SourceRun, maker: InputMaker) -> SourceRun | None:
        """For a chaotic run, one at a smaller scale that is not. Hidden states are often far below 1."""
        for inputs in maker.softer(run.inputs) if self.stability(run).chaotic else ():
            with suppress(CannotRun):
                if self.budget.allows("softer inputs", inputs, 1 + DRAWS):
                    softer = self.run(run.name, [inputs])
                    if not self.stability(softer).chaotic and self.depends_on_inputs(softer, maker):
                        return softer
        return None

    def is_chaotic_in_inputs(self, run: SourceRun) -> bool:
        """Whether noise on the inputs alone moves the outputs too far. No wider node would help then."""
        return self.stability(run).chaotic and self._measure_stability(run, self._noisy_embeddings).chaotic

    def holds_in_own_types(self, run: SourceRun) -> bool:
        """Whether a 16-bit graph, rounding as it is written, comes close to its widened self."""
        if not self.half_type:
            return True
        try:
            rounded = self._rounding.run(run.inputs)
        except CannotRun:
            return False
        return not compare(rounded, self.case(run), self._info.precision).failure

    @cached_property
    def _rounding(self) -> CpuGraph:
        return CpuGraph(self._model, self._weights, rounding=True)

    @cached_property
    def _noisy_embeddings(self) -> CpuGraph:
        return CpuGraph(self._model, self._weights, noise=Noise(_NOISE))

    @cached_property
    def _noisy_throughout(self) -> CpuGraph:
        return CpuGraph(self._model, self._weights, noise=Noise(_NOISE, _PRODUCT_NOISE))

    def _measure_stability(self, run: SourceRun, noisy: CpuGraph) -> Stability:
        expected, rng = self._expected(run), np.random.default_rng(0)
        limit = _CHAOTIC_IF_QUANTISED if self._info.quantised else _CHAOTIC
        sensitivity: Arrays = {}
        chaotic = False
        for _ in range(self.budget.most_runs(run.inputs, DRAWS, 1) if expected else 0):
            try:
                moved = noisy.run(self._noisy(run, rng))
            except CannotRun:
                return Stability({}, chaotic=True)
            ties = {name: bounds[0] for name, bounds in self.case(run, sensitive=False).ties.items()}
            (ordered,), unpaired = in_reference_order([Answer(moved, expected, ties)], self._ranked, limit)
            moved, chaotic = dict(ordered), chaotic or bool(unpaired)
            for name, want in expected.items():
                if moved[name].shape != want.shape:
                    chaotic = True
                elif is_float(want.dtype):
                    change = _change(moved[name], want, ties.get(name))
                    sensitivity[name] = np.maximum(change, sensitivity.get(name, change))
                    chaotic |= rms_share(moved[name], want, ties.get(name)) > limit
                elif name not in ties:
                    chaotic |= int(np.count_nonzero(moved[name] != want)) > limit * want.size
        if run.is_edge:
            sensitivity = {name: _pooled(moved_by, expected[name]) for name, moved_by in sensitivity.items()}
        return Stability(sensitivity, chaotic)

    def _noisy(self, run: SourceRun, rng: np.random.Generator) -> Arrays:
        inputs = dict(run.inputs)
        for tensor in filter(is_signal, self._info.inputs):
            array = inputs[tensor.name].astype(np.float32)
            noise = _NOISE * rng.standard_normal(array.shape, np.float32)
            if run.is_edge and not array.any():
                inputs[tensor.name] = np.abs(noise)
            elif run.is_edge or not np.isin(array, (0, 1)).all():  # A mask may go by any name.
                inputs[tensor.name] = array * (1 + noise)
        return inputs


def _change(moved: NDArray[Any], want: NDArray[Any], ties: NDArray[Any] | None) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        change = np.nan_to_num(moved.astype(np.float32) - want.astype(np.float32), posinf=0, neginf=0)
    return np.asarray(np.abs(change if ties is None else change - np.clip(change, ties[0], ties[1])))


def _pooled(moved_by: NDArray[Any], want: NDArray[Any]) -> NDArray[Any]:
    """On flat inputs all rows are alike. If some are ill-conditioned, rounding may tip any of them."""
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    if want.ndim < 2 or moved_by.max(initial=0) <= _CHAOTIC * scale:
        return moved_by
    return np.array(np.broadcast_to(moved_by.max(tuple(range(want.ndim - 1))), want.shape))


def _any(test: np.ufunc, outputs: Arrays) -> bool:
    return any(test(array).any() for array in outputs.values() if is_float(array.dtype))
