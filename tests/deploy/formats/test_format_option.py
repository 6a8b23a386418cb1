"""`farm pull --format`, from the store to the folder."""

import json
import os
from pathlib import Path

import onnx
import pytest

import farm
from farm.store.metadata import split_metadata
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, L4, side_file, tensor, two_parts
from tests.support.jobs import entries, model, write_jobs
from tests.support.releases import make_entry, publish

TENSORS = {"inputs": (tensor("images", 1, 3, 64, 64),), "outputs": (tensor("output0", 1, 84, 84),)}
ENGINE = Path("out/m/model.engine")


def put(store, data=b"ftrt", **fields):
    publish(store, make_entry(store, data, built_for=CLASSIC_L4, **TENSORS | fields))


def pull(models="m", **options):
    return farm.pull(models, store="store", device=L4, out="out", **options)


def header_and_plan():
    data = ENGINE.read_bytes()
    end = 4 + int.from_bytes(data[:4], "little")
    return json.loads(data[4:end]), data[end:]


def test_the_header_has_the_metadata_of_the_side_file_and_is_mended(store):
    metadata = {"task": "classify", "names": str({index: f"class {index}" for index in range(1000)})}
    small, large = split_metadata(metadata)
    put(store, metadata=small, files=(side_file(store, large.name, large.read_bytes()),))
    assert pull(format="ultralytics").changed and not pull(format="ultralytics").changed
    header, plan = header_and_plan()
    assert header.items() > metadata.items() and plan == b"ftrt"
    ENGINE.write_bytes(ENGINE.read_bytes().replace(b"class 7", b"class 8"))
    assert pull().changed and header_and_plan() == (header, plan)


def test_an_imported_ultralytics_file_comes_back_as_it_was(store):
    text = json.dumps({"args": {"half": True}, "names": {"0": "cat"}, "task": "detect"}).encode()
    Path("a.engine").write_bytes(len(text).to_bytes(4, "little") + text + b"ftrt" + bytes(60))
    farm.import_engine("a.engine", model="m", precision="fp16", device=L4, store=store)
    pull(format="ultralytics")
    assert ENGINE.read_bytes() == Path("a.engine").read_bytes()


def test_a_built_engine_gets_a_graph_with_its_interface():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build()
    [entry] = entries()
    runtime = f"tensorrt-rtx={entry.built_for.version}"
    ran = farm_cli(
        "pull", "m", "--device", DEVICE, "--runtime", runtime, "--out", "out", "--format", "onnxruntime"
    )
    assert "provider for TensorRT-RTX" in ran.err and ENGINE.stat().st_size == entry.size
    onnx.checker.check_model("out/m/model.onnx", full_check=True)
    assert [each.name for each in onnx.load("out/m/model.onnx").graph.input] == ["x"]
    with pytest.raises(farm.NoEngineFits, match="TensorRT-RTX does not serve Ultralytics"):
        farm.pull("m", device=DEVICE, runtime=runtime, out="out", format="ultralytics")


def test_each_part_gets_its_own_graph(store):
    publish(store, *two_parts(store, b"a", built_for=CLASSIC_L4, **TENSORS))
    pull("t5", format="onnxruntime")
    for part in ("encoder", "decoder"):
        assert sorted(os.listdir(f"out/t5/{part}")) == ["entry.json", "model.engine", "model.onnx"]
        assert onnx.load(f"out/t5/{part}/model.onnx").graph.name == f"t5.{part}"


def test_a_model_keeps_its_format_until_another_is_given(store):
    put(store)
    put(store, model="n")
    pull(format="ultralytics")
    pull("n", format="onnxruntime")
    Path("out/.farm-pull.json").unlink()
    put(store, b"new")
    assert pull().changed and header_and_plan()[1] == b"new"
    with pytest.raises(farm.BadInput, match="are for onnxruntime and ultralytics"):
        pull("all")
    for name in ("onnxruntime", "plain", "onnxruntime", "ultralytics", "plain"):
        pull(format=name)
        assert (ENGINE.read_bytes() == b"new") == (name != "ultralytics")
        assert Path("out/m/model.onnx").exists() == (name == "onnxruntime")
        assert json.loads(Path("out/m/entry.json").read_text())["format"] == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "out", "format": "onnx-runtime"}, 'Did you mean "onnxruntime"'),
        ({"out": "out", "format": "triton"}, "--triton"),
        ({"format": "ultralytics"}, "--out DIR"),
        ({"triton": "models", "format": "ultralytics"}, "--out DIR"),
    ],
)
def test_a_wrong_format(store, options, message):
    with pytest.raises(farm.BadInput, match=message):
        farm.pull("m", store=store, device=L4, **options)
