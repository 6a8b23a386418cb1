"""What a call is checked for before it reaches the GPU."""

import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import tensorrt_rtx as trt

from farm.errors import BadInput
from farm.records import Range, Tensor
from farm.runtime.arrays import numpy_dtype
from farm.runtime.cuda import stream_handle
from farm.runtime.engine import Engine
from farm.runtime.signature import EngineSignature
from farm.system.tensors import numpy_name
from tests.support.releases import make_entry


def signature(dtype="float32", source=None, shape=(-1, 4), profiles=(((1, 4), (2, 4), (8, 4)),), **fields):
    tensor = Tensor(name="ids", dtype=dtype, source_dtype=source or dtype, shape=shape, **fields)
    ranges = tuple({"ids": Range(min=low, opt=tuned, max=high)} for low, tuned, high in profiles)
    return EngineSignature("m", (tensor,), (), ranges)


def profile_of(signature, value):
    return signature.profile_for(signature.check({"ids": value}).arguments)


def test_a_wrong_name_gets_the_nearest_and_a_missing_one_its_type():
    with pytest.raises(BadInput, match=r'm: there is no input "idz". Did you mean "ids"'):
        signature().check({"idz": 1})
    with pytest.raises(BadInput, match=r'lacks input "ids" \(float32 \[-1, 4\]\)'):
        signature().check({})


@pytest.mark.parametrize("shape", [(9, 4), (0, 4), (2, 5), (4,), (1, 2, 4), ()])
def test_a_wrong_shape_gets_the_range(shape):
    with pytest.raises(BadInput, match=r'input "ids" has shape .* takes \[1, 4\] to \[8, 4\]'):
        profile_of(signature(), np.zeros(shape, np.float32))


def test_an_engine_without_profiles_takes_its_fixed_shape():
    fixed = signature(shape=(2, 4), profiles=())
    assert profile_of(fixed, np.zeros((2, 4), np.float32)) == 0
    with pytest.raises(BadInput, match=r"takes \[2, 4\]\.$"):
        profile_of(fixed, np.zeros((3, 4), np.float32))


def test_the_profile_tuned_for_the_nearest_shape_is_chosen():
    two = signature(profiles=(((1, 4), (1, 4), (16, 4)), ((4, 4), (16, 4), (64, 4))))
    assert [profile_of(two, np.zeros((n, 4), np.float32)) for n in (1, 4, 12, 64)] == [0, 0, 1, 1]
    with pytest.raises(BadInput, match=r"profile 0: .*\[16, 4\]\.\n  profile 1: .*\[64, 4\]"):
        profile_of(two, np.zeros((65, 4), np.float32))


@pytest.mark.parametrize(
    ("wanted", "value"),
    [
        ("float32", np.zeros((1, 4))),
        ("float32", np.float64(1)),
        ("int64", np.zeros((1, 4), np.int32)),
        ("int64", [[1.5, 2, 3, 4]]),
        ("int64", [[2**70]]),
        ("bool", [[1, 0]]),
        ("bfloat16", np.zeros((1, 4), np.float16)),
        ("float32", "text"),
        ("float32", None),
    ],
)
def test_another_type_is_never_converted(wanted, value):
    with pytest.raises(BadInput, match=f"must be {wanted}"):
        signature(wanted).check({"ids": value})


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", 2), ("float16", [[0.5]]), ("bfloat16", [1.5]), ("int64", [(1, 2)]), ("bool", True)],
)
def test_python_values_take_the_type_of_the_input(dtype, value):
    (argument,) = signature(dtype).check({"ids": value}).arguments
    assert argument.array.dtype.name == dtype
    np.testing.assert_array_equal(argument.array.astype(float), np.asarray(value, float))


def test_ragged_lists_and_foreign_device_arrays_are_refused():
    with pytest.raises(BadInput, match="cannot be read as an array"):
        signature().check({"ids": [[1], [1, 2]]})
    with pytest.raises(BadInput, match="neither torch nor CuPy"):
        signature().check({"ids": SimpleNamespace(__cuda_array_interface__={})})


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1])
def test_a_value_beyond_int32_is_refused(value):
    with pytest.raises(
        BadInput, match=f"holds {value}, which does not fit in int32.*truncate_long_and_double"
    ):
        signature("int32", "int64").check({"ids": np.array([[0, value, 0, 0]])})
    with pytest.raises(BadInput, match="does not fit in int32"):
        signature("int32").check({"ids": [value]})


@pytest.mark.parametrize(
    ("dtype", "source", "value"),
    [
        ("float16", "float32", np.float32([[0, 1e5, 0, 0]])),
        ("float16", "float32", np.float32([[-1e9, np.inf, -np.inf, np.nan]])),
        ("bfloat16", "float32", np.float32([[3.4e38]])),
        ("float32", "float64", np.float64([[1e39]])),
        ("float16", "float16", [[1e5]]),
        ("float16", "float16", 100_000),
    ],
)
def test_a_finite_value_that_would_become_an_infinity_is_refused(dtype, source, value):
    with pytest.raises(BadInput, match=f'"ids" holds .*, which does not fit in {dtype}'):
        signature(dtype, source).check({"ids": value})


@pytest.mark.parametrize("row", [[65504, -65504, -np.inf, np.nan], [np.inf] * 4])
def test_a_narrowed_float_takes_all_that_its_type_holds(row):
    assert profile_of(signature("float16", "float32"), np.float32([row])) == 0


def test_a_truncated_input_takes_all_of_int32_in_either_type():
    for dtype in (np.int64, np.int32):
        edges = np.array([[2**31 - 1, -(2**31), 0, 0]], dtype)
        assert profile_of(signature("int32", "int64"), edges) == 0
    assert signature("int32", "int64").check({"ids": np.zeros((0, 4), np.int64)}).arguments[0].sizes == (0, 4)


def test_a_shape_tensor_is_bounded_by_its_values():
    size = signature("int64", shape=(2,), profiles=(((2, 2), (4, 4), (8, 8)),), shape_tensor=True)
    given = np.array([3, 8])
    (argument,) = size.check({"ids": given}).arguments
    assert argument.sizes == (3, 8) and not np.shares_memory(argument.array, given)
    with pytest.raises(BadInput, match=r"has values \[3, 9\], and the engine takes \[2, 2\] to \[8, 8\]"):
        profile_of(size, [3, 9])
    with pytest.raises(BadInput, match=r"has shape \[1, 2\], and must have \[2\]"):
        profile_of(size, [[3, 3]])


def test_every_type_of_tensorrt_has_a_numpy_name():
    for dtype in trt.DataType.__members__.values():
        assert numpy_dtype(numpy_name(dtype)).name == numpy_name(dtype)
    assert numpy_dtype(numpy_name(trt.bfloat16)) == ml_dtypes.bfloat16
    assert [numpy_name(dtype) for dtype in (trt.float32, trt.bool, trt.int64)] == ["float32", "bool", "int64"]


def test_streams_of_every_library():
    streams = [7, SimpleNamespace(cuda_stream=7), SimpleNamespace(ptr=7)]
    streams.append(SimpleNamespace(__cuda_stream__=lambda: (0, 7)))
    assert [stream_handle(stream) for stream in streams] == [7] * 4
    for wrong in ("7", 1.5, True, -1):
        with pytest.raises(BadInput, match="no CUDA stream"):
            stream_handle(wrong)


def test_native_code_needs_consent(store):
    with pytest.raises(BadInput, match="allow_host_code=True"):
        Engine("model.engine", make_entry(store, built_for={"host_code": True}))
    with pytest.raises(BadInput, match="allow_host_code=True"):
        Engine("model.engine", make_entry(store), plugins=["plugin.so"])


def test_a_missing_file_is_named():
    with pytest.raises(BadInput, match=r"absent\.engine: cannot be read"):
        Engine("absent.engine")


def test_the_base_install_is_told_of_the_extra():
    code = "import sys; sys.modules['numpy'] = None; import farm; farm.Scratch(); farm.Engine('x')"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=__file__.rpartition("tests")[0], capture_output=True, text=True
    )
    assert "pip install 'trt-farm[runtime]'" in done.stderr
