"""What a failed check takes from a release, and what it leaves.

TensorRT-RTX builds for real. No GPU here can run its engines, so those verdicts are put into the store.
"""

from pathlib import Path

import pytest

import farm
from farm.checks.keys import check_basis, check_key
from farm.checks.narrowing import as_built, narrowed
from farm.records import Check, CheckRecord, Entry
from farm.store import layout
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.toolchains import rtx_version

TEN, ELEVEN = "10.16.1.11", "11.4.0.106"
GPUS = {"8.6": "RTX 3090", "8.9": "RTX 4090"}


def verdict(entry, cc, failure="It gives wrong results."):
    version = entry.built_for.version
    key = check_key(check_basis(entry), GPUS[cc], version)
    check = Check(key=key, cc=cc, gpu=GPUS[cc], version=version, level="compared")
    record = CheckRecord(engine=entry.sha256, check=check, failure=failure)
    open_store(None).backend.write(layout.check_key(entry.sha256, key, failed=True), record.encode())


def pulled(cc, channel="latest"):
    device = {"cc": cc, "runtimes": {"tensorrt-rtx": rtx_version()}}
    return farm.pull("m", device=device, channel=channel).pulled[0].engine


def test_a_failure_on_one_cc_leaves_the_engine_to_the_others_until_it_passes():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build()
    (whole,) = entries()
    verdict(whole, "8.6")
    result = farm.build()
    assert statuses(result) == ["failed"] and "published only for CC 8.9" in result.builds[0].error
    assert pulled("8.9").built_for.cc == pulled("8.9").unchecked == ("8.9",)
    with pytest.raises(farm.NoEngineFits):
        pulled("8.6")
    assert farm.build().sequence == result.sequence
    farm.promote("latest", "prod")
    assert "failed a check" in farm_cli("promote", "latest@1", "other", code=2).err
    verdict(whole, "8.6", failure=None)
    assert statuses(farm.build()) == ["cached"]
    assert pulled("8.6").sha256 == whole.sha256 and pulled("8.6").narrowed_from is None


def test_devices_on_which_a_new_engine_fails_keep_the_old_one():
    graph = graphs.matmul(Path("m.onnx"))
    write_jobs({"m": model(graph)})
    farm.build()
    (old,) = entries()
    graphs.matmul(graph, seed=1)
    farm.build(channel="trial")
    (new,) = entries(channel="trial")
    verdict(new, "8.6")
    farm.build()
    assert [(pulled(cc).sha256, pulled(cc).stale) for cc in GPUS] == [(old.sha256, True), (new.sha256, False)]


def test_a_target_whose_own_cc_failed_loses_its_slot_and_the_other_is_not_to_blame():
    targets = {name: {"runtime": "rtx", "gpu": gpu} for name, gpu in zip("ab", GPUS.values(), strict=True)}
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, targets)
    farm.build()
    verdict(entries()[0], "8.6")
    assert statuses(farm.build(targets="b")) == ["cached"]
    assert [(entry.target, entry.built_for.cc) for entry in entries()] == [("b", ("8.9",))]


@pytest.mark.parametrize(
    ("flags", "cc", "version", "left"),
    [
        ({"forward_compatible": True}, "8.9", ELEVEN, {}),
        ({"forward_compatible": True, "ampere_plus": True}, "9.0", ELEVEN, {"ampere_plus": True}),
        ({"forward_compatible": True}, "8.9", TEN, None),
        ({"ampere_plus": True}, "9.0", TEN, None),
        ({"same_cc_compatible": True}, "8.9", TEN, None),
    ],
)
def test_what_released_devices_cannot_be_told_withdraws_the_engine(flags, cc, version, left):
    def entry(flags):
        built_for = {"runtime": "tensorrt", "version": TEN, "cc": ["8.9"], "host_code": True, **flags}
        return Entry(sha256="0" * 64, size=1, built_for=built_for, model="m", precision="fp16", target="t")

    after = narrowed(entry(flags), [Check(key="k", cc=cc, gpu="any", version=version, level="loaded")])
    if left is None:
        assert after is None
    else:
        assert after.built_for == entry(left).built_for and as_built(after) == entry(flags)
