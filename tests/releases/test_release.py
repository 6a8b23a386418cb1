"""ls, logs, rm, promote, rollback, history and diff."""

import os
from pathlib import Path

import pytest

import farm
from farm.checks.keys import check_basis, check_key
from farm.checks.narrowing import narrowed
from farm.errors import BadInput, IntegrityError
from farm.records import COMPARE_VERSION, Check, CheckRecord, Latency
from farm.store import layout
from farm.store.logs import LogRecord
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import ranged
from tests.support.faults import interrupted
from tests.support.releases import make_entry, publish

NO_NOTE = {"labels": {}, "message": "", "policy": None, "rollout": None, "rollout_engines": []}
pytestmark = pytest.mark.usefixtures("default_store")


def release(store, channel="latest", **contents):
    entries = (make_entry(store, data.encode(), model=model) for model, data in contents.items())
    return publish(store, *entries, channel=channel)


def held(store, channel="latest"):
    return " ".join(store.get_bytes(e.sha256).decode() for e in farm.ls(store=store, channel=channel).engines)


def check(level="compared", cc="8.9", median=1.0):
    latency = Latency(median=median, p99=median)
    where = {"cc": cc, "gpu": "L4", "version": "1.7.1.116"}
    return Check(key="k", level=level, latency_ms=latency, rule=COMPARE_VERSION, **where)


def log(store, model, key, status, text, age=0):
    record = LogRecord(key=key, status=status, log=store.put_bytes(text))
    store.backend.write(layout.log_key(model, key), record.encode())
    os.utime(store.backend.root / layout.log_key(model, key), (1e9 - age, 1e9 - age))


def test_ls_of_an_empty_channel_is_an_empty_list(store):
    empty = {"format": 1, "manifest": None, "sequence": 0, "engines": []} | NO_NOTE
    assert farm_cli("ls", "--json").json == empty | {"checks": farm.CheckSummary().to_json()}
    assert "farm submit" in farm_cli("ls").out
    assert not store.backend.root.exists()


def test_ls_shows_a_channel_or_a_manifest(store):
    entry = make_entry(store, stale=True, checks=(check(),))
    first = publish(store, entry).step.manifest
    assert farm_cli("ls", "--json").json == {
        "format": 1,
        "manifest": first,
        "sequence": 1,
        "engines": [entry.to_json()],
        "checks": farm.CheckSummary(engines=1, synthetic=1).to_json(),
        **NO_NOTE,
    }
    release(store, m="other")
    shown = farm_cli("ls", "--manifest", f"sha256:{first.upper()}").out
    assert "stale" in shown
    assert "compared on 8.9" in shown


def test_a_digest_has_to_name_a_manifest(store):
    made = release(store, m="engine")
    for digest, cause in (
        (made.manifest.engines[0].sha256, "is not a manifest"),
        (made.digest, "is not a manifest"),
        ("0" * 64, "has no manifest"),
        ("sha256:abc", "all 64 digits"),
    ):
        assert cause in farm_cli("promote", digest, "prod", code=2).err
    assert farm.ls(channel="prod").manifest is None


def test_logs_shows_a_failed_build_first_and_lists_the_others(store):
    log(store, "m", "aaaa" + "1" * 60, "built", b"newest")
    log(store, "m", "aaaa" + "2" * 60, "failed", b'\x1b[2J "broke \xff\r\nhere"\n', age=10)
    log(store, "m", "bbbb" + "3" * 60, "failed", b"oldest", age=20)
    ran = farm_cli("logs", "m")
    assert ran.out == '\ufffd[2J "broke \ufffd\nhere"\n'
    assert ran.err.index("bbbb33333333") < ran.err.index("aaaa11111111")
    assert farm_cli("logs", "AAAA11111111", "--json").json["text"] == "newest"
    assert "several builds" in farm_cli("logs", "aaaa", code=2).err
    assert 'Did you mean "m"' in farm_cli("logs", "mm", code=2).err


def test_rm_drops_models_and_a_rollback_brings_them_back(store):
    release(store, det1="d1", det2="d2", seg="s")
    assert 'Did you mean "seg"' in farm_cli("rm", "det1", "segg", code=2).err
    assert held(store) == "d1 d2 s"
    assert len(farm_cli("rm", "det*", "--json").json["removed"]) == 2
    assert held(store) == "s"
    farm_cli("rollback", "--models", "det2")
    assert held(store) == "d2 s"


def test_promote_copies_a_channel_a_step_or_a_digest(any_store):
    first, _, last = (release(any_store, m=data).step.manifest for data in "123")
    at = ("--store", any_store.url)
    assert farm_cli("promote", "latest", "prod", "--json", *at).json["manifest"] == last
    assert "already" in farm_cli("promote", "latest", "prod", *at).out
    farm_cli("promote", "latest@2", "prod", *at)
    assert held(any_store, "prod") == "2"
    moved = farm.promote(first, "prod", store=any_store)
    assert (moved.sequence, held(any_store, "prod"), held(any_store)) == (3, "1", "3")
    assert "promote from latest@2" in farm_cli("history", "--channel", "prod", *at).out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["promote", "lates", "prod"], 'Did you mean "latest"'),
        (["promote", "latest@9", "prod"], "has no step 9"),
        (["promote", "latest@x", "prod"], "names no step"),
        (["promote", "latest", "prod", "--models", "nope"], 'no model "nope"'),
        (["promote", "latest", "prod", "--models", ""], "names no model"),
        (["promote", "latest", "prod", "--require-check", "yes"], "is not one of its choices"),
        (["rollback", "--channel", "prod"], 'no channel "prod"'),
        (["rollback", "--to", "7"], "has no step 7"),
        (["rollback", "--models", "m,nope"], 'no model "nope"'),
        (["history", "--channel", "prod"], 'no channel "prod"'),
        (["rm", "m", "--channel", "prod"], 'no channel "prod"'),
    ],
)
def test_bad_input_moves_nothing(store, command, cause):
    release(store, m="1")
    release(store, m="2")
    assert cause in farm_cli(*command, code=2).err
    assert (farm.ls().sequence, farm.ls(channel="prod").sequence) == (2, 0)


def test_one_teams_release_leaves_the_others_alone(store):
    release(store, a="a1", b="b1")
    farm.promote("latest", "prod")
    release(store, a="a2", b="b2")
    farm_cli("promote", "latest", "prod", "--models", "a")
    assert held(store, "prod") == "a2 b1"
    farm_cli("promote", "latest", "prod", "--models", "b")
    farm_cli("rollback", "--channel", "prod", "--models", "a")
    assert held(store, "prod") == "a1 b2"


def test_a_promotion_of_some_models_keeps_what_landed_meanwhile(store):
    release(store, a="a1")
    racing = interrupted(store, "swap", layout.CHANNELS, lambda: release(store, "prod", b="b1"))
    assert farm.promote("latest", "prod", models="a", store=racing).sequence == 2
    assert held(store, "prod") == "a1 b1"


def test_each_rollback_is_a_new_step_and_goes_further_back(store):
    for data in "123":
        release(store, m=data)
    assert [(farm.rollback().sequence, held(store)) for _ in range(2)] == [(4, "2"), (5, "1")]
    assert "no earlier release" in farm_cli("rollback", code=2).err
    release(store, m="4")
    assert (farm.rollback().restores, held(store)) == (5, "1")
    assert "went back to step 3" in farm_cli("rollback", "--to", "3").out
    assert not farm.rollback(to=3).moved
    assert (farm.rollback().sequence, held(store)) == (9, "2")
    assert [step["sequence"] for step in farm_cli("history", "--limit", "2", "--json").json["steps"]] == [
        9,
        8,
    ]


def test_no_rollback_brings_back_what_another_undid(store):
    release(store, a="a1", b="b1")
    release(store, a="a2")
    release(store, a="bad")
    release(store, b="b2")
    states = []
    for models in ("a", None, None):
        farm.rollback(models=models)
        states.append(held(store))
    assert states == ["a2 b2", "a2 b1", "a1 b1"]
    with pytest.raises(BadInput, match="no earlier release of a"):
        farm.rollback(models="a")


def withdraw(store, entry):
    """Do what `farm verify` does with an engine that fails its check."""
    record = CheckRecord(engine=entry.sha256, check=check(), failure="wrong answers")
    store.backend.write(layout.check_key(entry.sha256, "k"), record.encode())
    farm.rm(entry.model)


def test_a_rollback_undoes_the_release_and_not_its_checks(store):
    release(store, m="1")
    release(store, m="2")
    publish(store, make_entry(store, b"2", checks=(check(),)))
    assert (farm.rollback().restores, held(store)) == (1, "1")


def test_a_rollback_after_a_withdrawal_goes_to_the_release_before(store):
    release(store, m="good")
    withdraw(store, release(store, m="wrong").manifest.engines[0])
    assert (farm.rollback().restores, held(store)) == (1, "good")


def test_an_engine_that_failed_its_check_comes_back_only_on_demand(store):
    wrong = release(store, a="wrong", b="b1").manifest.engines[0]
    release(store, b="b2")
    withdraw(store, wrong)
    assert "a fp16 for t has failed" in farm_cli("rollback", code=2).err
    assert "a fp16 for t has failed a check" in farm_cli("promote", "latest@1", "prod", code=2).err
    farm.rollback(models="b")
    assert held(store) == "b1"
    assert "--allow failed" in farm_cli("rollback", "--to", "1", code=2).err
    assert farm.rollback(to=1, allow="failed").allowed == farm.history().steps[0].allowed == ("failed",)
    farm.promote("latest", "prod", allow="failed")
    assert held(store, "prod") == "wrong b1"


def test_a_failure_that_was_found_with_no_key_stops_a_signer_too(store):
    key = farm.keygen("key").private_key
    wrong = release(store, m="wrong")
    withdraw(store, wrong.manifest.engines[0])
    assert "has failed" in farm_cli("promote", wrong.step.manifest, "prod", "--sign-key", key, code=2).err


def test_a_repair_does_not_go_back_to_an_engine_that_failed(store):
    release(store, m="good")
    withdraw(store, release(store, m="wrong").manifest.engines[0])
    store.backend.delete(layout.blob_key(farm.ls().manifest))
    assert farm.fsck(repair=True).ok
    assert held(store) == "good"


def test_a_narrowed_engine_does_not_get_back_the_gpus_on_which_it_failed(store):
    release(store, "prod", m="good")
    wide = make_entry(store, b"half wrong", built_for={"cc": ("8.6", "8.9")})
    publish(store, wide)
    farm.promote("latest", "prod")
    record = CheckRecord(engine=wide.sha256, check=check(cc="8.6"), failure="wrong answers")
    store.backend.write(layout.check_key(wide.sha256, "k"), record.encode())
    publish(store, narrowed(wide, [record.check]), channel="prod")
    assert "has failed a check" in farm_cli("promote", "latest", "prod", code=2).err
    assert (farm.rollback(channel="prod").restores, held(store, "prod")) == (1, "good")


def test_a_rollback_says_which_channels_still_hold_what_it_undid(store):
    release(store, m="1")
    farm.promote("latest", "old")
    release(store, m="2")
    farm.promote("latest", "prod")
    release(store, "prod", other="x")
    shown = farm_cli("rollback", "--channel", "latest").out
    assert 'Channel "latest" went back to step 1' in shown
    assert '"prod" did not move' in shown
    assert '"old"' not in shown


@pytest.mark.parametrize("channels", [("latest", "prod"), ("prod",)])
def test_rollback_and_rm_do_not_guess_among_channels(store, channels):
    for channel in channels:
        release(store, channel, m="1"), release(store, channel, m="2")
    for command in (["rollback"], ["rm", "m"]):
        assert f"has: {', '.join(channels)}." in farm_cli(*command, code=2).err
    for call in (farm.rollback, lambda: farm.rm("m")):
        with pytest.raises(BadInput, match="--channel"):
            call()
    assert {farm.ls(channel=channel).sequence for channel in channels} == {2}


def test_rm_drops_only_the_named_engines_of_the_named_models():
    store = open_store("my store")
    places = [("m", "a", b"1"), ("m", "b", b"1"), ("m", "c", b"2"), ("m", "d", b"3"), ("n", "a", b"1")]
    entries = [make_entry(store, data, model=model, target=target) for model, target, data in places]
    publish(store, *entries, channel="prod")
    where = ("--channel", "prod", "--store", "my store")
    first, second = entries[0].sha256[:12], entries[2].sha256.upper()
    shown = farm_cli("rm", "m", "--engine", first, "--engine", second, *where).out
    assert farm.ls(store=store, channel="prod").engines == tuple(entries[3:])
    assert "Removed m fp16 for a, m fp16 for b, m fp16 for c from" in shown
    assert "farm rollback --channel prod --models m --store 'my store'" in shown
    farm_cli("rollback", "--models", "m", *where)
    assert farm.ls(store=store, channel="prod").engines == tuple(entries)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ([], "names no engine"),
        ("", "names no engine"),
        ("ab", "too short"),
        ("abcd", "several"),
        ("cccc", "none"),
    ],
)
def test_rm_removes_nothing_unless_a_prefix_fits_one_engine(store, engine, cause):
    places = [("m", "a", "abcd0"), ("m", "b", "abcd1"), ("n", "a", "cccc")]
    entries = (
        make_entry(store, model=model, target=target).model_copy(update={"sha256": start.ljust(64, "0")})
        for model, target, start in places
    )
    publish(store, *entries)
    with pytest.raises(BadInput, match=cause):
        farm.rm("m", engine=engine)
    assert farm.ls().sequence == 1


def test_a_rollback_stands_though_another_channel_is_damaged(store):
    release(store, m="1")
    release(store, m="2")
    store.backend.write(layout.channel_key("prod"), b"rot")
    assert '"prod" may still hold' in farm_cli("rollback", "--channel", "latest").err
    assert held(store) == "1"


def test_diff_against_a_channel_that_is_not_there_yet_shows_all_as_added(store):
    release(store, a="1", b="2")
    ran = farm_cli("diff", "prod", "latest", "--json")
    assert (ran.json["before"], [c["change"] for c in ran.json["changes"]]) == (None, ["added", "added"])
    assert 'Did you mean "latest"' in farm_cli("diff", "lates", "latest").err
    farm_cli("diff", "latest", "prod", code=2)
    farm_cli("diff", "prod@1", "latest", code=2)


def test_a_failure_under_other_tolerances_does_not_hold_an_engine_back(store):
    key = check_key(check_basis(make_entry(store)), "L4", check().version)
    passed = make_entry(store, checks=(check().model_copy(update={"key": key}),))
    publish(store, passed)
    withdraw(store, passed)
    assert farm.promote("latest@1", "prod").moved


def test_two_rollbacks_at_once_go_back_once(store):
    for data in "123":
        release(store, m=data)
    with pytest.raises(BadInput, match="moved meanwhile"):
        farm.rollback(store=interrupted(store, "swap", layout.CHANNELS, farm.rollback))
    assert held(store) == "2"


def test_a_channel_never_moves_to_a_missing_blob(store):
    lost = release(store, m="1").manifest.engines[0]
    release(store, m="2")
    store.backend.delete(layout.blob_key(lost.sha256))
    assert "m fp16 for t" in farm_cli("promote", "latest@1", "prod", code=4).err
    with pytest.raises(IntegrityError, match="Step 1 cannot be restored"):
        farm.rollback()
    assert (held(store), held(store, "prod")) == ("2", "")


def test_a_rollback_gets_away_from_a_damaged_manifest(store):
    release(store, m="1")
    store.backend.write(layout.blob_key(release(store, m="2").step.manifest), b"rot")
    farm_cli("rollback", "--models", "m", code=4)
    farm_cli("rollback")
    assert held(store) == "1"


def test_require_check_looks_at_every_compute_capability(store):
    checks = (check("compared", "8.9"), check("loaded", "8.6"))
    publish(
        store,
        make_entry(store, built_for={"cc": ("8.6", "8.9")}, checks=checks),
        make_entry(store, model="raw"),
    )
    refusal = farm_cli(
        "promote",
        "latest",
        "prod",
        "--require-check",
        "compared",
        "--allow",
        "stale,failed,lost-target",
        code=2,
    ).err
    assert "m fp16 for t: not compared on CC 8.6\n" in refusal
    farm_cli("promote", "latest", "prod", "--require-check", "loaded", code=2)
    farm_cli("promote", "latest", "prod", "--require-check", "loaded", "--models", "m")
    assert [entry.model for entry in farm.ls(channel="prod").engines] == ["m"]


OLD, NEW = ({"target_version": v, "built_for": {"version": f"{v}.0.1"}} for v in ("10.16", "11.4"))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ([{}], [{"stale": True}], "is stale"),
        ([{}, {"model": "n"}], [{}], "n would have no engine for t"),
        ([{}, {"target": "u", "built_for": {"cc": ("8.6",)}}], [{}], "m would have no engine for u"),
        ([{"built_for": {"cc": ("8.6", "8.9")}}], [{}], "no engine for CC 8.6 of t"),
        ([OLD, NEW], [NEW], "no engine for version 10.16 of t"),
        ([OLD, NEW], [NEW | {"target_version": "11"}], "no engine for version 10.16, 11.4 of t"),
        ([OLD], [NEW], None),
        ([{}, {"precision": "fp32"}], [{}], None),
        ([{}], [{"target": "renamed"}], None),
    ],
)
def test_stale_slots_and_abandoned_targets_have_to_be_allowed(store, before, after, cause):
    publish(store, *(make_entry(store, b"old", **fields) for fields in before), channel="prod")
    wanted = publish(store, *(make_entry(store, b"new", **fields) for fields in after)).step.manifest
    if cause:
        assert cause in farm_cli("promote", "latest", "prod", code=2).err
        assert farm.ls(channel="prod").sequence == 1
    assert (
        farm.promote("latest", "prod", allow="stale,failed,lost-target" if cause else None).manifest == wanted
    )


def test_diff_shows_engines_sizes_and_latency(store):
    same = make_entry(store, model="same")
    publish(
        store,
        same,
        make_entry(store, model="gone"),
        make_entry(store, checks=(check(median=2),)),
        channel="prod",
    )
    publish(
        store,
        same,
        make_entry(store, model="new"),
        make_entry(store, b"x" * 2048, checks=(check(median=1.5),)),
    )
    changes = farm_cli("diff", "prod", "latest", "--json").json["changes"]
    assert [(c["model"], c["change"]) for c in changes] == [
        ("gone", "removed"),
        ("m", "changed"),
        ("new", "added"),
    ]
    shown = farm_cli("diff", "prod", "latest").out
    assert "6 B -> 2.0 KiB" in shown
    assert "2 -> 1.5 ms on L4" in shown
    assert "the same" in farm_cli("diff", "prod", "prod@1").out


def test_a_tensors_name_adds_no_line_and_no_control_character(store):
    name = "a\nFAKE\x1b[2J\u202e"
    graphs.relu("g.onnx", name=name, shape=(name, 4))
    Path("job.yaml").write_text(
        "models: {g: {onnx: g.onnx}}\ntargets: {t: {runtime: tensorrt-rtx, cc: [8.9]}}"
    )
    for most in (8, 4):
        publish(store, make_entry(store, bytes(most), profiles=(ranged(name, (1, most)),)))
    planned = farm_cli("plan", "--jobs", "job.yaml", "--store", "store", code=2).err
    for shown in (planned, farm_cli("diff", "latest@1", "latest", "--store", "store").out):
        assert '"a\ufffdFAKE\ufffd[2J\ufffd"' in shown and "\nFAKE" not in shown
    assert "\nAdd:" in planned
