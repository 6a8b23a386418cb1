"""The farm's fp16 engines, untuned and tuned, against hand builds and torch.compile.

    python -m benchmarks.engines FOLDER [NAME...]

A hand build is `polygraphy convert` of ONNX Runtime's fp16 conversion. Every engine is held to the reference
of the farm's check. This needs a GPU, TensorRT, and what architectures.py needs. Exports and the farm's
builds that FOLDER holds are used again. The architectures are built side by side, and timed when all are
ready. The table of all times goes to stderr.
"""

import json
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import farm
from benchmarks.architectures import ARCHITECTURES
from farm.builder.process import ENGINE_FILE, GRAPH_FILE, Builder
from farm.builder.toolchain import find_gpus, find_toolchains
from farm.compat.gpus import RTX_CCS
from farm.compat.profiles import exact_profile, opt_shapes, tightest_profile
from farm.deploy.tuning_summary import describe_trial
from farm.errors import FarmError
from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.compare import compare_case
from farm.graph.accuracy.reference import read_reference
from farm.records import CLASSIC, RTX, BuildRecord, EngineArtifact, ReferenceRecord
from farm.store import layout
from farm.store.store import open_store
from farm.system.host import host_cpus
from farm.worker.engine_requests import read_outputs, timing_lock, write_inputs
from farm.worker.timing import summarize

ENGINES = ("untuned", "tuned", "hand", "hand-exact")
COLUMNS = (*ENGINES, "torch.compile")
KERNELS = "kernels"
SHAPES = ("opt", "batch 1")
GOALS = {("hand", "opt"): 1.45, ("hand", "batch 1"): 1.8, ("torch.compile", "opt"): 1.05}
GOALS |= {("hand-exact", shape): None for shape in SHAPES}
AT_WORST = 1 / 1.03
STARTED = time.monotonic()
# A column's milliseconds at each of the shapes, or why it has none.
Times = dict[str, tuple[float, ...] | str]


def say(folder: Path, text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s {folder.name}: {text}", file=sys.stderr, flush=True)


def architecture(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "benchmarks.architectures", *map(str, arguments)]


def call(runtime: str, folder: Path, request: dict) -> dict:
    """In a builder process, as the farm does its own work."""
    (gpu, *_), (toolchains, _) = find_gpus(), find_toolchains()
    toolchain = next(each for each in toolchains if each.runtime == runtime)
    request = request | {"host_code": False, "plugins": [], "lock": str(timing_lock(gpu))}
    return Builder(folder, gpu, {}, {}).call(toolchain, request, folder, keep_warm=False)


def write_job(folder: Path, target: dict, **keys: object) -> dict:
    """Gives the options with which to plan or build it."""
    model = {"onnx": "model.onnx", "dims": json.loads((folder / "dims.json").read_text()), **keys}
    (folder / "job.yaml").write_text(json.dumps({"models": {folder.name: model}, "targets": {"gpu": target}}))
    return {"jobs": folder / "job.yaml", "store": folder / "store"}


def build_by_hand(runtime: str, folder: Path, commands: dict[str, tuple[str, ...]]) -> Times:
    """Gives the errors of those that fail."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True))
    half.topological_sort()
    onnx.save(half.model, folder / "hand.onnx")
    del half
    errors: Times = {}
    for column, command in commands.items():
        arguments = [str(folder / "hand.onnx") if word == GRAPH_FILE else word for word in command[1:]]
        request = {"op": "convert", "arguments": arguments, "folder": str(folder / column), "valued": []}
        try:
            call(runtime, folder / column, request | {"forward_compatible": False, "network": None})
        except FarmError as error:
            errors[column] = str(error)
    return errors


def check(runtime: str, folder: Path, plain: EngineArtifact, cases: list[Case]) -> str:
    """Why the engine in `folder` fails, by the farm's rule. Its kernels are left beside it."""
    inputs = write_inputs(plain, folder, (case.inputs for case in cases))
    request = {"op": "check", "engine": str(folder / ENGINE_FILE), "timed_case": 0, "out": str(folder)}
    request["cases"] = [{"profile": c.profile, "inputs": f} for c, f in zip(cases, inputs, strict=True)]
    try:
        ran = call(runtime, folder, request | {"kernel_cache": str(folder / KERNELS)})
    except FarmError as error:
        return str(error)
    for case, first, others in zip(cases, ran["cases"], ran["other_answers"], strict=True):
        for answer in (first, *(other["outputs"] for other in others)):
            if failure := compare_case(case, read_outputs(answer), "fp16").failure:
                return f"For the {case.name} case, {failure}"
    return ""


def build(target: dict, folder: Path) -> Times:
    """Tune the farm's engine, and make the hand builds meanwhile. Gives the errors of those that fail."""
    if not (folder / "dims.json").is_file():
        subprocess.run(architecture("export", folder.name, folder), capture_output=True, check=True)
        say(folder, "exported")
    hot = [{"batch": size} for size in json.loads((folder / "dims.json").read_text())["batch"][1::-1]]
    commands = {
        column: farm.plan(**write_job(folder, target, **keys)).builds[0].command
        for column, keys in {"hand": {}, "hand-exact": {"hot": hot}}.items()
    }

    def progress(event: farm.Event) -> None:
        if event.finished or event.activity == "warning":
            say(folder, f"{event.activity} {event.name} {event.detail}")

    with ThreadPoolExecutor(1) as pool:
        by_hand = pool.submit(build_by_hand, target["runtime"], folder, commands)
        options = write_job(folder, target, precision="fp16")
        (report,) = farm.build(**options, tune=True, require_check="compared", progress=progress).builds
    for trial in report.tuning.candidates if report.tuning else ():
        say(folder, describe_trial(trial, report.tuning))
    return by_hand.result() | ({"tuned": report.error} if report.error else {})


def fetch(folder: Path) -> tuple[dict[str, EngineArtifact], list[Case]]:
    """The farm's engines, each into its column's folder, and the cases of its check."""
    store, engines = open_store(folder / "store"), {}

    def stored(kind, prefix):
        return [store.get_record(kind, info.key) for info in store.records(prefix)]

    key = farm.plan(jobs=folder / "job.yaml", store=store, tune=False).builds[0].key
    if plain := next((each for each in stored(BuildRecord, layout.BUILDS) if each.key == key), None):
        engines["untuned"] = plain.engine
    for entry in farm.ls(store=store).engines:
        engines["tuned"], (check,) = entry, entry.checks
        if check.kernel_cache:
            store.get_file(check.kernel_cache.sha256, folder / "tuned" / KERNELS)
        for layer in check.slowest_layers:
            say(folder, f"{layer.share:.0%} in {layer.count} like {layer.name}")
    for column, engine in engines.items():
        store.get_file(engine.sha256, folder / column / ENGINE_FILE)
    references = [record.reference for record in stored(ReferenceRecord, layout.REFERENCES)]
    if not references:
        return engines, []
    store.get_file(max(references, key=lambda blob: blob.size).sha256, folder / "reference", private=True)
    return engines, [replace(case, profile=0) for case in read_reference(folder / "reference").cases]


def prepare(target: dict, folder: Path) -> tuple[Times, dict[str, dict]]:
    """Why each engine fails that does, and for the others what it takes to time them."""
    for column in ENGINES:
        (folder / column).mkdir(parents=True, exist_ok=True)
    errors, (engines, cases) = build(target, folder), fetch(folder)
    if not (cases and (plain := engines.get("untuned"))):
        return dict.fromkeys(ENGINES, errors["tuned"]), {}
    opt = opt_shapes(plain.profiles[0])
    shapes = [opt, {name: (1, *sizes[1:]) for name, sizes in opt.items()}]
    profiles = {"hand": plain.profiles, "hand-exact": (*plain.profiles, *map(exact_profile, shapes))}
    profiles |= {column: engine.profiles for column, engine in engines.items()}

    def served(column: str, sizes: dict) -> Case:
        case = next(c for c in cases if {name: array.shape for name, array in c.inputs.items()} == sizes)
        return replace(case, profile=tightest_profile(profiles[column], sizes))

    def checked(column: str) -> str:
        exact = [case for sizes in shapes if (case := served(column, sizes)).profile]
        return check(target["runtime"], folder / column, plain, cases + exact)

    with ThreadPoolExecutor() as pool:
        due = [column for column in ENGINES if column not in (*errors, "tuned")]
        errors |= {column: error for column, error in zip(due, pool.map(checked, due), strict=True) if error}
    say(folder, f"checked {errors or ''}")
    inputs = write_inputs(plain, folder, (served("hand", sizes).inputs for sizes in shapes))

    def described(column: str) -> dict:
        pairs = zip(shapes, inputs, strict=True)
        return {
            "engine": str(folder / column / ENGINE_FILE),
            "kernel_cache": target["runtime"] == RTX and str(folder / column / KERNELS),
            "cases": [{"profile": served(column, sizes).profile, "inputs": files} for sizes, files in pairs],
        }

    return errors, {column: described(column) for column in ENGINES if column not in errors}


def measure(runtime: str, folder: Path, prepared: tuple[Times, dict[str, dict]]) -> Times:
    """The engines that pass take turns."""
    errors, engines = prepared
    results = call(runtime, folder, {"op": "time", "engines": list(engines.values())})["engines"]
    times = errors | {
        column: result.get("error") or summarize(result["rounds"]).latency_ms
        for column, result in zip(engines, results, strict=True)
    }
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

    def row(work: str, theirs: str, pair, goal: float | None) -> dict:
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
    for ours, theirs in (("untuned", "hand"), ("tuned", "hand"), ("tuned", "hand-exact")):
        for shape in SHAPES:
            if found := pairs(ours, theirs, shape):
                name, pair = max(found.items(), key=lambda each: each[1][0] / each[1][1])
                yield row(f"{ours} at {shape}, the worst: {name}", theirs, pair, AT_WORST)


def run(folder: Path, names=tuple(ARCHITECTURES)):
    device = farm.device()
    runtime = CLASSIC if CLASSIC in device.runtimes else RTX
    target = {"runtime": runtime, "gpu": device.gpu, "cc": device.cc}
    if runtime == RTX and device.cc not in RTX_CCS:
        target["allow_unsupported_gpu"] = True
    say(folder, f"{target}, version {device.runtimes[runtime]}")
    folders, pipes = [folder / name for name in names], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as running:
        compiled = [running.enter_context(subprocess.Popen(architecture("time", n), **pipes)) for n in names]
        with ProcessPoolExecutor(1 + host_cpus() * 2 // 3, multiprocessing.get_context("spawn")) as pool:
            prepared = list(pool.map(partial(prepare, target), folders))
        for process in compiled:
            process.stdout.readline()
        times = {
            each.name: measure(runtime, each, found) for each, found in zip(folders, prepared, strict=True)
        }
        for name, process in zip(names, compiled, strict=True):
            printed = process.communicate(b"\n")[0].splitlines()
            times[name]["torch.compile"] = tuple(json.loads(printed[-1])) if printed else "It fails."
    print_table(times)
    return ratios(times)


if __name__ == "__main__":
    for each in run(Path(sys.argv[1]).absolute(), sys.argv[2:] or tuple(ARCHITECTURES)):
        print(f"{each['work']}: {each['baseline_ms'] / each['ours_ms']:.2f}x {each['baseline']}")
