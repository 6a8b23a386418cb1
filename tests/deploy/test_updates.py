"""Health checks, hooks, and following a channel."""

import json
import os
import re
import shlex
import signal
import subprocess
import threading
from functools import partial
from pathlib import Path

import pytest
import yaml

import farm
from farm.api.pull import watch
from farm.errors import BadInput, FarmError, IntegrityError
from farm.store.layout import channel_key
from farm.store.store import open_store
from tests.support.cli import FARM, farm_cli
from tests.support.deploy import CLASSIC_L4, DEVICE, EXAMPLES, L4, check, side_file, signing_keys, web_server
from tests.support.releases import make_entry, publish
from tests.support.s3 import proxy_for

HEALTHY = 'cat "$FARM_ENGINE" >> checked; grep -q good "$FARM_ENGINE"'
ANNOUNCE = 'cat "$FARM_ENGINE" >> announced'
pull = partial(farm.pull, "m", device=DEVICE, store="store")
places = pytest.mark.parametrize("out", [None, "out"])


def text(name):
    return Path(name).read_text() if Path(name).exists() else ""


def served(result):
    return result.pulled[0].path.read_text()


def put(store, data, keys=None, **fields):
    return publish(store, make_entry(store, data.encode(), **fields), keys=keys)


@places
def test_a_bad_release_is_held_back_and_remembered_and_the_next_is_taken(store, out):
    update = partial(pull, out=out, health_check=HEALTHY, on_change=ANNOUNCE)
    put(store, "good1 ")
    assert update().changed and not update().changed
    put(store, "bad ")
    for result in (update(), update(), update(offline=True)):
        assert (served(result), result.sequence, result.changed, result.stale) == ("good1 ", 1, False, True)
        assert result.held_back.sequence == 2 and "exited with 1" in result.held_back.reason
    with pytest.raises(FarmError, match="Step 2 is held back"):
        update(allow_stale=False)
    put(store, "bad ", checks=(check(),))
    assert update().held_back.sequence == 3
    put(store, "good2 ")
    assert served(update()) == "good2 "
    assert (text("checked"), text("announced")) == ("good1 bad good2 ", "good1 good2 ")


@places
def test_only_the_engine_and_its_side_files_count_as_a_change(store, out):
    update = partial(pull, out=out, on_change=ANNOUNCE)
    put(store, "a")
    inode = update().pulled[0].path.stat().st_ino
    put(store, "a", metadata={"label": "x"}, checks=(check(kernel_cache=store.put_bytes(b"kernels")),))
    [same] = update().pulled
    assert not same.changed and same.path.stat().st_ino == inode and text(same.kernel_cache) == "kernels"
    assert not out or json.loads(text("out/m/entry.json"))["metadata"] == {"label": "x"}
    for files in ((side_file(store, "labels.txt"),), (side_file(store, "labels.txt", b"bird"),), ()):
        put(store, "a", files=files)
        assert update().to_json()["changed"]
    assert text("announced") == "aaaa"


def test_the_check_sees_the_new_files_while_the_old_are_in_place(store):
    name = "a $(touch run) b.txt"
    put(store, "old")
    pull(out="my out")
    put(store, "new", files=(side_file(store, name),))
    command = 'cat "my out/m/model.engine" "$FARM_ENGINE" > seen; '
    command += 'echo "$FARM_FILES" > files; cd "$FARM_MODEL_DIR"; >log'
    assert served(pull(out="my out", health_check=command)) == "new" and text("seen") == "oldnew"
    assert list(json.loads(text("files"))) == [name] and not Path("run").exists()
    assert sorted(os.listdir("my out/m")) == [name, "entry.json", "model.engine"]


def test_one_bad_model_holds_back_the_whole_release(store):
    update = partial(farm.pull, "all", device=DEVICE, store=store, out="out", health_check=HEALTHY)
    publish(store, make_entry(store, b"good m"), make_entry(store, b"good n", model="n"))
    update()
    publish(store, make_entry(store, b"good m2"), make_entry(store, b"bad", model="n"))
    assert [pulled.path.read_text() for pulled in update().pulled] == ["good m", "good n"]


def test_a_check_that_hangs_is_ended_with_all_that_it_started(store):
    put(store, "old")
    pull()
    put(store, "new")
    os.mkfifo("alive")
    alive = os.open("alive", os.O_RDONLY | os.O_NONBLOCK)
    result = pull(health_check="sleep 600 > alive & wait", hook_timeout=0.3)
    assert served(result) == "old" and "did not end in 0.3 s" in result.held_back.reason
    os.set_blocking(alive, True)
    assert os.read(alive, 1) == b""


def test_a_first_release_that_is_bad_fails_until_it_is_tried_again(store):
    put(store, "engine")
    arguments = ("pull", "m", "--store", "store", "--device", DEVICE, "--out", "out", "--health-check")
    assert "cannot start" in farm_cli(*arguments, "./absent", code=2).err
    assert "no earlier good release" in farm_cli(*arguments, "test -e mended", code=1).err
    Path("mended").touch()
    farm_cli(*arguments, "test -e mended", code=1)
    assert os.listdir("out") == []
    assert farm_cli(*arguments, "test -e mended", "--recheck", "--json").json["changed"]
    assert farm_cli(*arguments, "test -e mended", "--json").json["held_back"] is None


@places
def test_staying_on_the_last_good_release_is_no_replay(store, out, monkeypatch):
    keys, update = signing_keys(monkeypatch), partial(pull, out=out, health_check=HEALTHY)
    first = put(store, "good", keys)
    update()
    put(store, "bad", keys)
    assert served(update()) == "good"
    farm_cli("cache", "--max-size", "0")
    assert served(update(offline=True)) == served(update()) == "good"
    farm_cli("cache", "--clear")
    assert served(update()) == "good" and text("checked") == "goodbad"
    store.backend.write(channel_key("latest"), first.step.encode())
    with pytest.raises(IntegrityError, match="older than step 2"):
        update()


def test_an_on_change_that_fails_is_run_again_until_it_succeeds(store):
    put(store, "a")
    update = partial(pull, out="out", on_change=f"{ANNOUNCE}; test -e mended || exit 3")
    for _ in range(2):
        with pytest.raises(FarmError, match="in place, but --on-change exited with 3"):
            update()
    Path("mended").touch()
    assert served(update()) == served(update()) == "a" and text("announced") == "aaa"


def test_a_watch_tells_each_event_once_and_asks_conditionally(store):
    stop = threading.Event()
    with web_server(store.url) as web:
        events = watch("m", device=DEVICE, store=web.url, interval=0.01, stop=stop, health_check=HEALTHY)
        put(store, "another", model="n")
        assert next(events).event == "waiting"
        put(store, "good1")
        assert next(events).event == "changed"
        web.requests.clear()

        def publish_at_the_third_poll(path, offset):
            if len(web.requests) == 3:
                put(store, "bad")

        web.rule = publish_at_the_third_poll
        assert next(events).event == "held_back"
        assert all("If-None-Match" in headers for *_, headers in web.requests[:3])
        put(store, "good2")
        assert served(next(events).result) == "good2"
        web.rule = lambda path, offset: 503
        assert next(events).event == "outage"
        web.rule = lambda path, offset: None
        assert next(events).event == "current"
        stop.set()
        assert [event.event for event in events] == ["stopped"]


def test_a_poll_of_s3_is_one_conditional_request(s3_url, s3_endpoint, monkeypatch):
    put(open_store(s3_url), "a")
    stop, conditions = threading.Event(), []
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        events = watch("m", device=DEVICE, store=s3_url, interval=0.01, stop=stop)
        next(events)

        def note(method, path, headers):
            conditions.append(headers.get("If-None-Match"))
            if len(conditions) == 3:
                stop.set()

        proxy.rule = note
        assert [event.event for event in events] == ["stopped"]
    assert len(conditions) == 3 and all(conditions)


def test_only_a_watch_gives_triton_rising_versions(store):
    options = {"device": L4, "store": store, "triton": "repo"}
    events, versions = watch("m", interval=0.01, **options), []
    for data, label in (("a", 1), ("b", 1), ("b", 2), ("a", 2)):
        put(store, data, built_for=CLASSIC_L4, metadata={"label": label})
        path = next(events).result.pulled[0].path
        assert list(Path("repo").absolute().glob("m/*/*")) == [path] and path.read_text() == data
        versions.append(path.parent.name)
    assert versions == ["1", "2", "2", "3"]
    assert not farm.pull("m", **options).changed
    put(store, "c", built_for=CLASSIC_L4)
    assert farm.pull("m", **options).changed
    assert sorted(os.listdir("repo/m")) == ["1", "config.pbtxt", "entry.json"]


def test_sigterm_ends_a_watch_and_the_next_one_announces_the_swap(store):
    put(store, "a")
    command = [*FARM, "pull", "m", "--store", "store", "--target", "t", "--out", "out", "--watch", "--json"]
    command += ["--interval", "0.05", "--on-change", "echo noise; grep -q a $FARM_ENGINE || exec cat fifo"]
    os.mkfifo("fifo")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first = json.loads(process.stdout.readline())
        put(store, "b")
        with Path("fifo").open("w"):
            process.send_signal(signal.SIGTERM)
            rest = [json.loads(line)["event"] for line in process.stdout]
    assert (first["event"], first["changed"], rest, process.returncode) == ("changed", True, ["stopped"], 0)
    for _ in range(2):
        farm.pull("m", store=store, target="t", out="out", on_change=ANNOUNCE)
    assert text("announced") == "b"


def test_a_watch_ends_while_the_store_hangs(store):
    stop = threading.Event()
    with web_server(store.url) as web:
        web.rule = lambda path, offset: stop.set() or "hang"
        assert [event.event for event in watch("m", device=DEVICE, store=web.url, stop=stop)] == ["stopped"]


@pytest.mark.parametrize(
    "options",
    [{"interval": 0}, {"deadline": "soon"}, {"offline": True}, {"manifest": "0" * 64}, {"on_change": " "}],
)
def test_bad_options_of_a_watch(options):
    with pytest.raises(BadInput, match=next(iter(options)).replace("_", "-")):
        watch("m", device=DEVICE, **options)


def test_the_commands_of_the_unit_and_the_sidecar(store, monkeypatch):
    pod = yaml.safe_load((EXAMPLES / "sidecar.yaml").read_text())["spec"]["template"]["spec"]
    unit = (EXAMPLES / "farm-watch.service").read_text().replace("\\\n", "").replace("$$", "$")
    unit = re.search(r"^ExecStart=(.*)", unit.replace("/usr/local/bin/", ""), re.MULTILINE)[1]
    for name in ("trtexec", "systemctl"):
        Path(name).write_text(f'#!/bin/sh\necho {name} "$@" >> ran\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    Path("l4.json").write_text(json.dumps(L4))
    entry = make_entry(store, model="minilm", target="l4", built_for=CLASSIC_L4)
    publish(store, entry, channel="prod")
    for words in (pod["initContainers"][0]["command"], [*shlex.split(unit), "--device", "l4.json"]):
        words = [word.lstrip("/") for word in words[1:]]
        with subprocess.Popen([*FARM, *words, "--store", "store"], stdout=subprocess.PIPE) as process:
            first = process.stdout.readline()
            process.terminate()
            process.communicate()
        assert b"At step 1: minilm" in first and process.returncode == 0
    assert text("models/minilm/1/model.plan") == text("var/lib/engines/minilm/model.engine") == "engine"
    assert re.search(r"trtexec --loadEngine=/\S+/model.engine .*\nsystemctl restart .*\n", text("ran"))
