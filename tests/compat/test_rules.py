"""Classic engines against real kinds of device: slices, Arm boards, odd versions and the lean runtime."""

import pytest

import farm
from farm.compat.rules import incompatibility
from farm.config.devices import read_device
from farm.records import Check
from tests.support.releases import make_entry, publish

VERSION, GIB = "10.16.1.11", 1 << 30
A100 = {"gpu": "NVIDIA A100-SXM4-40GB", "multiprocessors": 108, "memory": 40 * GIB}


@pytest.fixture
def objection(store):
    def judge(built, **device):
        place = {"runtime": "tensorrt", "version": VERSION, "cc": ("8.0",), "gpu": "A100"} | built
        described = {"gpu": "A100", "runtimes": {"tensorrt": VERSION}} | device
        return incompatibility(make_entry(store, built_for=place), read_device(described))

    return judge


def test_a_slice_is_not_its_card(objection):
    card = {"multiprocessors": 108, "gpu_memory": 40 * GIB}
    mig = "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
    assert objection({}, gpu=mig) == "needs the GPU model A100"
    assert objection({"gpu": mig}) == "needs the GPU model A100 MIG 1g.5gb"
    assert objection({"gpu": mig}, gpu="a100 mig 1g.5gb") is None
    assert "108 multiprocessors, and this one has 14" in objection(card, **A100 | {"multiprocessors": 14})
    assert "56 multiprocessors" in objection({"multiprocessors": 56}, **A100)
    assert "this one has 10" in objection(card, **A100 | {"memory": "10GiB"})
    assert objection(card, **A100 | {"memory": "80GiB"}) is objection(card) is objection({}, **A100) is None
    assert objection(card | {"same_cc_compatible": True}, gpu=mig, multiprocessors=14) is None


def test_an_arm_board_need_not_say_so():
    devices = [{"gpu": "Jetson AGX Orin"}, {"cc": "8.7"}, {"gpu": "GH200"}, {"gpu": "L4", "arch": "arm64"}]
    assert {read_device(device).arch for device in devices} == {"aarch64"}
    assert read_device({"gpu": "L4"}).arch == read_device({"gpu": "GH200", "arch": "x64"}).arch == "x86_64"


@pytest.mark.parametrize(
    ("built", "present", "fits"),
    [
        ("10.3.0.26", "10.3.0", True),
        ("10.3.0.26", "10.3.0.0", True),
        ("8.6.1.0", "8.6.1.6-1+cuda12.0", True),
        ("10.16.1.11", "v101601", True),
        ("10.3.0.26", "10.3.0.30", False),
        ("10.3.0.26", "10.3", False),
        ("8.6.1.0", "8.6.2", False),
        ("10.16.1.11", "10.16.1.0", False),
    ],
)
def test_a_build_number_counts_where_both_sides_know_it(objection, built, present, fits):
    assert (objection({"version": built}, runtimes={"tensorrt": present}) is None) == fits


def test_the_lean_runtime_takes_only_forward_compatible_engines(store):
    lean = {"gpu": "L4", "runtimes": {"tensorrt-lean": VERSION}}
    place = {"runtime": "tensorrt", "version": VERSION, "cc": ("8.9",), "gpu": "L4"}
    publish(store, plain := make_entry(store, built_for=place))
    with pytest.raises(farm.NoEngineFits, match=r"(?s)needs the full TensorRT.*forward_compatible: true"):
        farm.pull("m", store=store, device=lean)
    forward = make_entry(store, b"other", target="u", built_for=place | {"forward_compatible": True})
    publish(store, plain, forward)
    assert farm.pull("m", store=store, device=lean).pulled[0].engine == forward


def test_a_pull_across_major_versions_warns_until_a_check_covers_it(store, caplog):
    place = {"runtime": "tensorrt", "version": VERSION, "cc": ("8.9",), "forward_compatible": True}

    def warns(checked_on, present, **how):
        caplog.clear()
        check = Check(key="k", cc="8.9", gpu="L4", version=checked_on, level="compared")
        publish(store, make_entry(store, built_for=place, checks=(check,)))
        farm.pull("m", store=store, runtime=f"tensorrt={present}", **how)
        return "no check has run it on TensorRT 11" in caplog.text

    l4 = {"gpu": "L4"}
    assert warns(VERSION, "11.4.0.106", device=l4) and warns(VERSION, "11.4.0.106", target="t")
    assert not warns("11.3.0.99", "11.4.0.106", device=l4) and not warns(VERSION, VERSION, device=l4)
