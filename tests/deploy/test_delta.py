"""Updates that fetch only what changed, in a pull and in a mirror."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.errors import IntegrityError, StoreUnavailable
from farm.store.delta import merge_spans
from farm.store.layout import blob_key
from farm.store.store import open_store
from tests.support.deploy import DEVICE, in_parts, indexed, web_server
from tests.support.graphs import FLOAT, node, save, tensor
from tests.support.jobs import model, write_jobs
from tests.support.releases import make_entry, publish

noise = random.Random(0).randbytes
OLD = noise(2 << 20)
# Bytes that move, bytes that change, and a run that repeats.
NEW = b"header" + OLD[:700_000] + noise(30_000) + OLD[720_000:] + OLD[100_000:300_000]
pull = partial(farm.pull, "m", device=DEVICE)


def release(store, data, **fields):
    entry = indexed(store, in_parts(make_entry(store, data, **fields), data, 1 << 20), data)
    publish(store, entry)
    return entry


@pytest.fixture
def web(store):
    """A server from which the old engine has been pulled. That one has no index, like older entries."""
    with web_server(store.url) as server:
        publish(store, make_entry(store, OLD))
        pull(store=server.url)
        yield server


def test_an_update_copies_what_the_cache_has(any_store):
    release(any_store, OLD)
    [cold] = pull(store=any_store).pulled
    assert (cold.downloaded_bytes, cold.reused_bytes) == (len(OLD), 0)
    entry = release(any_store, NEW)
    [new] = pull(store=any_store).pulled
    assert new.path.read_bytes() == NEW and new.downloaded_bytes < len(NEW) / 15
    assert new.downloaded_bytes + new.to_json()["reused_bytes"] == len(NEW) + entry.chunks.size


def test_the_seed_is_found_among_other_models_and_may_be_damaged(store):
    for name, data in {"m": noise(2 << 20), "parent": OLD, "other": noise(2 << 20)}.items():
        release(store, data, model=name)
    seed = farm.pull("parent,m,other", store=store, device=DEVICE).pulled[0].path
    seed.write_bytes(OLD[:5000] + b"rot" + OLD[5003:])
    release(store, NEW)
    [new] = pull(store=store).pulled
    assert new.path.read_bytes() == NEW and new.downloaded_bytes < len(NEW) / 10


def test_an_engine_that_shares_nothing_costs_only_the_index_more(store, web):
    entry = release(store, noise(2 << 20))
    [new] = pull(store=web.url).pulled
    assert (
        new.reused_bytes == 0 and new.downloaded_bytes == entry.size + entry.chunks.size < entry.size * 1.01
    )


def test_ranges_are_merged_across_the_narrowest_gaps():
    spans = [(0, 1), (1, 2), (3, 4), (50, 51), (53, 54), (90, 91)]
    assert merge_spans(spans, 9) == [(0, 2), *spans[2:]]
    assert merge_spans(spans, 3) == [(0, 4), (50, 54), (90, 91)]
    assert merge_spans([], 3) == []
    assert merge_spans([*spans, (10**6, 10**7)], 1) == [(0, 91), (10**6, 10**7)]


@pytest.mark.parametrize("trouble", ["missing", "damaged", "unknown", "lying", "forbidden", "no ranges"])
def test_any_trouble_falls_back_to_the_whole_blob(store, web, trouble):
    entry = release(store, NEW)
    if trouble in ("unknown", "lying"):
        lie = indexed(store, entry, NEW[::-1][:999] + NEW[:-999]).chunks
        chunks = lie if trouble == "lying" else store.put_bytes(b"farmcdc2")
        publish(store, entry.model_copy(update={"chunks": chunks}))
    answer = {"missing": 404, "damaged": b"junk", "forbidden": 403}.get(trouble)
    web.rule = lambda path, offset: answer if entry.chunks.sha256 in path else None
    web.ranges = trouble != "no ranges"
    [new] = pull(store=web.url).pulled
    assert new.path.read_bytes() == NEW and new.reused_bytes == 0 and new.downloaded_bytes >= len(NEW)


def test_a_damaged_range_gives_no_file(store, web):
    entry = release(store, NEW)
    store.backend.write(blob_key(entry.sha256), b"HEADER" + NEW[6:])
    with pytest.raises(IntegrityError, match="fsck"):
        pull(store=web.url)


def test_an_update_that_was_cut_off_keeps_its_ranges(store, web):
    entry = release(store, NEW)
    web.rule = lambda path, offset: 503 if entry.sha256 in path and offset > 2_000_000 else None
    with pytest.raises(StoreUnavailable):
        pull(store=web.url, allow_stale=False)
    web.rule = lambda path, offset: None
    web.requests.clear()
    assert pull(store=web.url).pulled[0].path.read_bytes() == NEW
    assert not [offset for _, offset, _ in web.requests if 0 < offset < 2_000_000]


def test_a_mirror_takes_chunks_from_the_engines_of_its_destination(store, any_store):
    source = open_store("source")
    release(source, OLD)
    assert farm.mirror(source, any_store).reused_bytes == 0
    entry = release(source, NEW)
    result = farm.mirror(source, any_store)
    assert result.copied_bytes == len(NEW) + entry.chunks.size
    assert result.downloaded_bytes < len(NEW) / 15 and result.reused_bytes > 0.9 * len(NEW)
    assert any_store.get_bytes(entry.sha256) == NEW and any_store.get_bytes(entry.chunks.sha256)


def test_a_mirror_does_not_believe_an_index(store):
    release(store, OLD)
    farm.mirror(store, "copy")
    entry = indexed(store, make_entry(store, OLD[::-1]), OLD)
    publish(store, entry)
    assert farm.mirror(store, "copy").reused_bytes == 0
    assert open_store("copy").get_bytes(entry.sha256) == OLD[::-1]


def test_an_import_gets_an_index_which_gc_keeps_and_nothing_needs(store):
    Path("m.engine").write_bytes(b"ftrt" + OLD)
    device = {"gpu": "L4", "runtimes": {"tensorrt": "10.16.1.11"}}
    entry = farm.import_engine("m.engine", model="m", precision="fp16", device=device, store=store)
    farm.gc(store=store, keep=1, grace=0, yes=True)
    assert len(store.get_bytes(entry.chunks.sha256)) == entry.chunks.size
    store.backend.delete(blob_key(entry.chunks.sha256))
    farm.promote("latest", "prod", store=store)
    assert not farm.fsck(store=store).problems


def test_a_real_engine_with_other_shapes_reuses_its_weights(store):
    weights = {"w": np.random.default_rng(0).random((512, 512), np.float32)}
    x, y = (tensor(name, FLOAT, ["n", 512]) for name in "xy")
    graph = save(Path("m.onnx"), [node("MatMul", ["x", "w"], ["y"])], [x], [y], weights)
    for most in (4, 64):
        write_jobs({"m": model(graph, dims={"n": [1, 2, most]}, analyze=False)})
        assert farm.build(store=store.url).ok
        [pulled] = pull(store=store).pulled
    assert pulled.changed and pulled.reused_bytes > 0.8 * pulled.engine.size
