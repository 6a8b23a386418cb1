"""What the original graph computes on a CPU: the truth that an engine is compared with."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from farm.graph import lazy_weights
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.sample_files import Arrays
from farm.graph.info import GraphInfo
from farm.graph.read_structure import read_structure
from farm.graph.walk import all_nodes
from farm.util.extras import require
from farm.util.files import TEMPORARY_PREFIX, cache_root
from farm.util.text import format_size

# onnx.reference is written in NumPy, and too slow for more.
_EVALUATOR_BYTES = 128 << 20
# ONNX Runtime holds the weights as read and as packed, and widens fp16 ones.
_MEMORY_FACTOR = 3
_KNOWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_CGROUP = Path("/sys/fs/cgroup")


class NoReference(Exception):
    """The graph cannot be run here. The message is the reason, in one line."""


def reference_outputs(graph: Path, info: GraphInfo, source_size: int, cases: Sequence[Case]) -> list[Arrays]:
    """The outputs for each case: those that the user expects, else computed ones."""
    feeds = [case.inputs for case in cases if case.expected is None]
    computed = iter(_compute(graph, info, source_size, feeds) if feeds else ())
    return [next(computed) if case.expected is None else case.expected for case in cases]


def _compute(graph: Path, info: GraphInfo, source_size: int, feeds: list[Arrays]) -> list[Arrays]:
    if kinds := [kind for kind in info.quantised if kind in ("fp8", "fp4")]:
        raise NoReference(f"ONNX Runtime gives no reference for a graph quantised to {' and '.join(kinds)}")
    needed, free = _MEMORY_FACTOR * source_size, _free_memory()
    if needed > free:
        raise NoReference(
            f"the graph is too large to run on this machine's CPU: it needs about {format_size(needed)} "
            f"of memory, and {format_size(free)} is free"
        )
    require("build", "onnxruntime")
    with contextlib.ExitStack() as stack:
        # Neither library has a common type for its errors.
        try:
            if _has_links(graph, info):
                graph = _copy(graph, stack)
            return _run_onnxruntime(graph, feeds)
        except Exception as error:
            failure = error
        if source_size <= _EVALUATOR_BYTES:
            with contextlib.suppress(Exception):
                return _run_evaluator(graph, feeds)
        raise NoReference(_reason(graph, failure)) from failure


def _free_memory() -> int:
    """In a container, the limit that gets a process killed is the control group's."""
    import psutil

    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError, KeyError):
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return max(free, 0)


def _has_links(graph: Path, info: GraphInfo) -> bool:
    """Whether external data lies behind links, which ONNX's loaders follow only in some layouts."""
    folder = graph.parent.resolve()
    files = [folder / name for name in (graph.name, *info.data_files)]
    return bool(info.data_files) and any(file.resolve() != file or file.stat().st_nlink > 1 for file in files)


def _copy(graph: Path, stack: contextlib.ExitStack) -> Path:
    """The same model in real files, until `stack` closes. The system's temporary folder may be memory."""
    cache_root().mkdir(parents=True, exist_ok=True)
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=cache_root()))
    model, weights = lazy_weights.load(graph)
    weights.save(model, Path(folder, "model.onnx"))
    return Path(folder, "model.onnx")


def _run_onnxruntime(graph: Path, feeds: list[Arrays]) -> list[Arrays]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Fusions change the arithmetic, most of all in quantised graphs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    if hasattr(os, "sched_getaffinity"):
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, feed), strict=True)) for feed in feeds]


def _run_evaluator(graph: Path, feeds: list[Arrays]) -> list[Arrays]:
    import onnx
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(graph, format="protobuf"))
    with np.errstate(all="ignore"):
        results = [evaluator.run(None, feed) for feed in feeds]
    return [dict(zip(evaluator.output_names, map(np.asarray, result), strict=True)) for result in results]


def _reason(graph: Path, failure: Exception) -> str:
    model = read_structure(graph)
    local = {(function.domain, function.name) for function in model.functions}
    for node in all_nodes(model):
        if node.domain not in _KNOWN_DOMAINS and (node.domain, node.op_type) not in local:
            return f"ONNX Runtime does not have the custom operator {node.domain}.{node.op_type}"
    cause = " ".join(str(failure).split()).replace(str(graph), graph.name)
    return f"ONNX Runtime cannot run the graph: {cause[:300] or type(failure).__name__}"
