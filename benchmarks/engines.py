"""Tuned fp16 engines against `polygraphy convert` of ONNX Runtime's fp16 conversion, with the same ranges.

    python -m benchmarks.engines FOLDER [NAME...]

Needs a GPU, TensorRT, and what architectures.py needs. Exports and builds that FOLDER holds are used again.
The architectures go side by side, and only their timings take turns. Each candidate's times go to stderr.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import geometric_mean

import farm
from farm.builder.process import Builder
from farm.builder.toolchain import find_gpus, find_toolchains
from farm.compat.gpus import RTX_CCS
from farm.compat.profiles import tightest_profile
from farm.deploy.tuning_summary import describe_trial, describe_tuning
from farm.graph.inspect import inspect_graph
from farm.records import CLASSIC, RTX
from farm.store.channels import read_channel
from farm.store.store import open_store

NAMES = ("bert", "llama", "t5", "resnet50", "convnext", "vit", "whisper")
GOALS = {"the opt shape": 1.3, "batch 1": 1.7}
AT_WORST = 1 / 1.02
BASELINE = "polygraphy convert of ONNX Runtime's fp16"
STARTED = time.monotonic()


def say(folder: Path, text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s {folder.name}: {text}", file=sys.stderr, flush=True)


def python(*arguments: object, **environment: str) -> None:
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr)[-2000:])


def build_baseline(folder: Path, dims: dict, runtime: str) -> None:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True))
    half.topological_sort()
    onnx.save(half.model, folder / "baseline.onnx")
    command = ["convert", folder / "baseline.onnx", "--convert-to", "trt", "-o", folder / "baseline.engine"]
    command.append("--use-gpu" if runtime == RTX else "--strongly-typed")
    inputs = inspect_graph(folder / "model.onnx").inputs
    for index, bound in enumerate(("min", "opt", "max")):
        shapes = {t.name: [dims[size][index] if size in dims else size for size in t.shape] for t in inputs}
        command += [f"--trt-{bound}-shapes", *(f"{n}:{s}".replace(" ", "") for n, s in shapes.items())]
    main = "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"
    python("-c", main, *command, POLYGRAPHY_USE_TENSORRT_RTX=str(int(runtime == RTX)))


def build(folder: Path, target: dict) -> None:
    """Both engines. The job file has only the graph, its ranges and `tune`."""
    if not (folder / "dims.json").is_file():
        python("-m", "benchmarks.architectures", folder.name, folder)
        say(folder, "exported")
    dims = json.loads((folder / "dims.json").read_text())
    model = {"onnx": "model.onnx", "precision": "fp16", "dims": dims, "tune": True}
    (folder / "job.yaml").write_text(json.dumps({"models": {folder.name: model}, "targets": {"gpu": target}}))

    def progress(event) -> None:
        if event.finished or event.activity == "warning":
            say(folder, f"{event.activity} {event.name} {event.detail}")

    with ThreadPoolExecutor(1) as pool:
        baseline = pool.submit(build_baseline, folder, dims, target["runtime"])
        options = {"jobs": folder / "job.yaml", "store": folder / "store", "progress": progress}
        (report,) = farm.build(**options, require_check="compared").builds
        if report.error or not report.tuning:
            raise RuntimeError(report.error or report.untuned)
        for trial in report.tuning.candidates:
            say(folder, f"{describe_trial(trial, report.tuning)}; {trial.size} bytes")
        say(folder, f"{describe_tuning(report.tuning)}; noise {report.tuning.noise:.1%}")
        baseline.result()


def measure(folder: Path) -> list[tuple[float, float]]:
    """The baseline's and the published engine's seconds at each shape, timed anew and in turn."""
    from farm.graph.accuracy.input_ranges import input_domains
    from farm.graph.accuracy.synthetic import InputMaker
    from farm.worker.engine_requests import timing_lock, write_inputs
    from farm.worker.timing import summarize

    store, graph = open_store(folder / "store"), folder / "model.onnx"
    (entry,) = read_channel(store, "latest").manifest.engines
    store.get_file(entry.sha256, folder / "tuned.engine")
    maker, shapes = InputMaker(inspect_graph(graph), input_domains(graph)), entry.tuning.shapes
    inputs = write_inputs(entry, folder, map(maker.ordinary, shapes))

    def described(name: str, profiles) -> dict:
        cases = zip(shapes, inputs, strict=True)
        return {
            "engine": str(folder / f"{name}.engine"),
            "cases": [
                {"profile": tightest_profile(profiles, sizes), "inputs": each} for sizes, each in cases
            ],
        }

    (gpu, *_), (toolchains, _) = find_gpus(), find_toolchains()
    toolchain = next(each for each in toolchains if each.version == entry.built_for.version)
    request = {"op": "time", "host_code": False, "plugins": [], "lock": str(timing_lock(gpu))}
    request["engines"] = [described("tuned", entry.profiles), described("baseline", entry.profiles[:1])]
    if kernels := entry.checks[0].kernel_cache:
        store.get_file(kernels.sha256, folder / "kernels")
        request["kernel_cache"] = str(folder / "kernels")
    results = Builder(folder, gpu, {}, {}).call(toolchain, request, folder, keep_warm=False)["engines"]
    for error in filter(None, (result.get("error") for result in results)):
        raise RuntimeError(error)
    tuned, baseline = (summarize(result["rounds"]) for result in results)
    say(folder, f"baseline: {baseline}; tuned: {tuned}")
    return [(a / 1000, b / 1000) for a, b in zip(baseline.latency_ms, tuned.latency_ms, strict=True)]


def compare(folder: Path, target: dict) -> list[tuple[float, float]]:
    build(folder, target)
    return measure(folder)


def row(work: str, baseline: float, ours: float, goal: float) -> dict:
    return {"work": work, "ours_s": ours, "baseline": BASELINE, "baseline_s": baseline, "goal": goal}


def run(folder: Path, names=NAMES):
    device = farm.device()
    runtime = CLASSIC if CLASSIC in device.runtimes else RTX
    target = {"runtime": runtime, "gpu": device.gpu, "cc": device.cc}
    if runtime == RTX and device.cc not in RTX_CCS:
        target["allow_unsupported_gpu"] = True
    say(folder, f"{target}, version {device.runtimes[runtime]}")
    times = []
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool:
        futures = {pool.submit(compare, folder / name, target): name for name in names}
        for future in as_completed(futures):
            if future.exception():
                say(folder / futures[future], f"failed: {future.exception()}")
                continue
            times.append(future.result())
            for shape, pair in zip(GOALS, times[-1], strict=True):
                yield row(f"{futures[future]} at {shape}", *pair, AT_WORST)
    if len(times) < len(names):
        sys.exit("Some architectures failed, so there is no mean.")
    for (shape, goal), pairs in zip(GOALS.items(), zip(*times, strict=True), strict=True):
        yield row(f"geometric mean at {shape}", *map(geometric_mean, zip(*pairs, strict=True)), goal)


if __name__ == "__main__":
    for each in run(Path(sys.argv[1]).absolute(), sys.argv[2:] or NAMES):
        print(f"{each['work']}: {each['baseline_s'] / each['ours_s']:.2f}x")
