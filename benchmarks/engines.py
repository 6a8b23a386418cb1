"""The farm's fp16 engines, untuned and tuned, against hand builds and torch.compile.

    python -m benchmarks.engines FOLDER [NAME...]

A hand build is `polygraphy convert` of ONNX Runtime's fp16 conversion. The farm runs that command too, on the
graph as it is, so that the engine gets a check. This needs a GPU, TensorRT, and what architectures.py needs.
Exports and builds that FOLDER holds are used again. The architectures go side by side, and their timings take
turns. The table of all times goes to stderr.
"""

import json
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import farm
from benchmarks.architectures import ARCHITECTURES
from farm.builder.process import Builder
from farm.builder.toolchain import find_gpus, find_toolchains
from farm.compat.gpus import RTX_CCS
from farm.compat.profiles import opt_shapes, tightest_profile
from farm.deploy.tuning_summary import describe_trial
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.inspect import inspect_graph
from farm.records import CLASSIC, RTX
from farm.store.store import open_store
from farm.system.host import host_cpus
from farm.worker.engine_requests import timing_lock, write_inputs
from farm.worker.timing import summarize

COLUMNS = ("untuned", "tuned", "hand", "hand-exact", "torch.compile")
SHAPES = ("opt", "batch 1")
GOALS = {("hand", "opt"): 1.45, ("hand", "batch 1"): 1.8, ("torch.compile", "opt"): 1.05}
AT_WORST = 1 / 1.03
STARTED = time.monotonic()
# A column's milliseconds at each of the shapes, or why it has none.
Times = dict[str, tuple[float, ...] | str]


def say(folder: Path, text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s {folder.name}: {text}", file=sys.stderr, flush=True)


def architecture(*arguments: object) -> str:
    command = [sys.executable, "-m", "benchmarks.architectures", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout


def convert_by_hand(folder: Path) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True))
    half.topological_sort()
    onnx.save(half.model, folder / "hand.onnx")


def build(folder: Path, target: dict) -> dict[str, str]:
    """Publish the engine of each column, and give the errors of those that fail."""
    if not (folder / "hand.onnx").is_file():
        architecture("export", folder.name, folder)
        convert_by_hand(folder)
        say(folder, "exported")
    dims = json.loads((folder / "dims.json").read_text())
    ours = {"onnx": "model.onnx", "precision": "fp16", "dims": dims}
    hand = {"onnx": "hand.onnx", "analyze": False, "dims": dims}
    exact = hand | {"hot": [{"batch": size} for size in dims["batch"][:2]]}
    models = dict(zip(COLUMNS, (ours, ours | {"tune": True}, hand, exact), strict=False))
    (folder / "job.yaml").write_text(json.dumps({"models": models, "targets": {"gpu": target}}))

    def progress(event: farm.Event) -> None:
        if event.finished or event.activity == "warning":
            say(folder, f"{event.activity} {event.name} {event.detail}")

    options = {"jobs": folder / "job.yaml", "store": folder / "store", "progress": progress}
    reports = farm.build(**options, require_check="compared").builds
    for tuning in (report.tuning for report in reports if report.tuning):
        for trial in tuning.candidates:
            say(folder, describe_trial(trial, tuning))
    return {report.model: report.error for report in reports if report.error}


def measure(folder: Path) -> Times:
    """The published engines, timed anew and in turn."""
    store, graph = open_store(folder / "store"), folder / "model.onnx"
    entries = farm.ls(store=store).engines
    opt = opt_shapes(entries[0].profiles[0])
    shapes = [opt, {name: (1, *sizes[1:]) for name, sizes in opt.items()}]
    maker = InputMaker(inspect_graph(graph), input_domains(graph))
    inputs = write_inputs(entries[0], folder, map(maker.ordinary, shapes))

    def described(entry: farm.Entry) -> dict:
        store.get_file(entry.sha256, engine := folder / f"{entry.model}.engine")
        profiles = (tightest_profile(entry.profiles, sizes) for sizes in shapes)
        cases = [
            {"profile": profile, "inputs": files} for profile, files in zip(profiles, inputs, strict=True)
        ]
        return {"engine": str(engine), "cases": cases}

    (gpu, *_), (toolchains, _) = find_gpus(), find_toolchains()
    toolchain = next(each for each in toolchains if each.version == entries[0].built_for.version)
    request = {"op": "time", "host_code": False, "plugins": [], "lock": str(timing_lock(gpu))}
    request["engines"] = list(map(described, entries))
    results = Builder(folder, gpu, {}, {}).call(toolchain, request, folder, keep_warm=False)["engines"]
    return {
        entry.model: result.get("error") or summarize(result["rounds"]).latency_ms
        for entry, result in zip(entries, results, strict=True)
    }


def compare(target: dict, folder: Path) -> Times:
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(architecture, "time", folder.name, timing_lock(find_gpus()[0]))
        times: Times = dict(build(folder, target))
        times |= measure(folder) if len(times) < len(COLUMNS) - 1 else {}
        times["torch.compile"] = str(compiled.exception() or "") or tuple(json.loads(compiled.result()))
    say(folder, str(times))
    return times


def print_table(times: dict[str, Times]) -> None:
    lines = [("architecture, ms at " + " / ".join(SHAPES), *COLUMNS), ("---",) * (1 + len(COLUMNS))]
    for name, found in times.items():
        cells = (found[column] for column in COLUMNS)
        lines.append((name, *("fails" if isinstance(c, str) else f"{c[0]:.3g} / {c[1]:.3g}" for c in cells)))
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", file=sys.stderr)


def ratios(times: dict[str, Times]):
    """The mean of the architectures in which both sides pass, and the worst against the hand build."""

    def pairs(ours: str, theirs: str, shape: str) -> dict[str, tuple[float, float]]:
        both = {name: (found[ours], found[theirs]) for name, found in times.items()}
        passed = {name: pair for name, pair in both.items() if not any(isinstance(c, str) for c in pair)}
        return {name: tuple(c[SHAPES.index(shape)] for c in pair) for name, pair in passed.items()}

    def row(work: str, theirs: str, pair, goal: float) -> dict:
        ours, baseline = pair
        return {
            "work": work,
            "baseline": theirs,
            "unit": "ms",
            "ours_ms": ours,
            "baseline_ms": baseline,
            "goal": goal,
        }

    for (theirs, shape), goal in GOALS.items():
        if found := pairs("tuned", theirs, shape):
            mean = map(geometric_mean, zip(*found.values(), strict=True))
            yield row(f"tuned at {shape}, geometric mean of {len(found)} of {len(times)}", theirs, mean, goal)
    for ours, shape in ((ours, shape) for ours in COLUMNS[:2] for shape in SHAPES):
        if found := pairs(ours, "hand", shape):
            name, pair = max(found.items(), key=lambda each: each[1][0] / each[1][1])
            yield row(f"{ours} at {shape}, the worst: {name}", "hand", pair, AT_WORST)


def run(folder: Path, names=tuple(ARCHITECTURES)):
    device = farm.device()
    runtime = CLASSIC if CLASSIC in device.runtimes else RTX
    target = {"runtime": runtime, "gpu": device.gpu, "cc": device.cc}
    if runtime == RTX and device.cc not in RTX_CCS:
        target["allow_unsupported_gpu"] = True
    say(folder, f"{target}, version {device.runtimes[runtime]}")
    with ProcessPoolExecutor(max(host_cpus() // 2, 1), multiprocessing.get_context("spawn")) as pool:
        found = pool.map(partial(compare, target), [folder / name for name in names])
        times = dict(zip(names, found, strict=True))
    print_table(times)
    return ratios(times)


if __name__ == "__main__":
    for each in run(Path(sys.argv[1]).absolute(), sys.argv[2:] or tuple(ARCHITECTURES)):
        print(f"{each['work']}: {each['baseline_ms'] / each['ours_ms']:.2f}x {each['baseline']}")
