"""What devices report of a release, and what the gate and `farm fleet` make of it."""

import json
import os
import time
from pathlib import Path

import pytest

import farm
from tests.support.cli import farm_cli
from tests.support.cluster import eventually
from tests.support.deploy import parts, signing_keys
from tests.support.fleet import KINDS, Device, release
from tests.support.releases import make_entry, publish

pytestmark = pytest.mark.usefixtures("default_store")
A, B, C = KINDS


@pytest.fixture
def devices(store):
    """Make devices of these kinds, which have run 1 from `prod`."""
    release(store, 1)
    release(store, 1, model="other")
    farm.promote("latest", "prod")
    farm.policy("prod", reports="reports")

    def make(*kinds, prefix="d", **fields):
        return pull_all(
            [Device(f"{prefix}{n}", gpu, store, "reports", **fields) for n, gpu in enumerate(kinds)]
        )

    return make


def pull_all(fleet, **options):
    for device in fleet:
        device.pull(**options)
    return fleet


def states():
    return {device.id: device.state for device in farm.fleet(channel="prod", devices=True).devices}


def refusal(*options, source="latest"):
    said = farm_cli("promote", source, "prod", *options, code=2).err
    assert "--allow unhealthy" in said
    return said


def report_of(device):
    (path,) = Path("reports").glob(f"{device.id}@*")
    return path


def test_failed_canaries_stop_the_promotion_by_any_name_of_their_release(devices, store):
    farm.promote("latest", "canary")
    canaries = devices(A, A, B, channel="canary")
    digest = release(store, 2, bad=KINDS)
    step = farm.promote("latest", "canary").sequence
    pull_all(canaries)
    assert [each.run for each in canaries] == ["1"] * 3
    for source in ("canary", f"canary@{step}", digest, "latest"):
        assert "2 of 2 failed on RTX 3090, TensorRT-RTX 1.7.1.116 in canary" in refusal(source=source)
    assert "health check" in refusal("--percent", "5", source="canary")
    assert farm.promote("canary", "prod", models="other").moved is False
    assert farm.promote("canary", "prod", allow="unhealthy").allowed == ("unhealthy",)


def test_one_failure_among_many_stops_widening_but_takes_a_second_to_halt(devices, store):
    fleet = devices(*[A] * 10, B)
    release(store, 2)
    farm.promote("latest", "prod", percent=99.999)
    pull_all(fleet[2:])
    fleet[0].pull(health_check="false")
    assert [states()[name] for name in ("d0", "d1", "d2")] == ["held_back", "behind", "current"]
    assert "1 of 9 failed" in refusal("--percent", "100") and "1 of 9 failed" in refusal()
    assert farm_cli("fleet", "--channel", "prod", "--halt").code == 0
    assert not any(kind.unhealthy for kind in farm.fleet(channel="prod", max_failures="12%").health)
    farm.promote("latest", "prod", percent=99.99)
    fleet[1].pull(health_check="false")
    assert "Halted the rollout" in farm_cli("fleet", "--channel", "prod", "--halt", code=1).out
    assert farm.history(channel="prod").steps[0].message.startswith("Halted: 2 of 10 failed on RTX 3090")
    assert {each.run for each in pull_all(fleet)} == {"1"} and set(states().values()) == {"current"}
    assert farm.fleet(channel="prod", halt=True).halted is None


def test_devices_of_other_models_hide_no_failure_and_keep_nothing_from_finishing(devices, store):
    others, (own,) = devices(*[A] * 25, C, model="other", prefix="o"), devices(A)
    release(store, 2, bad=[A])
    farm.promote("latest", "prod", percent=100)
    pull_all([*others[:-1], own])
    (kind,) = farm.fleet(channel="prod").health
    assert (kind.tried, kind.failed, kind.halts) == (1, 1, True)
    own.pull(health_check="true")
    assert farm.promote("latest", "prod").rollout is None


def test_a_kind_that_has_not_tried_stops_finishing_but_not_widening(devices, store):
    first, second = devices(A, B)
    baked = Device("baked", A, store, "reports")
    release(store, 2)
    farm.promote("latest", "prod", percent=0.001)
    farm.promote("latest", "prod", percent=100)
    first.pull()
    baked.pull(device=None, target="cc8.6")
    assert "no RTX 4090" in refusal() and baked.run == "1"
    second.pull()
    farm.promote("latest", "prod")
    assert pull_all([baked], device=None, target="cc8.6")[0].run == "2"


def test_no_reports_at_all_finish_nothing(devices, store):
    release(store, 2)
    farm.promote("latest", "prod", percent=5)
    assert "no device of prod has reported" in farm.promote("latest", "prod", percent=50).warnings[0]
    assert "no device of prod has reported" in refusal()


def test_a_failed_restart_and_a_lost_engine_count_as_failures(devices, store):
    restarting, unserved = devices(A, B)
    release(store, 2)
    farm.rm(
        "m",
        engine=next(e.sha256 for e in farm.ls().engines if e.slot[::3] == ("m", "cc8.9")),
        channel="latest",
    )
    farm.promote("latest", "prod", percent=100, allow="lost-target")
    with pytest.raises(farm.FarmError, match="on-change"):
        restarting.pull(on_change="false")
    with pytest.raises(farm.NoEngineFits):
        unserved.pull()
    assert "--on-change" in (said := refusal()) and "No engine of" in said


def test_a_new_device_that_fails_on_a_rollout_gets_the_stable_release(devices, store, monkeypatch):
    keys = signing_keys(monkeypatch)
    farm.promote(release(store, 2, channel="signed", keys=keys), "live", sign_key="key")
    farm.promote(
        release(store, 3, bad=KINDS, channel="signed", keys=keys), "live", percent=100, sign_key="key"
    )
    new = Device("new", A, store, "reports", channel="live")
    assert new.pull().held_back and new.run == "2"
    assert farm.fleet(channel="live", reports="reports", halt=True, sign_key="key").halted
    assert not new.pull().held_back and new.run == "2"
    # Even with nothing to halt, so that a cron job with no key fails on its first day.
    said = farm_cli("fleet", "--channel", "live", "--reports", "reports", "--halt", code=2).err
    assert "--sign-key" in said


@pytest.mark.parametrize("lost", ["channels", "blobs"])
def test_an_outage_does_not_erase_a_failure_when_its_second_try_is_due(devices, store, lost):
    (device,) = devices(A)
    release(store, 2, bad=KINDS)
    farm.promote("latest", "prod", percent=100)
    device.pull()
    Path("store", lost).rename("away")
    result = device.pull(recheck=True)
    assert (result.offline, result.held_back.sequence, device.run) == (True, 3, "1")
    Path("away").rename(f"store/{lost}")
    assert farm.fleet(channel="prod", halt=True).halted


def test_a_reports_channel_cannot_add_a_line_to_a_refusal(devices, store):
    (device,) = devices(A, channel="latest")
    release(store, 2, bad=KINDS)
    device.pull()
    path = report_of(device)
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"channel": "a\nb"}))
    assert "in a\ufffdb: the health check" in refusal()


def test_only_a_watcher_falls_silent_and_it_fails_only_a_release_that_it_took(devices, store):
    once, took, earlier, stopped = devices(A, A, A, A)

    def killed(device):
        """Watch, and then leave the report as a power cut would."""
        events = farm.watch("m", interval=0.01, **device.options)
        next(events)
        data = eventually(
            lambda: b'"heartbeat":1.0' in (data := report_of(device).read_bytes()) and data, "a report"
        )
        events.close()
        return data

    left = {earlier.id: killed(earlier)}
    release(store, 2)
    farm.promote("latest", "prod", percent=100)
    once.pull()
    left |= {took.id: killed(took)}
    killed(stopped)
    for device in (took, earlier):
        report_of(device).write_bytes(left[device.id])
    for path in Path("reports").iterdir():
        os.utime(path, (time.time() - 60,) * 2)
    assert list(states().values()) == ["current", "silent", "silent", "current"]
    assert "1 of 3 failed" in (said := refusal()) and "fell silent" in said


def test_a_watcher_repeats_its_report_as_a_heartbeat(devices):
    (device,) = devices(A)
    events = farm.watch("m", interval=0.01, **device.options)
    next(events)
    for _ in range(3):
        os.utime(report_of(device), (0, 0))
        eventually(lambda: report_of(device).stat().st_mtime, "a heartbeat")
    events.close()
    assert json.loads(report_of(device).read_bytes())["heartbeat"] is None


@pytest.mark.parametrize(
    ("gpu", "model", "options"), [(A, "other", {}), (B, "m", {}), (A, "m", {"precision": "fp16"})]
)
def test_one_pull_of_a_device_does_not_hide_the_failure_of_another(devices, store, gpu, model, options):
    (device,) = devices(A)
    release(store, 2, bad=[A])
    farm.promote("latest", "prod", percent=100)
    device.pull()
    Device(device.id, gpu, store, "reports", model=model).pull(out="second", health_check="true", **options)
    assert states() == {"d0": "held_back"} and f"1 of 1 failed on {A}" in refusal()


def test_a_watcher_that_dies_while_it_tries_a_release_has_failed(devices, store):
    (device,) = devices(A)
    release(store, 2)
    farm.promote("latest", "prod", percent=100)
    # The check keeps the report as it would be left by a machine that the engine takes down.
    check = "until grep -q '\"trying\":\\[{' reports/d0@*; do sleep 0.05; done; cp reports/d0@* left"
    events = farm.watch("m", interval=0.01, **device.options | {"health_check": check})
    next(events)
    events.close()
    Path("left").replace(report_of(device))
    os.utime(report_of(device), (time.time() + 60,) * 2)
    assert farm.fleet(channel="prod").groups[0].reasons == {"is trying the release": 1}
    os.utime(report_of(device), (0, 0))
    assert "1 of 1 failed" in refusal() and farm.fleet(channel="prod", halt=True).halted


def test_a_kind_whose_watchers_were_silent_before_has_not_tried(devices, store):
    awake, off = devices(A, B)
    report_of(off).write_text(json.dumps(json.loads(report_of(off).read_bytes()) | {"heartbeat": 1}))
    os.utime(report_of(off), (0, 0))
    release(store, 2)
    farm.promote("latest", "prod", percent=100)
    awake.pull()
    assert f"no {B}" in (said := refusal()) and "delete their reports" in said
    report_of(off).unlink()
    assert farm.promote("latest", "prod").rollout is None


def test_a_kind_that_was_in_trouble_before_does_not_stop_a_release_for_another(devices, store):
    good, failing = devices(A, B)
    unserved = Device("unserved", "Tesla T4", store, "reports")
    release(store, 2, bad=[B])
    farm.promote("latest", "prod")
    publish(store, make_entry(store, b"3 m", target="cc8.6", built_for={"cc": ("8.6",)}))
    farm.promote("latest", "prod", percent=100)
    assert [each.run for each in pull_all([good, failing])] == ["3", "1"]
    with pytest.raises(farm.NoEngineFits):
        unserved.pull()
    assert f"No new engine for {B}" in farm_cli("fleet", "--channel", "prod", "--halt").out
    assert farm.promote("latest", "prod").rollout is None


def test_a_device_fails_on_an_engine_that_the_release_leaves_it(devices, store):
    fleet = devices(A, A)
    publish(store, make_entry(store, b"0 bad", precision="fp32", rank=1, built_for={"cc": ("8.6",)}))
    farm.promote("latest", "prod")
    farm.rm("m", engine=fleet[0].pull().pulled[0].engine.sha256, channel="latest")
    farm.promote("latest", "prod", percent=100, allow="lost-target")
    fleet[0].pull()
    fleet[1].pull(health_check="true")
    assert "health check" in refusal()


def test_a_second_try_of_a_halted_release_is_judged_by_its_own_reports(devices, store):
    off, awake = devices(A, A)
    release(store, 2)
    farm.promote("latest", "prod", percent=100)
    pull_all([off, awake], health_check="false")
    assert farm.fleet(channel="prod", halt=True).halted
    assert "--allow rolled-back" in refusal("--percent", "100")
    farm.promote("latest", "prod", percent=100, allow=["rolled-back", "unhealthy"])
    assert farm.fleet(channel="prod", halt=True).halted is None
    awake.pull()
    assert farm.promote("latest", "prod").rollout is None


def test_a_waiver_of_the_canaries_lasts_and_does_not_cover_the_rollouts_own_devices(devices, store):
    farm.promote("latest", "canary")
    (canary,), (own,) = devices(A, channel="canary", prefix="c"), devices(A)
    release(store, 2, bad=[A])
    farm.promote("latest", "canary")
    farm.promote("canary", "prod", percent=5)
    canary.pull()
    assert "in canary" in refusal("--percent", "50")
    farm.promote("canary", "prod", percent=50, allow="unhealthy")
    farm.promote("canary", "prod", percent=100)
    own.pull()
    assert "in prod" in (said := refusal()) and "in canary" not in said


def test_a_model_of_several_parts_is_rolled_out_and_halted_whole(devices, store):
    publish(store, *parts(store, 1))
    farm.promote("latest", "prod")
    whole, encoder = (Device(name, B, store, "reports", model=name) for name in ("t5", "t5.encoder"))
    check = '! grep -rq "decoder 2" "$FARM_MODEL_DIR"'
    pull_all([whole, encoder], health_check=check)
    publish(store, *parts(store, 2))
    release(store, 2)
    assert len(farm.promote("latest", "prod", models="t5.decoder", percent=100).changes) == 2
    pull_all([whole, encoder], health_check=check)
    assert states() == {"t5": "held_back", "t5.encoder": "current"}
    assert "1 of 2 failed" in refusal("--models", "t5")
    farm.rollback(channel="prod", models="t5.encoder")
    assert encoder.pull().changed and not whole.pull().changed and set(states().values()) == {"current"}


def test_a_reason_in_no_encoding_leaves_the_report_readable(devices, store):
    (device,) = devices(A)
    Path(out := os.fsdecode(b"\xff")).write_text("not a folder")
    with pytest.raises((farm.FarmError, OSError)):
        device.pull(out=out)
    assert not farm.fleet(channel="prod").unreadable


def test_hostile_reports_are_unreadable_or_stay_text(devices, store):
    (device,) = devices(A)
    release(store, 2)
    farm.promote("latest", "prod", percent=0.001)
    good = json.loads(report_of(device).read_bytes())
    attack = "<script>x</script>\x1b[2J\n\u202e\ud800"
    broken = [b"", b"{", b"[" * 100_000, b"\xff", b"null", b" " * 300_000 + json.dumps(good).encode()]
    wrong = [
        {"format": 2},
        {"heartbeat": float("nan")},
        {"sequence": 10**30},
        {"engines": 3},
        {"reason": "x" * 9999},
    ]
    for number, data in enumerate([*broken, *(json.dumps(good | each).encode() for each in wrong)]):
        Path("reports", f"x{number}@00000000.json").write_bytes(data)
    Path("reports/notes.txt").write_text("hello")
    Path("reports/.DS_Store").write_text("not counted")
    loud = {
        "gpu": attack[:-1],
        "reason": attack[:-1],
        "status": "behind",
        "engines": [],
        "models": ["[", "*" * 200],
    }
    Path("reports", "%3Cb%3E%0A%ff@00000000.json").write_text(json.dumps(good | loud))
    Path("reports", "y@00000000.json").write_text(json.dumps(good | {"gpu": attack, "target": attack}))
    result = farm_cli("fleet", "--channel", "prod", "--devices", "--json").json
    assert result["counts"]["unreadable"] >= 12 and sum(result["counts"].values()) == 15
    shown = farm_cli("fleet", "--channel", "prod", "--devices").out
    assert "<script>" in shown and not {"\x1b", "\u202e"} & set(shown)
    page = Path(farm.report(channel="prod").path).read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page


def test_a_success_counts_only_from_a_device_that_the_rollout_includes(devices, store):
    (device,) = devices(A)
    release(store, 2)
    farm.promote("latest", "prod", percent=100)
    device.pull()
    farm.promote("latest", "prod", percent=0.001)
    assert "has tried it yet" in refusal() and states() == {"d0": "behind"}


def test_a_place_that_takes_no_report_fails_no_pull(devices, store):
    (device,) = devices(A)
    Path("file").write_text("")
    before = sorted(Path(store.url).rglob("*"))
    # In tests, S3 is a closed port.
    for place in (
        "file/below",
        "s3://nobody/there",
        "https://host/x",
        "",
        "~nobody-here/x",
        f"{store.url}/reports",
    ):
        said = []
        assert device.pull(report=place, progress=said.append).pulled
        assert any("report was not written" in event.name for event in said)
    assert sorted(Path(store.url).rglob("*")) == before
    assert "overlaps the store" in farm_cli("policy", "prod", "--reports", store.url, code=2).err


def test_reports_that_cannot_be_listed_stop_a_promotion(devices, store):
    Path("reports").write_text("a file")
    release(store, 2)
    assert "cannot be read" in refusal()


def test_reports_of_which_none_can_be_read_stop_a_promotion(devices, store):
    (device,) = devices(A)
    report_of(device).write_text("{")
    release(store, 2)
    assert "cannot be read" in refusal("--percent", "5")
