"""The names of graphs that no job file names."""

from pathlib import Path

import pytest

import farm
from farm.records import SourceRef
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries
from tests.support.releases import make_entry, publish


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("other/det.onnx", "det"),
        ("det/model.onnx", "det"),
        ("det/ONNX/Model.onnx", "det"),
        ("det/1/model.onnx", "det"),
        ("det/checkpoint-500/onnx/model.onnx", "det"),
        ("yolo 11/model.onnx", "yolo-11"),
        ("/model.onnx", "model"),
        ("s3://graphs/det/v2/model.onnx", "det"),
        ("s3://2024/model.onnx", "2024"),
        ("hf://org/det/onnx/model.onnx", "det"),
        ("hf://org/det@refs/pr/3/model.onnx", "det"),
        ("hf://org/sdxl@v1/unet/model.onnx", "sdxl-unet"),
        ("model=det/model.onnx", "model"),
        ("mine=s3://graphs/lr=1/best.onnx", "mine"),
    ],
)
def test_the_name_of_a_graph(given, name):
    assert [listed.model for listed in farm.models(given)] == [name]


def test_a_path_may_hold_an_equals_sign():
    (listed,) = farm.models(str(graphs.relu(Path("lr=0.1/det.onnx"))))
    assert (listed.model, listed.onnx) == ("det", str(Path("lr=0.1/det.onnx").absolute()))


def test_graphs_in_two_folders_are_two_models():
    for seed, folder in enumerate(["det", "seg"]):
        farm_cli("build", "--models", graphs.matmul(Path(folder, "model.onnx"), seed), "--dim", "n=1")
    assert [entry.model for entry in entries()] == ["det", "seg"]


def holding(store, name, path):
    source = farm.inspect(graphs.matmul(Path(path)))
    origin = SourceRef(address=source.address, sha256=source.sha256)
    publish(store, make_entry(store, b"engine", model=name, source=origin))


def planned(store, given, code=0):
    return farm_cli("plan", "--models", given, "--dim", "n=1", "--store", store.url, code=code).err


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("best", "det/best.onnx", "seg/best.onnx"), ("out", "det/out/model.onnx", "seg/out/model.onnx")],
)
def test_another_graph_replaces_a_model_only_by_name(store, name, first, second):
    holding(store, name, first)
    graphs.matmul(Path(second), seed=1)
    said = planned(store, second, code=2)
    assert first in said and f"--models {name}=" in said
    assert planned(store, f"{name}={second}") == planned(store, f"seg={second}") == ""


@pytest.mark.parametrize(
    ("path", "seed"), [("runs/41/det.onnx", 1), ("runs/42/det.onnx", 1), ("det.onnx", 0)]
)
def test_a_retrained_or_moved_graph_keeps_its_model(store, path, seed):
    holding(store, "det", "runs/41/det.onnx")
    assert planned(store, graphs.matmul(Path(path), seed)) == ""


def test_a_graph_that_the_channel_has_under_another_name_is_warned_of(store):
    holding(store, "model", "det/model.onnx")
    assert "--models model=" in planned(store, "det/model.onnx")


def test_a_variant_of_another_graph_replaces_no_model_either(store):
    holding(store, "best", "det/best.onnx")
    options = ["--models", graphs.matmul(Path("seg/best.onnx"), seed=1), "--variant", "big", "--dim", "n=1"]
    assert "--models best=" in farm_cli("plan", *options, "--store", store.url, code=2).err
