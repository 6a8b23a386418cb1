"""A device that ran trt-farm 0.2 keeps its release, its channel and its newest signed step."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import farm
from farm.deploy.eviction import trim
from farm.errors import IntegrityError
from farm.util.hashing import hash_value
from tests.support.deploy import DEVICE, web_server
from tests.support.toolchains import ROOT

OPTIONS = {"store": "s3://store", "device": DEVICE, "health_check": 'grep -q good "$FARM_ENGINE"'}
pull = partial(farm.pull, "m", channel="prod", trust="release.pub", on_change="touch restarted", **OPTIONS)
places = pytest.mark.parametrize("out", [None, "out"])


@pytest.fixture(autouse=True)
def web(monkeypatch):
    """The device, moved to this folder. The name of one of its files is a hash that covers the old path."""
    shutil.copytree(ROOT / "tests/stores/0.2.0-device", ".", dirs_exist_ok=True)
    device = [["NVIDIA GeForce RTX 4090", "8.9"], sorted(json.loads(DEVICE.read_text())["runtimes"])]
    scope = ["s3://store", "prod", *device, None, [], [""], None, False, None, False, False]
    folders = ("/tmp/device/out", str(Path("out").absolute()))
    old, new = (Path(f"cache/channels/{hash_value([scope, folder])}.served.json") for folder in folders)
    old.rename(new)
    with web_server(".") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def state(result):
    return result.pulled[0].path.read_text(), result.sequence, result.changed


@places
def test_it_starts_on_its_release_with_no_store_even_after_a_trim(out):
    trim(0)
    assert state(pull(out=out, offline=True)) == state(pull(out=out, offline=True)) == ("good 2", 2, False)
    assert not Path("restarted").exists()


@places
def test_it_still_holds_the_bad_release_back_and_frees_it(out):
    result = pull(out=out)
    assert state(result) == ("good 2", 2, False) and result.held_back.sequence == 3
    assert [path.read_text() for path in Path("cache").rglob("model.engine")] == ["good 2"]


@places
def test_it_refuses_a_step_before_the_newest_that_it_saw(out):
    newest = json.loads(Path("store/channels/prod.json").read_text())
    shutil.copy(f"store/blobs/sha256/{newest['parent']}", "store/channels/prod.json")
    for _ in range(2):
        with pytest.raises(IntegrityError, match=r"Step 2 .* is older than step 3"):
            pull(out=out)


def test_a_bare_pull_follows_its_channel():
    assert farm.pull("m", out="out", **OPTIONS).channel == "prod"


def test_its_folder_is_served_without_its_cache():
    shutil.rmtree("cache")
    assert state(pull(out="out", offline=True)) == ("good 2", None, False)
    assert state(pull(out="out")) == ("good 2", None, False) and not Path("restarted").exists()


def test_a_new_folder_starts_on_the_last_step_in_its_cache_with_no_store():
    assert state(pull(out="another", offline=True, health_check=None)) == ("bad 3", 3, True)


@places
def test_with_no_store_it_does_not_take_the_bad_release_that_is_in_its_cache(out):
    assert state(pull(out=out, offline=True)) == ("good 2", 2, False)
