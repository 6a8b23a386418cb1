"""The store that 0.2.0 wrote still opens, whole. tests/stores/README.md lists its steps."""

import shutil
from pathlib import Path

import pytest

import farm
from farm.store.store import open_store
from farm.util.hashing import hash_file
from tests.support.cli import farm_cli
from tests.support.jobs import entries, statuses
from tests.support.releases import publish

TRUST = ("--trust", "release.pub")
MODELS = ["quantised", "tiny", "tuned", "wide"]
JOB = ("--jobs", "job.yaml", "--json")
POLICY = {"require_check": "compared", "same_interface": True}


@pytest.fixture(autouse=True)
def old_store(own_folders, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stores" / "0.2.0", ".", dirs_exist_ok=True)
    monkeypatch.setenv("FARM_STORE", "store")


@pytest.fixture
def signed():
    """The options of a writer with a key of its own, who trusts the old one."""
    return ("--sign-key", farm.keygen("new").private_key, *TRUST)


def listed(channel="prod"):
    engines = farm_cli("ls", "--channel", channel, "--json", *TRUST).json["engines"]
    return {entry["model"]: entry for entry in engines}


def steps(*options):
    return farm_cli("history", "--channel", "prod", "--json", *TRUST, *options).json["steps"][::-1]


def pull(model, *options, code=0):
    return farm_cli("pull", model, "--device", "device.json", "--json", *options, code=code)


def files(folder="store"):
    return {path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith(".")}


def test_its_entries_keep_their_labels_checks_tuning_and_quantisation():
    prod = listed()
    assert list(prod) == MODELS
    assert (prod["tiny"]["labels"], listed("latest")["tiny"]["labels"]) == ({"run": "41"}, {"run": "42"})
    assert {check["level"] for entry in prod.values() for check in entry["checks"]} == {"compared"}
    assert prod["tiny"]["checks"][0]["inputs"] == "samples"
    assert prod["tiny"]["verify"]["private_inputs"]["sha256"] == hash_file(Path("samples.npz"))
    assert prod["tuned"]["tuning"]["chosen"] == "exact profiles"
    assert prod["quantised"]["analysis"]["quantisation"]["layers"] == 3
    farm_cli("report", "--channel", "prod", "--jobs", "job.yaml", "--out", "report.html")
    assert "Run 42 is worse" in Path("report.html").read_text()


def test_its_history_policy_and_pin():
    found = steps()
    assert [step["action"] for step in found] == ["policy", "promote", "promote", "promote", "rollback"]
    assert all(step["trusted"] for step in found)
    _, first, waived, _, rollback = found
    assert (first["labels"], first["message"]) == ({"run": "41", "ticket": "OPS-7"}, "First release")
    assert (waived["allowed"], rollback["restores"]) == (["interface"], 3)
    assert farm_cli("policy", "prod", "--json", *TRUST).json["policy"].items() >= POLICY.items()
    assert [(pin.manifest, pin.note) for pin in farm.pin().pins] == [(first["manifest"], "shipped with 2.4")]


def test_a_device_pulls_it_only_with_the_key_that_signed_it():
    pull("tiny", "--channel", "prod", "--trust", farm.keygen("other").public_key, code=4)
    pull(",".join(MODELS), "--channel", "prod", "--out", "out", *TRUST)
    for model, entry in listed().items():
        assert hash_file(Path("out", model, "model.engine")) == entry["sha256"]
    assert Path("out/tiny/labels.txt").read_bytes() == Path("labels.txt").read_bytes()


def test_its_chunk_index_makes_an_update_small():
    pull("wide", "--manifest", steps()[1]["manifest"])
    (pulled,) = pull("wide", "--channel", "prod", *TRUST).json["pulled"]
    assert hash_file(Path(pulled["path"])) == listed()["wide"]["sha256"]
    assert pulled["reused_bytes"] > 3 * pulled["downloaded_bytes"] > 0


def test_its_logs_can_be_read():
    assert "polygraphy convert" in farm_cli("logs", "tiny").out
    assert "NaN or infinity" in farm_cli("logs", "overflowing").out


@pytest.fixture
def its_analysis(monkeypatch):
    """A new rule of the analysis is all that has changed a key."""
    monkeypatch.setattr("farm.planner.plan.ANALYSIS_VERSION", 1)
    monkeypatch.setattr("farm.planner.quantisation.QUANTISATION_VERSION", 1)


def test_the_engines_whose_types_its_analysis_chose_are_built_again():
    builds = farm_cli("plan", *JOB, "--models", ",".join(MODELS), "--json", *TRUST).json["builds"]
    again = [build for build in builds if build["status"] != "cached"]
    assert again and all("analysis" in build["reason"] for build in again)
    assert all(build["precision"] != "fp32" for build in again)


def test_fsck_finds_nothing_and_gc_takes_only_what_no_release_needs(its_analysis):
    assert farm_cli("fsck", "--json", *TRUST).json["problems"] == []
    before = files()
    farm_cli("gc", "--grace", "0s", "--yes")
    kept = {path.name for path in files()}
    for channel in ("latest", "prod"):
        assert {blob.sha256 for entry in entries(channel=channel) for blob in entry.blobs()} <= kept
    assert {hash_file(Path(name)) for name in ("samples.npz", "calibration.npz")} <= kept
    assert not {path.parts[1] for path in before - files()} & {"channels", "pins", "timings"}
    assert farm_cli("fsck", "--json", *TRUST).json["problems"] == []
    assert len(steps()) == 5
    plan = farm_cli("plan", *JOB, "--models", "quantised,tiny,wide", "--channel", "empty", *TRUST)
    assert statuses(plan.json) == ["cached"] * 3


def test_a_mirror_has_its_signed_history_and_nothing_private():
    farm_cli("mirror", "store", "copy", "--channel", "prod", *TRUST)
    assert steps("--store", "copy") == steps()
    assert farm_cli("fsck", "--store", "copy", "--json", *TRUST).json["problems"] == []
    (pulled,) = pull("wide", "--store", "copy", "--channel", "prod", *TRUST).json["pulled"]
    assert hash_file(Path(pulled["path"])) == listed()["wide"]["sha256"]
    assert hash_file(Path("samples.npz")) not in {path.name for path in files("copy")}


def test_the_release_that_was_rolled_back_is_still_barred(signed):
    assert "--allow rolled-back" in farm_cli("promote", "latest", "prod", *signed, code=2).err
    assert listed()["tiny"]["labels"] == {"run": "41"}


def test_so_are_its_weights_in_another_engine(signed):
    (undone,) = (entry for entry in entries() if entry.model == "tiny")
    store = open_store(None)
    rebuilt = undone.model_copy(update=dict(store.put_bytes(b"the same weights, built again")))
    digest = publish(store, rebuilt, channel="next").step.manifest
    refusal = farm_cli("promote", digest, "prod", "--models", "tiny", *signed, code=2).err
    assert "was rolled back at step 5" in refusal


def test_a_new_step_takes_its_policy_and_a_rollback_passes_over_the_old_one(signed):
    assert farm_cli("rollback", "--channel", "prod", "--json", *signed).json["restores"] == 2
    assert farm.policy("prod").policy.to_json().items() >= POLICY.items()


def test_its_failed_checks_still_stand(signed):
    assert "--allow failed" in farm_cli("promote", "latest@4", "staging", *signed, code=2).err
    built = farm_cli("build", *JOB, "--models", "withdrawn,overflowing", *signed, code=1)
    assert statuses(built.json) == ["failed"] * 2
    assert [entry.model for entry in entries()] == MODELS


@pytest.mark.parametrize(
    ("channel", "models"),
    [("latest", MODELS), ("empty", ["quantised", "tiny", "wide"])],  # with no GPU, a new channel is not tuned
    ids=["by its manifest", "by its task records"],
)
def test_its_engines_are_cached_and_the_tuned_one_stays_tuned(channel, models, signed, its_analysis):
    """No classic TensorRT is at hand here, so nothing could be built again."""
    before = [(entry.sha256, entry.tuning) for entry in entries() if entry.model in models]
    job = (*JOB, "--models", ",".join(models), "--channel", channel)
    assert set(statuses(farm_cli("plan", *job, *TRUST).json)) == {"cached"}
    assert set(statuses(farm_cli("build", *job, *signed).json)) == {"cached"}
    assert [(entry.sha256, entry.tuning) for entry in entries(channel=channel)] == before
