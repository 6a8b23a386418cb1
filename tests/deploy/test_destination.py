"""What a destination remembers and frees, and what it verifies before it serves."""

import errno
import json
import os
import random
import shutil
import subprocess
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import farm
from farm.deploy.eviction import trim
from farm.errors import BadInput, FarmError, IntegrityError, NoEngineFits
from farm.records import Tensor
from farm.store.layout import channel_key
from farm.store.store import open_store
from tests.deploy.test_updates import HEALTHY, places, pull, put, served, text
from tests.support.cli import FARM, farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, in_parts, side_file, signing_keys, web_server
from tests.support.releases import make_entry, publish

NOISE = random.Random(0).randbytes(20_000)


def cached():
    return sorted(path.read_text() for path in Path("cache/engines").glob("*/file/model.engine"))


@pytest.fixture
def web(store):
    with web_server(store.url) as server:
        yield server


@places
def test_an_engine_that_is_cut_while_another_downloads_is_fetched_again(store, out):
    first = make_entry(store, NOISE, model="a")
    publish(store, first, make_entry(store, b"b", model="b"))

    def cut(event):
        if event.name.startswith("b") and event.finished:
            os.truncate(f"cache/engines/{first.sha256}/file/model.engine", 1000)

    result = farm.pull("a,b", store=store, device=DEVICE, out=out, progress=cut)
    assert result.pulled[0].path.read_bytes() == NOISE


@places
@pytest.mark.parametrize("damage", ['echo >> "$FARM_ENGINE"', 'rm "$FARM_ENGINE"'])
def test_what_a_health_check_has_changed_is_not_swapped_in(store, out, damage):
    put(store, "engine")
    assert served(pull(out=out, health_check=f"echo >> checked; {damage}")) == "engine"
    assert text("checked") == "\n"


@pytest.mark.parametrize(
    "lost", ["cache/manifests/*", "cache/**/*", "out/m/entry.json", "out/.farm-pull.json"]
)
def test_the_folder_stays_on_its_release_whatever_is_emptied(store, lost, monkeypatch):
    keys = signing_keys(monkeypatch)
    for data in ("one", "two"):
        put(store, data, keys)
        pull(out="out")
    for path in filter(Path.is_file, Path().glob(lost)):
        path.write_bytes(path.read_bytes()[:20])
    os.rename("store", "away")
    result = pull(out="out")
    assert (served(result), result.sequence, result.changed) == ("two", 2, False)
    os.rename("away", "store")
    put(store, "three", keys)
    assert served(pull(out="out")) == "three"


def test_a_cut_entry_and_no_record_block_nothing(store):
    put(store, "one", files=(side_file(store, "labels.txt"),))
    pull(out="out")
    Path("out/.farm-pull.json").unlink()
    os.truncate("out/m/entry.json", 9)
    result = pull(out="out")
    described = json.loads(text("out/m/entry.json"))
    assert [described[key] for key in ("channel", "sequence", "manifest")] == ["latest", 1, result.manifest]


def test_the_deadline_holds_with_an_empty_cache(store, web):
    put(store, "one")
    pull(store=web.url, out="out")
    shutil.rmtree("cache")
    web.rule = lambda path, offset: "hang"
    assert served(pull(store=web.url, out="out", deadline=0.3)) == "one" and len(web.requests) == 4


@pytest.mark.parametrize("at", ["channel", "manifest", "engine"])
@pytest.mark.parametrize("answer", [404, (200, {}), "drip", "garbled or forbidden"], ids=str)
def test_a_store_that_drips_or_has_lost_something_leaves_the_good_release(store, web, at, answer):
    if answer == "garbled or forbidden":
        answer = b'{"channel": "la' if at == "channel" else 403
    put(store, "old")
    pull(store=web.url, out="out")
    entry = make_entry(store, NOISE)
    key = {"channel": "channels/", "manifest": publish(store, entry).step.manifest, "engine": entry.sha256}[
        at
    ]
    web.rule = lambda path, offset: answer if key in path else None
    result = pull(store=web.url, out="out", deadline=1 if answer == "drip" else 60)
    assert (served(result), result.offline) == ("old", True)
    with pytest.raises(FarmError):
        web.rule = lambda path, offset: 404 if key in path else None
        pull(store=web.url, out="out", allow_stale=False)


@pytest.mark.parametrize("ranges", [True, False])
def test_what_a_dripping_store_has_sent_is_kept_if_it_serves_ranges(store, web, ranges, caplog):
    web.ranges = ranges
    put(store, "old")
    pull(store=web.url)
    entry = in_parts(make_entry(store, NOISE), NOISE, 10_000)
    publish(store, entry)
    web.rule = lambda path, offset: "drip" if entry.sha256 in path else None
    assert served(pull(store=web.url, deadline=1)) == "old" and "too little to finish" in caplog.text
    web.rule = lambda path, offset: None
    [new] = pull(store=web.url).pulled
    assert new.path.read_bytes() == NOISE and (new.downloaded_bytes < len(NOISE)) == ranges


def test_a_watch_gives_up_on_a_dripping_engine_and_takes_the_next_release(store, web, monkeypatch):
    monkeypatch.setattr("farm.util.deadline._REASONABLE", 2)
    put(store, "old")
    events = farm.watch("m", device=DEVICE, store=web.url, interval=0.01, deadline=0.5)
    next(events)
    entry = make_entry(store, NOISE)
    web.rule = lambda path, offset: "drip" if entry.sha256 in path else None
    publish(store, entry)
    assert next(events).event == "outage"
    put(store, "new")
    assert served(next(each for each in events if each.event == "changed").result) == "new"


def test_a_slow_download_that_will_finish_goes_on_past_the_deadline(store, web):
    put(store, "old")
    pull(store=web.url)
    entry = make_entry(store, b"n" * 50)
    publish(store, entry)
    web.rule = lambda path, offset: "drip" if entry.sha256 in path else None
    assert served(pull(store=web.url, deadline=2)) == "n" * 50


@places
def test_an_older_step_is_not_followed_but_a_store_that_was_made_anew_is(store, out, caplog):
    steps = [put(store, data).step for data in ("one", "two", "three")]
    pull(out=out)
    for step in steps:
        store.backend.write(channel_key("latest"), step.encode())
        result = pull(out=out)
        assert (served(result), result.sequence, result.changed, result.stale) == ("three", 3, False, False)
    assert "ignored as an old copy" in caplog.text
    store.backend.write(channel_key("latest"), steps[1].encode())
    assert served(pull(out=out, forget=True)) == "two"
    shutil.rmtree("store")
    put(open_store("store"), "anew")
    assert served(pull(out=out)) == "anew"
    store.backend.write(channel_key("latest"), steps[2].encode())
    assert served(pull(out=out)) == "anew"


def test_a_fast_clock_does_not_make_the_step_before_look_new(store):
    first = put(store, "one").step.model_copy(update={"time": "2999-01-01T00:00:00+00:00"})
    store.backend.write(channel_key("latest"), first.encode())
    put(store, "two")
    pull()
    store.backend.write(channel_key("latest"), first.encode())
    assert served(pull()) == "two"


def test_a_fast_clock_does_not_make_later_steps_look_old(store):
    first = put(store, "one").step.model_copy(update={"time": "2999-01-01T00:00:00+00:00"})
    store.backend.write(channel_key("latest"), first.encode())
    store.put_bytes(first.encode())
    pull()
    put(store, "two"), put(store, "three")
    assert served(pull()) == "three"


@pytest.mark.parametrize("kind", ["cache", "folder", "new folders"])
def test_the_cache_keeps_the_release_and_the_one_before_and_no_lock(store, kind):
    Path("cache/pull-locks").mkdir(parents=True)
    Path("cache/pull-locks/of a pull that was killed").touch()
    for number, data in enumerate(("good1", "good2", "bad1", "good3", "bad2", "bad3")):
        put(store, data)
        out = {"cache": None, "folder": "out", "new folders": f"pod{number}"}[kind]
        result = pull(out=out, health_check=HEALTHY)
    assert served(result) == "good3" and cached() == ["good2", "good3"]
    assert len(os.listdir("cache/manifests")) == 3 and not list(Path("cache").glob("*-locks/*"))
    assert [path for path in Path().rglob("*.lock") if path.parts[0] != "store"] == []


def test_freeing_spares_what_other_pulls_have(store):
    publish(store, make_entry(store, b"fp32", precision="fp32", rank=1), make_entry(store, b"n", model="n"))
    pull(), farm.pull("n", store=store, device=DEVICE)
    publish(store, make_entry(store, b"prod"), channel="prod")
    pull(channel="prod")
    for data in "abc":
        put(store, data)
        pull(precision="fp16")
    assert cached() == ["b", "c", "fp32", "n", "prod"]


def test_a_mark_that_cannot_be_locked_stops_no_pull(store):
    Path("cache/in-use/a.lock").mkdir(parents=True)
    Path("cache/in-use/a.digests").touch()
    put(store, "a")
    assert served(pull()) == "a"


def test_a_folder_that_cannot_be_made_is_named_with_the_cause(store, monkeypatch):
    def mkdir(path, *arguments, real=Path.mkdir, **options):
        if "out" in path.parts:
            raise OSError(errno.EROFS, "Read-only file system")
        real(path, *arguments, **options)

    put(store, "a")
    monkeypatch.setattr(Path, "mkdir", mkdir)
    with pytest.raises(FarmError, match="out cannot be written: Read-only file system"):
        pull(out="out")


def test_the_release_before_gives_way_on_a_full_disk(store, monkeypatch):
    room = lambda folder: SimpleNamespace(total=25, free=25 - sum(map(len, cached())))  # noqa: E731
    monkeypatch.setattr(shutil, "disk_usage", room)
    for data in "abc":
        put(store, data * 10)
        assert served(pull()) == data * 10


def test_a_new_folder_starts_from_the_cache_in_an_outage(store, monkeypatch):
    keys, first = signing_keys(monkeypatch), []
    for data in ("good", "bad"):
        first.append(put(store, data, keys).step)
        pull(out="pod1", health_check=HEALTHY)
    trim(0)
    os.rename("store", "away")
    assert served(pull(out="pod2", health_check=HEALTHY)) == "good"
    os.rename("away", "store")
    store.backend.write(channel_key("latest"), first[0].encode())
    with pytest.raises(IntegrityError, match="older than step 2"):
        pull(out="pod3")


@places
def test_a_destination_remembers_its_key(store, out, monkeypatch):
    keys = signing_keys(monkeypatch)
    monkeypatch.delenv("FARM_TRUST")
    put(store, "signed", keys)
    pull(out=out, trust="key.pub")
    os.remove("key.pub")
    put(store, "signed too", keys)
    assert served(pull(out=out)) == "signed too"
    shutil.rmtree("store")
    put(open_store("store"), "unsigned")
    shutil.rmtree("cache") if out else trim(clear=True)
    with pytest.raises(IntegrityError, match="not signed"):
        pull(out=out)
    assert served(pull(out=out, forget=True)) == served(pull(out=out)) == "unsigned"


def test_a_folder_remembers_its_store_and_the_channel_of_each_model(store):
    for channel in ("latest", "prod", "canary"):
        entries = (make_entry(store, f"{channel} {name}".encode(), model=name) for name in "abc")
        release = publish(store, *entries, channel=channel)
    bare = partial(farm.pull, device=DEVICE, out="out")
    bare("a", store=store, channel="prod")
    with pytest.raises(NoEngineFits, match='Did you mean "prod"'):
        bare("a", channel="prdo")
    assert [served(bare(name)) for name in "ab"] == ["prod a", "prod b"]
    assert served(bare("b", channel="canary")) == "canary b"
    shutil.rmtree("cache")
    assert [served(bare(name)) for name in "ab"] == ["prod a", "canary b"]
    with pytest.raises(BadInput, match='follow "canary" and "prod"'):
        bare("a,b")
    assert served(bare("a", manifest=release.step.manifest)) == "canary a"
    assert served(bare("all", channel="latest")) == served(bare("a")) == "latest a"


def test_a_pinned_release_is_served_from_its_folder_and_no_other_is(store):
    old, new = (put(store, data).step.manifest for data in ("old", "new"))
    pull(manifest=old, out="out")
    shutil.rmtree("cache")
    assert served(pull(manifest=old, out="out", offline=True)) == "old"
    with pytest.raises(FarmError, match="holds no pull"):
        pull(manifest=new, out="out", offline=True)


def test_a_hook_ends_with_a_pull_that_is_killed_and_the_next_pull_tidies_up(store):
    put(store, "a")
    os.mkfifo("alive")
    command = [*FARM, "pull", "m", "--store", "store", "--target", "t", "--out", "out", "--health-check"]
    with subprocess.Popen([*command, "sleep 600 > alive & wait"]) as process, Path("alive").open() as alive:
        process.kill()
        assert alive.read() == ""
    assert served(pull(out="out")) == "a" and sorted(os.listdir("out")) == [".farm-pull.json", "m"]


@places
def test_a_pull_does_not_repeat_the_hook_that_another_is_running(store, out):
    put(store, "a")
    os.mkfifo("running")
    first = threading.Thread(target=partial(pull, out=out, on_change="echo > running; sleep 0.5"))
    first.start()
    text("running")
    pull(out=out, on_change="touch again")
    first.join()
    assert not Path("again").exists()


def test_a_server_that_a_hook_has_started_lives_on(store):
    put(store, "a")
    os.mkfifo("asked"), os.mkfifo("answer")
    pull(on_change="cat asked > answer &")
    with Path("answer").open() as answer:
        Path("asked").write_text("alive")
        assert answer.read() == "alive"


def test_a_hook_of_very_many_models_gets_them_in_a_file(store):
    entry, names = make_entry(store), [f"{'model-' * 20}{number}" for number in range(1200)]
    publish(store, *(entry.model_copy(update={"model": name}) for name in names))
    farm.pull("all", store=store, device=DEVICE, on_change='cat "$FARM_ENGINES_FILE" > engines')
    assert json.loads(text("engines")).keys() == set(names)


def test_names_beyond_ascii_under_an_ascii_locale(store):
    publish(store, make_entry(store, model="caffè", files=(side_file(store, "é.txt"),)))
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*FARM, "pull", "caffè", "--store", "store", "--target", "t", "--out", "out", "--watch"]
    command += ["--on-change", 'cat "out/$FARM_MODEL"/*.txt > seen; echo "$FARM_FILES" > files']
    for event in (b"changed", b"current"):
        with subprocess.Popen(command, env=ascii_only, stdout=subprocess.PIPE) as process:
            assert event in process.stdout.readline()
            process.terminate()
    assert text("seen") == text("out/caffè/é.txt") == "cat\ndog\n"
    assert json.loads(text("files")) == {"é.txt": str(Path("out/caffè/é.txt").absolute())}


def test_a_huge_interval_is_a_long_wait(store):
    put(store, "a")
    stop = threading.Event()
    events = farm.watch("m", device=DEVICE, store=store, interval="9" * 400 + "d", stop=stop)
    assert next(events).event == "changed"
    threading.Timer(0.1, stop.set).start()
    assert next(events).event == "stopped"


def test_a_newline_in_a_tensors_name_starts_no_line(store):
    scalar = Tensor(name="x\nAll is well", dtype="float32", source_dtype="float32", shape=())
    publish(store, make_entry(store, built_for=CLASSIC_L4, inputs=(scalar,)))
    ran = farm_cli("pull", "m", "--store", "store", "--target", "t", "--triton", "models", code=3)
    assert "All is well" in ran.err and "\nAll is well" not in ran.err
