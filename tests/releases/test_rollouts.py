"""What a channel does while it offers a release to a share of its devices."""

import json
from pathlib import Path

import pytest

import farm
from farm.records import Rollout, Tensor
from farm.store import layout
from farm.store.channels import Move, move_channel
from farm.store.leases import writing
from farm.store.signing import Keys
from farm.store.store import open_store
from tests.releases.test_import import PLAN
from tests.releases.test_release import check
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import L4
from tests.support.fleet import Device
from tests.support.jobs import model, write_jobs
from tests.support.releases import make_entry, publish, write_as_older_farm

pytestmark = pytest.mark.usefixtures("default_store")


def release(store, data, **fields):
    return publish(store, make_entry(store, data, **fields)).step.manifest


def prod():
    """The contents of the stable engines, those of the rollout's own, and its share."""
    listing, store = farm.ls(channel="prod"), open_store(None)
    stable, staged = (
        [store.get_bytes(e.sha256) for e in each] for each in (listing.engines, listing.rollout_engines)
    )
    return stable, staged, listing.rollout and listing.rollout.percent


@pytest.fixture
def rolling(store):
    """`prod` has "old" and "other", and offers "new" in the place of "old" to 5%."""
    release(store, b"older")
    farm.promote("latest", "prod")
    release(store, b"other", model="other")
    release(store, b"old")
    farm.promote("latest", "prod")
    digest = release(store, b"new")
    farm_cli("promote", "latest", "prod", "--percent", "5", "--message", "try it")
    return digest


RUNNING = ([b"old", b"other"], [b"new"], 5)
ENDED = ([b"old", b"other"], [], None)


def test_a_larger_share_keeps_the_devices_of_a_smaller_and_a_salt_picks_others():
    def picked(percent, salt="a"):
        rollout = Rollout(manifest="0" * 64, percent=percent, salt=salt, since=1)
        return {number for number in range(4000) if rollout.includes(f"device-{number}")}

    assert picked(0.5) < picked(5) < picked(25) < picked(100) == set(range(4000))
    assert 160 < len(picked(5)) < 240 and len(picked(5) & picked(5, "b")) < 30


def test_a_rollout_widens_narrows_and_finishes_with_one_salt(rolling):
    assert prod() == RUNNING and not farm.promote("latest", "prod", percent="5%").moved
    first = farm.ls(channel="prod").rollout
    for share in (25, 0.5, 100):
        assert farm.promote("latest", "prod", percent=share).rollout == first.model_copy(
            update={"percent": share}
        )
    done = farm.promote("latest", "prod")
    assert (done.manifest, done.rollout, len(done.changes)) == (rolling, None, 1)
    assert not farm.promote("latest", "prod", percent=5).moved
    farm.rollback(channel="prod")
    assert prod() == ENDED


def test_ls_history_and_diff_tell_of_it(rolling):
    assert f"rolls manifest {rolling} out to 5% of its devices" in farm_cli("ls", "--channel", "prod").out
    assert f"(rollout of {rolling[:12]} at 5%)" in farm_cli("history", "--channel", "prod").out
    assert f"stable release of prod, which rolls {rolling}" in farm_cli("diff", "prod", "latest").out
    assert farm.ls(channel="prod").message == "" and farm.history(channel="prod").steps[0].message == "try it"
    assert farm.promote("prod", "copy").manifest == farm.ls(channel="prod").manifest != rolling


@pytest.mark.parametrize("models", [None, "m"])
def test_a_rollback_ends_it_bars_its_engines_and_a_second_goes_further(rolling, models):
    (change,) = farm.rollback(channel="prod", models=models).changes
    assert prod() == ENDED and change.change == "changed"
    assert "--allow rolled-back" in farm_cli("promote", "latest", "prod", "--percent", "1", code=2).err
    farm.rollback(channel="prod")
    assert prod() == ([b"older"], [], None)


def test_a_rollback_to_a_step_ends_it_too(rolling):
    farm.rollback(channel="prod", to=1)
    assert prod() == ([b"older"], [], None)


def test_nothing_else_is_released_meanwhile(rolling, store):
    release(store, b"newer")
    write_jobs({"built": model(graphs.relu(Path("m.onnx")))})
    Path("m.engine").write_bytes(PLAN)
    Path("l4.json").write_text(json.dumps(L4))
    for command in (
        "promote latest prod",
        "promote latest prod --percent 50",
        "promote prod@1 prod",
        "rm other --channel prod",
        "rollback --models other --channel prod",
        "rollback --models other --to 1 --channel prod",
        "build --channel prod",
        "import m.engine --model x --precision fp16 --device l4.json --channel prod",
    ):
        assert f"farm promote {rolling} prod" in farm_cli(*command.split(), code=2).err
    assert prod() == RUNNING and not store.records(layout.BUILDS)
    assert farm.promote(rolling, "prod").manifest == rolling


def test_a_policy_and_new_checks_leave_it_running(rolling, store):
    farm.policy("prod", max_slowdown="10%")
    checked = release(store, b"new", checks=(check(),))
    assert prod() == RUNNING and farm.promote("latest", "prod", percent=25).rollout.manifest == checked


def withdraw(store, *wrong):
    def change(current):
        sound = (e for e in current.manifest.engines if store.get_bytes(e.sha256) not in wrong)
        return current.manifest.with_engines(sound)

    with writing(store) as lease:
        return move_channel(lease, Move("prod", "verify", change), Keys()).step.sequence


@pytest.mark.parametrize(("wrong", "left"), [(b"new", ENDED), (b"other", ([b"old"], [b"new"], 5))])
def test_a_withdrawal_applies_to_both_releases_and_ends_a_rollout_of_that_engine(rolling, store, wrong, left):
    withdraw(store, wrong)
    assert prod() == left
    assert wrong == b"new" or len(store.get_manifest(farm.ls(channel="prod").rollout.manifest).engines) == 1


def test_it_can_widen_and_end_after_all_of_the_stable_release_was_withdrawn(rolling, store):
    withdrawal = withdraw(store, b"old", b"other")
    farm.promote(farm.ls(channel="prod").rollout.manifest, "prod", percent=50)
    assert prod() == ([], [b"new"], 50)
    assert farm.rollback(channel="prod").restores == withdrawal and prod() == ([], [], None)


def test_a_device_that_was_off_learns_of_a_withdrawal_during_a_rollout_that_has_ended(rolling, store):
    options = {"channel": "prod", "device": Device("d", "RTX 4090", store, "").description, "out": "out"}
    farm.pull("other", **options)
    withdraw(store, b"other")
    farm.rollback(channel="prod")
    with pytest.raises(farm.NoEngineFits) as caught:
        farm.pull("other", **options)
    assert caught.value.document["withdrawn"] == ["other"]


def test_another_order_of_the_same_engines_is_rolled_out_too(store):
    def ranked(*precisions):
        publish(
            store, *(make_entry(store, p.encode(), precision=p, rank=n) for n, p in enumerate(precisions))
        )

    ranked("fp32", "fp16")
    stable = farm.promote("latest", "prod").manifest
    ranked("fp16", "fp32")
    moved = farm.promote("latest", "prod", percent=5)
    assert (moved.manifest, moved.rollout.percent) == (stable, 5)


def test_a_running_rollout_takes_no_other_salt(rolling):
    assert "--salt" in farm_cli("promote", "latest", "prod", "--percent", "9", "--salt", "x", code=2).err
    assert farm.promote("latest", "prod", percent=9, salt=farm.ls(channel="prod").rollout.salt).moved


def test_a_colleague_who_widens_it_by_its_digest_is_asked_for_trust(store):
    farm.keygen("ann"), farm.keygen("bob")
    farm.promote(release(store, b"old"), "prod", sign_key="ann")
    farm.promote(digest := release(store, b"new"), "prod", percent=5, sign_key="ann")
    command = ("promote", digest, "prod", "--percent", "25", "--sign-key", "bob")
    assert "--trust THEIR.pub" in farm_cli(*command, code=4).err
    farm_cli(*command, "--trust", "ann.pub")
    assert prod() == ([b"old"], [b"new"], 25)


def test_a_step_of_an_older_farm_ends_it(rolling, store):
    write_as_older_farm(store, "prod", store.get_manifest(farm.ls(channel="prod").manifest))
    assert prod() == ENDED


def test_the_gates_judge_its_start_and_a_waiver_lasts_to_its_end(store):
    def named(name):
        return (Tensor(name=name, dtype="float32", source_dtype="float32", shape=(1,)),)

    release(store, b"old", inputs=named("x"), outputs=named("y"))
    assert "no release for its other" in farm_cli("promote", "latest", "prod", "--percent", "5", code=2).err
    farm.promote("latest", "prod")
    release(store, b"new", inputs=named("x"), outputs=named("z"))
    assert "--allow interface" in farm_cli("promote", "latest", "prod", "--percent", "5", code=2).err
    farm.promote("latest", "prod", percent=5, allow="interface")
    assert farm.promote("latest", "prod").allowed == ("interface",)


@pytest.mark.parametrize("share", ["0", "101", "-5", "five", "nan", ""])
def test_a_share_that_is_none_is_refused(rolling, share):
    assert "--percent" in farm_cli("promote", "latest", "prod", f"--percent={share}", code=2).err


def test_gc_and_a_mirror_keep_its_engines(rolling, store):
    farm.rm("m", channel="latest")
    farm.policy("latest", max_slowdown="1%")
    farm.gc(keep=1, grace=0, yes=True)
    assert prod() == RUNNING and farm.fsck().ok
    farm.mirror(store, "copy", channel="prod")
    assert farm.fsck(store="copy").ok and farm.ls(store="copy", channel="prod") == farm.ls(channel="prod")


@pytest.mark.parametrize("way_out", ["repair", "rollback"])
def test_damage_to_it_is_found_and_does_not_keep_it_from_ending(rolling, store, way_out):
    store.backend.delete(layout.blob_key(rolling))
    assert any("the rollout of prod" in problem.used_by for problem in farm.fsck().problems)
    assert farm.fsck(repair=True).ok if way_out == "repair" else farm.rollback(channel="prod").moved
    assert prod() == ENDED


def test_the_rollout_is_signed_with_its_step(store):
    pair = farm.keygen("key")
    farm.promote(release(store, b"old"), "prod", sign_key="key")
    farm.promote(release(store, b"new"), "prod", percent=5, sign_key="key")
    assert farm.ls(channel="prod", trust=pair.public_key).rollout.percent == 5
    key = layout.channel_key("prod")
    store.backend.write(key, store.backend.read(key).data.replace(b'"percent":5.0', b'"percent":99.0'))
    assert "altered" in farm_cli("ls", "--channel", "prod", "--trust", pair.public_key, code=4).err
    # Replacing the altered step must not sign its stable release or its rollout along the way.
    digest = release(store, b"new")
    assert "altered" in farm_cli("promote", digest, "prod", "--percent", "9", "--sign-key", "key", code=4).err
    assert farm.promote(digest, "prod", sign_key="key").rollout is None
