"""Keys, and what a signer will and will not put its name to."""

import json
import os
from pathlib import Path

import pytest

import farm
from farm.records import Manifest, Step, decode
from farm.store import layout
from farm.store.channels import read_channel
from farm.store.logs import LogRecord
from farm.store.signing import load_keys
from farm.util.hashing import canonical
from tests.support.cli import farm_cli
from tests.support.releases import make_entry, publish

SIGNED = ("--sign-key", "key")


@pytest.fixture(autouse=True)
def keys(own_folders, store, monkeypatch):
    monkeypatch.setenv("FARM_STORE", store.url)
    farm.keygen("key")
    farm.keygen("other")
    return load_keys("key")


def overwrite(store, channel, entry, **fields):
    """Move a channel as anyone with write access to the store can."""
    current = read_channel(store, channel)
    manifest = store.put_bytes(Manifest(engines=(entry,)).encode()).sha256
    follows = {"sequence": current.step.sequence + 1, "parent": current.digest} | fields
    step = Step(channel=channel, manifest=manifest, time="", action="submit", **follows)
    store.put_bytes(step.encode())
    store.backend.write(layout.channel_key(channel), step.encode())
    return manifest


def test_keygen_writes_a_private_key_and_never_overwrites():
    made = farm_cli("keygen", "keys/release", "--json").json
    assert load_keys(made["private_key"], made["public_key"]).signer
    if os.name == "posix":
        assert Path("keys/release").stat().st_mode & 0o777 == 0o600
    before = Path("keys/release").read_bytes()
    assert "never overwritten" in farm_cli("keygen", "keys/release", code=2).err
    assert Path("keys/release").read_bytes() == before
    Path("half.pub").write_text("kept")
    farm_cli("keygen", "half", code=2)
    assert (Path("half").exists(), Path("half.pub").read_text()) == (False, "kept")
    assert "cannot be written" in farm_cli("keygen", "half.pub/key", code=2).err


def test_the_wrong_half_of_a_key_is_named():
    assert "private key" in farm_cli("rollback", "--sign-key", "key.pub", code=2).err
    assert "public key" in farm_cli("ls", "--trust", "key", code=2).err
    assert "cannot be read" in farm_cli("ls", "--trust", "nowhere.pub", code=2).err


@pytest.mark.parametrize(
    "change",
    [{"sequence": 9}, {"manifest": "0" * 64}, {"channel": "x"}, {"added": 1}, {"added": float("nan")}],
)
def test_a_signature_covers_every_field(store, keys, change):
    step = publish(store, make_entry(store), keys=keys).step
    assert keys.is_trusted(decode(Step, step.encode(), "step"))
    assert not load_keys(trust="other.pub").is_trusted(step)
    assert not keys.is_trusted(decode(Step, json.dumps(step.to_json() | change).encode(), "step"))


def test_a_signature_covers_fields_that_this_release_does_not_know(keys):
    step = keys.sign(
        Step(channel="c", sequence=1, manifest="0" * 64, time="", action="a", ticket=[1.5, None])
    )
    assert keys.is_trusted(decode(Step, step.encode(), "step"))
    assert not keys.is_trusted(decode(Step, canonical(step.to_json() | {"ticket": []}), "step"))


@pytest.mark.parametrize("command", [["rm", "m"], ["rollback"], ["promote", "latest@1", "latest"]])
def test_a_signed_channel_takes_only_signed_writes(store, keys, command):
    publish(store, make_entry(store, b"1"), keys=keys)
    publish(store, make_entry(store, b"2"), keys=keys)
    assert "--sign-key" in farm_cli(*command, code=2).err
    assert "--trust" in farm_cli(*command, "--sign-key", "other", code=4).err
    farm_cli(*command, "--sign-key", "other", "--trust", "key.pub")
    assert [step.trusted for step in farm.history(trust="other.pub").steps] == [True, False, False]


def test_unsigned_content_gets_in_only_by_its_digest(store):
    digest = publish(store, make_entry(store)).step.manifest
    assert "is not signed" in farm_cli("promote", "latest", "prod", *SIGNED, code=4).err
    farm_cli("promote", digest, "prod", *SIGNED)
    assert farm.ls(channel="prod", trust="key.pub").manifest == digest
    # Signing a channel's own content changes nothing but the signature, and is still a step.
    farm_cli("ls", "--trust", "key.pub", code=4)
    farm_cli("promote", digest, "latest", *SIGNED)
    assert farm.ls(trust="key.pub").sequence == 2


def test_another_channels_step_is_not_believed(store, keys):
    staged = publish(store, make_entry(store), channel="staging", keys=keys)
    store.backend.write(layout.channel_key("latest"), staged.step.encode())
    assert 'signed for "staging"' in farm_cli("promote", "latest", "prod", *SIGNED, code=4).err
    assert "not signed for this channel" in farm_cli("fsck", "--trust", "key.pub", code=4).out


def test_a_signer_takes_nothing_from_a_planted_step(store, keys):
    good = publish(store, make_entry(store, b"good"), keys=keys).step.manifest
    overwrite(store, "latest", make_entry(store, b"planted", model="evil"))
    for command in (
        ["promote", good, "latest", "--models", "m"],
        ["promote", "latest", "prod"],
        ["promote", "latest@1", "prod"],
        ["rollback"],
        ["rm", "m"],
    ):
        farm_cli(*command, *SIGNED, code=4)
    farm_cli("promote", good, "latest", "--allow", "lost-target", *SIGNED)
    assert farm.ls(trust="key.pub").manifest == good
    # The planted step is now the parent of a signed one, which says nothing for it.
    for command in (["rollback"], ["rollback", "--to", "2"], ["promote", "latest@2", "prod"]):
        assert "Step 2" in farm_cli(*command, *SIGNED, code=4).err
    assert farm.ls().sequence == 3


def test_a_signer_can_name_a_signed_step_behind_a_planted_one(store, keys):
    first = publish(store, make_entry(store, b"1"), keys=keys).step.manifest
    second = publish(store, make_entry(store, b"2"), keys=keys).step.manifest
    overwrite(store, "latest", make_entry(store, b"planted"))
    farm.promote(second, "latest", sign_key="key")
    assert farm.rollback(to=1, sign_key="key").manifest == first


def test_a_signers_rollback_stops_at_an_altered_ancestor(store, keys):
    first = publish(store, make_entry(store, b"1"), keys=keys)
    elsewhere = publish(store, make_entry(store, b"staged"), channel="staging", keys=keys)
    publish(store, make_entry(store, b"2"), keys=keys)
    store.backend.write(layout.blob_key(first.digest), elsewhere.step.encode())
    assert "does not match its hash" in farm_cli("rollback", "--channel", "latest", *SIGNED, code=4).err


@pytest.mark.parametrize("deleted", [False, True])
def test_signing_a_digest_outruns_the_sequence_that_devices_have_seen(store, keys, deleted):
    for data in (b"1", b"2", b"3"):
        good = publish(store, make_entry(store, data), keys=keys).step.manifest
    store.put_bytes(LogRecord(key="k", status="built", log=store.put_bytes(b"not a step")).encode())
    overwrite(store, "latest", make_entry(store, b"planted"), sequence=1, parent=None)
    if deleted:
        store.backend.delete(layout.channel_key("latest"))
    assert farm.promote(good, "latest", sign_key="key").sequence == 4


@pytest.mark.parametrize("wanted", [0, 2])
def test_signing_a_digest_outruns_an_older_signed_step_that_was_put_back(store, keys, wanted):
    steps = [publish(store, make_entry(store, data), keys=keys).step for data in (b"1", b"2", b"3")]
    store.backend.write(layout.channel_key("latest"), steps[0].encode())
    assert farm.promote(steps[wanted].manifest, "latest", sign_key="key").sequence == 4
    assert not farm.promote(steps[wanted].manifest, "latest", sign_key="key").moved


def test_a_step_is_stored_without_the_fields_that_it_does_not_use(store):
    publish(store, make_entry(store))
    stored = store.backend.read(layout.channel_key("latest")).data
    assert sorted(json.loads(stored)) == [
        "action", "channel", "format", "manifest", "parent", "policy", "sequence", "signatures", "time"
    ]  # fmt: skip
    assert decode(Step, stored, "the step").encode() == stored
