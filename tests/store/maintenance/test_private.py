"""Private blobs, and the records of analyses and references, under gc, fsck and mirror."""

import os
import stat
from pathlib import Path

import pytest

import farm
from farm.records import AnalysisRecord, ReferenceRecord, SourceRef, Verification
from farm.store import layout
from farm.store.logs import LogRecord
from farm.store.store import open_store
from farm.util.hashing import hash_bytes
from tests.store.maintenance.test_maintenance import age, build
from tests.support.cli import farm_cli
from tests.support.faults import snapshot
from tests.support.releases import publish


def digest(text):
    return hash_bytes(text.encode())


def private(text):
    return layout.blob_key(digest(text), private=True)


def submit(store, graph, samples):
    """Write and publish what a submit with samples does. Return the keys that are about the samples."""
    source, key = digest(graph), digest(graph + samples)
    inputs = store.put_bytes(samples.encode(), private=True)
    reference = store.put_bytes(f"{graph} on {samples}".encode(), private=True)
    records = {
        f"{layout.ANALYSES}{key}.json": AnalysisRecord(key=key, source=source),
        f"{layout.REFERENCES}{key}.json": ReferenceRecord(
            key=key, source=source, samples=inputs.sha256, reference=reference
        ),
    }
    for place, record in records.items():
        store.backend.write(place, record.encode())
    verify = Verification(private_inputs=inputs)
    publish(store, build(store, key, source=SourceRef(address=graph, sha256=source), verify=verify))
    return [private(samples), private(f"{graph} on {samples}"), *records]


def test_gc_keeps_what_a_kept_entry_uses_and_no_copy_of_other_samples(any_store):
    other_graph, other_samples, kept = (submit(any_store, *pair) for pair in ("ax", "by", "bz"))
    farm.gc(store=any_store, keep=1, grace=0, yes=True)
    left = snapshot(any_store).keys() & {*other_graph, *other_samples, *kept}
    assert left == {*kept, other_samples[2]}
    assert farm.fsck(store=any_store).problems == ()


def test_gc_keeps_private_blobs_that_something_new_names(store):
    waiting, _ = (store.put_bytes(data, private=True) for data in (b"waiting", b"forgotten"))
    record = submit(store, "a", "x")[3]
    submit(store, "b", "y")
    age(store)
    os.utime(store.backend.root / record)
    store.put_bytes(b"uploading", private=True)
    store.put_bytes(b'{"samples":%s}' % waiting.model_dump_json().encode())
    gone = {item.key for item in farm.gc(store=store, keep=1).garbage if layout.is_private(item.key)}
    assert gone == {private("x"), private("forgotten")}


def test_the_public_copy_of_an_older_entry_is_neither_mirrored_nor_kept_for_a_newer_one(store):
    public = store.put_bytes(b"x")
    publish(store, build(store, "old", verify=Verification(inputs=public)))
    submit(store, "a", "x")
    farm.mirror(store, "copy", keep=1)
    farm.gc(store=store, keep=1, grace=0, yes=True)
    assert store.missing([public]) == open_store("copy").missing([public]) == {public.sha256}
    assert store.missing([public], private=True) == set()


def test_a_mirror_has_no_private_blobs_and_needs_none(store):
    for graph in "ab":
        submit(store, graph, "x")
    farm.mirror(store, "copy")
    assert {key.partition("/")[0] for key in snapshot(open_store("copy"))} == {"blobs", "channels"}
    assert farm.rollback(store="copy").restores == 1
    assert farm.promote("latest", "prod", store="copy").moved
    farm.pin("prod", store="copy")
    farm.gc(store="copy", keep=1, grace=0, yes=True)
    assert "mirrors leave them out" in farm_cli("fsck", "--store", "copy").out


@pytest.mark.parametrize("which", range(4), ids=["samples", "reference", "analysis", "reference record"])
def test_fsck_finds_and_sets_aside_damage_to_each(store, which):
    key = submit(store, "a", "x")[which]
    store.backend.write(key, b"rot")
    assert key in farm_cli("fsck", "--store", store.url, code=4).out
    assert farm.fsck(store=store, repair=True).ok
    assert store.backend.read(layout.DAMAGED + key).data == b"rot"
    assert [problem.key for problem in farm.fsck(store=store).problems] == ([key] if which == 0 else [])
    submit(store, "a", "x")
    assert farm.fsck(store=store).problems == ()


def test_fsck_misses_private_blobs_where_they_were_written(store):
    samples, reference, _, record = submit(store, "a", "x")
    for key in (samples, reference):
        store.backend.delete(key)
    found = [(problem.key, problem.kind) for problem in farm.fsck(store=store, repair=True).problems]
    assert found == [(samples, "missing"), (record, "record")]
    submit(store, "a", "y")
    assert "The samples of latest@1: m fp16 for t are lost" in farm_cli("fsck", "--store", store.url).out


def test_a_checks_log_stays_with_its_engine_and_comes_first_only_if_it_failed(store):
    def check(name, status):
        entry = build(store, name)
        publish(store, entry)
        log = store.put_bytes(f"ran {name}".encode())
        record = LogRecord(key=digest(status), status=status, log=log, engine=entry.sha256)
        store.backend.write(layout.log_key("m", record.key), record.encode())

    check("old", "check failed")
    check("new", "check passed")
    shown = farm_cli("logs", "m", "--store", store.url)
    assert (shown.out, f"Check {digest('check failed')[:12]} of m: failed" in shown.err) == (
        "ran old\n",
        True,
    )
    farm.gc(store=store, keep=1, grace=0, yes=True)
    found = farm.logs("m", store=store)
    assert (found.text, [log.status for log in found.others]) == ("log new", ["check passed"])


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o750), (0o002, 0o770), (0, 0o777)])
def test_who_can_only_read_a_folder_cannot_read_its_private_blobs(store, umask, mode):
    Path("samples").write_bytes(b"x")
    before = os.umask(umask)
    try:
        store.put_file(Path("samples"), private=True)
    finally:
        os.umask(before)
    assert stat.S_IMODE((store.backend.root / layout.PRIVATE).stat().st_mode) == mode


def test_no_cache_may_keep_a_private_blob(s3_url):
    store = open_store(s3_url)
    store.put_bytes(b"x", private=True)
    head = store.backend.client.head_object(Bucket="engines", Key=store.backend.prefix + private("x"))
    assert head["CacheControl"] == "private, no-store"
