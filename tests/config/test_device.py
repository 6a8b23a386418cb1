"""Device files as typed, and the probe. With no GPU, the probe meets a stand-in for the driver library."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import farm
from farm.config.devices import read_device
from farm.errors import BadInput
from farm.system.cuda import visible_gpus
from tests.support.cli import farm_cli
from tests.support.deploy import DEVICE

DRIVER = r"""
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int d) { strcpy(name, d ? "NVIDIA L4" : "Tesla T4"); return 0; }
int cuDeviceGetAttribute(int *v, int what, int d) { *v = what == 75 ? 7 + d : 5 + 4 * d; return 0; }
int cuDeviceGetUuid(char *uuid, int d) { return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int d) { return 0; }
"""


def read(data):
    Path("d.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_device("d.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_tabs_and_line_ends(encoding):
    text = "// kiosk\n" + DEVICE.read_text().replace("\n", "\r\n").replace("  ", "\t")
    assert read(text.encode(encoding)) == read_device(DEVICE)


def test_pasted_spaces_and_quotes_and_absent_values():
    device = read("{\u201cgpu\u201d:\xa0\u201cNVIDIA L4\u201d, cc: !!float 8.9, driver: None, l4t: null}\x1a")
    assert device == farm.Device(gpu="NVIDIA L4", cc="8.9")


@pytest.mark.parametrize("field", ['"cc":8.9', '"cc":"8.9"', '"CC":89', '"cc":"sm_89"', '"gpu":"l4"'])
def test_spellings(field):
    device = read(f'{{{field},"runtimes":{{"TensorRT":10.10}},"driver":580.60,"cuda":12.8,"arch":"AMD64"}}')
    assert (device.cc, device.runtimes) == ("8.9", {"tensorrt": "10.10"})
    assert (device.driver, device.cuda, device.arch) == ("580.60", 12, "x86_64")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"cc": 8.9,\n "runtime": {}}', r'd.json:2: unknown key "runtime". Did you mean "runtimes"'),
        ('{"cc": 8.9,\n "cc": 8.6}', r'd.json:2: "cc" is given twice'),
        ("cc: 8.9\nruntimes:\n  trt: 10.1\n  tensorrt: 10.2", "d.json:4: .* given twice"),
        ("gpu: NVIDIA L4OS", r'd.json:1: unknown GPU .* Did you mean "L4'),
        ("gpu: L4\ncc: 8.6", "d.json:2: .* has CC 8.9, not 8.6"),
        ("cc: 8.9\ndriver: new", "d.json:2: .* not a driver version"),
        ("cc: 8.9\nruntimes: tensorrt", "d.json:2: .* wrong form"),
        ('gpu: "\\e[32mL4"\ncc: 8.9', "d.json:1: .* cannot be shown"),
        ("os: linux", 'neither "gpu" nor "cc"'),
        ('{"cc": 8.9', "neither JSON nor YAML"),
        ("", "does not hold one device"),
        ("cc: 8.9\n---\ncc: 8.6", "d.json:3: a second YAML document"),
        ("cc: [8.9]", "d.json:1: .* holds a list"),
        ("cc: 8.9\nruntimes: {trt: {version: 10}}", "d.json:2: .* more than two levels"),
        ("# \u043a\u0430\u0441\u0441\u0430\ncc: 8.9".encode("cp1251"), "save it as UTF-8"),
        ("cc: 8.9".encode("utf-16-be"), "save it as UTF-8"),
        pytest.param('{"a":' * 5000, "nested deeper", id="deep"),
        pytest.param(" " * 70_000, "larger than the limit", id="large"),
    ],
)
def test_mistakes_name_their_place(text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


def test_a_version_that_python_has_rounded_is_refused():
    with pytest.raises(BadInput, match="as a string"):
        read_device({"cc": 8.9, "runtimes": {"tensorrt": 10.10}})


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = tmp_path / "libcuda.so.580.65.06"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=DRIVER.encode(), check=True)
    (tmp_path / "libcuda.so.1").symlink_to(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


def test_the_probe_asks_the_driver_and_the_real_runtime(two_gpus, tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: not found')")
    monkeypatch.syspath_prepend(tmp_path)
    ran = farm_cli("device", "--gpu", 1, "--json")
    assert (ran.json["gpu"], ran.json["cc"], ran.json["driver"]) == ("NVIDIA L4", "8.9", "580.65.06")
    assert ran.json["runtimes"] == {"tensorrt-rtx": metadata.version("tensorrt-rtx")}
    assert "libnvinfer.so.10: not found" in ran.err
    assert read(ran.out) == read(farm_cli("device", "--gpu", 1).out) == farm.device(1)


def test_the_probe_runs_no_file_of_the_working_folder(two_gpus):
    Path("json.py").write_text("raise SystemExit('not the standard library')")
    assert farm.device(runtime="trt=10.16.1.11").gpu == "Tesla T4"


def test_a_build_for_another_gpu_model_than_the_first_is_refused(two_gpus, store):
    with pytest.raises(BadInput, match=r"GPU 0 \(Tesla T4\), and GPU 1 is another model"):
        farm.load("m", store=store, gpu=1, build_if_missing=True)


def test_runtime_replaces_the_probe(two_gpus):
    assert farm.device(runtime="trt=10.16.1.11").runtimes == {"tensorrt": "10.16.1.11"}
    assert "0: Tesla T4, 1: NVIDIA L4" in farm_cli("device", "--gpu", 2, "--runtime", "trt=10", code=2).err


def test_no_gpu_gives_the_way_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--target NAME" in farm_cli("pull", "m", "--runtime", "trt=10", code=2).err


@pytest.mark.gpu
def test_a_real_gpu():
    device, gpu = farm.device(), visible_gpus()[0]
    assert (device.gpu, device.cc) == (gpu.name, gpu.cc)
    assert device.driver and device.runtimes and read_device(device) == device
