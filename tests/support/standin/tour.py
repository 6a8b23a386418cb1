"""Builds, checks and runs engines through every call that farm makes into classic TensorRT.

It is run over the stand-in with `STANDIN_BINDINGS`, in a folder with a `plugin.so`. The lean runtime runs the
engine that an earlier tour left there. It prints what the real bindings offer on engines and contexts, and
what was used on engines that embed older runtimes.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto

from farm.builder.child.run_engine import run_engine
from farm.graph.info import Rewrites
from farm.planner.recipe import Compatibility, Hardware, Options, Platform, Recipe
from farm.records import BuiltFor, Entry, Range, SideFile
from farm.runtime import program
from farm.runtime.engine import Engine
from farm.system import engine_loader
from farm.system.tensorrt_version import import_runtime, installed_runtimes, loaded_version
from tests.support.gpu_engines import run_request
from tests.support.graphs import FLOAT, INT64, node, save, tensor

RUNTIME = "tensorrt" if "tensorrt" in installed_runtimes() else "tensorrt-lean"
trt, VERSION = import_runtime(RUNTIME), loaded_version(RUNTIME)
RELEASE, bindings = tuple(map(int, VERSION.split(".")[:2])), sys.modules["standin_bindings"]
PROFILES = tuple(
    {"x": Range(min=(low, 1), opt=(low, 1), max=(high, 1)), "size": Range(min=(1,), opt=(2,), max=(4,))}
    for low, high in [(1, 2), (3, 4)]
)
FEED = {"x": np.float32([[0], [0], [1]]), "size": np.int32([2])}
EXPECTED = {"wide": [[0, 0], [0, 0], [1, 1]], "late": [1, 1]}


def build():
    from farm.builder.child.convert import convert, merge_timings

    nodes = [
        node("Cast", ["size"], ["size64"], to=INT64),
        node("Expand", ["x", "size64"], ["wide"]),
        node("ArgMax", ["x"], ["n"], keepdims=0),
        node("Expand", ["one", "n"], ["late"]),
    ]
    inputs = [tensor("x", FLOAT, ["rows", 1]), tensor("size", TensorProto.INT32, [1])]
    outputs = [tensor("wide", FLOAT, ["rows", "k"]), tensor("late", FLOAT, ["m"])]
    save(Path("model.onnx"), nodes, inputs, outputs, {"one": np.ones(1, np.float32)})
    typed = same_cc = RELEASE >= (10, 9)
    recipe = Recipe(
        graph="",
        rewrites=Rewrites(),
        profiles=PROFILES,
        options=Options(typed, None if typed else "fp16", True, 2, 1 << 30, ("jit_convolutions",)),
        hardware=Hardware(),
        platform=Platform("tensorrt", "linux", "x86_64", cross=RELEASE >= (10, 2)),
        compatibility=Compatibility(forward=True, same_cc=same_cc, ampere_plus=not same_cc),
        plugins=(SideFile(sha256="0" * 64, size=0, name="plugin.so", plugin=True),),
    )
    request = {"runtime": RUNTIME, "folder": os.getcwd(), "valued": ["size"], "network": None}
    arguments = [*recipe.command()[1:], "--save-timing-cache", "timings"]
    convert(request | {"arguments": arguments, "plugins": ["plugin.so"], "forward_compatible": True})
    assert json.loads(Path("model.engine").read_text())["plugins"] == ["plugin.so"]
    merge_timings({"runtime": RUNTIME, "into": "timings", "other": "timings"})


def run(built_by):
    """The engine as if that version had built it. Gives what was used on it."""
    plan = json.loads(Path("model.engine").read_text())
    Path("run.engine").write_text(json.dumps(plan | {"version": built_by.removesuffix(".0")}))
    built_for = BuiltFor(runtime="tensorrt", version=built_by, cc=(), forward_compatible=True, host_code=True)
    entry = Entry(
        sha256="0" * 64,
        size=0,
        model="m",
        precision="fp32",
        target="t",
        built_for=built_for,
        profiles=PROFILES,
    )
    bindings.used.clear()
    with Engine("run.engine", entry, allow_host_code=True) as engine:
        assert engine.profiles == PROFILES
        assert {name: array.tolist() for name, array in engine(FEED).items()} == EXPECTED
    if RUNTIME == "tensorrt":
        request = run_request("run.engine", FEED, profiles=[1], host_code=True, built_for=built_for.to_json())
        (case,) = run_engine(request | {"runtime": RUNTIME})["cases"]
        assert np.fromfile(case["late"]["path"], np.float32).tolist() == EXPECTED["late"]
    return [each for each in bindings.used if each[0] in ("ICudaEngine", "IExecutionContext")]


def call_back():
    """The base class's methods reach ours through C++, under the names that TensorRT calls."""
    base, recorder = trt.IErrorRecorder, engine_loader._recorder(RUNTIME, program._errors)
    base.report_error(recorder, trt.ErrorCodeTRT.INTERNAL_ERROR, "lost")
    told = base.num_errors(recorder), base.get_error_desc(recorder, 0), base.has_overflowed(recorder)
    assert told == (1, "lost", False) and isinstance(base.get_error_code(recorder, 0), trt.ErrorCodeTRT)
    base.clear(recorder)
    assert base.num_errors(recorder) == 0
    # An allocator's base class has no such methods, but the library holds the names that it looks up.
    (library,) = Path(bindings.real.__file__).parent.glob("*.so")
    ours = {name for name in vars(type(engine_loader.output_allocator(trt, int, int))) if name[0] != "_"}
    known = {name for name in ours if name.encode() + b"\0" in library.read_bytes()}
    assert known == ours - ({"reallocate_output_async"} if RELEASE < (10,) else set())


def offered():
    for kind in (trt.ICudaEngine, trt.IExecutionContext):
        for name in (name for name in dir(kind) if name[0] != "_"):
            if isinstance(member := getattr(kind, name), property):
                yield kind.__name__, name, None
                continue
            for parameters, _ in bindings.signatures(member):
                least = sum(not default for _, _, default in parameters)
                yield from ((kind.__name__, name, count) for count in range(least, len(parameters) + 1))


if RUNTIME == "tensorrt":
    build()
run(VERSION)
call_back()
print(json.dumps({"offered": list(offered()), "used": {older: run(older) for older in sys.argv[1:]}}))
