"""The user's graph as the judge of inputs: which ones it takes, and what it gives for them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from farm.graph.accuracy.compare import compare, row_changes
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.emulation import Noise, own_half_type
from farm.graph.accuracy.sample_files import Arrays, is_float
from farm.graph.accuracy.synthetic import InputMaker, is_signal
from farm.graph.accuracy.work_budget import WorkBudget
from farm.graph.info import GraphInfo
from farm.graph.lazy_weights import Weights
from farm.graph.walk import all_nodes

# Noise of this relative size on the inputs moves the outputs about as far as fp16 does.
_NOISE, DRAWS = 1e-3, 3
# TF32 rounds both sides of every product, so not even an fp32 engine is free of this much.
_PRODUCT_NOISE = 4e-4
# Where that noise moves an output's RMS by more, a wrong engine cannot be told from a right one.
_CHAOTIC, _CHAOTIC_IF_QUANTISED = 0.02, 0.1
# Flat inputs give ties, which these break differently on every machine.
_SELECTORS = ("TopK", "NonMaxSuppression", "NonZero", "Unique")


@dataclass(eq=False)
class SourceRun:
    """Inputs that the graph takes, its outputs for them, and the largest magnitude in each probed tensor."""

    name: str
    inputs: Arrays
    outputs: Arrays
    largest: dict[str, float]
    is_edge: bool = False


@dataclass(frozen=True)
class Stability:
    """How noise moves a run's outputs: for each row in `sensitivity`, and whether too far to compare."""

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
        self._cpu = CpuGraph(model, weights, probed=probed)
        self._selects = any(node.op_type in _SELECTORS for node in all_nodes(model))
        self.budget, self.half_type = WorkBudget(), own_half_type(model)
        self._stability: dict[SourceRun, Stability] = {}

    def run(self, name: str, attempts: Iterable[Arrays]) -> SourceRun:
        """The first of `attempts` that gives no NaN."""
        for inputs in attempts:
            outputs, largest, multiplications = self._cpu.measure(inputs)
            self.budget.record(inputs, multiplications)
            if not _any(np.isnan, outputs):
                return SourceRun(name, inputs, outputs, largest)
        raise CannotRun("the graph gives NaN")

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

    def expected(self, run: SourceRun) -> Arrays:
        """The outputs that a right engine must agree with. At an edge, ties decide the others."""
        if not run.is_edge:
            return run.outputs
        floats = {name: array for name, array in run.outputs.items() if is_float(array.dtype)}
        return self.finite_or_not(run) if self._selects else floats

    def finite_or_not(self, run: SourceRun) -> Arrays:
        """What to expect where values cannot be compared: the outputs that are rightly not finite."""
        return {name: array for name, array in run.outputs.items() if _any(np.isinf, {name: array})}

    def stability(self, run: SourceRun) -> Stability:
        if run not in self._stability:
            self._stability[run] = self._measure_stability(run, self._noisy_throughout)
        return self._stability[run]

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
        sensitivity = self.stability(run).sensitivity
        return not compare(rounded, self.expected(run), self._info.precision, sensitivity=sensitivity).failure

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
        expected, rng = self.expected(run), np.random.default_rng(0)
        limit = _CHAOTIC_IF_QUANTISED if self._info.quantised else _CHAOTIC
        sensitivity: Arrays = {}
        chaotic = False
        for _ in range(self.budget.most_runs(run.inputs, DRAWS, 1) if expected else 0):
            try:
                moved = noisy.run(self._noisy(run, rng))
            except CannotRun:
                return Stability({}, chaotic=True)
            for name, want in expected.items():
                if moved[name].shape != want.shape:
                    chaotic = True
                elif is_float(want.dtype):
                    rows, share = row_changes(moved[name], want)
                    sensitivity[name] = np.maximum(rows, sensitivity.get(name, rows))
                    chaotic |= share > limit
                else:
                    chaotic |= int(np.count_nonzero(moved[name] != want)) > limit * want.size
        if run.is_edge:
            sensitivity = {name: _pooled(rows, expected[name]) for name, rows in sensitivity.items()}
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


def _pooled(rows: NDArray[Any], want: NDArray[Any]) -> NDArray[Any]:
    """On flat inputs all rows are alike. If some are ill-conditioned, rounding may tip any of them."""
    worst = rows.max(axis=1, keepdims=True, initial=0)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.repeat(worst, rows.shape[1], axis=1) if worst[0, 0] > _CHAOTIC * scale else rows


def _any(test: np.ufunc, outputs: Arrays) -> bool:
    return any(test(array).any() for array in outputs.values() if is_float(array.dtype))
