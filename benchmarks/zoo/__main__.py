"""Submit the models that export.py wrote, and compare their engines on real inputs that no submit saw.

    python -m benchmarks.zoo FOLDER [NAME...]

With a GPU, each engine is checked, pulled and run. Without one it is built, and the graph that TensorRT
was given runs on the CPU with true fp16 rounding. It prints a Markdown table, and exits with 1 if an engine
is missing or wrong, or a planted fault passes.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import farm
from farm.builder.toolchain import find_gpus
from farm.graph import lazy_weights
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.compare import compare_case, rms_share
from farm.graph.accuracy.cpu import CpuGraph
from farm.graph.accuracy.source_graph import SourceGraph
from farm.graph.inspect import inspect_graph
from farm.graph.passes.mixed_precision import named_nodes
from farm.records import RTX

PRECISIONS = ("fp16", "fp32")
DIMS = {
    "batch": [1, 2, 4],
    "sequence": [1, 32, 64],
    "past_sequence": [0, 16, 128],
    "total_sequence": [1, 48, 192],
    "samples": [4_000, 16_000, 80_000],
}
HEADINGS = (
    "model",
    "fp16 size",
    "nodes kept in fp32",
    "precision",
    "largest error",
    "RMS error",
    "verdict",
    "planted faults caught",
)


def write_jobs(graphs: dict[str, Path], path: Path, on_gpu: bool) -> Path:
    """No samples and no hints: only each graph and its ranges."""
    models = {}
    for name, graph in graphs.items():
        named = {size for tensor in inspect_graph(graph).inputs for size in tensor.shape}
        dims = {size: DIMS[size] for size in DIMS if size in named}
        # A failed build holds back its whole model, so each precision is a model of its own.
        for precision in PRECISIONS:
            models[f"{name}-{precision}"] = {"onnx": str(graph), "precision": precision, "dims": dims}
    target = {"runtime": RTX, "cc": "8.9"}
    if on_gpu:
        device = farm.device()
        target |= {"gpu": device.gpu, "cc": device.cc, "allow_unsupported_gpu": True}
    path.write_text(json.dumps({"models": models, "targets": {"zoo": target}}))
    return path


def real_case(graph: Path) -> Case:
    model, weights = lazy_weights.load(graph)
    source = SourceGraph(named_nodes(model), weights, inspect_graph(graph))
    run = source.run("real", [dict(np.load(graph.with_name("real.npz")))])
    return source.case(run)


def run_on_gpu(build, case: Case, jobs: Path, store: Path) -> dict:
    with farm.load(build.model, precision=build.precision, store=store, require_check="compared") as engine:
        return {name: np.array(array) for name, array in engine(**case.inputs).items()}


def run_with_rounding(build, case: Case, jobs: Path, store: Path) -> dict:
    found = farm.analyze(build.model, precision=build.precision, jobs=jobs, store=store, out=jobs.parent)
    model, weights = lazy_weights.load(found.analyses[0].path)
    return CpuGraph(named_nodes(model), weights, rounding=True).run(case.inputs)


def planted_faults(output: np.ndarray) -> list[np.ndarray]:
    """Zeros, a scale of 1.1, one NaN, one row in another's place, and two classes swapped."""
    rows = output.reshape(-1, output.shape[-1])
    with_nan, wrong_row, swapped = rows.copy(), rows.copy(), rows.copy()
    with_nan[-1, -1] = np.nan
    wrong_row[0] = rows[np.abs(rows - rows[0]).sum(axis=1).argmax()]
    classes = [rows[0].argmax(), rows[0].argmin()]
    swapped[:, classes] = rows[:, classes[::-1]]
    faults = [rows * 0, rows * 1.1, with_nan, wrong_row, *([swapped] if rows.shape[1] > 1 else [])]
    return [fault.reshape(output.shape) for fault in faults]


def judge(case: Case, actual: dict, precision: str) -> tuple[list[str], bool]:
    """The cells of one engine, and whether all is well. Faults are planted in the first output."""
    found, first = compare_case(case, actual, precision), next(iter(case.expected))
    faults = planted_faults(actual[first])
    caught = sum(bool(compare_case(case, actual | {first: fault}, precision).failure) for fault in faults)
    # An output with NaN has no error figure.
    largest = max((error.max_rel for error in found.errors.values()), default=np.nan)
    rms = max(rms_share(actual[name], want) for name, want in case.expected.items())
    cells = [f"{largest:.2%}", f"{rms:.2%}", found.cause or "passes", f"{caught} of {len(faults)}"]
    return cells, not found.failure and caught == len(faults)


def print_row(cells) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def report(graphs: dict[str, Path], folder: Path) -> bool:
    on_gpu, store = bool(find_gpus()), folder / "store"
    jobs = write_jobs(graphs, folder / "zoo.yaml", on_gpu)
    result = farm.submit(jobs=jobs, store=store, require_check="compared" if on_gpu else None)
    print(f"On {farm.device().gpu}:\n" if on_gpu else "With fp16 rounding on the CPU:\n")
    print_row(HEADINGS)
    print_row("---" for _ in HEADINGS)
    well, builds = result.ok, {build.model: build for build in result.builds}
    for name, graph in graphs.items():
        half, full = (builds[f"{name}-{precision}"] for precision in PRECISIONS)
        size = f"{half.size / full.size:.0%}" if half.size and full.size else "-"
        about = [name, size, str(len(half.analysis.kept_fp32)) if half.analysis else "-"]
        case = real_case(graph)
        for build in (half, full) if on_gpu or full.error else (half,):
            if build.error:
                cells = ["-", "-", f"not published: {' '.join(build.error.split())}", "-"]
            else:
                actual = (run_on_gpu if on_gpu else run_with_rounding)(build, case, jobs, store)
                cells, right = judge(case, actual, build.precision)
                well &= right
            print_row([*(about if build is half else [""] * len(about)), build.precision, *cells])
    return well


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    arguments = parser.parse_args()
    root = arguments.folder.absolute()
    names = arguments.names or sorted(path.parent.name for path in root.glob("*/real.npz"))
    graphs = {name: root / name / "model.onnx" for name in names}
    if not graphs or not all(graph.is_file() for graph in graphs.values()):
        parser.error(f"{root} lacks models. Export them with:  make zoo")
    with tempfile.TemporaryDirectory(dir=root) as folder:
        return int(not report(graphs, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
