"""Importing. The TensorRT-RTX engine is real; the bytes that stand for classic engines are made up."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import farm
from farm.store.channels import read_channel
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import DEVICE, L4
from tests.support.releases import make_entry, publish
from tests.support.toolchains import rtx_version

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
        (b"x", {}, ("--runtime", "tensorrt=10.16"), "all four numbers"),
        (b"x", {}, ("--runtime", "tensorrt-rtx"), "has no TensorRT-RTX"),
        (b"x", {}, ("--runtime", "tensorrt=10.8.0.43", "--trt-same-cc-compatible"), "10.9 or newer"),
        (b"x", {}, ("--ampere-plus", "--trt-same-cc-compatible"), "one hardware level"),
        (b"x", {"gpu": "T4"}, ("--ampere-plus",), "CC 8.0"),
        (b"x", {"gpu": "Jetson AGX Orin"}, ("--ampere-plus",), "Jetson"),
        (b"x", {"gpu": None, "cc": 8.9}, (), 'Add "gpu"'),
        (b"x", {}, ("--target", "../up"), "cannot be a name"),
    ],
)
def test_impossible_claims(data, device, options, message):
    assert message in adopt(data, L4 | device, *options, code=2)["error"]


def test_different_imports_stand_side_by_side_and_a_repeat_changes_nothing(store):
    adopt(b"replaced", L4)
    adopt(b"exact", L4)
    adopt(b"same cc", L4, "--trt-same-cc-compatible")
    adopt(b"any", L4, "--ampere-plus", "--trt-forward-compatible")
    adopt(b"windows", L4 | {"os": "windows"})
    adopt(b"exact", L4)
    release = read_channel(store, "latest")
    assert (len(release.manifest.engines), release.step.sequence) == (4, 5)

    def served(gpu, **options):
        return farm.pull("m", store=store, device=L4 | {"gpu": gpu}, **options).pulled[0].path.read_bytes()

    assert [served("L4"), served("L40"), served("H100", allow_host_code=True)] == [
        b"exact",
        b"same cc",
        b"any",
    ]
    with pytest.raises(farm.NoEngineFits, match="--allow-host-code"):
        served("H100")


def test_an_import_keeps_the_job_files_order_and_its_other_slots(store):
    publish(store, make_entry(store, b"built", precision="bf16"), make_entry(store, rank=1))
    assert adopt(b"x", L4, "--target", "l4")["rank"] == 1
    assert farm.pull("m", store=store, device=DEVICE).pulled[0].path.read_bytes() == b"built"
    assert farm.pull("m", store=store, target="l4").pulled[0].path.read_bytes() == b"x"


def test_an_import_warns_of_the_ccs_that_it_leaves_unserved(rtx_engine, store, caplog):
    publish(store, make_entry(store, built_for={"version": RTX_VERSION, "cc": ("8.6", "8.9", "12.0")}))
    Path("a.engine").write_bytes(rtx_engine)
    farm.import_engine("a.engine", model="m", precision="fp16", device=RTX_DEVICE, target="t", store=store)
    assert "also served CC 12.0." in caplog.text
