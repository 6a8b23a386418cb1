"""Triton repositories, held against Triton's own schema. No Triton server runs here."""

import importlib.util
import shlex
from pathlib import Path

import pytest
from google.protobuf import text_format

import farm
from farm.deploy.triton import server_advice, server_flags
from farm.records import Range, Tensor
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, L4, side_file
from tests.support.releases import make_entry, publish
from tests.support.toolchains import tool


@pytest.fixture(scope="module")
def schema():
    """The generated module alone: the package around it needs gRPC."""
    path = tool("triton") / "tritonclient" / "grpc" / "model_config_pb2.py"
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tensor(name, *shape, dtype="float32", **fields):
    return Tensor(name=name, dtype=dtype, source_dtype="float64", shape=shape, **fields)


def batches(name, low, high):
    return {name: Range(min=(low, 1), opt=(low, 8), max=(high, 8))}


@pytest.fixture
def config(store, schema):
    def pulled(**fields):
        publish(store, make_entry(store, built_for=CLASSIC_L4, **{"batch_axis": True} | fields))
        [result] = farm.pull("m", store=store, device=L4, triton="models").pulled
        assert (
            result.path == Path("models/m/1/model.plan").absolute() and result.path.read_bytes() == b"engine"
        )
        return text_format.Parse(Path("models/m/config.pbtxt").read_text(), schema.ModelConfig())

    return pulled


def test_a_batched_model(config, schema, store):
    name = 'ids "\\é"\n'
    found = config(
        inputs=(tensor(name, -1, -1, dtype="int64"),),
        outputs=(tensor("states", -1, -1, 384, dtype="bfloat16"), tensor("score", -1)),
        profiles=(batches(name, 1, 4), batches(name, 5, 32)),
        files=(side_file(store, "labels.txt"),),
    )
    assert (found.name, found.platform, found.max_batch_size) == ("m", "tensorrt_plan", 32)
    assert (found.input[0].name, found.input[0].data_type, found.input[0].dims) == (
        name,
        schema.TYPE_INT64,
        [-1],
    )
    assert [list(output.dims) for output in found.output] == [[-1, 384], [1]]
    assert found.output[1].HasField("reshape") and found.instance_group[0].profile == ["0", "1"]
    assert Path("models/m/labels.txt").is_file()


def test_no_batching_unless_every_tensor_has_the_batch(config):
    x, y, profiles = (tensor("x", -1, 8),), (tensor("y", -1, 8),), (batches("x", 1, 8),)
    assert config(inputs=x, outputs=(tensor("y", 1, 8),), profiles=profiles).max_batch_size == 0
    assert config(inputs=x, outputs=y, profiles=(batches("x", 2, 8),)).input[0].dims == [-1, 8]
    assert config(inputs=x, outputs=y, profiles=profiles, batch_axis=False).max_batch_size == 0
    size = tensor("size", 2, dtype="int64", shape_tensor=True)
    assert config(inputs=(*x, size), outputs=y, profiles=profiles).input[1].is_shape_tensor
    assert config(inputs=x, outputs=(size,), profiles=profiles).output[0].is_shape_tensor
    assert not config().input


def test_what_triton_cannot_serve(store):
    publish(store, make_entry(store))
    with pytest.raises(farm.NoEngineFits, match="Triton"):
        farm.pull("m", store=store, device=DEVICE, triton="models")
    publish(store, make_entry(store, built_for=CLASSIC_L4, inputs=(tensor("t"),)))
    with pytest.raises(farm.BadInput, match='"t" of "m" is a scalar'):
        farm.pull("m", store=store, device=L4, triton="models")
    assert not Path("models").exists()


def test_a_forward_compatible_engine_names_the_servers_flag(store):
    publish(store, make_entry(store, built_for=CLASSIC_L4 | {"forward_compatible": True, "host_code": True}))
    ran = farm_cli(
        "pull", "m", "--store", "store", "--target", "t", "--triton", "models", "--allow-host-code"
    )
    assert "version-compatible=true" in ran.err


def test_the_printed_flags_can_be_pasted_into_a_shell(store):
    files = tuple(side_file(store, name).model_copy(update={"plugin": True}) for name in ("a.so", "b.so"))
    publish(store, make_entry(store, built_for=CLASSIC_L4, files=files))
    (pulled,) = farm.pull("m", store=store, device=L4, triton="my models", allow_host_code=True).pulled
    (flag,) = shlex.split(" ".join(server_flags(pulled.engine, pulled.path.parents[1])))
    assert "must register itself" in server_advice(pulled.engine, pulled.path.parents[1])
    paths = flag.removeprefix("--backend-config=tensorrt,plugins=").split(";")
    assert [Path(path).samefile(file) for path, file in zip(paths, pulled.files.values(), strict=True)] == [
        True
    ] * 2


def test_an_import_is_not_batched_or_else_warned_of(store, schema, caplog):
    def pulled(graph):
        caplog.clear()
        farm.import_engine("a.engine", model="m", precision="fp16", device=L4, store=store, onnx=graph)
        farm.pull("m", store=store, device=L4, triton="models")
        return text_format.Parse(Path("models/m/config.pbtxt").read_text(), schema.ModelConfig())

    Path("a.engine").write_bytes(b"ftrt" + bytes(60))
    assert not pulled(None).input and "cuts and mixes" in caplog.text
    found = pulled(graphs.relu("m.onnx"))
    assert [(each.name, each.dims, each.data_type) for each in found.input] == [
        ("x", [-1, 4], schema.TYPE_INVALID)
    ]
    assert (found.max_batch_size, list(found.output)) == (0, [])
    assert "cuts and mixes" not in caplog.text and "leaves open" in caplog.text
    assert pulled(graphs.shape_tensor("m.onnx")).input[1].is_shape_tensor and "Triton" not in caplog.text
