"""What a device takes when it cannot take the newest release: one that fails, or one that was withdrawn."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import farm
from farm.errors import FarmError, NoEngineFits
from tests.deploy.test_updates import ANNOUNCE, HEALTHY, places, pull, put, served, text
from tests.support.cli import farm_cli
from tests.support.deploy import DEVICE, release_only, signing_keys
from tests.support.releases import make_entry, publish

watch = partial(farm.watch, device=DEVICE, store="store", interval=0.01, on_change=ANNOUNCE)
OTHER_GPU = {"target": "turing", "built_for": {"cc": ("7.5",)}}


def withdraw(store, release, how="rm"):
    [wrong] = (entry for entry in release.manifest.engines if (entry.model, entry.target) == ("m", "t"))
    if how == "rm":
        farm.rm("m", engine=wrong.sha256, store=store)
    else:
        release_only(store, *(entry for entry in release.manifest.engines if entry != wrong), action=how)


@places
def test_a_new_device_takes_the_release_before_a_bad_one(store, out, monkeypatch):
    keys = signing_keys(monkeypatch)
    for data in ("good1 ", "good2 ", "bad1 ", "bad2 "):
        put(store, data, keys)
    for _ in range(2):
        result = pull(out=out, health_check=HEALTHY)
        assert (served(result), result.sequence, result.held_back.sequence) == ("good2 ", 2, 4)
    assert text("checked") == "bad2 bad1 good2 "


@pytest.mark.parametrize("how", ["rollback", "rollback of the model", "rm", "verify"])
def test_what_was_rolled_back_or_withdrawn_never_stands_in(store, how):
    put(store, "good1")
    wrong = put(store, "good but wrong")
    if how.startswith("rollback"):
        put(store, "good but wrong too")
        farm.rollback(store=store, to=1, models="m" if "model" in how else None)
    else:
        withdraw(store, wrong, how)
    put(store, "bad")
    assert served(pull(health_check=HEALTHY)) == "good1" and "wrong" not in text("checked")


def test_an_unsigned_or_a_removed_release_never_stands_in(store, monkeypatch):
    put(store, "good")
    farm.rm("m", store=store)
    put(store, "bad")
    with pytest.raises(FarmError, match="no earlier good release"):
        pull(health_check=HEALTHY)
    put(store, "good but unsigned")
    digest = publish(store, make_entry(store, b"bad2"), channel="other").step.manifest
    signing_keys(monkeypatch)
    farm.promote(digest, "latest", store=store, sign_key="key")
    with pytest.raises(FarmError, match="no earlier good release"):
        pull(health_check=HEALTHY)
    assert "good" not in text("checked")


@pytest.mark.parametrize(("has_a_release", "expected"), [(True, [0, 1, 5, 21]), (False, [0, 1, 5, 9])])
def test_a_release_that_failed_is_tried_again_after_growing_pauses(
    store, has_a_release, expected, monkeypatch
):
    if has_a_release:
        put(store, "old")
        pull()
    put(store, "new")
    clock, tried = SimpleNamespace(time=lambda: now), []
    for module in ("record", "memory"):
        monkeypatch.setattr(f"farm.deploy.{module}.time", clock)
    for minute in (0, 0.5, 1, 3, 5, 9, 20, 21):
        now = int(time.time()) // 10**6 * 10**6 + 60 * minute
        Path("checked").write_text("")
        with suppress(FarmError):
            result = pull(health_check="echo >> checked; test -e mended")
        tried += [minute] * len(text("checked"))
        if minute == 5:
            Path("mended").touch()
    assert tried == expected and served(result) == "new" and not result.held_back


@places
@pytest.mark.parametrize("how", ["rm", "verify"])
@pytest.mark.parametrize("alone", [True, False])
def test_a_withdrawn_engine_is_replaced_by_an_earlier_one(store, out, how, alone):
    if not alone:
        publish(store, make_entry(store, b"for another GPU", **OTHER_GPU))
    put(store, "good ")
    wrong, events = put(store, "wrong "), watch("m", out=out)
    next(events)
    withdraw(store, wrong, how)
    changed, then = next(events), next(events)
    assert (changed.event, served(changed.result)) == ("changed", "good ")
    assert then.event == "held_back" and "withdrawn" in then.result.held_back.reason
    assert served(pull(out="new pod")) == "good "
    put(store, "mended")
    assert next(events).event == "changed" and text("announced") == "wrong good mended"


@places
@pytest.mark.parametrize("why", ["no earlier release", "removed"])
def test_with_nothing_to_stand_in_the_files_stay_and_no_server_is_restarted(store, out, why):
    if why == "removed":
        put(store, "earlier")
    release, events = put(store, "only "), watch("m", out=out)
    next(events)
    farm.rm("m", store=store) if why == "removed" else withdraw(store, release)
    event = next(events)
    assert (event.event, event.result.withdrawn, served(event.result)) == ("withdrawn", ("m",), "only ")
    words = ["pull", "m", "--store", "store", "--device", DEVICE, "--json", *(["--out", out] if out else [])]
    assert farm_cli(*words, code=3).json["withdrawn"] == ["m"]
    os.rename("store", "away")
    assert farm_cli(*words, code=3).json["withdrawn"] == ["m"]
    os.rename("away", "store")
    farm.rollback(store=store, to=release.step.sequence)
    assert next(events).event == "current" and text("announced") == "only "


def test_a_pattern_goes_on_without_a_removed_model_and_replaces_a_withdrawn_one(store):
    update = partial(farm.pull, "all", device=DEVICE, store=store, out="out")
    publish(store, *(make_entry(store, f"{name}1".encode(), model=name) for name in "mno"))
    wrong = put(store, "wrong")
    update()
    withdraw(store, wrong)
    assert [each.path.read_text() for each in update().pulled] == ["m1", "n1", "o1"]
    farm.rm("o", store=store)
    put(store, "m2")
    result = update()
    assert [each.path.read_text() for each in result.pulled] == ["m2", "n1"]
    assert result.withdrawn == ("o",) and text("out/o/model.engine") == "o1"


def test_a_device_whose_target_is_retired_stays_where_it_is(store):
    put(store, "one")
    put(store, "two")
    events = watch("m", out="out")
    next(events)
    release_only(store, make_entry(store, b"three", **OTHER_GPU))
    assert next(events).event == "waiting" and text("out/m/model.engine") == "two"
    with pytest.raises(NoEngineFits):
        pull(out="new pod")


def test_a_watch_that_holds_back_still_makes_one_request_a_poll(store, monkeypatch):
    for data in ("good", "bad1", "bad2"):
        put(store, data)
    reads, read = [], store.backend.read
    monkeypatch.setattr(store.backend, "read", lambda key, known=None: reads.append(key) or read(key, known))
    monkeypatch.setattr("farm.deploy.record.RefusedFiles.is_due", lambda *_, urgent: False)
    events = watch("m", store=store, health_check=HEALTHY)
    assert next(events).event == "changed"
    reads.clear()
    assert next(events).event == "held_back" and reads == ["channels/latest.json"]
