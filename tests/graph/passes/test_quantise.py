"""Putting quantisation into a graph, and fp16 around what is quantised."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from farm.graph import lazy_weights
from farm.graph.info import Rewrites
from farm.graph.passes.quantise import Quantiser
from tests.support.graphs import FLOAT, node, save, tensor
from tests.support.quantisation import layer_types, rms_share, rows

INT8 = ("float16", "int8", "int8")


def rewrite(nodes, weights, ranges, precision="int8", opset=13, **more):
    """The types of the layers, and the graph, once its results have been compared with the source's."""
    x, y = (tensor(name, FLOAT, ["n", 64]) for name in "xy")
    model, stored = lazy_weights.load(save("m.onnx", nodes, [x], [y], weights, opset, sidecar="m.data"))
    rewrites = Rewrites(precision="fp16", quantised=precision, **more)
    stored.save(Quantiser(model, stored, rewrites).rewrite(ranges), Path("q.onnx"))
    onnx.checker.check_model("q.onnx", full_check=True)
    source = onnx.version_converter.convert_version(onnx.load("m.onnx"), 19)
    (actual,), (expected,) = (
        ReferenceEvaluator(each).run(None, {"x": rows(8)}) for each in ("q.onnx", source)
    )
    assert rms_share(actual, expected) < 0.06
    return layer_types("q.onnx"), onnx.load("q.onnx").graph


def test_layers_share_a_quantised_tensor_and_other_readers_get_it_as_it_was():
    nodes = [
        node("MatMul", ["x", "w"], ["a"], name="a"),
        node("Gemm", ["x", "w", "bias"], ["b"], name="b", transB=1, beta=3.0),
        node("MatMul", ["x", "w"], ["c"], name="c"),
        node("Sum", ["a", "b", "c"], ["y"]),
    ]
    types, graph = rewrite(nodes, {"w": rows(64) / 8, "bias": rows(1)[0]}, {"a": 4.0, "b": 4.0}, opset=11)
    assert types == {"a": INT8, "b": INT8, "c": ("float16",)}
    assert [each.op_type for each in graph.node].count("QuantizeLinear") == 1


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_no_scale_becomes_zero_and_no_large_weight_is_cut_off(precision):
    weight = rows(64) / 8
    weight[:, 0], weight[:, 1], weight[2, 2] = 0, 1e-12, 50
    _, graph = rewrite([node("MatMul", ["x", "w"], ["y"], name="a")], {"w": weight}, {"a": 4.0}, precision)
    scales = {each.input[1] for each in graph.node if each.op_type == "DequantizeLinear"}
    assert all(
        onnx.numpy_helper.to_array(each).min() > 0 for each in graph.initializer if each.name in scales
    )


@pytest.mark.parametrize(("half_norms", "scale"), [(False, FLOAT), (True, onnx.TensorProto.FLOAT16)])
def test_norms_beside_quantised_layers_follow_the_rewrites(half_norms, scale):
    nodes = [node("MatMul", ["x", "w"], ["h"], name="a"), node("LayerNormalization", ["h", "g"], ["y"])]
    _, graph = rewrite(nodes, {"w": rows(64), "g": rows(1)[0]}, {"a": 4.0}, opset=17, half_norms=half_norms)
    assert [each.data_type for each in graph.initializer if each.name.startswith("g")] == [scale]


def test_no_cast_is_left_behind_the_quantised_weights_of_a_trained_graph():
    nodes = [
        node("QuantizeLinear", ["x", "s", "zero"], ["xq"]),
        node("DequantizeLinear", ["xq", "s", "zero"], ["xd"]),
        node("QuantizeLinear", ["w", "s", "zero"], ["wq"]),
        node("DequantizeLinear", ["wq", "s", "zero"], ["wd"]),
        node("Transpose", ["wd"], ["wt"]),
        node("MatMul", ["xd", "wt"], ["y"], name="a"),
    ]
    _, graph = rewrite(nodes, {"w": rows(64), "s": np.float32(0.03), "zero": np.int8(0)}, {})
    pair = ["QuantizeLinear", "DequantizeLinear"]
    assert [each.op_type for each in graph.node] == ["Cast", *pair, *pair, "Transpose", "MatMul", "Cast"]
