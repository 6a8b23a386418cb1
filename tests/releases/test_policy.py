"""A channel's policy, its gates, and what happens without one."""

import pytest

import farm
from farm.errors import BadInput
from farm.records import (
    COMPARE_VERSION,
    Analysis,
    Check,
    Deviation,
    Latency,
    Manifest,
    Range,
    SideFile,
    SourceRef,
    Tensor,
)
from farm.store import layout
from farm.store.signing import load_keys
from farm.store.step_notes import CAUSES
from farm.util.hashing import hash_bytes
from tests.support.cli import farm_cli
from tests.support.faults import interrupted
from tests.support.releases import make_entry, publish, write_as_older_farm

pytestmark = pytest.mark.usefixtures("default_store")
TWO_CCS = {"built_for": {"cc": ("8.6", "8.9")}}
MEASURED = Analysis(key="a", inputs="synthetic", errors={"y": Deviation(max_abs=0.01, max_rel=0.001)})


def ran(cc="8.9", level="compared", inputs="samples", ms=1.0, gpu="L4"):
    latency = Latency(median=ms, p99=ms)
    return Check(
        key="k",
        cc=cc,
        gpu=gpu,
        version="1.7.1.116",
        level=level,
        inputs=inputs,
        latency_ms=latency,
        rule=COMPARE_VERSION,
    )


def checked(*checks, **fields):
    return {"checks": checks, **fields}


def gives(name):
    return {"outputs": (Tensor(name=name, dtype="float32", source_dtype="float32", shape=(-1,)),)}


def takes(most):
    return {"profiles": ({"x": Range(min=(1,), opt=(1,), max=(most,))},)}


def run(number):
    return {"source": SourceRef(address="m.onnx", sha256=hash_bytes(b"%d" % number))}


def policy_of(channel="prod"):
    found = farm.policy(channel).policy
    return found and found.options()


def stage(store, before, after):
    publish(store, make_entry(store, b"old", **before), channel="prod")
    publish(store, make_entry(store, b"new", **after))


def test_a_policy_is_shown_added_to_replaced_and_cleared(store):
    assert "no policy" in farm_cli("policy", "prod").out
    assert not farm.policy("prod", clear=True).moved
    assert not (store.backend.root / layout.channel_key("prod")).exists()
    farm_cli("policy", "prod", "--require-check", "Compared", "--message", "After the outage")
    shown = farm_cli("policy", "prod", "--max-slowdown", " 10 %").out
    assert "--require-check compared --max-slowdown 10%" in shown
    assert not farm.policy("prod", max_slowdown="10%").moved
    assert "Policy: --require-check compared" in farm_cli("ls", "--channel", "prod").out
    farm_cli("policy", "prod", "--clear", "--same-interface")
    assert policy_of() == "--same-interface"
    assert farm_cli("policy", "prod", "--clear", "--json").json["policy"] is None
    history = farm_cli("history", "--channel", "prod").out
    assert all(text in history for text in ("policy --clear", "policy --same-interface", "After the outage"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("policy prod --max-slowdown 0.1", "Write it like 10%"),
        ("policy prod --max-slowdown -5%", "is not a percentage"),
        ("policy prod --require-check yes", "is not one of its choices"),
        ("policy prod --checked-on some", '"all" or "any"'),
        ("policy prod --checked-on any", "Add:  --require-check"),
        ("policy a/b --same-interface", "cannot name a channel"),
        ("promote latest prod --allow slow", 'Did you mean "slower"'),
        ("build --allow everything", "is not a gate"),
    ],
)
def test_bad_input_makes_no_step(store, command, cause):
    publish(store, make_entry(store))
    assert cause in farm_cli(*command.split(), code=2).err
    assert farm.ls(channel="prod").sequence == 0


@pytest.mark.parametrize(
    ("options", "before", "after", "cause", "said"),
    [
        ("--require-check loaded", {}, {}, "unchecked", "not loaded on CC 8.9"),
        ("--require-check compared", {}, checked(ran(level="loaded")), "unchecked", "not compared"),
        ("--require-check compared", {}, checked(ran(), **TWO_CCS), "unchecked", "on CC 8.6\n"),
        ("--require-check compared --checked-on any", {}, TWO_CCS, "unchecked", "on CC 8.6, 8.9"),
        ("--require-samples", {}, checked(ran(inputs="synthetic")), "synthetic", "samples on CC 8.9"),
        ("--require-samples", {}, {}, "synthetic", "not compared on your samples"),
        ("--max-slowdown 10%", checked(ran()), checked(ran(ms=1.11)), "slower", "on L4: 1 -> 1.11 ms"),
        ("--max-slowdown 0%", checked(ran()), checked(ran(ms=2), precision="fp32"), "slower", "1 -> 2 ms"),
    ],
)
def test_a_gate_refuses_until_it_alone_is_waived(store, options, before, after, cause, said):
    stage(store, before, after)
    farm.promote("prod", "free")
    assert farm.promote("latest", "free").moved
    farm_cli("policy", "prod", *options.split())
    others = ",".join(set(CAUSES) - {cause})
    refusal = farm_cli("promote", "latest", "prod", "--allow", others, code=2).err
    assert said in refusal and f"add:  --allow {cause}" in refusal
    assert farm.promote("latest", "prod", allow=[cause, "rolled-back"]).allowed == (cause,)
    assert f"allowing {cause}" in farm_cli("history", "--channel", "prod").out
    assert farm.rollback(channel="prod").moved
    assert policy_of() == options


@pytest.mark.parametrize(
    ("options", "before", "after", "warning"),
    [
        ("--require-check compared --checked-on any", {}, checked(ran(), **TWO_CCS), None),
        ("--require-check loaded --require-samples", {}, checked(ran()), None),
        ("--max-slowdown 10%", checked(ran()), checked(ran(ms=1.1)), None),
        ("--max-slowdown 10%", checked(ran()), {}, "not both timed on L4"),
        ("--max-slowdown 10%", checked(ran()), checked(ran(ms=9, gpu="L40")), "not both timed on L4"),
        ("--max-slowdown 10%", {}, {}, "not both timed on any GPU"),
        ("--same-interface", gives("y") | takes(4), gives("y") | takes(8), None),
        ("--same-interface", gives("y"), {"imported": True}, "none were compared"),
        ("--clear", {}, {"converted": True, "analysis": MEASURED}, None),
        ("--clear", {}, checked(ran(), converted=True), None),
        ("--clear", {}, {"converted": False}, None),
        ("--clear", {}, {"request": {"rewrites": "0" * 12}}, "from before trt-farm 0.3"),
        ("--clear", {}, {"command": ("polygraphy", "--fp16")}, "from before trt-farm 0.3"),
    ],
)
def test_what_passes_and_what_only_warns(store, options, before, after, warning):
    stage(store, before, after)
    farm_cli("policy", "prod", *options.split())
    warnings = farm.promote("latest", "prod").warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("policy", ["--clear", "--max-slowdown 10%"])
@pytest.mark.parametrize(
    ("before", "after", "cause", "said"),
    [
        (gives("y"), gives("z"), "interface", '"y" float32 [-1] is now "z"'),
        (takes(8), takes(4), "interface", "now takes [1] to [4]"),
        ({"built_for": {"forward_compatible": True}}, {}, "lost-target", "later versions"),
        ({}, {"stale": True, "imported": True}, "stale", "imported with no --onnx"),
        ({}, {"converted": True}, "unmeasured", "neither the analysis nor a check"),
        ({}, checked(ran(level="loaded"), converted=True), "unmeasured", "was converted"),
        (
            {},
            {"converted": True, "analysis": Analysis(key="a", inputs="samples")},
            "unmeasured",
            "was converted",
        ),
    ],
)
def test_gates_that_need_no_policy_and_that_no_policy_lifts(store, policy, before, after, cause, said):
    stage(store, before, after)
    farm_cli("policy", "prod", *policy.split())
    refusal = farm_cli("promote", "latest", "prod", "--allow", ",".join(set(CAUSES) - {cause}), code=2).err
    assert said in refusal and f"add:  --allow {cause}" in refusal
    assert farm.promote("latest", "prod", allow=cause).allowed == (cause,)


def test_a_new_variant_may_have_other_shapes_but_no_other_names(store):
    default = make_entry(store, b"old", **gives("y"), **takes(8))
    publish(store, default, channel="prod")
    publish(store, default, make_entry(store, b"new", variant="v", **gives("z"), **takes(4)))
    refusal = farm_cli("promote", "latest", "prod", code=2).err
    assert 'm v: output "y" float32 [-1] is now "z"' in refusal and "--allow interface" in refusal
    publish(store, make_entry(store, b"mended", variant="v", **gives("y"), **takes(4)))
    assert farm.promote("latest", "prod").warnings == ()


def test_a_gate_of_a_later_release_is_not_passed_over(store):
    stage(store, {}, {})
    held = farm.ls(channel="prod").engines
    write_as_older_farm(store, "prod", Manifest(engines=held), policy={"require_blessing": True})
    assert "require_blessing" in farm_cli("promote", "latest", "prod", code=2).err
    write_as_older_farm(store, "prod", Manifest(engines=held), policy={"require_blessing": False})
    assert farm.promote("latest", "prod").moved


@pytest.mark.parametrize("rebuilt", [takes(64), {"precision": "fp32"}, {"target": "u"}, {"variant": "v"}])
def test_weights_that_were_rolled_back_stay_out_however_they_are_built(store, rebuilt):
    stage(store, run(41), run(42))
    farm.promote("latest", "prod")
    farm.rollback(channel="prod")
    publish(store, *farm.ls(channel="prod").engines, channel="next")
    publish(store, make_entry(store, b"other bytes", **run(42), **rebuilt), channel="next")
    assert "was rolled back at step 3" in farm_cli("promote", "next", "prod", code=2).err
    publish(store, make_entry(store, b"mended", **run(43), **rebuilt), channel="next")
    assert farm.promote("next", "prod").moved


def test_weights_that_a_rollback_left_in_are_not_barred(store):
    stage(store, run(41), run(41))
    publish(store, make_entry(store, model="n", **run(7)), channel="prod")
    farm.promote("latest", "prod", models="m")
    assert farm.rollback(channel="prod").still_held_by == ("latest",)
    publish(store, make_entry(store, b"third", **run(41)), make_entry(store, b"n2", model="n", **run(7)))
    assert farm.promote("latest", "prod").warnings == ()


def test_a_stale_engine_that_is_let_in_does_not_clear_its_weights(store):
    stage(store, run(41), run(42))
    farm.promote("latest", "prod")
    farm.rollback(channel="prod")
    publish(store, make_entry(store, b"43", **run(43)), make_entry(store, target="u", stale=True, **run(42)))
    farm.promote("latest", "prod", allow="stale,rolled-back")
    publish(store, make_entry(store, b"42 again", **run(42)), make_entry(store, target="u", **run(42)))
    assert "m fp16 for t was rolled back" in farm_cli("promote", "latest", "prod", code=2).err


def test_a_policy_judges_what_arrives_and_not_what_the_channel_has(store):
    publish(store, make_entry(store, model="old"))
    farm.promote("latest", "prod")
    farm.policy("prod", require_check="compared")
    publish(store, make_entry(store, b"1", checks=(ran(),)))
    assert farm.promote("latest", "prod").moved
    publish(store, make_entry(store, b"1"))
    with pytest.raises(BadInput, match="m fp16 for t: not compared"):
        farm.promote("latest", "prod")


def test_a_rolled_back_release_stays_out(store):
    stage(store, {}, {})
    farm.promote("latest", "prod")
    farm.rollback(channel="prod")
    farm.gc(keep=1, grace=0, yes=True)
    publish(store, make_entry(store, b"new", checks=(ran(),)), make_entry(store, model="other"))
    assert "was rolled back at step 3" in farm_cli("promote", "latest", "prod", code=2).err
    farm.promote("latest", "prod", models="other")
    farm.promote("latest", "prod", allow="rolled-back")
    publish(store, make_entry(store, b"2", model="other"))
    assert farm.promote("latest", "prod").warnings == ()


def test_an_engine_with_mended_side_files_is_another_release(store):
    def with_labels(text):
        file = SideFile(**store.put_bytes(text).to_json(), name="labels.txt")
        publish(store, make_entry(store, files=(file,)))
        return farm.promote("latest", "prod")

    with_labels(b"good"), with_labels(b"bad"), farm.rollback(channel="prod")
    with pytest.raises(BadInput, match="was rolled back"):
        with_labels(b"bad")
    assert with_labels(b"mended").moved


def test_a_policy_before_the_first_release_is_no_release(store):
    farm.policy("prod", same_interface=True)
    assert "no engines to promote" in farm_cli("promote", "prod", "other", code=2).err
    for data in (b"1", b"2"):
        publish(store, make_entry(store, data), channel="prod")
    farm.policy("prod", no_rolled_back=True)
    assert farm.rollback(channel="prod").restores == 2
    assert "no earlier release" in farm_cli("rollback", "--channel", "prod", code=2).err
    assert policy_of() == "--same-interface --no-rolled-back"


def test_every_writer_carries_the_policy_forward(store):
    farm.policy("prod", same_interface=True)
    publish(store, make_entry(store), make_entry(store, model="n"), channel="prod")
    lost = farm.rm("n", channel="prod").manifest
    store.backend.delete(layout.blob_key(lost))
    farm.fsck(repair=True)
    farm.mirror(store.url, "copy", channel="prod")
    steps = farm.history(store="copy", channel="prod").steps
    assert steps[0].action == "repair"
    assert all(step.policy.same_interface for step in farm.history(channel="prod").steps)
    assert farm.policy("prod", store="copy").policy.same_interface


def test_a_policy_that_is_set_meanwhile_binds_the_promotion(store):
    stage(store, {}, {})
    racing = interrupted(store, "swap", layout.CHANNELS, lambda: farm.policy("prod", require_check="loaded"))
    with pytest.raises(BadInput, match="not loaded"):
        farm.promote("latest", "prod", store=racing)


def test_the_policy_is_signed_and_outlives_an_overwritten_channel(store):
    key = farm.keygen("key")
    farm.policy("prod", require_check="loaded", sign_key=key.private_key)
    assert "is signed" in farm_cli("policy", "prod", "--clear", code=2).err
    digest = publish(store, make_entry(store), keys=load_keys(key.private_key)).step.manifest
    path = store.backend.root / layout.channel_key("prod")
    store.backend.write(layout.channel_key("prod"), path.read_bytes().replace(b'"loaded"', b"null"))
    assert "altered" in farm_cli("policy", "prod", "--trust", key.public_key, code=4).err
    with pytest.raises(BadInput, match="not loaded"):
        farm.promote(digest, "prod", sign_key=key.private_key)


def test_a_policy_outlives_steps_that_say_nothing_of_it(store):
    farm.policy("prod", require_check="loaded")
    for data in (b"1", b"2"):
        write_as_older_farm(store, "prod", Manifest(engines=(make_entry(store, data),)))
    publish(store, make_entry(store))
    assert farm.ls(channel="prod").policy.require_check == "loaded"
    assert "not loaded" in farm_cli("promote", "latest", "prod", code=2).err
    farm.policy("prod", same_interface=True)
    farm.gc(keep=1, grace=0, yes=True)
    assert policy_of() == "--require-check loaded --same-interface"


def test_a_policy_that_a_stored_step_calls_lost_still_binds(store):
    lost = {"policy": {"require_check": "loaded"}, "sequence": 1}
    write_as_older_farm(store, "prod", Manifest(engines=(make_entry(store),)), policy=None, lost_policy=lost)
    assert policy_of() == "--require-check loaded"
    assert farm.policy("prod", clear=True).policy is None


def test_an_older_farms_rollback_is_remembered(store):
    good, bad = (Manifest(engines=(make_entry(store, data),)) for data in (b"good", b"bad"))
    write_as_older_farm(store, "prod", good)
    write_as_older_farm(store, "prod", bad)
    write_as_older_farm(store, "prod", good, "rollback", restores=1)
    farm.policy("prod", no_rolled_back=True)
    assert "rolled back at step 3" in farm_cli("promote", "prod@2", "prod", code=2).err


@pytest.mark.parametrize(("fields", "refused"), [({}, True), ({"imported": True}, False)])
def test_other_weights_are_waived_at_each_promotion_and_unknown_ones_once(store, fields, refused):
    publish(store, make_entry(store, stale=True, **fields))
    farm.promote("latest", "prod", allow="stale")
    publish(store, make_entry(store, model="n"))
    assert "is stale" in farm_cli("promote", "latest", "prod", code=2 if refused else 0).err
