"""Pulling: checked bytes, the shared cache, outages, trust and `--out`."""

import json
import os
import random
import re
import shutil
import subprocess
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import yaml

import farm
from farm.deploy.cache import lock_path, locked
from farm.errors import BadInput, IntegrityError, StoreUnavailable
from farm.store.layout import blob_key, channel_key
from farm.store.store import open_store
from tests.support.cli import FARM, farm_cli
from tests.support.deploy import (
    CLASSIC_L4,
    DEVICE,
    EXAMPLES,
    L4,
    check,
    in_parts,
    side_file,
    signing_keys,
    web_server,
)
from tests.support.releases import make_entry, publish
from tests.support.s3 import proxy_for

RECORD = ".farm-pull.json"
DATA = random.Random(0).randbytes(10_000)
pull = partial(farm.pull, device=DEVICE, store="store")


def cli(*args, code=0):
    return farm_cli("pull", *args, "--device", DEVICE, "--store", "store", "--json", code=code)


def engine(result):
    return result.pulled[0].path.read_bytes()


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def publish_parts(store):
    entry = in_parts(make_entry(store, DATA), DATA, 1000)
    publish(store, entry)
    return entry


@pytest.fixture
def web(store):
    with web_server(store.url) as server:
        yield server


def test_a_pull_downloads_once_and_writes_nothing_to_the_store(any_store):
    publish_parts(any_store)
    before = list(any_store.backend.list(""))
    first, second = pull("m", store=any_store.url), pull("m", store=any_store.url)
    assert engine(first) == DATA and (first.sequence, first.stale) == (1, False)
    assert [result.pulled[0].downloaded_bytes for result in (first, second)] == [len(DATA), 0]
    assert list(any_store.backend.list("")) == before


def test_globs_precisions_and_the_json(store):
    entries = [make_entry(store, name.encode(), model=name) for name in ("flux.t5", "flux.vae", "other")]
    entries.append(make_entry(store, b"old", model="flux.t5", target="turing", built_for={"cc": ("7.5",)}))
    release = publish(store, *entries)
    found = cli("flux.*", "flux.vae", "--precision", "fp8, HALF").json
    assert found["manifest"] == release.step.manifest
    assert [Path(pulled["path"]).read_bytes() for pulled in found["pulled"]] == [b"flux.t5", b"flux.vae"]
    assert [(r["model"], r["target"], r["reason"]) for r in found["rejected"]] == [
        ("flux.t5", "turing", "needs CC 7.5")
    ]
    assert 'Did you mean "other"' in cli("otter", code=3).err
    assert farm.pull("flux.t5", store=store, target="turing").pulled[0].path.read_bytes() == b"old"


def test_a_variant_that_only_some_models_have(store):
    wide = make_entry(store, b"a wide", model="f.a", variant="wide", precision="fp32", rank=1)
    publish(store, wide, make_entry(store, b"a", model="f.a"), make_entry(store, b"b", model="f.b"))
    assert "needs --variant wide,default" in cli("f.*", "--variant", "wide", code=3).err
    assert [p.path.read_bytes() for p in pull("f.*", variant="wide,default").pulled] == [b"a wide", b"b"]
    shown = farm_cli("pull", "f.*", "--variant", "wide,default", "--target", "t", "--store", "store").out
    assert "f.a (wide)" in shown
    publish(store, make_entry(store, b"named", model="f.a", variant="default"))
    assert [engine(pull("f.a", variant=name)) for name in ("default", None)] == [b"named", b"a"]


def test_one_model_without_an_engine_fails_the_whole_pull(store):
    publish(store, make_entry(store), make_entry(store, model="n", built_for={"cc": ("7.5",)}))
    ran = cli("m", "n", "--out", "out", code=3)
    assert ran.json["rejected"][0]["reason"] == "needs CC 7.5"
    assert '{runtime: tensorrt-rtx, cc: [8.9], version: "1.7.1.116"}' in ran.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "option",
    [
        ("--precision", "fp17"),
        ("--batch-size", "0"),
        ("--require-check", "yes"),
        ("--manifest", "abc"),
        ("--manifest", "0" * 64),
        ("--runtime", "tensorrt"),
        ("--channel", "../x"),
        ("--offline", "--no-stale"),
        ("--out", "a", "--triton", "b"),
        ("--out", DEVICE),
    ],
)
def test_bad_options(store, option):
    publish(store, make_entry(store))
    assert cli("m", *option, code=2).json["error"]


def test_a_manifest_pins_a_release_and_then_needs_no_store(store):
    old = publish(store, make_entry(store, b"old")).step.manifest
    publish(store, make_entry(store, b"new"))
    assert engine(pull("m", manifest=f"sha256:{old}")) == b"old"
    shutil.rmtree("store")
    again = pull("m", manifest=old, allow_stale=False)
    assert (engine(again), again.sequence, again.stale) == (b"old", None, False)


@pytest.mark.parametrize("spoilt", [DATA[:-1] + b"!", DATA[:4500], DATA + b"!", b"", None], ids=range(5))
def test_a_damaged_blob_gives_no_file(any_store, spoilt):
    key = blob_key(publish_parts(any_store).sha256)
    any_store.backend.delete(key) if spoilt is None else any_store.backend.write(key, spoilt)
    with pytest.raises(IntegrityError, match="fsck"):
        pull("m", store=any_store, out="out")
    assert not contents("cache/engines") and not Path("out").exists()


def test_a_damaged_copy_is_fetched_again(store):
    publish_parts(store)
    path = pull("m").pulled[0].path
    path.write_bytes(bytes(len(DATA)))
    assert "damaged" in cli("m").err and path.read_bytes() == DATA
    path.touch()
    assert pull("m").pulled[0].downloaded_bytes == 0


def test_only_recheck_reads_an_unchanged_copy(store, monkeypatch):
    publish_parts(store)
    pull("m")
    monkeypatch.setattr("farm.deploy.cache.hash_file", lambda path: "rotten")
    assert pull("m").pulled[0].downloaded_bytes == 0
    assert pull("m", recheck=True).pulled[0].downloaded_bytes == len(DATA)


def test_a_copy_that_failed_a_recheck_is_not_served_again(store, monkeypatch):
    publish_parts(store)
    pull("m")
    monkeypatch.setattr("farm.deploy.cache.hash_file", lambda path: "rotten")
    for recheck in (True, False):
        with pytest.raises(StoreUnavailable, match="holds no pull"):
            pull("m", offline=True, recheck=recheck)


def test_forged_parts_do_not_poison_the_cache_for_another_store(store):
    entry, forged, other = publish_parts(store), bytes(len(DATA)), open_store("other")
    other.backend.write(blob_key(entry.sha256), forged)
    publish(other, in_parts(entry, forged, 1000))
    pull("m", store=other)
    assert engine(pull("m")) == DATA


def test_a_broken_connection_goes_on_from_the_same_byte(store, web):
    entry = make_entry(store, DATA)
    publish(store, entry)
    web.rule = lambda path, offset: "cut" if entry.sha256 in path and offset < 7000 else None
    result = pull("m", store=web.url)
    assert engine(result) == DATA and result.pulled[0].downloaded_bytes == len(DATA)
    assert [offset for path, offset, _ in web.requests if entry.sha256 in path] == [0, 5000, 7500]


def test_the_next_pull_keeps_the_parts_that_arrived(store, web):
    publish_parts(store)
    web.rule = lambda path, offset: 503 if offset == 9000 else None
    with pytest.raises(StoreUnavailable):
        pull("m", store=web.url)
    web.rule = lambda path, offset: None
    result = pull("m", store=web.url)
    assert engine(result) == DATA and result.pulled[0].downloaded_bytes < len(DATA)


def test_eight_processes_download_once_into_one_folder(store):
    publish_parts(store)
    command = [*FARM, "pull", "m", "--store", "store", "--target", "t", "--out", "out", "--json"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(8)]
    found = [json.loads(process.communicate()[0]) for process in running]
    assert sorted(each["pulled"][0]["downloaded_bytes"] for each in found) == [0] * 7 + [len(DATA)]
    assert sorted(os.listdir("out")) == [RECORD, "m"] and contents("out")["m/model.engine"] == DATA


def test_memory_does_not_grow_with_the_engine(store):
    with Path("large").open("wb") as file:
        file.truncate(80 << 20)
    blob = store.put_file(Path("large"))
    publish(store, make_entry(store).model_copy(update=dict(blob)))
    tracemalloc.start()
    try:
        assert pull("m").pulled[0].downloaded_bytes == blob.size
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


def test_an_s3_outage_serves_the_last_good_pull(s3_url, s3_endpoint, monkeypatch):
    store = open_store(s3_url)
    publish(store, make_entry(store, b"one"))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        pull("m", store=s3_url)
        proxy.requests.clear()
        assert not pull("m", store=s3_url).stale and len(proxy.requests) == 1
        assert pull("m", store=s3_url + "/", offline=True).stale and len(proxy.requests) == 1
        proxy.rule = lambda *request: 403
        with pytest.raises(BadInput, match=r's3:ListBucket.*no channel "latest"'):
            pull("m", store=s3_url)
    arguments = ("pull", "m", "--store", s3_url, "--device", DEVICE, "--json")
    ran = farm_cli(*arguments)
    assert ran.json["stale"] is True and "last good pull" in ran.err
    farm_cli(*arguments, "--no-stale", code=1)


def test_each_model_has_its_own_last_good_pull(store, web):
    publish(store, make_entry(store, b"m1"), make_entry(store, b"n1", model="n"))
    pull("all", store=web.url)
    newer = make_entry(store, b"n2", model="n")
    publish(store, make_entry(store, b"m2"), newer)
    pull("m", store=web.url)
    web.rule = lambda path, offset: 503 if newer.sha256 in path else None
    result = pull("n", store=web.url)
    assert (engine(result), result.sequence, result.stale) == (b"n1", 1, True)
    assert engine(pull("m", store=web.url, offline=True)) == b"m2"
    assert [p.path.read_bytes() for p in pull("m,n", store=web.url, offline=True).pulled] == [b"m2", b"n1"]
    with pytest.raises(StoreUnavailable, match="holds no pull"):
        pull("m", store=web.url, channel="prod", offline=True)


def test_an_unmounted_folder_is_an_outage(store):
    publish(store, make_entry(store))
    pull("m")
    shutil.rmtree("store")
    assert pull("m").stale


@pytest.fixture
def keys(monkeypatch):
    return signing_keys(monkeypatch)


def test_trust_refuses_unsigned_altered_and_misplaced_steps(store, keys):
    unsigned = publish(store, make_entry(store, b"planted"), channel="open").step
    assert "not signed" in cli("m", "--channel", "open", code=4).err
    assert cli("m", "--manifest", unsigned.manifest).json["pulled"]
    signed = publish(store, make_entry(store), keys=keys).step
    store.backend.write(channel_key("prod"), signed.encode())
    assert 'signed for "latest"' in cli("m", "--channel", "prod", code=4).err
    store.backend.write(blob_key(signed.manifest), store.get_bytes(unsigned.manifest))
    assert "does not match its hash" in cli("m", code=4).err
    store.backend.write(
        channel_key("latest"), signed.model_copy(update={"manifest": unsigned.manifest}).encode()
    )
    assert "altered" in cli("m", code=4).err


def test_trust_refuses_a_replay_even_after_the_cache_is_cleared(store, keys):
    old = publish(store, make_entry(store, b"old"), keys=keys).step
    publish(store, make_entry(store, b"new"), keys=keys)
    assert engine(pull("m")) == engine(pull("m", offline=True)) == b"new"
    farm_cli("cache", "--clear")
    store.backend.write(channel_key("latest"), old.encode())
    assert "older than step 2" in cli("m", code=4).err


def test_trust_holds_offline_and_in_an_outage(store, keys, monkeypatch):
    publish(store, make_entry(store))
    monkeypatch.delenv("FARM_TRUST")
    pull("m")
    shutil.rmtree("store")
    assert "not signed" in cli("m", "--trust", "key.pub", "--offline", code=4).err
    assert "not signed" in cli("m", "--trust", "key.pub", code=4).err


@pytest.mark.parametrize("during", ["channel", "download"])
def test_a_pull_that_another_overtakes_is_no_replay(store, keys, web, during):
    old = make_entry(store, b"old")
    step, overtaken = publish(store, old, keys=keys).step, []

    def overtake(path, offset):
        if (channel_key("latest") if during == "channel" else old.sha256) in path and not overtaken:
            overtaken.append(publish(store, make_entry(store, b"new"), keys=keys))
            pull("m", store=web.url)
            return step.encode() if during == "channel" else None

    web.rule = overtake
    assert engine(pull("m", store=web.url)) == b"new"
    assert engine(pull("m", store=web.url, offline=True)) == b"new"


def test_a_release_that_an_outage_cut_off_does_not_bar_the_last_good_one(store, keys, web):
    publish(store, make_entry(store, b"old"), keys=keys)
    pull("m", store=web.url)
    new = make_entry(store, b"new")
    publish(store, new, keys=keys)
    web.rule = lambda path, offset: 503 if new.sha256 in path else None
    assert engine(pull("m", store=web.url)) == engine(pull("m", store=web.url)) == b"old"


@pytest.mark.parametrize("atomic", [True, False])
def test_out_holds_real_files_and_is_replaced_whole(store, atomic, monkeypatch):
    if not atomic:
        monkeypatch.setattr("farm.deploy.folder._atomic_exchange", lambda *folders: False)
    files = (side_file(store, "labels.txt"), side_file(store, "words/empty.txt", b""))
    publish(store, make_entry(store, files=files, checks=(check(kernel_cache=store.put_bytes(b"kernels")),)))
    [pulled] = pull("m", out="out").pulled
    found = contents("out/m")
    assert json.loads(found.pop("entry.json")).items() >= pulled.engine.to_json().items()
    assert found == {
        "model.engine": b"engine",
        "labels.txt": b"cat\ndog\n",
        "words/empty.txt": b"",
        "kernel.cache": b"kernels",
    }
    assert pulled.files["labels.txt"].parent == pulled.kernel_cache.parent == pulled.path.parent
    inode = pulled.path.stat().st_ino
    assert pulled.path.stat().st_nlink == 1 and pull("m", out="out").pulled[0].path.stat().st_ino == inode
    pulled.path.write_bytes(b"ENGINE")
    assert engine(pull("m", out="out")) == b"engine"
    publish(store, make_entry(store, b"new"))
    pull("m", out="out")
    assert sorted(contents("out")) == ["m/entry.json", "m/model.engine"]


@pytest.mark.parametrize("pulled_before", [True, False])
def test_out_never_deletes_the_users_files(store, pulled_before):
    publish(store, make_entry(store))
    pull("m", out="out") if pulled_before else Path("out/m").mkdir(parents=True)
    Path("out/m/notes.txt").write_text("mine")
    before = contents("out")
    publish(store, make_entry(store, b"new"))
    assert "notes.txt" in cli("m", "--out", "out", code=2).err
    assert contents("out") == before


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("..", "a"),
        ("a/b", "a"),
        *(("m", n) for n in ("../a", "a/../../b", "..\\a", "c:a", "Model.Engine", "")),
    ],
)
def test_names_cannot_lead_out_of_the_folder(store, model, name):
    publish(store, make_entry(store, model=model, files=(side_file(store, name),)))
    cli("all", "--out", "deep/out", code=4)
    assert not Path("deep").exists()


@pytest.mark.parametrize("spoilt", [b"KERNELS", None])
def test_a_lost_kernel_cache_only_warns(store, spoilt):
    kernels = store.put_bytes(b"kernels")
    publish(store, make_entry(store, checks=(check(kernel_cache=kernels),)))
    key = blob_key(kernels.sha256)
    store.backend.write(key, spoilt) if spoilt else store.backend.delete(key)
    ran = cli("m", "--out", "out", "--require-check", "compared")
    assert ran.json["pulled"][0]["kernel_cache"] is None and "without its kernel cache" in ran.err


def test_coverage(store):
    publish(store, make_entry(store))
    Path("l4.json").write_text(json.dumps(L4))
    assert "fp16" in farm_cli("coverage", DEVICE, "--store", "store").out
    ran = farm_cli("coverage", DEVICE, "l4.json", "--store", "store", "--json", code=3)
    assert [bool(row["engine"]) for row in ran.json["coverage"]] == [True, False]
    assert "Add to your job file" in ran.err and not Path("cache/engines").exists()


def test_cache_trims_the_least_recently_used_and_only_its_own(store):
    entries = {name: make_entry(store, name.encode() * 100_000, model=name) for name in "abc"}
    publish(store, *entries.values())
    paths = {pulled.engine.model: pulled.path for pulled in pull("all").pulled}
    others = [f"sources/{'0' * 64}/model.onnx", "work/build/model.engine", "engines/notes.txt"]
    for name in others:
        Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cache", name).write_text("x")
    for path in Path("cache/engines").rglob("*"):
        os.utime(path, (1e9, 1e9))
    pull("b")
    publish(store, *(make_entry(store, name.encode(), model=name) for name in "abc"))
    pull("all")
    assert "b fp16 for t" in farm_cli("cache").out
    farm_cli("cache", "--max-size", "150KiB")
    assert [name for name, path in paths.items() if path.exists()] == ["b"]
    assert farm_cli("cache", "--older-than", "1d", "--json").json["removed"] == []
    with locked(lock_path(entries["b"].sha256)):
        assert len(farm_cli("cache", "--clear", "--json").json["busy"]) == 1
    assert paths["b"].exists() and [Path("cache", name).exists() for name in others] == [False, True, True]


def test_a_pull_outlives_a_trim(store):
    publish(store, make_entry(store, b"a", model="a"), make_entry(store, b"b", model="b"))
    trims = []

    def trim_once(event):
        if event.name.startswith("b") and not trims:
            trims.append(subprocess.run([*FARM, "cache", "--clear", "--json"], capture_output=True).stdout)

    result = pull("a,b", out="out", progress=trim_once)
    assert "a fp16 for t" in [item["name"] for item in json.loads(trims[0])["removed"]]
    assert [pulled.path.read_bytes() for pulled in result.pulled] == [b"a", b"b"]


def test_the_examples_commands_pull(store):
    publish(store, make_entry(store, model="minilm", target="l4", built_for=CLASSIC_L4), channel="prod")
    pod = yaml.safe_load((EXAMPLES / "init-container.yaml").read_text())["spec"]["template"]["spec"]
    in_pod = pod["initContainers"][0]["command"][1:]
    in_image = re.search(r"^ +farm (pull .*)", (EXAMPLES / "image.Dockerfile").read_text(), re.MULTILINE)[1]
    digest = farm_cli("ls", "--store", "store", "--channel", "prod", "--json").json["manifest"]
    in_image = re.sub(r'"\$\{MANIFEST:.*}"', digest, in_image)
    Path("l4.json").write_text(json.dumps({"gpu": "L4"}))
    for folder, words in {"pod": [*in_pod, "--device", "l4.json"], "image": in_image.split()}.items():
        farm_cli(*(folder if word == "/engines" else word for word in words), "--store", "store")
        assert contents(folder)["minilm/model.engine"] == b"engine"
