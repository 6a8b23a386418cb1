"""Trying a graph on the CPU at chosen shapes."""

from collections.abc import Mapping
from pathlib import Path

from onnx import TensorProto

from farm.graph import lazy_weights
from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.cpu import CannotRun, CpuGraph
from farm.graph.accuracy.emulation import HALF_TYPES
from farm.graph.accuracy.findings import GraphTooLarge
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.memory import require_memory
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import Source
from farm.graph.passes.mixed_precision import named_nodes
from farm.graph.passes.pipeline import rewrite_errors
from farm.graph.walk import all_nodes


class GraphTrial:
    """The graph at `path`, with the inputs of `source`, ready to run in fp32. Failures are `CannotRun`."""

    def __init__(self, path: Path, source: Source) -> None:
        try:
            require_memory(source)
        except GraphTooLarge as error:
            raise CannotRun(str(error)) from error
        with rewrite_errors(path):
            model, weights = lazy_weights.load(path)
            model = named_nodes(model)
        # A repair may add casts to the graph's own 16-bit type, which must not count as differences.
        for node in all_nodes(model):
            for attribute in node.attribute:
                if (node.op_type, attribute.name) == ("Cast", "to") and attribute.i in HALF_TYPES:
                    attribute.i = TensorProto.FLOAT
        self._cpu = CpuGraph(model, weights)
        self._maker = InputMaker(source.info, input_domains(path))

    def inputs(self, shapes: Mapping[str, tuple[int, ...]], seed: int = 0) -> Arrays:
        return self._maker.ordinary(shapes, seed)

    def run(self, inputs: Arrays) -> Arrays:
        try:
            return self._cpu.run(inputs)
        except GraphTooLarge as error:
            raise CannotRun(str(error)) from error
        except CannotRun as error:
            raise CannotRun(f'node "{error.node}": {error}' if error.node else str(error)) from error
