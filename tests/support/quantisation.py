"""Small fp32 graphs to quantise, and data for them."""

from pathlib import Path

import numpy as np
import onnx

from tests.support.graphs import FLOAT, node, save, tensor

WIDTH = 64


def _weights(seed, **shapes):
    chance = np.random.default_rng(seed)
    return {
        name: chance.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        for name, shape in shapes.items()
    }


def perceptron(path, outlier=0.0, width=WIDTH):
    """The layers `first`, `second` and `third`. An `outlier` goes into `second`, whose weights ignore it."""
    weights = _weights(0, a=(width, width), b=(width, width), c=(width, width), bias=(width,))
    weights["shift"] = np.float32([outlier] + [0] * (width - 1))
    weights["b"][0] = 0
    nodes = [
        node("MatMul", ["x", "a"], ["h1"], name="first"),
        node("Relu", ["h1"], ["r1"]),
        node("Add", ["r1", "shift"], ["shifted"]),
        node("MatMul", ["shifted", "b"], ["h2"], name="second"),
        node("Relu", ["h2"], ["r2"]),
        node("Gemm", ["r2", "c", "bias"], ["y"], name="third", transB=1),
    ]
    x, y = (tensor(name, FLOAT, ["n", width]) for name in "xy")
    return save(path, nodes, [x], [y], weights)


def convolutions(path):
    """Two layers without names, and a residual connection. The input is [n, 32, 8, 8]."""
    nodes = [
        node("Conv", ["x", "a", "bias"], ["h1"], pads=[1] * 4),
        node("Relu", ["h1"], ["r1"]),
        node("Conv", ["r1", "b"], ["h2"]),
        node("Add", ["h2", "x"], ["y"]),
    ]
    x, y = (tensor(name, FLOAT, ["n", 32, 8, 8]) for name in "xy")
    return save(path, nodes, [x], [y], _weights(1, a=(32, 32, 3, 3), b=(32, 32, 1, 1), bias=(32,)))


def rows(count, shape=(WIDTH,), seed=0):
    return np.random.default_rng(seed).standard_normal((count, *shape), np.float32)


def data(path, count=40, shape=(WIDTH,), seed=0):
    """The absolute path of a new .npz file for the input `x`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=rows(count, shape, seed))
    return str(Path(path).absolute())


def layer_types(path):
    """For each layer of a graph, the type that it computes in and those that its inputs were quantised to."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    sources = {each.output[0]: each.input[0] for each in graph.node if each.op_type == "DequantizeLinear"}
    return {
        each.name: tuple(
            onnx.helper.tensor_dtype_to_np_dtype(types[name]).name
            for name in (each.output[0], *filter(None, map(sources.get, each.input)))
        )
        for each in graph.node
        if each.op_type in ("Conv", "Gemm", "MatMul")
    }


def rms_share(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
