"""The EPContext graph, held against onnx and against ONNX Runtime's own schema. No provider loads it here."""

from pathlib import Path

import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as state

from farm.deploy.choose import EngineQuery, choose
from farm.deploy.formats.onnxruntime import OnnxRuntimeFormat
from farm.records import DeclaredTensor, SideFile
from tests.support.deploy import classic, ranged, tensor

FORMAT = OnnxRuntimeFormat()
RTX = {"runtime": "tensorrt-rtx", "version": "1.7.1.116"}
TENSORS = {"inputs": (tensor("x", -1, 8),), "outputs": (tensor("y", -1, 8),)}
PLUGIN = SideFile(sha256="0" * 64, size=1, name="p.so", plugin=True)


def wrapper(entry):
    return onnx.load_from_string(FORMAT.documents(entry, {})["model.onnx"])


def attributes(model):
    return {each.name: onnx.helper.get_attribute_value(each) for each in model.graph.node[0].attribute}


def test_the_graph_has_the_tensors_of_the_engine_and_the_metadata_of_the_model():
    types = ("float32", "float16", "bfloat16", "bool", "uint8", "int8", "int32", "int64")
    inputs = tuple(tensor(f"é {dtype}", -1, 0, 1 << 40, dtype=dtype) for dtype in types)
    metadata = {"names": {"0": "cat"}, "long": "x" * 20_000}
    model = wrapper(classic(fields={"inputs": inputs, "outputs": (tensor("y"),), "metadata": metadata}))
    onnx.checker.check_model(model, full_check=True)
    assert list(model.graph.input) == [
        onnx.helper.make_tensor_value_info(
            each.name,
            getattr(onnx.TensorProto, each.dtype.upper().replace("FLOAT32", "FLOAT")),
            [None, 0, 1 << 40],
        )
        for each in inputs
    ]
    assert list(model.graph.output) == [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [])]
    [node] = model.graph.node
    assert (node.input, node.output) == ([each.name for each in inputs], ["y"])
    assert {each.key: each.value for each in model.metadata_props} == metadata | {"names": "{'0': 'cat'}"}


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "bool", "uint8", "int8", "int32", "int64"]
)
def test_onnx_runtime_finds_nothing_amiss_but_the_lack_of_a_provider(dtype):
    model = wrapper(
        classic(fields={"inputs": (tensor("x", -1, dtype=dtype),), "outputs": (tensor("y", 2, dtype=dtype),)})
    )
    [node] = model.graph.node
    [schema] = (
        s for s in state.get_all_operator_schema() if (s.domain, s.name) == (node.domain, node.op_type)
    )
    assert all(int(schema.attributes[each.name].type) == each.type for each in node.attribute)
    assert attributes(model) == {
        "embed_mode": 0,
        "ep_cache_context": b"model.engine",
        "hardware_architecture": b"89",
    }
    with pytest.raises(state.NotImplemented, match="EPContext"):
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    node.attribute[0].CopyFrom(onnx.helper.make_attribute("embed_mode", "0"))
    with pytest.raises(state.InvalidGraph):
        onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def test_the_architecture():
    assert attributes(wrapper(classic(fields=TENSORS, ampere_plus=True)))["hardware_architecture"] == b"80+"
    assert (
        attributes(wrapper(classic(fields=TENSORS, cc=("12.0",), **RTX)))["hardware_architecture"] == b"120"
    )
    assert "hardware_architecture" not in attributes(
        wrapper(classic(fields=TENSORS, cc=("8.6", "8.9"), **RTX))
    )


def test_an_import_has_the_tensors_of_its_graph():
    x, y = (
        DeclaredTensor(name=n, dtype="float32", shape=shape) for n, shape in (("x", (-1, 4)), ("y", None))
    )
    entry = classic(fields={"graph_inputs": (x,), "graph_outputs": (y,)})
    assert FORMAT.objection(entry) is None and "names or types" in next(FORMAT.cautions(entry))
    assert list(wrapper(entry).graph.output) == [
        onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    ]


@pytest.mark.parametrize(
    ("fields", "built_for", "reason"),
    [
        ({"inputs": (), "outputs": ()}, {}, "import it with --onnx"),
        ({"outputs": (tensor("y", 1, dtype="float8_e4m3fn"),)}, {}, '"y" of float8_e4m3fn type'),
        ({}, {"forward_compatible": True, "host_code": True}, "is forward-compatible"),
        ({}, {"version": "11.4.0.106"}, "is linked with 10"),
        ({}, RTX | {"unsupported_gpu": True}, "provider refuses"),
        ({"files": (PLUGIN,)}, RTX, "needs a plugin"),
        ({"files": (SideFile(sha256="0" * 64, size=1, name="Model.onnx"),)}, {}, "side file"),
    ],
)
def test_what_it_cannot_load_is_passed_over(fields, built_for, reason):
    entry = classic(fields=TENSORS | fields, **built_for)
    choice = choose([entry], "m", EngineQuery(target="l4", allow_host_code=True, format=FORMAT))
    assert not choice.ranked and reason in choice.rejected[0].reason


def test_a_plugin_is_named_for_the_provider():
    entry = classic(fields=TENSORS | {"files": (PLUGIN,)}, host_code=True)
    assert FORMAT.objection(entry) is None
    assert FORMAT.advice(entry, {"p.so": Path("m/p.so")}).endswith(
        f"trt_extra_plugin_lib_paths={Path('m/p.so')}"
    )


def test_only_the_first_profile_counts():
    first, second, hot = (ranged("x", batch, (8,)) for batch in ((1, 4), (5, 32), (2,)))
    entry = classic(fields=TENSORS | {"profiles": (first, second)})
    [rejection] = choose([entry], "m", EngineQuery(target="l4", batch_size=8, format=FORMAT)).rejected
    assert rejection.reason == "takes batch size 1 to 4, not 8"
    assert "x [1, 8] to [4, 8]." in next(FORMAT.cautions(entry))
    assert not list(FORMAT.cautions(classic(fields=TENSORS | {"profiles": (first, hot)})))
