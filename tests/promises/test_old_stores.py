"""The store that 0.1 wrote, tests/stores/format-1, still opens."""

import shutil
from pathlib import Path

import pytest

import farm
from farm.util.hashing import hash_file
from tests.support.cli import farm_cli
from tests.support.jobs import statuses

TRUST = ("--trust", "release.pub")


@pytest.fixture(autouse=True)
def old_store(own_folders, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stores" / "format-1", ".", dirs_exist_ok=True)
    monkeypatch.setenv("FARM_STORE", "store")


def pull(*options):
    farm_cli("pull", "tiny", "--channel", "prod", "--device", "device.json", "--out", "out", *options)
    return hash_file(Path("out/tiny/model.engine"))


def test_it_can_be_listed_and_checked():
    engines = farm_cli("ls", "--json", *TRUST).json["engines"]
    assert {(entry["model"], entry["imported"]) for entry in engines} == {("tiny", False), ("adopted", True)}
    assert any(check["level"] == "compared" for entry in engines for check in entry["checks"])
    steps = farm_cli("history", "--channel", "prod", "--json", *TRUST).json["steps"]
    assert [step["action"] for step in steps] == ["rollback", "promote", "promote"]
    assert all(step["trusted"] for step in steps)
    assert [pin.manifest for pin in farm.pin().pins] == [steps[1]["manifest"]]
    assert farm_cli("fsck", "--json", *TRUST).json["problems"] == []
    assert "polygraphy convert" in farm_cli("logs", "tiny").out


def test_a_device_that_trusts_its_key_can_pull():
    (entry,) = (entry for entry in farm.ls(channel="prod").engines if entry.target == "desktop")
    assert pull(*TRUST) == entry.sha256
    assert Path("out/tiny/labels.txt").read_bytes() == Path("labels.txt").read_bytes()


def test_it_can_be_written_to_and_collected():
    before, signed = pull(*TRUST), ("--sign-key", farm.keygen("new").private_key, *TRUST)
    assert "rolled back at step 3" in farm_cli("promote", "latest", "prod", *signed, code=2).err
    assert (
        farm_cli("promote", "latest", "prod", "--allow", "rolled-back", "--json", *signed).json["sequence"]
        == 4
    )
    assert farm_cli("rollback", "--channel", "prod", "--json", *signed).json["restores"] == 3
    assert farm.gc(keep=1, grace="0s", yes=True).garbage
    assert farm.fsck(trust=["release.pub", "new.pub"]).problems == ()
    assert pull("--trust", "new.pub") == before


@pytest.mark.parametrize("channel", ["latest", "empty"], ids=["by its manifest", "by its build records"])
def test_its_engines_are_cached_for_a_job_that_asks_for_no_analysis(channel):
    def planned():
        return statuses(farm_cli("plan", "--jobs", "job.yaml", "--channel", channel, "--json", *TRUST).json)

    # Its fp16 engines were made without an analysis, which is now the default.
    assert planned() == ["to-build", "to-build", "cached"]
    Path("job.yaml").write_text(
        Path("job.yaml").read_text().replace("    dims:", "    analyze: false\n    dims:")
    )
    assert planned() == ["cached"] * 3
