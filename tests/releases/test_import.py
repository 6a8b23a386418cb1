"""Importing. The TensorRT-RTX engine is real; the bytes that stand for classic engines are made up."""

import gzip
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import farm
from farm.records import Tensor
from farm.store.channels import read_channel
from farm.store.metadata import read_metadata
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, L4
from tests.support.releases import make_entry, publish
from tests.support.toolchains import rtx_version

PLAN = b"ftrt" + bytes(60)
RTX_VERSION = rtx_version()
RTX_DEVICE = {"gpu": "RTX 4090", "runtimes": {"tensorrt-rtx": RTX_VERSION}}


@pytest.fixture(scope="module")
def rtx_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rtx")
    graphs.relu(folder / "model.onnx", shape=(1, 4))
    command = [sys.executable, "-c", "from polygraphy.tools import main; raise SystemExit(main())", "convert"]
    command += ["model.onnx", "-o", "model.engine", "--compute-capabilities", "8.6", "8.9"]
    settings = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}
    subprocess.run(command, cwd=folder, env=settings, check=True, capture_output=True)
    return (folder / "model.engine").read_bytes()


def adopt(data, device, *options, code=0):
    Path("a.engine").write_bytes(data)
    Path("device.json").write_text(json.dumps(device))
    fixed = ("--model", "m", "--precision", "FP16", "--device", "device.json", "--store", "store", "--json")
    return farm_cli("import", "a.engine", *fixed, *options, code=code).json


def test_an_rtx_engine_serves_every_cc_in_its_header(rtx_engine):
    graphs.relu(Path("model.onnx"))
    entry = adopt(rtx_engine, RTX_DEVICE, "--runtime", "rtx", "--onnx", "model.onnx")
    assert (entry["key"], entry["imported"], entry["checks"]) == (None, True, [])
    assert entry["built_for"]["cc"] == entry["unchecked"] == ["8.6", "8.9"]
    assert entry["source"]["sha256"] == hash_file(Path("model.onnx"))
    pulled = farm.pull("m", store="store", device=RTX_DEVICE | {"gpu": "RTX 3060"}).pulled[0]
    assert pulled.path.read_bytes() == rtx_engine


def test_a_header_that_contradicts_the_claim(rtx_engine, store):
    for data, device, message in [
        (rtx_engine, RTX_DEVICE | {"gpu": "RTX 5090"}, "built for CC 8.6, 8.9, not 12.0"),
        (rtx_engine, RTX_DEVICE | {"runtimes": {"rtx": "1.0.0.21"}}, f"{RTX_VERSION}, not 1.0.0.21"),
        (rtx_engine[:-1], RTX_DEVICE, "its header says"),
        (rtx_engine, L4, "is a TensorRT-RTX engine"),
        (b"ftrt" * 20, RTX_DEVICE, "no TensorRT-RTX header"),
    ]:
        assert message in adopt(data, device, code=2)["error"]
    assert read_channel(store, "latest") is None


@pytest.mark.parametrize(
    ("data", "device", "options", "message"),
    [
        (b"", {}, (), "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, (), "Git LFS pointer"),
        (PLAN, {}, ("--runtime", "tensorrt=10.16"), "all four numbers"),
        (PLAN, {}, ("--runtime", "tensorrt-rtx"), "has no TensorRT-RTX"),
        (PLAN, {}, ("--runtime", "tensorrt=10.8.0.43", "--trt-same-cc-compatible"), "10.9 or newer"),
        (PLAN, {}, ("--ampere-plus", "--trt-same-cc-compatible"), "one hardware level"),
        (PLAN, {"gpu": "T4"}, ("--ampere-plus",), "CC 8.0"),
        (PLAN, {"gpu": "Jetson AGX Orin"}, ("--ampere-plus",), "Jetson"),
        (PLAN, {"gpu": None, "cc": 8.9}, (), 'Add "gpu"'),
        (PLAN, {}, ("--target", "../up"), "cannot be a name"),
    ],
)
def test_impossible_claims(data, device, options, message):
    assert message in adopt(data, L4 | device, *options, code=2)["error"]


def test_different_imports_stand_side_by_side_and_a_repeat_changes_nothing(store):
    adopt(PLAN + b"replaced", L4)
    adopt(PLAN + b"exact", L4)
    adopt(PLAN + b"same cc", L4, "--trt-same-cc-compatible")
    adopt(PLAN + b"any", L4, "--ampere-plus", "--trt-forward-compatible")
    adopt(PLAN + b"windows", L4 | {"os": "windows"})
    adopt(PLAN + b"exact", L4)
    release = read_channel(store, "latest")
    assert (len(release.manifest.engines), release.step.sequence) == (4, 5)

    def served(gpu, **options):
        return farm.pull("m", store=store, device=L4 | {"gpu": gpu}, **options).pulled[0].path.read_bytes()

    assert [served("L4"), served("L40"), served("H100", allow_host_code=True)] == [
        PLAN + b"exact",
        PLAN + b"same cc",
        PLAN + b"any",
    ]
    with pytest.raises(farm.NoEngineFits, match="--allow-host-code"):
        served("H100")


def test_an_import_keeps_the_job_files_order_and_its_other_slots(store):
    publish(store, make_entry(store, b"built", precision="bf16"), make_entry(store, rank=1))
    assert adopt(PLAN, L4, "--target", "l4")["rank"] == 1
    assert farm.pull("m", store=store, device=DEVICE).pulled[0].path.read_bytes() == b"built"
    assert farm.pull("m", store=store, target="l4").pulled[0].path.read_bytes() == PLAN


def test_an_import_warns_of_the_ccs_that_it_leaves_unserved(rtx_engine, store, caplog):
    publish(store, make_entry(store, built_for={"version": RTX_VERSION, "cc": ("8.6", "8.9", "12.0")}))
    Path("a.engine").write_bytes(rtx_engine)
    farm.import_engine("a.engine", model="m", precision="fp16", device=RTX_DEVICE, target="t", store=store)
    assert "would have no engine for CC 12.0 of t." in caplog.text


def with_header(metadata, plan):
    text = metadata if isinstance(metadata, bytes) else json.dumps(metadata).encode()
    return struct.pack("<i", len(text)) + text + plan


def test_the_plan_is_taken_out_of_an_ultralytics_file_and_its_header_kept(rtx_engine):
    small = {"task": "detect", "names": {"0": "cat"}}
    large = small | {"names": {str(index): f"class {index}" for index in range(1000)}}
    for metadata, plan, device in [(small, PLAN, L4), (large, PLAN, L4), (small, rtx_engine, RTX_DEVICE)]:
        assert adopt(with_header(metadata, plan), device)["metadata"]["task"] == "detect"
        (pulled,) = farm.pull("m", store="store", device=device).pulled
        assert (pulled.path.read_bytes(), read_metadata(pulled.engine, pulled.files)) == (plan, metadata)
    assert not list(Path("cache").glob("import-*"))


def test_what_is_recognisably_no_engine_is_refused(store):
    graph = graphs.relu(Path("model.onnx")).read_bytes()
    Path("folder").mkdir()
    Path("folder/a.engine").write_bytes(PLAN)
    for data, message in [
        (b"not an engine\n", "is text"),
        ("<html>Zugriff verweigert \u00fc</html>".encode(), "is text"),
        ("a log".encode("utf-16"), "is text"),
        (graph, "is an ONNX graph"),
        (gzip.compress(PLAN), "is an archive"),
        (Path(shutil.make_archive("a", "tar", "folder")).read_bytes(), "is an archive"),
        (Path(shutil.make_archive("a", "zip", "folder")).read_bytes(), "is a zip archive"),
        (struct.pack("<q", 9) + b'{"w": {}}', "is a file of weights"),
        (with_header({"task": "detect"}, b""), "what follows its header is empty"),
        (with_header({"task": "detect"}, PLAN)[:10], "its JSON header cannot be read"),
        (with_header(b'{"a":' * 70 + b"1" + b"}" * 70, PLAN), "nested deeper"),
    ]:
        assert message in adopt(data, L4, code=2)["error"]
    assert read_channel(store, "latest") is None


def test_an_engine_of_a_release_that_tells_three_numbers_reaches_those_who_know_four():
    assert adopt(PLAN, L4, "--runtime", "tensorrt=8.6.1")["built_for"]["version"] == "8.6.1.0"
    assert farm.pull("m", store="store", device=L4, runtime="tensorrt=8.6.1.6-1+cuda12.0").pulled


def from_graph(seed, target, data=b"", **options):
    """Import for a target, with the graph of that seed if there is one. Gives the entry and the warnings."""
    Path("a.engine").write_bytes(PLAN + data + f"{seed}{target}".encode() * (not data))
    graph, events = None if seed is None else graphs.matmul(Path(f"{seed}.onnx"), seed, size=2), []
    fixed = {"model": "m", "precision": "fp16", "device": L4, "store": "store", "progress": events.append}
    entry = farm.import_engine("a.engine", **fixed, target=target, onnx=graph, **options)
    return entry, "\n".join(event.name for event in events if event.activity == "warning")


def test_an_import_from_other_weights_is_stale_if_the_channel_has_moved_on_from_them():
    assert [from_graph(seed, "a")[1] for seed in (41, 42)] == ["", ""]
    old, said = from_graph(41, "b")
    assert old.stale and "for b is stale" in said and "another graph" not in said
    with pytest.raises(farm.BadInput, match="for b is stale"):
        farm.promote("latest", "prod", store="store")
    current, said = from_graph(42, "b")
    assert not current.stale and not said
    unknown, said = from_graph(43, "b")
    assert not unknown.stale and "for b comes from another graph" in said
    with pytest.raises(farm.BadInput, match=r"(?s)for b comes from another graph.*--allow stale"):
        farm.promote("latest", "prod", store="store")


def test_importing_older_weights_over_a_models_only_engine_warns():
    from_graph(41, "a"), from_graph(42, "a")
    entry, said = from_graph(41, "a")
    assert not entry.stale and "goes back to older weights" in said


def test_a_second_import_of_the_same_bytes_keeps_what_it_does_not_say_anew():
    adopt(with_header({"task": "detect"}, PLAN + b"1"), L4, "--target", "a", "--label", "run=41")
    entry, _ = from_graph(41, "a", b"1", labels="by=me")
    assert (entry.labels, entry.metadata) == ({"run": "41", "by": "me"}, {"task": "detect"})
    again = adopt(with_header({"task": "pose"}, PLAN + b"1"), L4, "--target", "a")
    assert again == entry.to_json() | {"metadata": {"task": "pose"}}


def test_an_import_warns_when_it_loses_forward_compatibility():
    from_graph(None, "a", b"1", forward_compatible=True)
    assert "that later versions of TensorRT load" in from_graph(None, "a", b"2")[1]


def test_an_imports_interface_is_its_graphs(store):
    def built(name, *shape):
        return (Tensor(name=name, dtype="float16", source_dtype="float32", shape=shape),)

    def attempt(data, *options, code=0, **graph):
        graphs.relu(Path("m.onnx"), **graph)
        return adopt(PLAN + data, L4, "--target", "t", "--onnx", "m.onnx", *options, code=code)

    place = {"built_for": CLASSIC_L4, "target_version": CLASSIC_L4["version"]}
    publish(store, make_entry(store, **place, inputs=built("x", -1, 4), outputs=built("y", -1, 4)))
    farm.policy("latest", store=store, same_interface=True)
    assert '"x" float32 [-1, 4] is now "z"' in attempt(b"1", name="z", code=2)["error"]
    assert "[-1, 4] is now" in attempt(b"1", shape=(1, 4), code=2)["error"]
    attempt(b"1", shape=("n", "width"))
    attempt(b"2", "--allow", "interface", shape=("n", 8))
    (change,) = farm.diff("latest@3", "latest", store=store).changes
    assert change.interface[1] == 'output "y" float32 [-1, -1] is now "y" float32 [-1, 8]'


def test_side_files_travel_with_an_import_and_stay_when_it_is_repeated():
    Path("m.engine").write_bytes(PLAN)
    Path("tok").mkdir()
    for name in ("tok/a.json", "tok/b.json", "labels, old.txt"):
        Path(name).write_text(name)
    Path("l4.json").write_text(json.dumps(L4))
    command = ["import", "m.engine", "--model", "m", "--precision", "fp16", "--device", "l4.json"]
    assert "absent.txt cannot be read" in farm_cli(*command, "--files", "absent.txt", code=2).err
    Path("tok/gone.txt").symlink_to("absent.txt")
    assert "gone.txt cannot be read" in farm_cli(*command, "--files", "tok", code=2).err
    farm_cli(*command, "--files", "tok/*.json", "--files", "labels, old.txt")
    farm_cli(*command, "--label", "run=1")
    files = farm.pull("m", device=L4).pulled[0].files
    assert {name: path.read_text() for name, path in files.items()} == {
        "a.json": "tok/a.json",
        "b.json": "tok/b.json",
        "labels, old.txt": "labels, old.txt",
    }


def test_an_engine_with_no_header_gets_the_metadata_of_its_graph():
    graph = onnx.load(graphs.relu(Path("m.onnx")))
    onnx.helper.set_model_props(graph, {"task": "detect"})
    onnx.save(graph, "m.onnx")
    Path("m.engine").write_bytes(PLAN)
    entry = farm.import_engine("m.engine", model="m", precision="fp16", device=L4, onnx="m.onnx")
    assert entry.metadata == {"task": "detect"}
