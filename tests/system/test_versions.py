"""The version that a machine's builder puts on an engine is the one that the machine then asks for."""

import ctypes
import json
import subprocess
import sys
from types import SimpleNamespace

from farm.builder.toolchain import CHILD, Toolchain, ask
from farm.compat.rules import version_incompatibility
from farm.config.devices import read_device
from farm.records import CLASSIC, BuiltFor
from farm.system.tensorrt_version import loaded_version
from tests.support.toolchains import set_all, standin_machine


def test_a_machine_whose_tensorrt_tells_three_numbers_takes_its_own_engine(tmp_path, monkeypatch):
    machine = standin_machine(tmp_path, "NVIDIA L4:8.9", ["8.6.1"])
    set_all(monkeypatch, machine)
    python = machine["FARM_TOOLCHAINS"]
    builder = Toolchain(CLASSIC, **ask([python, CHILD, "describe", CLASSIC]))
    device = read_device(json.loads(subprocess.check_output([python, "-m", "farm", "device", "--json"])))
    assert device.runtimes[CLASSIC] == builder.version == "8.6.1.0"
    built = BuiltFor(runtime=CLASSIC, version=builder.version, cc=("8.9",))
    assert version_incompatibility(built, device.runtimes[CLASSIC]) is None


def test_windows_asks_the_library_for_the_number_that_the_bindings_leave_out(monkeypatch):
    parts = {"Major": 10, "Minor": 3, "Patch": 0, "Build": 26}
    library = SimpleNamespace(**{f"getInferLib{part}Version": n.__int__ for part, n in parts.items()})
    monkeypatch.setitem(sys.modules, "tensorrt", SimpleNamespace(__version__="10.3.0"))
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(ctypes, "CDLL", {"nvinfer_10.dll": library}.__getitem__)
        assert loaded_version(CLASSIC) == "10.3.0.26"
