"""What is said to stand in TensorRT's way, held against TensorRT-RTX's own parser where it is installed."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import farm
from farm.builder.log_parser import cause_in, inconsistent_profile
from farm.graph.obstacles import explain_failure, repairs_for
from tests.support import exports
from tests.support.cli import farm_cli
from tests.support.exports import UINT8, ints, node
from tests.support.graphs import FLOAT, save, tensor

PARSE = """
import sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder = trt.Builder(logger)
for path in sys.argv[1:]:
    network = builder.create_network(0)
    print("parsed", path, trt.OnnxParser(network, logger).parse_from_file(path))
"""
WEIGHTS = {"one": ints(1), "s": np.float32(1), "z": np.int8(3), "u": np.ones((4, 4), np.uint8), "f": False}
WEIGHTS |= {"rows": np.zeros((1, 1), np.int64), "boxes": np.ones((1, 4), np.float32)}
NEVER = helper.make_graph([node("Det", "x", "d")], "never", [], [tensor("d", FLOAT, None)])
ALWAYS = helper.make_graph([node("Relu", "x", "r")], "always", [], [tensor("r", FLOAT, None)])
TO_FLOAT = node("Cast", "a", "y", to=FLOAT)
# Nodes from "x" or the bytes "b" to "y", and the words of the obstacle, if there is one.
CASES = {
    "plain": ([node("ReduceSum", "x one", "y")], None),
    "axes-through-identity": ([node("Identity", "one", "a"), node("ReduceSum", "x a", "y")], None),
    "computed-unsqueeze": ([node("Neg", "one", "a"), node("Unsqueeze", "x a", "y")], None),
    "bytes-cast": ([node("Cast", "b", "y", to=FLOAT)], None),
    "stored-bytes": ([node("Transpose", "u", "a"), TO_FLOAT], None),
    "dead-branch": ([node("If", "f", "y", then_branch=NEVER, else_branch=ALWAYS)], None),
    "copied-operator": ([node("Gelu", "x", "y", domain="com.microsoft")], None),
    "computed-axes": ([node("Neg", "one", "a"), node("ReduceSum", "x a", "y")], "fold_constants"),
    "training-mode": ([node("And", "f f", "a"), node("Dropout", "x s a", "y")], "fold_constants"),
    "moved-bytes": ([node("Flatten", "b", "a"), TO_FLOAT], "cast_uint8_early"),
    "inner-bytes": ([node("Cast", "x", "a", to=UINT8), TO_FLOAT], "cast_uint8_early"),
    "added-bytes": ([node("Add", "b b", "a"), TO_FLOAT], "Cast it before"),
    "unknown-axes": ([node("ArgMax", "x", "a"), node("ReduceSum", "x a", "y")], "only as a stored constant"),
    "lacking": ([node("Det", "x", "y")], "no such operator"),
    "classic-only": ([node("RoiAlign", "x boxes one", "y")], "classic TensorRT has it"),
    "scatter-add": ([node("ScatterND", "x rows x", "y", reduction="add")], "without a reduction"),
    "scatter-elements": ([node("ScatterElements", "boxes rows s", "y", reduction="add")], "its reduction"),
    "antialias": ([node("Resize", "x - - one", "y", antialias=1, axes=[3])], "antialias"),
    "indices": ([node("MaxPool", "x", "y i", kernel_shape=[2, 2])], "indices"),
    "asymmetric": (
        [node("QuantizeLinear", "x s z", "a"), node("DequantizeLinear", "a s z", "y")],
        "symmetri",
    ),
    "dynamic-quantiser": ([node("DynamicQuantizeLinear", "x", "q y p")], "QDQ form"),
    "fused": ([node("FastGelu", "x", "y", domain="com.microsoft")], "before it was optimised"),
}


def write(name):
    inputs = [tensor("x", FLOAT, [1, 2, 4, 4]), tensor("b", UINT8, [2, 4])]
    return save(f"{name}.onnx", CASES[name][0], inputs, [tensor("y", FLOAT, None)], WEIGHTS, opset=18)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_is_found_and_nothing_else(name):
    found, words = farm.inspect(write(name), runtime="tensorrt-rtx").info.obstacles, CASES[name][1]
    assert bool(found) == bool(words)
    assert all(words in f"{each.cause} {each.repair}" for each in found)


@pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs TensorRT-RTX")
def test_the_real_parser_agrees():
    said = subprocess.run([sys.executable, "-c", PARSE, *map(write, CASES)], capture_output=True, text=True)
    parsed = dict(line.split()[1:] for line in said.stdout.splitlines() if line.startswith("parsed"))
    assert parsed == {f"{name}.onnx": str(words is None) for name, (_, words) in CASES.items()}


def test_malformed_nodes_are_left_to_tensorrt():
    nodes = [
        node("MaxPool", "x", "p", dilations=2),
        node("Identity", "one", "one"),
        node("ReduceSum", "p one", "y"),
    ]
    save("m.onnx", nodes, [tensor("x", FLOAT, [1, 1, 4])], [tensor("y", FLOAT, None)], WEIGHTS)
    assert "MaxPool" not in [each.operator for each in farm.inspect("m.onnx").info.obstacles]


def test_a_repair_is_only_for_the_releases_that_need_it():
    write("axes-through-identity")
    assert farm.inspect("axes-through-identity.onnx", runtime="tensorrt=10.3").info.obstacles
    info = farm.inspect("axes-through-identity.onnx", runtime="tensorrt-rtx=1.5").info
    assert repairs_for(info, "tensorrt-rtx", "1.5.0.114") == ("fold_constants",)
    assert repairs_for(info, "tensorrt-rtx", "1.6.1.120") == ()
    info = farm.inspect(exports.constant_nonzero(Path("m.onnx"))).info
    assert (repairs_for(info, "tensorrt-rtx", "1.7"), repairs_for(info, "tensorrt", "10")) == (
        ("fold_constants",),
        (),
    )


def test_inspect_lists_every_node_for_the_runtime_asked():
    nodes = [node("NonZero", "x", f"n{i}", name=f"/where{i}") for i in range(60)] + [node("Det", "x", "y")]
    save("m.onnx", nodes, [tensor("x", FLOAT, [2, 2])], [tensor("y", FLOAT, [])])
    said = farm_cli("inspect", "m.onnx", "--runtime", "tensorrt-rtx").out
    assert "NonZero, 60 nodes" in said and '"/where59"' in said and "Det node 60" in said
    (classic,) = farm_cli("inspect", "m.onnx", "--runtime", "tensorrt", "--json").json["obstacles"]
    assert (classic["operator"], classic["nodes"]) == ("Det", ["#60"])
    assert 'Did you mean "tensorrt"' in farm_cli("inspect", "m.onnx", "--runtime", "tensorrtt", code=2).err
    obstacles = farm.inspect("m.onnx").info.obstacles
    told = explain_failure("The disk broke.", obstacles, with_plugins=True)
    assert told.startswith("The disk broke.\nNonZero") and "57 more" in told and "Det" not in told


def test_a_zero_point_that_only_the_parser_saw_gets_the_same_advice():
    log = (
        "[E] In node 3 with name: dq and operator: DequantizeLinear (buildZeroPointTensor): INVALID_NODE: "
        "Assertion failed: shiftIsAllZeros(zeroPoint): Non-zero zero point is not supported. Please set "
        "kENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA to enable asymmetric quantization if it is on DLA."
    )
    assert "ActivationSymmetric" in cause_in(log) and "DLA" not in cause_in(log)


def test_both_bounds_of_an_inconsistent_profile_are_named():
    log = (
        "[W] Profile kMIN values are not self-consistent. pool: output is empty. In run at /_src/a.cpp:1\n"
        "[W] Profile kMAX values are not self-consistent. IShuffleLayer /flat: reshaping failed In b at /c:2"
    )
    assert inconsistent_profile(log).splitlines()[:2] == [
        'The graph cannot run at its min shapes: node "pool": output is empty.',
        'The graph cannot run at its max shapes: node "/flat": reshaping failed.',
    ]
    assert inconsistent_profile("[I] Finished engine building") is None


def test_a_log_with_only_its_heading_names_no_cause():
    assert cause_in("# TensorRT-RTX 1.4.0.76\n$ polygraphy convert model.onnx\n") == ""


def test_an_opt_at_which_two_inputs_disagree_is_named_without_tensorrts_source():
    log = (
        "[E] IBuilder::buildSerializedNetwork: Error Code 4: Internal Error (kOPT values for profile 0 "
        "violate shape constraints: scale: dimensions not compatible for elementwise. "
        "In operator() at /_src/runtime/core/shapeMachine.cpp:652)"
    )
    first, advice = cause_in(log).splitlines()
    assert first.endswith('its opt shapes: node "scale": dimensions not compatible for elementwise.')
    assert "one range" in advice
