import json
import os
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto as T
from onnx import helper, numpy_helper

from farm.errors import BadInput
from farm.graph.info import GraphTensor
from farm.graph.inspect import inspect_graph
from tests.support import graphs
from tests.support.graphs import node, save, tensor

X, Y = tensor("x", T.FLOAT, [4, 4]), tensor("y", T.FLOAT, None)


def refusal(path):
    with pytest.raises(BadInput) as caught:
        inspect_graph(Path(path), shown="the/model.onnx")
    assert str(caught.value).startswith("the/model.onnx: ")
    return str(caught.value)


def edited(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())
    return path


def external(location, kind=T.FLOAT, name="w", **fields):
    weight = T(name=name, data_type=kind, dims=[4], data_location=T.EXTERNAL)
    for key, value in {"location": location, **fields}.items():
        weight.external_data.add(key=key, value=value)
    return weight


def pointing_at(location, **fields):
    weight = external(location, **fields)
    return edited(graphs.relu("model/m.onnx"), lambda model: model.graph.initializer.append(weight))


def test_inputs_and_outputs():
    info = inspect_graph(graphs.int64("m.onnx"))
    assert info.inputs == (GraphTensor("ids", "int64", ("n",)),)
    assert info.outputs == (GraphTensor("y", "float32", ("n", 8)), GraphTensor("twice", "int64", ("n",)))
    assert (info.opset, info.precision, info.doubles, info.data_files) == (17, "fp32", (), ())


@pytest.mark.parametrize(
    ("written", "read"), [((-1, 3, "?", "", None, 0), (None, 3, "?", None, None, 0)), ((), ()), (None, None)]
)
def test_dimensions(written, read):
    assert inspect_graph(graphs.relu("m.onnx", "x[0]", written)).inputs == (
        GraphTensor("x[0]", "float32", read),
    )


def test_weights_listed_as_inputs_are_left_out():
    path = edited(graphs.matmul("m.onnx"), lambda m: m.graph.input.append(tensor("w", T.FLOAT, [64, 64])))
    assert [value.name for value in inspect_graph(path).inputs] == ["x"]


def test_agrees_with_onnx_on_its_own_models():
    paths = list((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
    assert paths
    for path in paths:
        graph = onnx.load(path).graph
        expected = {value.name for value in graph.input} - {weight.name for weight in graph.initializer}
        assert {value.name for value in inspect_graph(path).inputs} == expected


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "fp16"), (ml_dtypes.bfloat16, "bf16")])
def test_precision_is_that_of_most_weights(dtype, precision):
    weights = {"w": np.ones((64, 64), dtype), "a": np.ones(64, np.float32), "b": np.ones(64, np.float32)}
    assert (
        inspect_graph(save("m.onnx", [node("Relu", ["x"], ["y"])], [X], [Y], weights)).precision == precision
    )


def test_precision_without_weights_is_that_of_the_inputs():
    assert inspect_graph(graphs.relu("m.onnx", dtype=T.FLOAT16)).precision == "fp16"


@pytest.mark.parametrize(
    ("operator", "zero_point", "attributes", "expected"),
    [
        ("QuantizeLinear", np.int8, {}, ("int8",)),
        ("QuantizeLinear", None, {}, ("int8",)),
        ("QuantizeLinear", None, {"output_dtype": T.FLOAT8E4M3FN}, ("fp8",)),
        ("DequantizeLinear", np.uint8, {}, ("int8",)),
        ("DequantizeLinear", ml_dtypes.float8_e4m3fn, {}, ("fp8",)),
        ("DequantizeLinear", np.int32, {}, ()),
        ("DynamicQuantizeLinear", None, {}, ("int8",)),
        ("TRT_FP8QuantizeLinear", None, {"domain": "trt"}, ("fp8",)),
        ("TRT_FP4DynamicQuantize", None, {"domain": "trt"}, ("fp4",)),
        ("Add", ml_dtypes.float4_e2m1fn, {}, ("fp4",)),
        ("Add", np.uint8, {}, ()),
    ],
)
def test_quantisation(operator, zero_point, attributes, expected):
    weights = {"scale": np.float32(1)} | ({"zero": np.zeros((), zero_point)} if zero_point else {})
    path = save("m.onnx", [node(operator, ["x", *weights], ["y"], **attributes)], [X], [Y], weights)
    assert inspect_graph(path).quantised == expected


def test_doubles_start_with_inputs_and_outputs():
    nodes = [node("Cast", ["x"], ["wide"], to=T.DOUBLE), node("Add", ["wide", "w"], ["y"])]
    path = save("m.onnx", nodes, [X], [tensor("y", T.DOUBLE, [4, 4])], {"w": np.ones(4)})
    assert inspect_graph(path).doubles == ("y", "w", "wide")


def test_tensors_are_found_wherever_they_are():
    def constant(name):
        return node("Constant", [], [name], value=external(f"{name}.bin", T.DOUBLE))

    def hide(model):
        branch = helper.make_graph([constant("inner")], "b", [], [], [external("./sub//branch.bin")])
        model.graph.node.extend([constant("outer"), node("If", ["c"], ["z"], then_branch=branch)])
        model.functions.append(helper.make_function("own", "F", [], ["called"], [constant("called")], []))
        sparse = helper.make_sparse_tensor(external("values.bin"), external("indices.bin", T.INT64), [9])
        model.graph.sparse_initializer.append(sparse)

    names = ("called.bin", "indices.bin", "inner.bin", "outer.bin", "sub/branch.bin", "values.bin")
    Path("sub").mkdir()
    for name in names:
        Path(name).write_bytes(bytes(32))
    info = inspect_graph(edited(graphs.relu("m.onnx"), hide))
    assert info.data_files == names
    assert info.doubles == ("outer", "inner", "called")


def test_a_large_graph_is_not_loaded():
    def opening(number, size):
        """The start of a protobuf field, with its length spread over five bytes."""
        return bytes([number << 3 | 2, *(size >> shift & 127 | 128 for shift in (0, 7, 14, 21)), size >> 28])

    path, size = graphs.relu("m.onnx"), 750 << 20
    weight = T(name="w", data_type=T.FLOAT16, dims=[size // 2]).SerializeToString()
    # Protobuf merges a repeated message, so these add an initializer and a node's tensor to the graph.
    for nesting in ((5, 7), (5, 5, 1, 7)):
        start = weight + opening(9, size)
        for number in nesting:
            start = opening(number, len(start) + size) + start
        with path.open("ab") as file:
            file.write(start)
            file.truncate(file.tell() + size)
    script = (
        "import pathlib, psutil, resource, farm.graph.inspect as graph\n"
        "room = psutil.Process().memory_info().vms + (200 << 20)\n"
        "resource.setrlimit(resource.RLIMIT_AS, (room, room))\n"
        "print(graph.inspect_graph(pathlib.Path('m.onnx')).precision)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "fp16\n"


def shape_cases():
    """Graphs by name, each with the inputs that are shape tensors."""
    weights = {"one": np.ones((1, 1), np.float32), "zero": np.array([0]), "pair": np.array([1, 1])}
    weights["yes"] = np.array(True)
    size, single = tensor("s", T.INT64, [2]), tensor("s", T.INT64, [1])

    def case(name, nodes, value=size, expected=("s",)):
        return str(save(f"{name}.onnx", nodes, [X, value], [Y], weights)), list(expected)

    def expand(shape="t", result="y"):
        return node("Expand", ["one", shape], [result])

    for operator in ("Reshape", "Expand", "Tile"):
        yield case(operator, [node(operator, ["x", "s"], ["y"])])
    yield case("fill", [node("ConstantOfShape", ["s"], ["y"])])
    yield case("pad", [node("Pad", ["x", "s"], ["y"])], tensor("s", T.INT64, [4]))
    yield case("slice", [node("Slice", ["x", "zero", "s", "zero"], ["y"])], single)
    yield case("top", [node("TopK", ["x", "s"], ["y", "i"])], single)
    yield case("sizes", [node("Resize", ["x", "", "", "s"], ["y"])])
    real = node("Cast", ["s"], ["r"], to=T.FLOAT)
    yield case("scales", [real, node("Resize", ["x", "", "r"], ["y"])])
    yield case("range", [node("Range", ["s", "s", "s"], ["y"])], tensor("s", T.INT64, []))
    for operator in ("Add", "Div", "Max", "Mod", "Mul", "Pow", "Gather"):
        yield case(operator, [node(operator, ["s", "pair"], ["t"]), expand()])
    yield case("index", [node("Gather", ["pair", "s"], ["t"]), expand()])
    yield case("unsorted", [expand(), node("Concat", ["s", "pair"], ["t"], axis=0)])
    yield case("reduce", [node("ReduceProd", ["s"], ["t"]), expand()])
    for operator in ("Floor", "Round", "Sqrt"):
        nodes = [real, node(operator, ["r"], ["f"]), node("Cast", ["f"], ["t"], to=T.INT64), expand()]
        yield case(operator, nodes)
    yield case("only-its-shape", [node("Shape", ["s"], ["t"]), expand()], expected=())
    yield case("only-data", [node("Gather", ["x", "s"], ["y"])], expected=())
    branches = {
        f"{side}_branch": helper.make_graph([expand("s", side)], side, [], [tensor(side, T.FLOAT, None)])
        for side in ("then", "else")
    }
    yield case("branch", [node("If", ["yes"], ["y"], **branches)])
    state = [tensor("go", T.BOOL, []), tensor("v", T.FLOAT, [4, 4])]
    steps = [node("Identity", ["go"], ["on"]), node("Relu", ["v"], ["next"]), node("Neg", ["v"], ["each"])]
    results = [tensor("on", T.BOOL, []), tensor("next", T.FLOAT, [4, 4]), tensor("each", T.FLOAT, [4, 4])]
    for outputs, expected in ((["y"], ()), (["last", "y"], ("s",))):
        body = helper.make_graph(steps, "b", [tensor("i", T.INT64, []), *state], results[: len(outputs) + 1])
        loop = node("Loop", ["s", "yes", "x"], outputs, body=body)
        yield case(f"loop{len(outputs)}", [loop], tensor("s", T.INT64, []), expected)
    path, expected = case("function", [node("Grow", ["one", "s"], ["y"], domain="own")])
    body = [node("Expand", ["a", "b"], ["c"])]
    function = helper.make_function("own", "Grow", ["a", "b"], ["c"], body, [helper.make_opsetid("", 17)])
    edited(Path(path), lambda model: model.functions.append(function))
    yield path, expected


ASK_TENSORRT = """
import json, sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.ERROR)
builder, answers = trt.Builder(logger), {}
for path in sys.argv[1:]:
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if parser.parse_from_file(path):
        inputs = map(network.get_input, range(network.num_inputs))
        answers[path] = [tensor.name for tensor in inputs if tensor.is_shape_tensor]
print(json.dumps(answers))
"""


def test_shape_tensors_are_those_that_tensorrt_finds():
    cases = dict(shape_cases())
    found = {path: [t.name for t in inspect_graph(Path(path)).inputs if t.shape_tensor] for path in cases}
    assert found == cases
    answers = subprocess.check_output([sys.executable, "-c", ASK_TENSORRT, *cases], text=True)
    assert json.loads(answers.splitlines()[-1]) == cases


def test_data_that_decides_a_size_is_no_shape_tensor():
    nodes = [node("ReduceMax", ["lengths"], ["longest"]), node("ConstantOfShape", ["longest"], ["y"])]
    path = save("m.onnx", nodes, [tensor("lengths", T.INT64, ["n"])], [Y])
    assert not inspect_graph(path).inputs[0].shape_tensor


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (pickle.dumps({"w": 1}, protocol=2), "PyTorch"),
        ((640).to_bytes(8, "little") + b'{"w":{}}', "safetensors"),
        (b"vtrt" + bytes(60), "farm import"),
        (b"some notes on the model\n", "not an ONNX graph"),
        (bytes(100), "not an ONNX graph"),
        (numpy_helper.from_array(np.ones(3)).SerializeToString(), "not an ONNX graph"),
    ],
)
def test_other_kinds_of_file(data, cause):
    Path("m.onnx").write_bytes(data)
    assert cause in refusal("m.onnx")


def test_checkpoint_and_lfs_pointer():
    with zipfile.ZipFile("m.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    assert "PyTorch" in refusal("m.pt")
    assert 'git lfs pull --include "model.onnx"' in refusal(graphs.lfs_pointer("m.onnx"))


def test_paths_that_are_no_file():
    graphs.relu("models/detector.onnx")
    os.mkfifo("pipe.onnx")
    assert 'does not exist.\nDid you mean "detector.onnx"?' in refusal("models/detecter.onnx")
    assert "is a folder" in refusal("models")
    assert "not a regular file" in refusal("pipe.onnx")


def test_a_graph_cut_anywhere_is_refused():
    path = graphs.matmul("m.onnx", size=12)
    data = path.read_bytes()
    for length in range(3, len(data)):
        path.write_bytes(data[:length])
        assert "truncated" in refusal(path)


def test_damage_gives_a_message_or_an_answer():
    path = graphs.matmul("m.onnx", sidecar="w.bin")
    data, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            assert all(isinstance(value.name, str) for value in inspect_graph(path).inputs)
        except BadInput:
            refused += 1
    assert refused


@pytest.mark.parametrize("role", ["input", "output"])
@pytest.mark.parametrize("kind", ["sequence", "map", "optional", "string"])
def test_only_tensors_of_numbers(role, kind):
    value = helper.make_value_info(
        "odd",
        {
            "sequence": helper.make_sequence_type_proto(X.type),
            "map": helper.make_map_type_proto(T.INT64, X.type),
            "optional": helper.make_optional_type_proto(X.type),
            "string": helper.make_tensor_type_proto(T.STRING, [1]),
        }[kind],
    )
    path = edited(graphs.relu("m.onnx"), lambda model: getattr(model.graph, role).append(value))
    assert f'{role} "odd" has the type {kind}' in refusal(path)


def test_only_outputs_may_lack_a_type():
    relu, untyped = [node("Relu", ["x"], ["y"])], helper.make_empty_tensor_value_info
    info = inspect_graph(save("m.onnx", relu, [X], [untyped("y")]))
    assert info.outputs == (GraphTensor("y", "unknown", None),)
    assert 'input "x" has no element type' in refusal(save("m.onnx", relu, [untyped("x")], [Y]))


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../w.bin", "outside"),
        ("sub/../../w.bin", "outside"),
        ("..\\w.bin", "outside"),
        ("/data/w.bin", "absolute"),
        ("C:\\data\\w.bin", "absolute"),
        ("", "no usable file name"),
        ("w.bin", '"w.bin" is missing'),
    ],
)
def test_external_data_must_be_in_the_folder(location, cause):
    Path("w.bin").write_bytes(bytes(16))
    assert cause in refusal(pointing_at(location))


def test_external_data_must_be_whole():
    path, data = pointing_at("w.bin", offset="8"), Path("model/w.bin")
    data.write_bytes(bytes(23))
    assert '"w.bin" is too short: 23 bytes, and the graph reads 24' in refusal(path)
    graphs.lfs_pointer(data)
    assert 'git lfs pull --include "w.bin"' in refusal(path)
    assert "not both sizes" in refusal(pointing_at("w.bin", offset="-1"))


def test_links_may_not_leave_the_folder():
    path = pointing_at("sub/w.bin")
    for folder in ("elsewhere", "model/inside"):
        Path(folder).mkdir()
        Path(folder, "w.bin").write_bytes(bytes(16))
    Path("model/sub").symlink_to("../elsewhere")
    assert "symbolic link" in refusal(path)
    Path("model/sub").unlink()
    Path("model/sub").symlink_to("inside")
    Path("alias").symlink_to("model")
    assert inspect_graph(Path("alias/m.onnx")).data_files == ("sub/w.bin",)


def test_a_snapshot_of_the_hubs_cache():
    repo = Path("hub/models--org--repo")
    graphs.matmul(repo / "blobs/graph", sidecar="w.bin")
    (repo / "blobs/w.bin").rename(repo / "blobs/data")
    folder = repo / "snapshots/abc/onnx"
    folder.mkdir(parents=True)
    (folder / "m.onnx").symlink_to("../../../blobs/graph")
    (folder / "w.bin").symlink_to("../../../blobs/data")
    assert inspect_graph(folder / "m.onnx").data_files == ("w.bin",)
    (repo / "blobs/data").rename("private")
    (repo / "blobs/data").symlink_to(Path("private").absolute())
    assert "symbolic link" in refusal(folder / "m.onnx")
