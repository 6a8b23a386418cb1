"""Staying on the last good release through edited checks, full disks, trims and signals."""

import os
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

from farm.api.pull import watch
from farm.deploy.cache import NoRoom
from farm.deploy.eviction import trim
from tests.deploy.test_updates import ANNOUNCE, HEALTHY, places, pull, put, served, text
from tests.support.cli import FARM
from tests.support.deploy import DEVICE, signing_keys


@places
@pytest.mark.parametrize("first_check", [None, HEALTHY])
def test_an_edited_check_stays_on_the_latest_good_release(store, out, first_check, monkeypatch):
    keys, update = signing_keys(monkeypatch), partial(pull, out=out, on_change=ANNOUNCE)
    for data, command in (("good1 ", first_check), ("good2 ", HEALTHY)):
        put(store, data, keys)
        update(health_check=command)
    put(store, "bad ", keys)
    result = update(health_check=f"{HEALTHY} # edited")
    assert (served(result), result.sequence, result.held_back.sequence) == ("good2 ", 2, 3)
    assert served(update(health_check="true")) == "bad "
    assert update(health_check=f"{HEALTHY} # edited").held_back is None
    assert text("announced") == "good1 good2 bad "


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_full_folder_does_not_prevent_a_start_in_an_outage(store, trimmed, monkeypatch, caplog):
    keys = signing_keys(monkeypatch)
    put(store, "one", keys)
    pull(out="out")
    put(store, "two", keys)
    with monkeypatch.context() as full:
        full.setattr("farm.deploy.folder.has_room", lambda *_: False)
        with pytest.raises(NoRoom):
            pull(out="out")
        trim(0 if trimmed else None)
        os.rename("store", "away")
        for result in (pull(out="out"), pull(out="out", offline=True)):
            assert (served(result), result.sequence, result.stale, result.held_back) == ("one", 1, True, None)
    assert "from step 1" in caplog.text
    os.rename("away", "store")
    assert served(pull(out="out")) == served(pull(out="out", offline=True)) == "two"


def test_what_another_pull_cached_is_placed_offline_if_there_is_room(store, monkeypatch):
    put(store, "one")
    pull(out="out")
    put(store, "two")
    pull()
    with monkeypatch.context() as full:
        full.setattr("farm.deploy.folder.has_room", lambda *_: False)
        assert served(pull(out="out", offline=True)) == "one"
    assert served(pull(out="out", offline=True)) == "two"


@places
@pytest.mark.parametrize("code", [126, 127])
def test_a_check_that_seems_not_to_start_keeps_the_good_release(store, out, code, caplog):
    options = {"out": out, "health_check": f"test -e mended || exit {code}"}
    put(store, "old")
    pull(out=out)
    put(store, "new")
    event = next(watch("m", device=DEVICE, store="store", **options))
    assert (event.event, served(event.result)) == (
        "held_back",
        "old",
    ) and f"exited with {code}" in caplog.text
    Path("mended").touch()
    assert served(pull(**options)) == "new"


def test_an_on_change_that_cannot_start_ends_no_watch_and_is_still_owed(store):
    put(store, "a")
    assert next(watch("m", device=DEVICE, store="store", on_change="./absent")).event == "error"
    pull(on_change=ANNOUNCE)
    assert text("announced") == "a"


@pytest.mark.parametrize(
    ("hook", "left"), [("--health-check", []), ("--on-change", [".farm-pull.json", "m"])]
)
def test_sigterm_ends_the_hook_of_a_single_pull_and_leaves_no_copy(store, hook, left):
    put(store, "a")
    os.mkfifo("alive")
    command = [*FARM, "pull", "m", "--store", "store", "--target", "t", "--out", "out"]
    with (
        subprocess.Popen([*command, hook, "sleep 600 > alive & wait"]) as process,
        Path("alive").open() as alive,
    ):
        process.terminate()
        assert alive.read() == ""
    assert process.returncode == -signal.SIGTERM and sorted(os.listdir("out")) == left


@places
def test_an_outage_and_a_held_back_release_are_told_apart(store, out):
    def state(**options):
        found = pull(out=out, health_check=HEALTHY, **options).to_json()
        return found["offline"], bool(found["held_back"]), found["stale"]

    put(store, "good")
    assert (state(), state(offline=True)) == ((False, False, False), (True, False, True))
    put(store, "bad")
    assert state() == state() == (False, True, True)
    os.rename("store", "away")
    assert state() == (True, True, True)
