"""fsck, gc, pin and mirror."""

import itertools
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import farm
from farm.errors import BadInput, StoreUnavailable
from farm.records import (
    BuildRecord,
    Check,
    CheckRecord,
    EngineArtifact,
    Manifest,
    Part,
    SideFile,
    Verification,
)
from farm.store import layout
from farm.store.backends.folder import FolderBackend
from farm.store.leases import writing
from farm.store.logs import LogRecord
from farm.store.signing import load_keys
from farm.store.store import open_store
from farm.util.hashing import hash_bytes
from tests.support.cli import farm_cli
from tests.support.faults import Killed, dying, expire_claims, interrupted, snapshot
from tests.support.releases import make_entry, publish, write_as_older_farm


@pytest.fixture(autouse=True)
def default_store(store, monkeypatch):
    monkeypatch.setenv("FARM_STORE", store.url)


def build(store, name, *, failure=None, **fields):
    """Write all that a submit writes for one build, and return its entry."""
    key = hash_bytes(f"request {name}".encode())
    entry = make_entry(store, name.encode(), key=key, **fields)
    cache = store.put_bytes(f"kernels {name}".encode())
    check = Check(
        key="c",
        cc="8.9",
        gpu="L4",
        version="1.7.1.116",
        level="loaded",
        kernel_cache=None if failure else cache,
    )
    engine = EngineArtifact(sha256=entry.sha256, size=entry.size, built_for=entry.built_for)
    for place, record in {
        layout.build_key(name, "rtx"): BuildRecord(key=key, engine=engine),
        layout.check_key(entry.sha256, "c"): CheckRecord(engine=entry.sha256, check=check, failure=failure),
        layout.log_key("m", key): LogRecord(
            key=key, status="built", log=store.put_bytes(f"log {name}".encode())
        ),
    }.items():
        store.backend.write(place, record.encode())
    return entry


def key_of(data):
    return layout.blob_key(hash_bytes(data.encode()))


def left_of(store, name):
    """Which of the six objects that `build` wrote are still there."""
    keys = {
        "engine": key_of(name),
        "kernels": key_of(f"kernels {name}"),
        "log": key_of(f"log {name}"),
        "build record": layout.build_key(name, "rtx"),
        "verdict": layout.check_key(hash_bytes(name.encode()), "c"),
        "log record": layout.log_key("m", hash_bytes(f"request {name}".encode())),
    }
    return {what for what, key in keys.items() if store.backend.stat(key)}


def age(store):
    for path in store.backend.root.rglob("*"):
        os.utime(path, (1e9, 1e9))


def sequences(store, channel="latest"):
    return [step.sequence for step in farm.history(store=store, channel=channel).steps]


def test_gc_shows_first_and_deletes_with_yes(any_store):
    for name in "123":
        publish(any_store, build(any_store, name))
    before, options = snapshot(any_store), ("--keep", "2", "--grace", "0", "--store", any_store.url)
    assert "Would delete 8 objects" in farm_cli("gc", *options).out
    assert snapshot(any_store) == before
    deleted = farm_cli("gc", *options, "--yes", "--json").json
    assert {item["key"] for item in deleted["garbage"]} == before.keys() - snapshot(any_store).keys()
    assert [len(left_of(any_store, name)) for name in "123"] == [0, 6, 6]
    assert sequences(any_store) == [3, 2]
    assert "Nothing to delete" in farm_cli("gc", "--grace", "0", "--store", any_store.url).out
    assert farm.fsck(store=any_store).ok


def test_gc_keeps_the_last_releases_of_each_model_however_often_others_move(store):
    for name in ("m1", "m2", "m3"):
        publish(store, build(store, name), build(store, f"n with {name}", model="n"))
    for number in range(6):
        publish(store, build(store, f"n{number}", model="n"))
    farm.gc(keep=2, grace=0, yes=True)
    assert [len(left_of(store, name)) for name in ("m1", "m2", "m3")] == [0, 6, 6]
    assert [len(left_of(store, name)) for name in ("n with m2", "n3", "n4", "n5")] == [0, 0, 6, 6]
    assert farm.gc(keep=2, grace=0, yes=True).garbage == farm.gc(grace=0).garbage == ()
    assert (farm.fsck().problems, farm.fsck().notes) == ((), ())
    farm.mirror(store, "copy")
    assert farm.fsck(store="copy").ok
    assert farm.rollback(models="m").restores == 2
    assert [store.get_bytes(entry.sha256) for entry in farm.ls().engines] == [b"m2", b"n5"]


def test_what_gc_took_is_no_damage_after_a_gc_that_keeps_more(store):
    publish(store, build(store, "m1"), build(store, "n1", model="n"))
    for name in ("m2", "n2", "n3", "n4"):
        publish(store, build(store, name, model=name[0]))
    for keep in (2, 10, 2):
        farm.gc(keep=keep, grace=0, yes=True)
        assert farm.fsck().problems == () and left_of(store, "n2") == set()


def test_fsck_tells_a_lost_earlier_release_from_what_gc_took(store):
    publish(store, build(store, "m1"), build(store, "n1", model="n"))
    for name in ("m2", "n2", "n3", "n4"):
        publish(store, build(store, name, model=name[0]))
    farm.gc(keep=2, grace=0, yes=True)
    store.backend.delete(key_of("m1"))
    assert [problem.key for problem in farm.fsck().problems if problem.kind == "missing"] == [key_of("m1")]


def test_releases_that_were_rolled_back_do_not_push_out_the_one_before(store):
    for name in "12":
        publish(store, build(store, name))
    for name in "abc":
        publish(store, build(store, name)), farm.rollback()
    farm.gc(keep=2, grace=0, yes=True)
    assert (farm.rollback().restores, left_of(store, "a")) == (1, set())


@pytest.mark.parametrize(("action", "left"), [("rm", 0), ("verify", 6)])
def test_gc_lets_a_removed_model_go_but_not_one_that_was_withdrawn(store, action, left):
    for name in ("good", "last"):
        publish(store, build(store, name))
    write_as_older_farm(store, "latest", Manifest(), action)
    for name in "123":
        publish(store, build(store, name, model="n"))
    farm.gc(keep=2, grace=0, yes=True)
    assert len(left_of(store, "good")) == left


def test_a_small_number_is_no_grace_in_python_either(store):
    build(store, "unpublished")
    with pytest.raises(BadInput, match="has no unit"):
        farm.gc(grace=7, yes=True)
    assert farm.gc(grace=86400, yes=True).garbage == ()


def test_gc_keeps_other_channels_pins_side_files_and_hints(store):
    labels = SideFile(**store.put_bytes(b"labels").to_json(), name="labels.txt")
    later = {"calibration": {"blob": store.put_bytes(b"of a later release").sha256}}
    publish(store, build(store, "promoted", files=(labels,), **later))
    farm.promote("latest", "prod")
    pinned = publish(store, build(store, "pinned")).step.manifest
    farm_cli("pin", "latest", "--note", "in the field")
    publish(store, build(store, "newest"))
    others = ("hints/durations.json", "hints/timing/a.cache", "notes.txt", "blobs/sha256/README")
    for key in others:
        store.backend.write(key, b"not a record")
    farm.gc(keep=1, grace=0, yes=True)
    assert [len(left_of(store, name)) for name in ("promoted", "pinned", "newest")] == [6, 6, 6]
    assert {key_of("labels"), key_of("of a later release"), *others} <= snapshot(store).keys()
    assert farm.fsck().ok
    assert f"{pinned}  20" in farm_cli("pin").out
    assert [pin.note for pin in farm.pin(pinned).pins] == ["in the field"]
    assert farm_cli("pin", "--remove", pinned, "--json").json["pins"] == []
    assert "is not pinned" in farm_cli("pin", "--remove", pinned, code=2).err
    farm.gc(keep=1, grace=0, yes=True)
    assert left_of(store, "pinned") == set()


def test_what_is_newer_than_the_grace_keeps_old_blobs(store):
    reused, _, _ = (build(store, name) for name in ("in a new step", "in a new record", "forgotten"))
    age(store)
    os.utime(store.backend.root / layout.build_key("in a new record", "rtx"))
    publish(store, reused)
    publish(store, build(store, "newest"))
    store.put_bytes(b'{"an upload": "in progress"}')
    farm.gc(keep=1, grace="1h", yes=True)
    assert [len(left_of(store, name)) for name in ("in a new step", "in a new record", "forgotten")] == [
        6,
        6,
        0,
    ]
    assert store.backend.stat(key_of('{"an upload": "in progress"}'))
    assert farm.rollback().restores == 1


def test_gc_keeps_the_old_graph_that_a_waiting_detached_submit_reuses(store):
    graph, _ = store.put_bytes(b"graph", private=True), store.put_bytes(b"forgotten")
    age(store)
    store.put_bytes(b'{"jobs":[{"source":{"files":[%s]}}]}' % graph.model_dump_json().encode(), private=True)
    assert [item.key for item in farm.gc(yes=True).garbage] == [key_of("forgotten")]


def test_gc_keeps_the_samples_of_a_release(store):
    verify = Verification(inputs=store.put_bytes(b"inputs"), outputs=store.put_bytes(b"outputs"))
    publish(store, make_entry(store, verify=verify))
    age(store)
    assert farm.gc(keep=1).garbage == ()


def test_gc_cannot_take_an_old_blob_from_a_running_writer(store):
    entry = build(store, "old")
    age(store)

    def collect():
        with pytest.raises(StoreUnavailable, match="A writer is at work"):
            farm.gc(grace=0, yes=True)

    publish(interrupted(store, "read", layout.CHANNELS, collect), entry)
    assert len(left_of(store, "old")) == 6


def test_gc_killed_at_any_call_leaves_a_sound_store_and_every_failure_verdict(store, tmp_path):
    build(store, "wrong", failure="outputs differ")
    for name in "123":
        publish(store, build(store, name))
    for calls in itertools.count():
        copy = open_store(shutil.copytree(store.url, tmp_path / f"copy{calls}"))
        try:
            farm.gc(store=dying(copy, calls), keep=1, grace=0, yes=True)
            break
        except Killed:
            assert farm.fsck(store=copy).problems == ()
            assert "verdict" in left_of(copy, "wrong")
            expire_claims(copy)
            farm.gc(store=copy, keep=3, grace=0, yes=True)
    assert calls > 30
    assert (left_of(copy, "wrong"), sequences(copy)) == ({"verdict"}, [3])


@pytest.mark.parametrize("root", ["channel", "step", "manifest", "no manifest", "pin", "record"])
def test_gc_deletes_nothing_while_a_root_is_unreadable_and_repair_clears_the_way(store, root):
    pinned = publish(store, build(store, "1")).step.manifest
    farm.pin("latest")
    second = publish(store, build(store, "2"))
    publish(store, build(store, "3"))
    store.put_bytes(b"garbage")
    key = {
        "channel": layout.channel_key("latest"),
        "step": layout.blob_key(second.digest),
        "pin": layout.pin_key(pinned),
        "record": layout.build_key("3", "rtx"),
    }.get(root, layout.blob_key(second.step.manifest))
    store.backend.write(key, b"rot")
    if root == "no manifest":
        store.backend.delete(key)
    before = snapshot(store)
    assert "Nothing was deleted" in farm_cli("gc", "--grace", "0", "--yes", code=4).err
    assert key in farm_cli("fsck", code=4).out
    assert snapshot(store) == before
    farm_cli("fsck", "--repair")
    for _ in range(2):
        farm_cli("gc", "--grace", "0", "--yes")
        farm_cli("fsck")
    assert (farm.ls().sequence, store.backend.stat(key_of("garbage"))) == (3, None)
    assert "engine" in left_of(store, "1") & left_of(store, "3")


def test_gc_sweeps_what_killed_writers_left(store):
    publish(store, build(store, "1"))
    root = store.backend.root
    store.backend.write("probes/old", b"1")
    for name in ("blobs/sha256/.tmp-old", ".tmp-not-ours"):
        (root / name).write_bytes(b"half")
    age(store)
    store.backend.write("probes/new", b"1")
    (root / "blobs/sha256/.tmp-new").write_bytes(b"half")
    assert farm.gc(grace=0, yes=True).swept == 1
    left = {path.name for path in (*root.rglob(".tmp-*"), *root.glob("probes/*"))}
    assert left == {".tmp-new", ".tmp-not-ours", "new"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["gc", "--keep", "0"], "1 or more"),
        (["gc", "--grace", "soon"], "not a duration"),
        (["gc", "--grace", "7"], "Write it like 7h or 7d"),
        (["gc", "--grace", "86400"], "has no unit"),
        (["gc", "--yes"], "no store at"),
        (["fsck"], "no store at"),
        (["pin", "--remove"], "No manifest was named"),
        (["mirror", "a", "a"], "both source and destination"),
        (["mirror", "a", "b"], 'no channel "latest"'),
    ],
)
def test_bad_input_is_named(command, cause):
    assert cause in farm_cli(*command, code=2).err


@pytest.mark.slow
def test_maintenance_past_a_thousand_objects(any_store, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(lambda n: make_entry(any_store, b"%d" % n, model=f"m{n}"), range(1010)))
    publish(any_store, *entries)
    assert any_store.missing(entries) == set()
    if isinstance(any_store.backend, FolderBackend):
        assert farm.mirror(any_store, tmp_path / "copy").copied_blobs == 1010
    last = max(entry.sha256 for entry in entries)
    any_store.backend.write(layout.blob_key(last), b"rot")
    checked = farm.fsck(store=any_store)
    assert (checked.blobs, [problem.key for problem in checked.problems]) == (1012, [layout.blob_key(last)])
    farm.rm("m???*", store=any_store)
    assert len(farm.gc(store=any_store, keep=1, grace=0, yes=True).garbage) == 910 + 2
    assert len(list(any_store.backend.list(layout.BLOBS))) == 100 + 2


def test_repair_sets_a_damaged_engine_aside_for_the_next_build(any_store):
    at = ("--store", any_store.url)
    publish(any_store, build(any_store, "bad"), build(any_store, "good", model="n"))
    any_store.backend.write(key_of("bad"), b"BAD")
    assert "used by latest@1: m fp16 for t" in farm_cli("fsck", *at, code=4).out
    assert farm_cli("fsck", "--repair", "--json", *at).json["ok"]
    assert any_store.backend.read(layout.DAMAGED + key_of("bad")).data == b"BAD"
    assert left_of(any_store, "bad") == {"kernels", "verdict", "log", "log record"}
    assert len(left_of(any_store, "good")) == 6
    assert "was set aside" in farm_cli("fsck", *at, code=4).out
    publish(any_store, build(any_store, "rebuilt"))
    assert "A rollback cannot restore latest@1" in farm_cli("fsck", *at).out


def test_fsck_checks_the_parts_that_a_pull_relies_on(store):
    data = os.urandom(3 << 20)
    cut = (1 << 20) + 5
    parts = [Part(offset=0, size=cut, sha256=hash_bytes(data[:cut]))]
    parts.append(Part(offset=cut, size=len(data) - cut, sha256=hash_bytes(data[cut:])))
    entry = make_entry(store, data)
    publish(store, entry.model_copy(update={"parts": tuple(parts)}))
    farm_cli("fsck")
    publish(
        store,
        entry.model_copy(update={"parts": (parts[0], parts[1].model_copy(update={"sha256": "0" * 64}))}),
    )
    assert "--rebuild" in farm_cli("fsck", "--repair", code=4).out


def test_repair_rolls_a_lost_manifest_back_and_needs_the_key_to_do_so(store):
    farm.keygen("key")
    first, second = (publish(store, build(store, name), keys=load_keys("key")) for name in "12")
    farm.pin("latest")
    store.backend.write(layout.blob_key(second.step.manifest), b"rot")
    assert "--sign-key" in farm_cli("fsck", "--repair", code=4).out
    assert "rolled back to step 1" in farm_cli("fsck", "--repair", "--sign-key", "key").out
    assert (farm.ls(trust="key.pub").manifest, farm.pin().pins) == (first.step.manifest, ())
    farm_cli("fsck")


def test_repair_empties_a_channel_with_nothing_to_go_back_to(store):
    only = publish(store, build(store, "1"))
    store.backend.delete(layout.blob_key(only.step.manifest))
    store.backend.delete(layout.blob_key(only.digest))
    assert "emptied" in farm_cli("fsck", "--repair").out
    assert (farm.ls().engines, sequences(store)) == ((), [2, 1])
    assert len(left_of(store, "1")) == 6


def test_repair_waits_its_turn(store):
    publish(store, build(store, "1"))
    with writing(store):
        farm_cli("fsck")
        assert "A writer is at work" in farm_cli("fsck", "--repair", code=1).err


def test_mirror_copies_history_and_signatures_and_then_only_what_is_new(store, any_store, tmp_path):
    farm.keygen("key")
    source, keys = open_store(tmp_path / "source"), load_keys("key")
    for name in "12":
        publish(source, build(source, name), channel="prod", keys=keys)
    command = ("mirror", source.url, any_store.url, "--channel", "prod", "--trust", "key.pub", "--json")
    assert farm_cli(*command).json["copied_blobs"] == 2
    publish(source, build(source, "3"), channel="prod", keys=keys)
    assert [(made["steps"], made["copied_blobs"]) for made in (farm_cli(*command).json for _ in "12")] == [
        (1, 1),
        (0, 0),
    ]
    copied, original = (farm.history(store=s, channel="prod", trust="key.pub") for s in (any_store, source))
    assert copied == original
    assert [step.trusted for step in copied.steps] == [True] * 3
    assert farm.fsck(store=any_store).ok


def test_mirror_killed_at_any_call_resumes(store, tmp_path):
    for name in "12":
        publish(store, build(store, name))
    resumed = set()
    for calls in itertools.count():
        copy = open_store(tmp_path / f"copy{calls}")
        try:
            farm.mirror(store, dying(copy, calls))
            break
        except Killed:
            assert not farm.ls(store=copy).engines or farm.fsck(store=copy).ok
            resumed.add(farm.mirror(store, copy).copied_blobs)
            assert sequences(copy) == [2, 1]
            assert farm.fsck(store=copy).ok
    assert resumed == {0, 1, 2}


def test_mirror_never_moves_the_destination_backwards_or_sideways(store):
    publish(store, build(store, "1"))
    farm.mirror(store, "copy")
    copy = open_store("copy")
    own = publish(copy, build(copy, "own"))
    assert "never moves backwards" in farm_cli("mirror", store.url, "copy", code=2).err
    for name in "234":
        publish(store, build(store, name))
        assert "never had" in farm_cli("mirror", store.url, "copy", code=2).err
    assert farm.ls(store=copy).manifest == own.step.manifest


def test_mirror_refuses_damage_and_what_is_not_signed(store):
    farm.keygen("key")
    publish(store, build(store, "1"))
    publish(store, build(store, "2"))
    farm_cli("mirror", store.url, "copy", "--trust", "key.pub", code=4)
    signed = open_store("signed")
    publish(signed, build(signed, "1"), keys=load_keys("key"))
    assert "is signed" in farm_cli("mirror", store.url, "signed", code=2).err
    store.backend.write(key_of("2"), b"X")
    assert "did not move" in farm_cli("mirror", store.url, "copy", code=4).err
    assert snapshot(open_store("copy")) == {}


def test_mirror_ends_the_history_where_it_is_asked_to_or_where_files_are_lost(store):
    for name in "1234":
        publish(store, build(store, name))
    farm_cli("mirror", store.url, "short", "--keep", "2")
    store.backend.delete(key_of("1"))
    assert "Step 1 is no longer whole" in farm_cli("mirror", store.url, "long").err
    assert (sequences("short"), sequences("long")) == ([4, 3], [4, 3, 2])
    assert farm.fsck(store="long").ok


def test_a_store_on_a_web_server_can_be_listed_reported_and_mirrored(store):
    for name in "12":
        publish(store, build(store, name))
    handler = partial(SimpleHTTPRequestHandler, directory=store.url)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert farm.ls(store=url) == farm.ls()
            assert farm.ls(store=url, manifest=farm.ls().manifest).engines == farm.ls().engines
            assert farm.ls(store=url, channel="prod").engines == ()
            assert "leaves the logs out" in farm_cli("report", "--store", url).err
            farm_cli("mirror", url, "copy")
            farm_cli("mirror", "copy", url, code=2)
        finally:
            server.shutdown()
    assert sequences("copy") == [2, 1]


def test_repair_restores_a_channel_to_a_trusted_step_if_it_has_one(store):
    farm.keygen("key")
    publish(store, build(store, "1"))
    signed = publish(store, build(store, "2"), channel="prod", keys=load_keys("key")).step
    store.put_bytes(signed.model_copy(update={"sequence": 9}).encode())
    for channel in ("latest", "prod"):
        store.backend.write(layout.channel_key(channel), b"")
    farm_cli("fsck", "--repair", "--trust", "key.pub")
    assert (farm.ls().sequence, farm.ls(channel="prod", trust="key.pub").sequence) == (1, 1)


def test_gc_needs_no_more_memory_for_more_recent_manifests(store):
    entry = make_entry(store)
    entries = [entry.model_copy(update={"model": f"m{n}"}) for n in range(100)]

    def peak(releases):
        for release in releases:
            publish(store, *entries, entry.model_copy(update={"rank": release}))
        tracemalloc.start()
        try:
            farm.gc(keep=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(range(3))
    assert peak(range(3, 20)) < 1.5 * few
