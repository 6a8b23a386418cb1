"""The cache of rewrites, external data, truncation and dimension names."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper

from farm.errors import BadInput, FarmError, Transient
from farm.graph import lazy_weights
from farm.graph.info import Rewrites
from farm.graph.inspect import inspect_graph
from farm.graph.rewrite_cache import rewritten
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.networks import FLOAT, INT64, Network, behind_links, bert_like, ints

DOUBLE = TensorProto.DOUBLE
FP16, TRUNCATE = Rewrites("fp16"), Rewrites(truncate=True)


def checked(path, rewrites):
    result = rewritten(path, hash_file(path), rewrites)
    onnx.checker.check_model(result, full_check=True)
    return result


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def in_new_process(path, **environment):
    """The rewritten file, and whether onnx was imported for it."""
    script = (
        "import sys, pathlib; from farm.graph.rewrite_cache import *;"
        "print(rewritten(pathlib.Path(sys.argv[1]), 'hash', Rewrites('bf16', truncate=True)));"
        "print('onnx' in sys.modules)"
    )
    command = [sys.executable, "-c", script, str(path)]
    return subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()


def test_no_rewrite_is_the_graph_itself(tmp_path):
    assert rewritten(tmp_path / "m.onnx", "hash", Rewrites()) == tmp_path / "m.onnx"


def test_rewrites_are_repeatable_and_a_hit_needs_no_onnx(tmp_path):
    path = bert_like(tmp_path / "m.onnx")
    first, _ = in_new_process(path, PYTHONHASHSEED="1")
    second, _ = in_new_process(path, PYTHONHASHSEED="2", FARM_CACHE=str(tmp_path / "other"))
    assert first != second and hash_file(tmp_path / first) == hash_file(tmp_path / second)
    assert in_new_process(path) == [first, "False"]


def test_racing_callers_share_one_rewrite_and_keys_differ(tmp_path, monkeypatch):
    graphs.matmul(path := tmp_path / "m.onnx")
    loads, load = [], lazy_weights.load
    monkeypatch.setattr(lazy_weights, "load", lambda graph: loads.append(graph) or load(graph))
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: rewritten(path, "a", FP16), range(4)))
    assert len(results) == len(loads) == 1
    assert len({*results, rewritten(path, "b", FP16), rewritten(path, "a", Rewrites("bf16"))}) == 3


@pytest.mark.parametrize("content", [b"", b"not a graph"])
def test_a_failure_names_the_graph_and_leaves_nothing(tmp_path, content):
    (path := tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(FarmError, match=r"\A[^\n]*m\.onnx: is "):
        rewritten(path, "hash", FP16)
    assert not [entry for entry in tmp_path.glob("cache/rewrites/*") if entry.is_dir()]


@pytest.mark.parametrize("inline_bytes", [0, lazy_weights.INLINE_BYTES])
def test_external_data_behind_the_hubs_links(tmp_path, monkeypatch, inline_bytes):
    monkeypatch.setattr(lazy_weights, "INLINE_BYTES", inline_bytes)
    (tmp_path / "real").mkdir()
    graphs.matmul(path := tmp_path / "real/m.onnx", sidecar="weights.bin")
    x = np.ones((1, 64), np.float32)
    expected = run(path, x=x)
    result = checked(behind_links(path, tmp_path), FP16)
    assert result.with_name(lazy_weights.DATA_FILE).exists() == (inline_bytes == 0)
    np.testing.assert_allclose(run(result, x=x), expected, atol=0.02)


def with_table(path, rows, location="table.bin"):
    net = Network()
    table = TensorProto(name="table", data_type=FLOAT, dims=[rows, 1024], data_location=TensorProto.EXTERNAL)
    table.external_data.add(key="location", value=location)
    net.initializers.append(table)
    net.Gather("table", "ids", out="y")
    return net.save(path, {"ids": (INT64, [1])}, {"y": (FLOAT, [1, 1024])})


def test_a_large_tensor_is_never_in_memory_whole(tmp_path):
    rows = 160_000
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * 4096)
        file.write(np.arange(1024, dtype=np.float32).tobytes())
    tracemalloc.start()
    try:
        result = checked(with_table(tmp_path / "m.onnx", rows), FP16)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    data = result.with_name(lazy_weights.DATA_FILE)
    assert peak < 128 << 20 and data.stat().st_size == rows * 2048
    assert (np.fromfile(data, np.float16, offset=(rows - 1) * 2048) == np.arange(1024)).all()
    data.unlink()


@pytest.mark.parametrize(
    ("location", "message"),
    [("../table.bin", "outside"), ("gone.bin", "missing"), ("m.onnx", "too short")],
)
def test_bad_external_data(tmp_path, location, message):
    (tmp_path / "table.bin").write_bytes(bytes(8192))
    with pytest.raises(BadInput, match=message):
        rewritten(with_table(tmp_path / "model/m.onnx", 2, location), "hash", FP16)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_truncated_int64(tmp_path, precision):
    graphs.int64(path := tmp_path / "m.onnx")
    y, twice = run(checked(path, Rewrites(precision, truncate=True)), ids=np.int32([9, 2]))
    expected = run(path, ids=ints(9, 2))
    assert twice.dtype == np.int32 and (twice == expected[1]).all() and (y == expected[0]).all()


def test_a_truncated_input_that_is_also_an_output(tmp_path):
    net = Network()
    net.Neg(net.Neg("n", out="minus"), out="plus")
    ends = dict.fromkeys(("n", "minus", "plus"), (INT64, [1]))
    result = checked(net.save(tmp_path / "m.onnx", {"n": (INT64, [1])}, ends), TRUNCATE)
    assert [(t.name, t.dtype) for t in inspect_graph(result).outputs] == [(name, "int32") for name in ends]
    assert np.concatenate(run(result, n=np.int32([3]))).tolist() == [3, -3, 3]


def test_no_double_is_left(tmp_path):
    net, branch = Network(), Network("branch")
    rows = (DOUBLE, [2, 64])
    product = net.MatMul(net.Add("x", net.Cast("k", to=DOUBLE)), net.random(64, 64).astype(np.float64))
    ones = branch.ConstantOfShape(ints(2, 64), value=numpy_helper.from_array(np.ones(1)))
    result = branch.Max(branch.Add(product, ones), np.array([-1e300]))
    body = branch.graph({}, {result: rows})
    net.If(np.bool_(True), then_branch=body, else_branch=body, out="y")
    path = net.save(tmp_path / "m.onnx", {"x": rows, "k": (FLOAT, [1])}, {"y": rows})
    result = checked(path, TRUNCATE)
    x, k = np.ones((2, 64)), np.float32([2])
    assert inspect_graph(result).doubles == ()
    np.testing.assert_allclose(run(result, x=x.astype(np.float32), k=k), run(path, x=x, k=k), atol=1e-4)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_dimension_names_are_cleared(tmp_path, precision):
    graphs.relu(path := tmp_path / "m.onnx", shape=("n", 3, "?", "?"))
    graph = onnx.load(checked(path, Rewrites(precision, unname_dims=("?",)))).graph
    for value in (*graph.input, *graph.output):
        assert [dim.dim_param for dim in value.type.tensor_type.shape.dim] == ["n", "", "", ""]


@pytest.mark.parametrize("sidecar", [None, "weights.bin"])
def test_weights_that_change_during_a_rewrite_stay_out_of_the_cache(tmp_path, monkeypatch, sidecar):
    path = graphs.matmul(tmp_path / "m.onnx", sidecar=sidecar)
    load, ones = lazy_weights.load, np.ones((1, 64), np.float32)

    def retrained_first(path):
        graphs.matmul(tmp_path / "new/m.onnx", seed=1, sidecar=sidecar)
        os.replace(tmp_path / "new" / (sidecar or "m.onnx"), tmp_path / (sidecar or "m.onnx"))
        return load(path)

    with monkeypatch.context() as patch, pytest.raises(Transient, match="changed while"):
        patch.setattr(lazy_weights, "load", retrained_first)
        rewritten(path, "first", FP16)
    graphs.matmul(path, sidecar=sidecar)
    np.testing.assert_allclose(run(rewritten(path, "first", FP16), x=ones), run(path, x=ones), atol=0.1)
