import subprocess
import sys
from pathlib import Path

import pytest

from farm.deploy.device_id import _marks, clean_device_id
from farm.errors import BadInput


def machine(name, **cards):
    """The files of a clone of one image. A card is its address, and the bus that it is on, if any."""
    root = Path(name).absolute()
    for folder in ("etc", "sys/class/net"):
        (root / folder).mkdir(parents=True)
    (root / "etc/machine-id").write_text("the same\n")
    for card, (address, bus) in cards.items():
        folder = root / "sys/devices" / (bus or "virtual") / card
        (folder / ("device" if bus else "queues")).mkdir(parents=True)
        (folder / "address").write_text(address)
        (folder / "addr_assign_type").write_text("0\n")
        (root / "sys/class/net" / card).symlink_to(folder)
    return list(_marks(root))


def test_clones_differ_by_their_hardware_and_not_by_what_comes_and_goes():
    first = machine("first", eth0=("aa", "pci"))
    assert first != machine("clone", eth0=("bb", "pci"))
    assert first == machine("later", eth0=("aa", "pci"), docker0=("cc", None), modem=("dd", "pci/usb1"))


def test_the_default_is_the_same_in_every_process():
    code = "from farm.deploy.device_id import clean_device_id; print(clean_device_id(None))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == clean_device_id(None)


@pytest.mark.parametrize("name", ["", " ", "a\nb", "..", "x" * 65])
def test_an_id_that_cannot_name_a_report_is_refused(name):
    with pytest.raises(BadInput, match="--device-id"):
        clean_device_id(name)
