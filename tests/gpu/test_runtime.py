"""Engines on a GPU. tests/runtime/test_on_standin.py also runs these without one."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from farm.errors import BadInput, FarmError
from farm.records import Tensor
from farm.runtime import cuda_graphs, executor
from farm.runtime.context import ExecutionContext
from farm.runtime.cuda import Memory, call
from farm.runtime.engine import Engine
from farm.runtime.scratch import Scratch
from tests.support import graphs as onnx_graphs
from tests.support.gpu_engines import (
    IS_RTX,
    RUNTIME,
    adder,
    adder_profile,
    bert_profile,
    build_engine,
    data_dependent,
)
from tests.support.graphs import FLOAT, INT64, node, save, tensor
from tests.support.networks import bert_like
from tests.support.plugins import compile_plugin
from tests.support.releases import make_entry

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def add(tmp_path_factory):
    return build_engine(adder(tmp_path_factory.mktemp("add") / "add.onnx"), adder_profile())


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return build_engine(bert_like(tmp_path_factory.mktemp("bert") / "bert.onnx", layers=1), bert_profile())


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["numpy", "torch"])
def array(request):
    """Makes an array of either kind: on the host, or on the GPU."""
    if request.param == "numpy":
        return np.array
    return partial(request.getfixturevalue("torch").tensor, device="cuda")


def rows(n, start=0, dtype=np.float32):
    return np.arange(start, start + 3 * n).reshape(n, 3).astype(dtype)


def assert_adds(engine, n, start=0):
    result = engine({"a": rows(n, start), "b:0": rows(n)})
    np.testing.assert_array_equal(result["sum"], rows(n, start) + rows(n), strict=True)


def bert_case(path, shape, seed=0):
    ids = np.random.default_rng(seed).integers(0, 1000, shape)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}
    return feed, onnxruntime.InferenceSession(path.with_suffix(".onnx")).run(None, feed)[0]


def assert_bert(engine, shape, seed=0, calls=1):
    feed, expected = bert_case(engine.path, shape, seed)
    for _ in range(calls):
        np.testing.assert_allclose(engine(**feed)["hidden"], expected, atol=0.03)


def test_answers_are_right_as_shapes_repeat_and_change(bert):
    with Engine(bert) as engine:
        for seed, shape in enumerate([(1, 1), (2, 16), (8, 64), (2, 16), (3, 7), (1, 1)]):
            assert_bert(engine, shape, seed, calls=5)


def test_arrays_of_the_caller_are_left_alone(add):
    engine = Engine(add)
    assert [(t.name, t.dtype, t.shape) for t in engine.outputs] == [("sum", "float32", (-1, 3))]
    a = rows(4)
    a.flags.writeable = False
    results = [engine({"b:0": rows(4, step)}, a=a)["sum"] for step in range(6)]
    engine.unload()
    for step, result in enumerate(results):
        np.testing.assert_array_equal(result, rows(4) + rows(4, step))


def test_large_results_are_never_overwritten_while_any_view_of_them_lives(tmp_path):
    engine = Engine(build_engine(adder(tmp_path / "g.onnx"), adder_profile(high=100_000)))
    kept = []
    for step, n in enumerate([20_000, 20_000, 100_000] * 4):
        assert_adds(engine, n, step)
        kept.append(
            (engine({"a": rows(n, step), "b:0": rows(n)})["sum"][-1], rows(n, step)[-1] + rows(n)[-1])
        )
    engine.unload()
    del engine
    for view, expected in kept:
        np.testing.assert_array_equal(view, expected)


def test_strided_swapped_and_empty_inputs(add):
    engine = Engine(add)
    for a in (np.asfortranarray(rows(4)), rows(8)[::-2], rows(4).astype(">f4"), rows(4).tolist()):
        np.testing.assert_array_equal(engine({"a": a, "b:0": rows(4)})["sum"], np.asarray(a) + rows(4))
    assert_adds(engine, 0)


def test_a_refused_call_leaves_the_engine_usable(add):
    engine = Engine(add)
    assert_adds(engine, 4)
    with pytest.raises(BadInput, match=r"takes \[0, 3\] to \[64, 3\]"):
        assert_adds(engine, 65)
    with pytest.raises(BadInput, match=r'"a" \[4, 3\], "b:0" \[5, 3\] do not go together: .*Error'):
        engine({"a": rows(4), "b:0": rows(5)})
    with pytest.raises(BadInput, match="inputs go by name"):
        engine(rows(4))
    with pytest.raises(BadInput, match="given twice"):
        engine({"a": rows(4)}, a=rows(4))
    assert_adds(engine, 4, 1)


def test_several_profiles(tmp_path):
    path = build_engine(adder(tmp_path / "g.onnx"), adder_profile(1, 2, 4), adder_profile(16, 32, 64))
    engine = Engine(path)
    for step, n in enumerate([2, 32, 32, 4, 16, 2, 2]):
        assert_adds(engine, n, step)
    with pytest.raises(BadInput, match="no profile holds"):
        assert_adds(engine, 8)


def test_scalars(tmp_path):
    engine = Engine(build_engine(onnx_graphs.scalar(tmp_path / "g.onnx")))
    for k in (2, 0.5, np.float32(3), np.array(4, np.float32)):
        np.testing.assert_array_equal(engine(x=np.ones((2, 4), np.float32), k=k)["y"], np.full((2, 4), k))


def test_shape_tensors(tmp_path, array):
    path = build_engine(onnx_graphs.shape_tensor(tmp_path / "g.onnx"), {"size": [[1, 1], [4, 4], [8, 8]]})
    engine = Engine(path)
    for step, size in enumerate([[2, 3]] * 4 + [[3, 2]] * 4 + [[8, 8], [2, 3]]):
        np.testing.assert_array_equal(engine(x=[[step]], size=size)["y"], np.full(size, step))
    result = engine(x=[[5]], size=(size := array([2, 2])))["y"]
    assert type(result) is type(size) and result.tolist() == [[5, 5], [5, 5]]
    with pytest.raises(BadInput, match=r"has values \[9, 1\]"):
        engine(x=[[1]], size=[9, 1])


def test_an_output_that_is_a_shape(tmp_path, array):
    nodes = [node("Shape", ["x"], ["size"])]
    graph = save(tmp_path / "g.onnx", nodes, [tensor("x", FLOAT, ["n", 3])], [tensor("size", INT64, [2])])
    engine = Engine(build_engine(graph, {"x": [[1, 3], [2, 3], [8, 3]]}))
    for n in (2, 2, 2, 5, 2):
        assert engine(x=array(rows(n)))["size"].tolist() == [n, 3]


def test_outputs_whose_shape_depends_on_the_data(tmp_path, array):
    engine = Engine(build_engine(data_dependent(tmp_path / "g.onnx")))
    for n in [2, 2, 2, 2, 200, 0, 3]:
        x = array(np.eye(256, dtype=np.float32)[:, [n]])
        result = engine(x=x)["y"]
        assert type(result) is type(x) and result.tolist() == [1] * n


def test_bfloat16(tmp_path, torch):
    engine = Engine(build_engine(adder(tmp_path / "g.onnx", TensorProto.BFLOAT16), adder_profile()))
    a = rows(4, dtype=ml_dtypes.bfloat16)
    np.testing.assert_array_equal(engine({"a": a, "b:0": a})["sum"], a + a, strict=True)
    x = torch.full((4, 3), 1.5, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(engine({"a": x, "b:0": x})["sum"], x + x)


@pytest.mark.parametrize(
    ("onnx_type", "narrow", "wide"), [(TensorProto.INT32, "int32", "int64"), (FLOAT, "float32", "float64")]
)
def test_a_truncated_engine_speaks_the_types_of_its_graph(tmp_path, store, torch, onnx_type, narrow, wide):
    cupy = pytest.importorskip("cupy")
    a, b, total = (
        Tensor(name=n, dtype=narrow, source_dtype=wide, shape=(-1, 3)) for n in ("a", "b:0", "sum")
    )
    entry = make_entry(store, inputs=(a, b), outputs=(total,), built_for={"runtime": RUNTIME})
    engine = Engine(build_engine(adder(tmp_path / "g.onnx", onnx_type), adder_profile()), entry)
    for convert in (np.array, cupy.asarray, lambda array: torch.tensor(array, device="cuda")):
        x = convert(rows(4, dtype=wide))
        result = engine({"a": x, "b:0": x})["sum"]
        assert type(result) is type(x) and result.dtype == x.dtype and result.tolist() == (x + x).tolist()
        if narrow == "int32":
            with pytest.raises(BadInput, match="does not fit in int32"):
                engine({"a": x + 2**31, "b:0": x})


def test_torch_arrays_are_read_in_place(add, torch):
    engine = Engine(add)
    x = torch.tensor(rows(9), device="cuda")
    results = [engine({"a": x, "b:0": x + step})["sum"] for step in range(6)]
    assert engine._loaded[1]._contexts[0]._addresses["a"] == x.data_ptr()
    for step in range(12):  # the allocator hands out the same few addresses, which earns graphs
        assert torch.equal(engine({"a": x, "b:0": x - step})["sum"], 2 * x - step)
    assert len(engine._loaded[1]._graphs) > 0
    assert all(torch.equal(result, 2 * x + step) for step, result in enumerate(results))
    for view in (x[1:], x[::2], x.T.contiguous().T, x[:0], x.clone().requires_grad_()):
        assert torch.equal(engine({"a": view, "b:0": view})["sum"], 2 * view)
    assert torch.equal(engine({"a": x, "b:0": rows(9)})["sum"], 2 * x)
    assert isinstance(engine({"a": x.cpu(), "b:0": x.cpu()})["sum"], np.ndarray)


def test_cupy_arrays(add, torch):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        engine = Engine(add, stream=stream)
        x = cupy.asarray(rows(9))
        for view in (x, x[1:], x[::2], x[:0]):
            cupy.testing.assert_array_equal(engine({"a": view, "b:0": view})["sum"], 2 * view)
        with pytest.raises(BadInput, match="mixes torch and CuPy"):
            engine({"a": x, "b:0": torch.ones(9, 3, device="cuda")})


@pytest.mark.parametrize("where", ["default stream", "current stream", "given stream"])
def test_a_call_keeps_its_place_among_slow_work(add, torch, where):
    stream = torch.cuda.default_stream() if where == "default stream" else torch.cuda.Stream()
    engine = Engine(add, stream=stream if where == "given stream" else None)
    x = torch.zeros(4, 3, device="cuda")
    torch.cuda.synchronize()
    results, copies = [], []
    for step in range(8):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            x.fill_(step)
        with torch.cuda.stream(None if where == "given stream" else stream):
            results.append(engine({"a": x, "b:0": np.full((4, 3), step, np.float32)})["sum"])
        with torch.cuda.stream(stream):
            x.fill_(-1)
            copies.append(results[-1].clone())
    torch.cuda.synchronize()
    assert [copy.unique().item() for copy in copies] == [2 * step for step in range(8)]


def test_engines_share_scratch_and_threads_share_engines(bert, tmp_path):
    larger = build_engine(bert_like(tmp_path / "g.onnx", layers=1), bert_profile(high=(32, 256)))
    scratch = Scratch()
    first = Engine(bert, scratch=scratch)
    assert_bert(first, (2, 16), calls=5)
    small = scratch.size
    second = Engine(larger, scratch=scratch)
    assert small < scratch.size
    assert_bert(first, (2, 16), seed=1)
    engines = [first, second, Engine(bert)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda n: assert_bert(engines[n % 3], (1 + n % 4, 16), n, calls=40), range(12)))
    second.unload()
    assert_bert(first, (8, 64))
    first.unload()
    assert scratch.size == 0


def test_unload_frees_all_and_load_brings_it_back(bert, monkeypatch):
    blocks, reserve = set(), Memory.reserve
    monkeypatch.setattr(Memory, "reserve", lambda block, size: (blocks.add(block), reserve(block, size)))
    engine = Engine(bert)
    assert_bert(engine, (2, 16))
    engine.unload()
    engine.unload()
    assert blocks and not any(block.size for block in blocks)
    with pytest.raises(BadInput, match="unloaded"):
        assert_bert(engine, (2, 16))
    engine.load()
    assert engine.used_kernel_cache == IS_RTX
    assert_bert(engine, (2, 16))
    del engine
    gc.collect()
    assert not any(block.size for block in blocks)


def test_graphs_replay_rightly_and_stay_few(add, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    monkeypatch.setattr(cuda_graphs, "_IDLE_CALLS", 20)
    monkeypatch.setattr(executor, "MAX_PLANS", 4)
    engine = Engine(add)
    for n in [64, 1, 2, 3, 4, 5, 6, 64, 1]:
        for step in range(12):
            assert_adds(engine, n, step)
    running = engine._loaded[1]
    assert (len(running._graphs), len(running._plans)) == (2, 4)


@pytest.mark.parametrize("specialize", [False, True])
def test_graphs_of_a_whole_network(bert, specialize):
    engine = Engine(bert, specialize=specialize)
    for seed, shape in enumerate([(8, 64), (2, 16), (8, 64), (2, 16)]):
        assert_bert(engine, shape, seed, calls=4)
    assert len(engine._loaded[1]._graphs) == 2


def test_an_engine_that_cannot_be_captured_still_runs(add, monkeypatch):
    enqueue = ExecutionContext.enqueue

    def synchronising(context, *arguments):
        enqueue(context, *arguments)
        call("cuStreamSynchronize", context._stream)

    monkeypatch.setattr(ExecutionContext, "enqueue", synchronising)
    engine = Engine(add)
    for step in range(6):
        assert_adds(engine, 4, step)
    assert len(engine._loaded[1]._graphs) == 0


@pytest.mark.parametrize("content", [None, b"", b"not a cache" * 100])
def test_a_useless_kernel_cache_only_costs_time(add, tmp_path, content):
    if content is not None:
        (tmp_path / "kernels").write_bytes(content)
    engine = Engine(add, kernel_cache=tmp_path / "kernels")
    assert not engine.used_kernel_cache
    assert_adds(engine, 4)


def test_a_load_that_fails_says_why(add, tmp_path):
    (tmp_path / "cut.engine").write_bytes(add.read_bytes()[:200])
    with pytest.raises(FarmError, match=r"TensorRT cannot load .*cut\.engine: .*Error"):
        Engine(tmp_path / "cut.engine")
    with pytest.raises(BadInput, match="There is no GPU 99"):
        Engine(add, gpu=99)
    with pytest.raises(FarmError, match=r"plugin absent\.so cannot be loaded"):
        Engine(add, plugins=["absent.so"], allow_host_code=True)


@pytest.mark.parametrize("lists_creators", [True, False])
def test_plugins_are_registered(add, lists_creators):
    name = "listing.so" if lists_creators else "registering.so"
    mark = compile_plugin(name, lists_creators=lists_creators)
    assert_adds(Engine(add, plugins=[name], allow_host_code=True), 4)
    assert mark.exists()


@pytest.mark.skipif(IS_RTX, reason="only classic engines embed a runtime")
def test_with_only_the_oldest_api_each_context_has_its_own_memory(tmp_path):
    path = build_engine(adder(tmp_path / "g.onnx"), adder_profile(1, 2, 4), adder_profile(16, 32, 64))
    engine = Engine(path, allow_host_code=True, warm=False)  # with no entry, it may embed any version
    for step, n in enumerate([32, 2, 2, 2, 2, 32]):
        assert_adds(engine, n, step)
    assert not engine._loaded[0].borrows_scratch and len(engine._loaded[1]._graphs) == 0
