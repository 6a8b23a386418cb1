"""The runtime against Polygraphy's runner, and a first result with a kernel cache against one without.

    python -m benchmarks.runtime

Needs a GPU and TensorRT-RTX. The model is a BERT of MiniLM's size with seeded weights, in fp16.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from farm.records import RTX
from farm.runtime.engine import Engine

ROOT = Path(__file__).parent.parent
VOCAB = 30522
MIN, OPT, MAX = [1, 1], [8, 128], [32, 256]
ROUNDS, CALLS, PROCESSES = 10, 200, 3


def feed() -> dict[str, np.ndarray]:
    return {
        "input_ids": np.random.default_rng(0).integers(0, VOCAB, OPT, dtype=np.int64),
        "attention_mask": np.ones(OPT, np.int64),
        "token_type_ids": np.zeros(OPT, np.int64),
    }


def build(folder: Path) -> Path:
    from farm.graph.info import Rewrites
    from farm.graph.rewrite_cache import rewritten
    from farm.util.hashing import hash_file
    from tests.support.networks import bert_like

    source = bert_like(folder / "bert.onnx", layers=6, hidden=384, heads=12, vocab=VOCAB)
    graph = rewritten(source, hash_file(source), Rewrites(precision="fp16"))
    engine = folder / "bert.engine"
    convert = ["convert", str(graph), "--convert-to", "trt", "--use-gpu", "-o", str(engine)]
    for bound, shape in (("min", MIN), ("opt", OPT), ("max", MAX)):
        convert += [f"--trt-{bound}-shapes", *(f"{name}:[{shape[0]},{shape[1]}]" for name in feed())]
    python("import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())", *convert)
    return engine


def python(code: str, *arguments: str) -> str:
    """Run a fresh process. The driver's own cache of compiled code is empty, as on a new host."""
    with tempfile.TemporaryDirectory() as empty:
        env = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1", "CUDA_CACHE_PATH": empty}
        command = [sys.executable, "-c", code, *arguments]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout


def in_fresh_process(function: str, *arguments: object):
    code = f"import json, sys, benchmarks.runtime as b; print(json.dumps(b.{function}(*sys.argv[1:])))"
    return json.loads(python(code, *map(str, arguments)).splitlines()[-1])


def write_kernel_cache(engine: str, cache: str) -> bool:
    """As a check does, at the profile's three shapes."""
    from farm.builder.child.run_engine import run_engine

    folder = Path(cache).parent
    cases = []
    for index, shape in enumerate((MIN, OPT, MAX)):
        np.ones(shape, np.int64).tofile(path := folder / f"ones{index}.bin")
        cases.append({"profile": 0, "inputs": {name: {"path": str(path), "shape": shape} for name in feed()}})
    request = {"runtime": RTX, "engine": engine, "host_code": False, "plugins": [], "cases": cases}
    return run_engine(request | {"timed_case": 1, "out": str(folder), "kernel_cache": cache})["kernel_cache"]


def first_result(path: str, cache: str = "") -> float:
    inputs = feed()
    engine = Engine(path, kernel_cache=cache or None, warm=False)
    start = time.perf_counter()
    engine(inputs)
    return time.perf_counter() - start


def steady_calls(path: str, cache: str) -> list[float]:
    """The two sides take turns. Polygraphy's gets RTX's fastest kernels, made for this shape beforehand."""
    import tensorrt_rtx as trt
    from polygraphy.backend.trt import TrtRunner, engine_from_path

    inputs = feed()
    theirs = engine_from_path(path)
    config = theirs.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
    context = theirs.create_execution_context(config)
    with Engine(path, kernel_cache=cache) as ours, TrtRunner(context) as runner:
        np.testing.assert_allclose(ours(inputs)["hidden"], runner.infer(inputs)["hidden"], atol=0.05)
        times = {ours: [], runner.infer: []}
        for _ in range(ROUNDS):
            for infer, seconds in times.items():
                for _ in range(CALLS):
                    start = time.perf_counter()
                    infer(inputs)
                    seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in times.values()]


def run(folder: Path) -> list[dict]:
    folder = folder.absolute()
    engine, cache = build(folder), folder / "kernels.bin"
    in_fresh_process("write_kernel_cache", engine, cache)
    ours, polygraphy = in_fresh_process("steady_calls", engine, cache)
    cached, cold = (
        statistics.median(in_fresh_process("first_result", engine, given) for _ in range(PROCESSES))
        for given in (cache, "")
    )
    return [
        {
            "work": "one inference, NumPy to NumPy (MiniLM-sized BERT, fp16, 8 x 128)",
            "baseline": "Polygraphy's TrtRunner",
            "ours_s": ours,
            "baseline_s": polygraphy,
            "goal": 2,
        },
        {
            "work": "from loaded engine to first result, with the kernel cache",
            "baseline": "no kernel cache",
            "ours_s": cached,
            "baseline_s": cold,
            "goal": 20,
        },
    ]


def main() -> None:
    from farm.system.cuda import visible_gpus
    from farm.system.tensorrt_version import loaded_version

    if not (gpus := visible_gpus()):
        sys.exit("This benchmark needs an NVIDIA GPU.")
    print(f"{gpus[0].name}, TensorRT-RTX {loaded_version(RTX)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FARM_CACHE"] = folder
        for row in run(Path(folder)):
            ours, baseline = row["ours_s"], row["baseline_s"]
            print(
                f"{row['work']}: {ours * 1000:.3f} ms; {row['baseline']}: {baseline * 1000:.3f} ms; "
                f"{baseline / ours:.1f}x (goal {row['goal']}x)"
            )


if __name__ == "__main__":
    main()
