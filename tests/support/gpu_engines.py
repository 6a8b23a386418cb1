"""Engines for the GPU that the tests run on, of TensorRT-RTX or of the runtime in `FARM_TEST_RUNTIME`."""

import os
import subprocess
import sys

import numpy as np

from tests.support.graphs import FLOAT, node, save, tensor

RUNTIME = os.environ.get("FARM_TEST_RUNTIME", "tensorrt-rtx")
IS_RTX = RUNTIME == "tensorrt-rtx"
POLYGRAPHY = [sys.executable, "-c", "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"]


def build_engine(graph, *profiles):
    """Build beside `graph`. A profile maps input names to [min, opt, max]."""
    engine = graph.with_suffix(".engine")
    command = ["convert", str(graph), "--convert-to", "trt", "-o", str(engine)]
    command += ["--use-gpu"] if IS_RTX else ["--strongly-typed"]
    for profile in profiles:
        for index, bound in enumerate(("min", "opt", "max")):
            shapes = (f"{name}:{shapes[index]}".replace(" ", "") for name, shapes in profile.items())
            command += [f"--trt-{bound}-shapes", *shapes]
    if "STANDIN_TENSORRT" in os.environ:  # it keeps no state, so a new process would only cost time
        from polygraphy.tools import main

        assert main(command) == 0
        return engine
    env = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(IS_RTX))}
    done = subprocess.run([*POLYGRAPHY, *command], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return engine


def run_request(engine, *feeds, profiles=None, **fields):
    """What a check sends to `run_engine`, with its input files written to the working folder."""
    cases = []
    for index, feed in enumerate(feeds):
        inputs = {}
        for position, (name, array) in enumerate(feed.items()):
            array.tofile(path := f"in{index}-{position}")
            inputs[name] = {"path": path, "shape": list(array.shape)}
        cases.append({"profile": profiles[index] if profiles else 0, "inputs": inputs})
    fixed = {"runtime": RUNTIME, "host_code": False, "plugins": [], "timed_case": 0, "out": "out"}
    return fixed | {"engine": str(engine), "cases": cases, "kernel_cache": None} | fields


def adder(path, dtype=FLOAT):
    """`sum` of the inputs `a` and `b:0`, both [n, 3]."""
    a, b, total = (tensor(name, dtype, ["n", 3]) for name in ("a", "b:0", "sum"))
    return save(path, [node("Add", ["a", "b:0"], ["sum"])], [a, b], [total])


def data_dependent(path):
    """`y` has as many ones as the index of the largest number in `x`."""
    nodes = [node("ArgMax", ["x"], ["n"], keepdims=0), node("Expand", ["one", "n"], ["y"])]
    x, y = tensor("x", FLOAT, [256, 1]), tensor("y", FLOAT, ["k"])
    return save(path, nodes, [x], [y], {"one": np.ones(1, np.float32)})


def adder_profile(low=0, tuned=4, high=64):
    return {name: [[low, 3], [tuned, 3], [high, 3]] for name in ("a", "b:0")}


def bert_profile(low=(1, 1), tuned=(2, 16), high=(8, 64)):
    shapes = [list(low), list(tuned), list(high)]
    return dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), shapes)
