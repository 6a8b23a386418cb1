from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from farm.graph.accuracy.cases import Case
from farm.graph.accuracy.reference import NoReference, reference_outputs
from farm.graph.inspect import inspect_graph
from tests.support.networks import FLOAT, INT64, Network, behind_links

X = np.arange(64, dtype=np.float32)[None] / 64


def reference(path, x=X, size=1000, **changes):
    info = replace(inspect_graph(path), **changes)
    return reference_outputs(path, info, size, [Case("opt", 0, {"x": x}, None)])[0]["y"]


def doubling(path, dtype=np.float32, kind=FLOAT, **options):
    net = Network()
    net.MatMul("x", (2 * np.eye(64)).astype(dtype), out="y")
    return net.save(path, {"x": (kind, ["n", 64])}, {"y": (kind, ["n", 64])}, **options)


def test_expected_outputs_are_used_and_the_rest_computed(tmp_path):
    path = doubling(tmp_path / "m.onnx")
    given, other = Case("samples", 0, {"x": X}, {"y": -X}), Case("opt", 0, {"x": X}, None)
    first, second = reference_outputs(path, inspect_graph(path), 1000, [given, other])
    assert first is given.expected and (second["y"] == 2 * X).all()
    assert reference_outputs(path, inspect_graph(path), 1 << 60, [given]) == [given.expected]


def test_a_folder_of_the_hubs_cache(tmp_path):
    path = behind_links(
        doubling(tmp_path / "real/m.onnx", save_as_external_data=True, location="w"), tmp_path
    )
    assert (reference(path) == 2 * X).all()
    assert not list((tmp_path / "cache").glob(".tmp*"))


def test_bf16_is_widened(tmp_path):
    path = doubling(tmp_path / "m.onnx", ml_dtypes.bfloat16, TensorProto.BFLOAT16)
    x = X.astype(ml_dtypes.bfloat16)
    assert (reference(path, x) == 2 * X).all()


def test_reasons_for_no_reference(tmp_path):
    path = doubling(tmp_path / "m.onnx")
    with pytest.raises(NoReference, match="too large"):
        reference(path, size=1 << 60)
    net = Network()
    net.Warp("x", domain="acme", out="y")
    with pytest.raises(NoReference, match=r"custom operator acme\.Warp"):
        reference(net.save(path, {"x": (FLOAT, [1, 64])}, {"y": (FLOAT, [1, 64])}))
    net = Network()
    net.Gather(net.random(3), "x", out="y")
    with pytest.raises(NoReference, match=r"\A[^\n]*out of data bounds[^\n]*\Z"):
        reference(net.save(path, {"x": (INT64, [1])}, {"y": (FLOAT, [1])}), np.array([7]))
