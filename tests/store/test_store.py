"""One suite for the folder and S3 back ends, and what only S3 servers get wrong."""

import itertools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import farm
from farm import records
from farm.errors import BadInput, IntegrityError, StoreUnavailable
from farm.records import Manifest, Step
from farm.store import channels, layout, leases
from farm.store import store as store_module
from farm.store.channels import read_channel
from farm.store.leases import collecting, writing
from farm.store.store import open_store
from farm.util.hashing import canonical, hash_bytes
from tests.support.cli import farm_cli
from tests.support.faults import expire_claims, interrupted, snapshot, watched
from tests.support.releases import make_entry, publish
from tests.support.s3 import proxy_for


@pytest.fixture
def proxy(s3_url, s3_endpoint, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with proxy_for(s3_endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running


def plant(store, manifest, **fields):
    """Write a release as another release of farm might."""
    step = {"format": 1, "channel": "latest", "sequence": 1, "time": "", "action": "submit"}
    data = canonical(step | {"manifest": store.put_bytes(canonical(manifest)).sha256} | fields)
    store.put_bytes(data)
    store.backend.write(layout.channel_key("latest"), data)


def test_objects_are_written_read_moved_and_deleted(any_store):
    backend = any_store.backend
    assert (backend.read("a/b"), backend.stat("a/b"), list(backend.list("a/"))) == (None, None, [])
    with pytest.raises(FileNotFoundError):
        list(backend.stream("a/b"))
    backend.write("a/b", b"data")
    backend.write("ab/empty", b"")
    assert (backend.read("a/b").data, backend.read("ab/empty").data) == (b"data", b"")
    assert [(info.key, info.size) for info in backend.list("a/")] == [("a/b", 4)]
    backend.move("a/b", "c/d")
    assert snapshot(any_store) == {"c/d": b"data", "ab/empty": b""}
    backend.delete("c/d")
    backend.delete("c/d")
    assert backend.stat("c/d") is None


def test_ranges(any_store):
    any_store.backend.write("r", b"0123456789")
    wanted = {
        (0, None): b"0123456789",
        (3, 4): b"3456",
        (7, None): b"789",
        (8, 9): b"89",
        (2, 0): b"",
        (20, 2): b"",
    }
    assert {span: b"".join(any_store.backend.stream("r", *span)) for span in wanted} == wanted


def test_a_large_file_goes_up_in_parts_and_comes_back_checked(any_store, tmp_path):
    data, sent = bytes(range(256)) * (65 << 12), []
    (tmp_path / "big").write_bytes(data)
    blob = any_store.put_file(tmp_path / "big", sent.append)
    assert (blob.sha256, sum(sent)) == (hash_bytes(data), len(data))
    assert [part.sha256 for part in blob.parts] == [
        hash_bytes(data[: 64 << 20]),
        hash_bytes(data[64 << 20 :]),
    ]
    any_store.get_file(blob.sha256, tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data


def test_a_damaged_or_missing_blob_is_never_handed_over(any_store, tmp_path):
    blob = any_store.put_bytes(b"engine")
    any_store.backend.write(layout.blob_key(blob.sha256), b"engin")
    assert any_store.missing([blob]) == {blob.sha256}
    for digest, cause in ((blob.sha256, "does not match"), ("0" * 64, "is missing")):
        with pytest.raises(IntegrityError, match=cause):
            any_store.get_bytes(digest)
        with pytest.raises(IntegrityError, match=cause):
            any_store.get_file(digest, tmp_path / "out" / "engine")
    assert not list((tmp_path / "out").iterdir())


def test_swap_lets_only_the_holder_of_the_tag_write(any_store):
    backend = any_store.backend
    assert backend.honours_conditions()
    assert backend.swap("k", b"1", None)
    assert not backend.swap("k", b"2", None)
    tag = backend.read("k").tag
    assert backend.swap("k", b"3", tag)
    assert not backend.swap("k", b"4", tag)
    assert snapshot(any_store) == {"k": b"3"}


def test_eight_writers_lose_no_entry(any_store):
    # Everyone has read the channel before anyone moves it, so seven must lose and try again.
    ready, turn = threading.Barrier(8), threading.Lock()
    swap = any_store.backend.swap

    def swap_in_turn(*args):  # moto compares and writes in two steps, unlike a real server
        with turn:
            return swap(*args)

    if any_store.url.startswith("s3:") and not shutil.which("minio"):
        any_store.backend.swap = swap_in_turn

    def write(number):
        own = interrupted(any_store, "swap", layout.CHANNELS, ready.wait)
        publish(own, make_entry(own, b"%d" % number, model=f"m{number}"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert [entry.model for entry in farm.ls(store=any_store).engines] == [f"m{n}" for n in range(8)]
    assert [step.sequence for step in farm.history(store=any_store).steps] == list(range(8, 0, -1))


def test_a_write_that_changes_nothing_makes_no_step(any_store):
    entry = make_entry(any_store)
    assert publish(any_store, entry).digest == publish(any_store, entry).digest


def test_unknown_fields_survive_a_merge(any_store):
    entry = make_entry(any_store, model="old").to_json() | {"colour": {"deep": [1, None]}}
    entry["built_for"]["dla"] = 2
    plant(any_store, {"format": 1, "engines": [entry], "owner": "vision"}, ticket=7)
    publish(any_store, make_entry(any_store, b"new", model="z"))
    merged = json.loads(any_store.get_bytes(farm.ls(store=any_store).manifest))
    assert (merged["owner"], merged["engines"][0]) == ("vision", entry)
    assert farm.history(store=any_store).steps[1].to_json()["ticket"] == 7


@pytest.mark.parametrize("newer", ["step", "manifest"])
def test_a_newer_format_asks_for_an_upgrade_and_is_left_alone(any_store, newer):
    plant(any_store, {"format": 1 + (newer == "manifest"), "engines": []}, format=1 + (newer == "step"))
    any_store.put_bytes(b"named only in the newer format")
    before = snapshot(any_store)
    for command in (["ls"], ["rm", "m"], ["rollback"], ["fsck", "--repair"], ["gc", "--grace", "0", "--yes"]):
        assert "upgrade farm" in farm_cli(*command, "--store", any_store.url, code=2).err
    assert snapshot(any_store) == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "damaged"),
        (b"\xff\xfe\x00", "damaged"),
        (b"[]", "no format number"),
        (b'{"format": 1}', "channel: Field required"),
        (b"[" * 100 + b"]" * 100, "nested deeper"),
        (b"[" * 200_000, "nested deeper"),
    ],
    ids=["empty", "binary", "list", "incomplete", "deep", "very deep"],
)
def test_an_unreadable_channel_is_named(store, data, cause):
    store.backend.write(layout.channel_key("latest"), data)
    message = farm_cli("ls", "--store", store.url, code=4).err
    assert "channels/latest.json" in message
    assert cause in message


def test_a_record_past_the_size_limit_is_neither_read_nor_published(any_store, monkeypatch):
    first = publish(any_store, make_entry(any_store))
    for module in (records, channels, store_module):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 2000)
    with pytest.raises(BadInput, match="larger than the limit"):
        publish(any_store, *(make_entry(any_store, model=f"m{n}") for n in range(9)))
    assert read_channel(any_store, "latest").digest == first.digest
    with pytest.raises(IntegrityError, match="larger than the limit"):
        any_store.get_manifest(any_store.put_bytes(Manifest(padding="x" * 2000).encode()).sha256)
    any_store.backend.write("step", b" " * 2001)
    with pytest.raises(IntegrityError, match="larger than the limit"):
        any_store.get_record(Step, "step")


@pytest.mark.parametrize("name", ["../up", "a/b", "", ".hidden", "x" * 64])
def test_a_channel_name_cannot_leave_its_folder(store, name):
    assert "cannot name a channel" in farm_cli("ls", "--store", store.url, "--channel", name, code=2).err


def test_a_lease_holds_off_gc_until_it_ends_or_runs_out(any_store):
    with writing(any_store):
        with pytest.raises(StoreUnavailable, match="A writer is at work"), collecting(any_store):
            pass
        expire_claims(any_store)
        with collecting(any_store):
            assert list(snapshot(any_store)) == [layout.GC_LOCK]
    assert snapshot(any_store) == {}


def test_the_gc_lock_holds_off_writers_and_other_collectors(any_store):
    waiting, order = threading.Event(), []

    def write():
        with writing(any_store, lambda event: waiting.set()):
            order.append("write")

    with ThreadPoolExecutor(1) as pool, collecting(any_store):
        with pytest.raises(StoreUnavailable, match="Another clean-up"), collecting(any_store):
            pass
        pool.submit(write)
        assert waiting.wait(60)
        order.append("gc")
    assert order == ["gc", "write"]


def test_the_lock_of_a_killed_gc_runs_out(any_store):
    any_store.backend.write(layout.GC_LOCK, b"")
    expire_claims(any_store)
    assert publish(any_store, make_entry(any_store)).step.sequence == 1
    assert farm.gc(store=any_store, yes=True).deleted


def test_a_writer_whose_lease_ran_out_moves_no_channel(store, monkeypatch):
    entry = make_entry(store)
    slept = interrupted(store, "read", layout.CHANNELS, lambda: monkeypatch.setattr(leases, "MARGIN", 1e6))
    with pytest.raises(StoreUnavailable, match="ran out"):
        publish(slept, entry)
    assert read_channel(store, "latest") is None


def test_a_lease_is_renewed_while_its_holder_works(store, monkeypatch):
    monkeypatch.setattr(leases, "LIFETIME", 0.2)
    monkeypatch.setattr(leases, "MARGIN", -600)
    with writing(store) as lease:
        first = store.get_record(leases.Claim, lease.key)
        while (renewed := store.get_record(leases.Claim, lease.key)) == first:
            time.sleep(0.01)
    assert renewed.expires > first.expires


def test_the_first_failure_to_renew_a_lease_is_a_warning(store, monkeypatch):
    monkeypatch.setattr(leases, "LIFETIME", 0.01)
    monkeypatch.setattr(leases, "MARGIN", -600)
    events, writes, done = [], itertools.count(), threading.Event()

    def two_outages(method, key):
        number = next(writes) if method == "write" else 0
        if number in (1, 2, 3, 5, 6):
            raise StoreUnavailable(f"fault {number}")
        if number == 7:
            done.set()

    with writing(watched(store, two_outages), events.append):
        assert done.wait(60)
    assert [(event.activity, event.name.splitlines()[1]) for event in events] == [
        ("warning", "fault 1"),
        ("warning", "fault 5"),
    ]


def test_a_silent_store_does_not_hold_up_the_end_of_a_run(store, monkeypatch):
    monkeypatch.setattr("farm.store.backends.retry._BRIEF_SECONDS", 0.01)
    answer = threading.Event()
    with writing(watched(store, lambda method, key: method == "delete" and answer.wait(60))) as lease:
        pass
    assert store.backend.stat(lease.key)
    answer.set()


def lose_once(proxy, part):
    lost = []

    def rule(method, path, headers):
        if method == "PUT" and part in path and not lost:
            lost.append(path)
            return "lose"
        return None

    proxy.rule = rule
    return lost


def test_a_lost_answer_to_a_swap_makes_one_step(proxy, s3_url):
    store = open_store(s3_url)
    for content in (b"1", b"2", b"3"):
        publish(store, make_entry(store, content))
    lost = lose_once(proxy, "/channels/")
    moved = farm.rollback(store=store)
    assert lost
    assert (moved.moved, moved.sequence, moved.restores) == (True, 4, 2)
    assert farm.ls(store=store).sequence == 4


def test_a_lost_answer_does_not_lock_gc_out(proxy, s3_url):
    store = open_store(s3_url)
    lost = lose_once(proxy, "/locks/")
    with collecting(store) as lock:
        assert lost
        assert lock.is_held()


def test_a_conflict_is_tried_again(proxy, s3_url):
    answers = [409, 409]
    proxy.rule = lambda method, path, headers: answers.pop() if answers and method == "PUT" else None
    store = open_store(s3_url)
    assert store.backend.swap("k", b"1", None)
    assert (answers, store.backend.read("k").data) == ([], b"1")


@pytest.mark.parametrize(
    "answers",
    [{"If-Match": 200, "If-None-Match": 200}, {"If-Match": 200}, {"If-None-Match": 501}, {"If-Match": 412}],
    ids=["ignores both", "ignores If-Match", "rejects them", "never matches"],
)
def test_a_server_without_conditional_writes_needs_a_single_writer(proxy, s3_url, answers):
    store = open_store(s3_url)
    publish(store, make_entry(store))
    # The headers are signed, so the proxy cannot strip them: it answers as such a server would.
    proxy.rule = lambda method, path, headers: next((answers[h] for h in answers if h in headers), None)
    before = snapshot(store)
    assert "--single-writer" in farm_cli("promote", "latest", "prod", "--store", s3_url, code=2).err
    assert snapshot(store) == before
    farm_cli("promote", "latest", "prod", "--store", s3_url, "--single-writer")
    farm.rm("m", store=store, channel="latest", single_writer=True)
    assert farm.gc(store=store, yes=True, single_writer=True).deleted
    assert [len(farm.ls(store=store, channel=name).engines) for name in ("latest", "prod")] == [0, 1]


def test_blobs_may_be_cached_for_ever_and_channels_not_at_all(s3_url):
    store = open_store(s3_url)
    release, backend = publish(store, make_entry(store)), store.backend

    def cache_control(key):
        return backend.client.head_object(Bucket=backend.bucket, Key=backend.prefix + key)["CacheControl"]

    assert cache_control(layout.channel_key("latest")) == "no-cache"
    assert "immutable" in cache_control(layout.blob_key(release.step.manifest))


def test_s3_faults_are_told_apart(proxy, s3_url, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    assert "does not exist" in farm_cli("ls", "--store", "s3://no-such-bucket/x", code=2).err
    assert "names no bucket" in farm_cli("ls", "--store", "s3://", code=2).err
    assert "is not a store" in farm_cli("ls", "--store", "ftp://127.0.0.1/x", code=2).err
    proxy.rule = lambda *request: 403
    assert "credentials" in farm_cli("ls", "--store", s3_url, code=2).err
    proxy.rule = lambda *request: 503
    assert "failed" in farm_cli("ls", "--store", s3_url, code=1).err


def test_a_file_is_no_store(tmp_path):
    (tmp_path / "file").write_text("")
    assert "cannot be used" in farm_cli("ls", "--store", tmp_path / "file", code=2).err


def test_sweep_aborts_abandoned_multipart_uploads_of_this_store_only(s3_url):
    backend = open_store(s3_url).backend
    ours, theirs = backend.prefix + layout.blob_key("a" * 64), backend.prefix + "backups/big"
    for key in (ours, theirs):
        backend.client.create_multipart_upload(Bucket=backend.bucket, Key=key)
    assert backend.sweep(0) == 0
    assert backend.sweep(time.time() + 3600) == 1
    left = {
        upload["Key"] for upload in backend.client.list_multipart_uploads(Bucket=backend.bucket)["Uploads"]
    }
    assert left & {ours, theirs} == {theirs}
