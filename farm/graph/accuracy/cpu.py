"""Running a graph on the CPU with ONNX Runtime."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.emulation import HALF_TYPES, Noise, emulate
from farm.graph.accuracy.findings import GraphTooLarge
from farm.graph.lazy_weights import Weights
from farm.graph.walk import all_nodes
from farm.system.host import host_cpus
from farm.util.extras import require

_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_FAILED_NODE = re.compile(r"while running \w+ node\. Name:'(.*?)' Status Message: (.*)")
# The place in ONNX Runtime's source, and the C++ condition that failed there.
_INTERNALS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?(?: was false\. |\) (?=[A-Z]))"
)
_NO_MEMORY = ("bad_alloc", "bad allocation", "Failed to allocate memory")


class CannotRun(Exception):
    """ONNX Runtime's refusal of a graph or of its inputs, in one line. `node` is the one that failed."""

    def __init__(self, cause: str, node: str | None = None) -> None:
        super().__init__(cause)
        self.node = node


class Measurement(NamedTuple):
    """One run's outputs, each probed tensor's largest magnitude, and each product's multiplications."""

    outputs: Arrays
    largest: dict[str, float]
    multiplications: Counter[str]


class CpuGraph:
    """A graph that is ready to run in fp32, or with `rounding` as its own 16-bit types would.

    The largest magnitude of each tensor in `probed` is measured on every run.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        weights: Weights,
        *,
        rounding: bool = False,
        probed: Collection[str] = (),
        noise: Noise | None = None,
    ) -> None:
        self._outputs = [value.name for value in model.graph.output]
        self._weights = weights
        declared = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        self._rounded = {name: dtype for name, dtype in declared.items() if rounding and dtype in HALF_TYPES}
        require("build", "onnxruntime")
        try:
            self._emulation = emulate(model, weights, rounding=rounding, probed=probed, noise=noise)
            self._session = _session(self._emulation.model)
        except Exception as error:  # Neither library has a common type for its errors.
            for node in all_nodes(model):
                if node.domain not in _KNOWN_DOMAINS:
                    cause = f"ONNX Runtime does not have the custom operator {node.domain}.{node.op_type}"
                    raise CannotRun(cause) from error
            raise CannotRun(f"ONNX Runtime cannot run the graph: {_refusal(error)}") from error

    def run(self, inputs: Arrays) -> Arrays:
        return self.measure(inputs).outputs

    def measure(self, inputs: Arrays) -> Measurement:
        emulation, binding = self._emulation, self._session.io_binding()
        buffers = []
        for value in emulation.model.graph.input:
            declared = value.type.tensor_type
            if value.name in emulation.weights:
                array = self._weights.buffer(emulation.weights[value.name])
                shape = [dimension.dim_value for dimension in declared.shape.dim]
            else:
                array = inputs[value.name]
                for dtype in (self._rounded.get(value.name, declared.elem_type), declared.elem_type):
                    with np.errstate(over="ignore"):
                        array = np.asarray(array, helper.tensor_dtype_to_np_dtype(dtype), order="C")
                shape = list(array.shape)
            buffers.append(array)
            binding.bind_input(value.name, "cpu", 0, declared.elem_type, shape, array.ctypes.data)
        names = list(dict.fromkeys(value.name for value in emulation.model.graph.output))
        for name in names:
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding)
            results = dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))
        except Exception as error:
            raise _refusal(error) from error
        largest = {tensor: float(results[name]) for tensor, name in emulation.probes.items()}
        work = Counter[str]()
        for each in emulation.products:
            work[each.node] += int(results[each.size]) * math.prod(results[each.shape][each.axes].tolist())
        return Measurement({name: results[name] for name in self._outputs}, largest, work)


def _session(model: onnx.ModelProto) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Fusions change the arithmetic, most of all in quantised graphs, and remove the casts that round.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # This runs the nodes in the order written, in which widened weights and probed tensors die early.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.intra_op_num_threads = host_cpus()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _refusal(error: Exception) -> CannotRun:
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or any(words in text for words in _NO_MEMORY):
        raise GraphTooLarge("the graph is too large to run on this machine's CPU: it ran out of memory")
    failed = _FAILED_NODE.search(text)
    cause = _INTERNALS.sub("", failed[2] if failed else text)[:300].rstrip(". ")
    return CannotRun(cause or type(error).__name__, failed[1] if failed else None)
