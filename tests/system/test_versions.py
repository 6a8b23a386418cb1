"""The version that a machine's builder puts on an engine is the one that the machine then asks for."""

import json
import subprocess

from farm.builder.toolchain import CHILD, Toolchain, ask
from farm.compat.rules import version_incompatibility
from farm.config.devices import read_device
from farm.records import CLASSIC, BuiltFor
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
