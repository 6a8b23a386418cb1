import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
from huggingface_hub import constants, file_download, hf_hub_download
from huggingface_hub.utils import _http, _xet

from farm.errors import BadInput, FarmError, IntegrityError, Transient
from farm.graph.sources.resolve import materialise, resolve, share, token_for
from farm.store import layout
from farm.store.backends.s3 import S3Backend
from farm.util.files import cache_root
from farm.util.hashing import hash_file
from tests.support import graphs
from tests.support.hub import hub_server
from tests.support.s3 import free_port, proxy_for

ADDRESS = "hf://org/repo/onnx/model.onnx"
TOKEN = "hf_secret123"


def model(folder="repo/onnx", seed=0):
    return graphs.matmul(Path(folder, "model.onnx").absolute(), seed, sidecar="data/w.bin")


def assert_whole(path, source):
    assert [hash_file(path.parent / f.name) for f in source.files] == [f.sha256 for f in source.files]
    assert onnx.load(path).graph.initializer[0].raw_data  # onnx refuses links of either kind


def downloaded(events):
    return [event.name.rpartition("/")[2] for event in events if event.finished]


@pytest.fixture
def hub(monkeypatch):
    """A hub whose main branch has a graph with external data. It never sees the user's own token."""
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").absolute()))
    # The client waits a second or more before each new try.
    for module in (file_download, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    with hub_server() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        model()
        Path("repo/onnx/unrelated.bin").write_bytes(b"large")
        server.commit(Path("repo"))
        yield server


@pytest.fixture
def another_machine(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("FARM_CACHE", str(tmp_path / "other-cache"))


def test_the_hash_follows_the_bytes_alone():
    source = resolve(str(model("a")))
    moved = model("b").rename("b/zebra.onnx")
    retrained = resolve(str(model("c", seed=1)))
    assert resolve(str(moved)).sha256 == source.sha256
    assert retrained.files[0] == source.files[0]
    assert retrained.sha256 != source.sha256
    assert resolve(str(graphs.relu("r.onnx"))).sha256 == hash_file(Path("r.onnx"))


def test_a_known_graph_still_has_its_data_checked():
    path = model()
    resolve(str(path))
    (path.parent / "data/w.bin").unlink()
    with pytest.raises(BadInput, match=r'"data/w\.bin" is missing'):
        resolve(str(path))


def test_a_second_resolve_imports_nothing_heavy(hub):
    addresses = [str(model("local")), f"hf://org/repo@{hub.revisions['main']}/onnx/model.onnx"]
    sources = [resolve(address) for address in addresses]
    hub.requests.clear()
    script = (
        "import sys; from farm.graph.sources.resolve import resolve\n"
        "print([resolve(address) for address in sys.argv[1:]])\n"
        "print([name for name in ('onnx', 'numpy', 'huggingface_hub', 'botocore') if name in sys.modules])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, *addresses], text=True) == f"{sources}\n[]\n"
    )
    assert hub.requests == []


def test_damaged_memos_are_ignored():
    source = resolve(str(model()))
    (memo,) = (cache_root() / "graphs").iterdir()
    memo.write_text('{"info": 3')
    assert resolve(source.address) == source


@pytest.mark.parametrize(
    "address",
    [
        "hf://org/repo",
        "hf://org/repo@/m.onnx",
        "hf://org/repo/../m.onnx",
        "s3://bucket",
        "ftp://x/m",
        "/no.onnx",
    ],
)
def test_bad_addresses(address):
    with pytest.raises(BadInput) as caught:
        resolve(address)
    assert address in str(caught.value)


def test_a_local_source_is_used_in_place_until_it_changes(store):
    source = resolve(str(path := model()))
    assert materialise(source) == path
    model(seed=1)
    for attempt in (materialise, lambda s: materialise(s, store=store), lambda s: share(s, store)):
        with pytest.raises(FarmError, match=r"w\.bin has changed since the build was planned"):
            attempt(source)


def test_a_shared_source_reaches_a_worker_that_cannot_see_it(any_store):
    source, events = resolve(str(model())), []
    share(source, any_store, events.append)
    share(source, any_store, events.append)
    assert [event.done for event in events if event.finished] == [file.size for file in source.files]
    assert not list(any_store.backend.list("blobs/")), "devices may read those"
    shutil.rmtree("repo")
    share(source, any_store)  # as a detached job does, on the head node
    assert_whole(materialise(source, store=any_store), source)


def test_a_transfer_that_fails_is_not_shown_as_done(store):
    source, events = resolve(str(model())), []
    share(source, store)
    shutil.rmtree("repo")
    store.backend.write(layout.blob_key(source.files[0].sha256, private=True), bytes(source.files[0].size))
    with pytest.raises(IntegrityError):
        materialise(source, store=store, progress=events.append)
    assert [event.detail for event in events if event.finished] == ["failed"]


def test_a_file_that_changes_during_its_upload_leaves_no_blob(store):
    source = resolve(str(graphs.matmul("m.onnx")))
    with pytest.raises(FarmError, match="has changed"):
        share(source, store, lambda event: event.done or graphs.matmul("m.onnx", seed=1))
    assert list(store.backend.list("")) == []


@pytest.mark.parametrize(("lfs", "planning"), [(True, ["model.onnx"]), (False, ["model.onnx", "w.bin"])])
def test_each_named_file_is_downloaded_once(hub, capfd, lfs, planning):
    hub.lfs, events = lfs, []
    with ThreadPoolExecutor(4) as pool:
        (source,) = set(pool.map(lambda _: resolve(ADDRESS, progress=events.append), range(4)))
        assert downloaded(events) == planning
        (path,) = set(pool.map(lambda _: materialise(source), range(4)))
    assert hub.downloads == ["onnx/model.onnx", "onnx/data/w.bin"]
    assert (source.address, source.revision) == (ADDRESS, hub.revisions["main"])
    assert source.sha256 == resolve(str(model())).sha256
    assert_whole(path, source)
    assert capfd.readouterr() == ("", "")


def test_a_worker_gets_the_pinned_commit(hub, another_machine):
    source = resolve(ADDRESS)
    model(seed=1)
    hub.commit(Path("repo"))
    assert resolve(ADDRESS).sha256 != source.sha256
    another_machine()
    assert_whole(materialise(source), source)


@pytest.mark.parametrize(
    ("written", "revision"), [("v1.0", "v1.0"), ("refs/pr/3", "refs/pr/3"), ("team%2Fnew", "team/new")]
)
def test_revisions(hub, written, revision):
    commit = hub.commit(Path("repo"), revision)
    source = resolve(f"hf://org/repo@{written}/onnx/model.onnx")
    assert source.revision == commit
    assert_whole(materialise(source), source)


def test_a_damaged_copy_is_fetched_again(hub):
    source = resolve(ADDRESS)
    data = materialise(source).parent / "data/w.bin"
    data.write_bytes(bytes(data.stat().st_size))
    hub.downloads.clear()
    assert_whole(materialise(source), source)
    assert hub.downloads == ["onnx/data/w.bin"]


@pytest.mark.parametrize(
    ("spoil", "error"), [(lambda data: b"", Transient), (lambda data: data[::-1], IntegrityError)]
)
def test_a_bad_download_is_never_kept(hub, spoil, error):
    whole, hub.spoil = hub.spoil, spoil
    with pytest.raises(error):
        resolve(ADDRESS)
    hub.spoil = whole
    source = resolve(ADDRESS)
    hub.spoil = spoil
    with pytest.raises(error):
        materialise(source)
    assert list((cache_root() / "sources/partial").iterdir()) == []
    hub.spoil = whole
    assert_whole(materialise(source), source)


def test_a_download_waits_its_turn_and_resumes(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 10)
    source, events, cuts = resolve(ADDRESS), [], [50]
    hub.busy, hub.spoil = 2, lambda data: data[: cuts.pop()] if cuts else data
    assert_whole(materialise(source, progress=events.append), source)
    assert (hub.busy, hub.downloads[1:]) == (0, ["onnx/data/w.bin", "onnx/data/w.bin from 50"])
    assert (events[1].done, events[-1].done) == (10, source.files[1].size)


@pytest.mark.parametrize("lfs", [True, False])
def test_commits_of_64_digits(hub, lfs):
    hub.digits, hub.lfs = 64, lfs
    commit = hub.commit(Path("repo"))
    source = resolve(ADDRESS)
    assert (source.revision, source.sha256) == (commit, resolve(str(model())).sha256)
    hub.status = 503
    assert_whole(materialise(resolve(ADDRESS.replace("repo/", f"repo@{commit}/"))), source)


@pytest.fixture
def xet(hub, monkeypatch):
    """The real hf_xet, which takes its settings when a session begins."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(Path("xet").absolute()))
    monkeypatch.setenv("HF_XET_CLIENT_RETRY_MAX_ATTEMPTS", "0")
    hub.xet = True
    yield hub
    _xet.abort_xet_session()


@pytest.mark.parametrize("status", [200, 403, 404, 500])
def test_a_xet_download_is_tried_again_and_then_explained(xet, status):
    xet.xet_faults, events = [status] * 100, []
    with pytest.raises(
        Transient, match=r"(?s)model.onnx: .* Xet storage failed.*HF_HUB_DISABLE_XET"
    ) as raised:
        resolve(ADDRESS)
    assert "xet_secret" not in str(raised.value)
    del xet.xet_faults[(100 - len(xet.xet_faults)) // 3 :]  # enough to fail one try
    source = resolve(ADDRESS)
    assert_whole(materialise(source, progress=events.append), source)
    assert (xet.downloads, xet.xet_faults) == ([], [])
    assert events[-1].done >= source.files[1].size


def test_a_mirror_that_announces_xet_but_has_none(xet):
    xet.xet = "without tokens"
    with pytest.raises(Transient, match="HF_HUB_DISABLE_XET"):
        resolve(ADDRESS)


def test_a_full_disk_is_not_blamed_on_xet(xet):
    source = resolve(ADDRESS)
    code = (
        "import pickle, resource, sys; from farm.graph.sources.resolve import materialise\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({source.files[1].size - 1},) * 2)\n"
        "materialise(pickle.load(sys.stdin.buffer))"
    )
    environment = os.environ | {"HF_HUB_DISABLE_XET": "0"}
    # The limit would also cut the bytecode that Python caches, and break later imports.
    command = [sys.executable, "-B", "-c", code]
    ran = subprocess.run(command, input=pickle.dumps(source), env=environment, capture_output=True)
    assert b"cannot take a download: File too large" in ran.stderr


def fill_hub_cache(hub):
    names = ("onnx/model.onnx", "onnx/data/w.bin")
    paths = [Path(hf_hub_download("org/repo", name, endpoint=hub.endpoint)) for name in names]
    hub.downloads.clear()
    return paths


def test_the_users_hub_cache_spares_a_download_unless_it_is_damaged(hub, another_machine):
    _, data = fill_hub_cache(hub)
    source = resolve(ADDRESS)
    assert_whole(materialise(source), source)
    assert hub.downloads == []
    data.write_bytes(bytes(data.stat().st_size))
    another_machine()
    assert_whole(materialise(source), source)
    assert hub.downloads == ["onnx/data/w.bin"]


def test_an_edited_hub_cache_is_not_taken_where_the_hub_gives_no_hash(hub):
    hub.lfs = False
    _, data = fill_hub_cache(hub)
    data.write_bytes(bytes(data.stat().st_size))
    assert resolve(ADDRESS).sha256 == resolve(str(model())).sha256


@pytest.mark.parametrize("leave", ["commit", "HF_HUB_OFFLINE"])
def test_the_users_hub_cache_serves_without_the_hub(hub, leave, monkeypatch):
    fill_hub_cache(hub)
    hub.status, events, commit = 503, [], hub.revisions["main"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", leave == "HF_HUB_OFFLINE")
    address = ADDRESS.replace("repo/", f"repo@{commit}/") if leave == "commit" else ADDRESS
    source = resolve(address, progress=events.append)
    assert (source.revision, source.sha256) == (commit, resolve(str(model())).sha256)
    assert "from the hub's cache" in events[-1].name
    assert_whole(materialise(source), source)


@pytest.mark.parametrize(("status", "error"), [(503, Transient), (403, BadInput)])
def test_a_worker_tells_an_outage_from_a_refusal(hub, status, error):
    source, hub.status = resolve(ADDRESS), status
    with pytest.raises(error, match=f"status {status}"):
        materialise(source)


def test_a_gated_repository(hub, monkeypatch):
    hub.token = TOKEN
    for wrong in (None, "hf_wrong"):
        with pytest.raises(
            BadInput, match=f"licence at {hub.endpoint}/org/repo .*--api-key or HF_TOKEN"
        ) as caught:
            resolve(ADDRESS, token=wrong)
        assert "hf_" not in str(caught.value)
    with pytest.raises(BadInput, match="characters that no token has") as caught:
        resolve(ADDRESS, token=f"{TOKEN}\nmore")
    assert TOKEN not in str(caught.value)
    source = resolve(ADDRESS, token=f"{TOKEN}\n")
    assert not any(TOKEN.encode() in p.read_bytes() for p in cache_root().rglob("*") if p.is_file())
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert_whole(materialise(source), source)


def test_another_machine_gets_the_saved_login_only_for_a_graph_that_needs_it(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    local, public = resolve(str(model("local"))), resolve(ADDRESS)
    assert [token_for(source, None) for source in (local, public)] == [None, None]
    assert token_for(local, "hf_given") is None
    hub.token = TOKEN
    assert token_for(public, None) == TOKEN


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://org/other/model.onnx", 'repository "org/other" does not exist'),
        ("hf://org/repo@v9/onnx/model.onnx", 'no revision "v9"'),
        ("hf://org/repo/model.onnx", 'no file "model.onnx"'),
        ("hf://org/repo/onnx/unrelated.bin", "hf://org/repo/onnx/unrelated.bin: is not an ONNX graph"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, address, cause):
    with pytest.raises(BadInput, match=cause):
        resolve(address)


def test_external_data_on_the_hub_must_be_whole(hub):
    data = Path("repo/onnx/data/w.bin")
    for spoil, cause in ((lambda: data.write_bytes(b"1"), "is too short"), (data.unlink, "is missing")):
        spoil()
        hub.commit(Path("repo"))
        with pytest.raises(BadInput, match=f'"data/w.bin" {cause}'):
            resolve(ADDRESS)


@pytest.mark.parametrize("fault", [(429, {"Retry-After": 40}), (503, {}), None])
def test_pinning_waits_as_the_hub_asks_and_gets_the_new_commit(hub, fault, monkeypatch):
    resolve(ADDRESS)
    model(seed=1)
    commit, hub.faults, pauses = hub.commit(Path("repo")), [fault], []
    monkeypatch.setattr(_http.time, "sleep", pauses.append)
    assert resolve(ADDRESS).revision == commit
    assert len(pauses) == 1 and (pauses[0] >= 40) == (fault is not None and fault[0] == 429)


@pytest.mark.parametrize("seen_by", [lambda hub: resolve(ADDRESS), fill_hub_cache], ids=["farm", "hub cache"])
@pytest.mark.parametrize("fault", [(429, {}), (500, {}), (522, {}), (200, {}), None])
def test_a_branch_is_never_taken_from_a_cache_while_the_hub_fails(hub, seen_by, fault):
    seen_by(hub)
    hub.faults = [fault] * 100
    with pytest.raises(Transient, match=ADDRESS):
        resolve(ADDRESS)


def test_an_earlier_answer_serves_under_hf_hub_offline(hub, monkeypatch):
    source, events = resolve(ADDRESS), []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert resolve(ADDRESS, progress=events.append) == source and not hub.requests
    assert [(event.activity, source.revision in event.name) for event in events] == [("warning", True)]


def test_an_unreachable_hub(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Transient, match=r"(?s)cannot be reached.*HF_HUB_OFFLINE=1"):
        resolve(ADDRESS)


def test_the_real_hub():
    source = resolve("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    assert len(source.revision) == 40
    assert {(t.dtype, t.shape, t.shape_tensor) for t in source.info.inputs} == {
        ("int64", ("batch_size", "sequence_length"), False)
    }
    assert hash_file(materialise(source)) == source.sha256


def test_s3(s3_url, another_machine):
    def upload(seed):
        folder = model(seed=seed).parent
        for name in ("model.onnx", "data/w.bin"):
            bucket.upload(name, folder / name)

    bucket, address, events = S3Backend(s3_url), f"{s3_url}/model.onnx", []
    with pytest.raises(BadInput, match=f"{address}: the object does not exist"):
        resolve(address)
    upload(seed=0)
    source = resolve(address, progress=events.append)
    assert resolve(address, progress=events.append) == source
    assert_whole(materialise(source, progress=events.append), source)
    assert downloaded(events) == ["model.onnx", "w.bin"]
    upload(seed=1)
    assert resolve(address).sha256 == resolve(str(model(seed=1))).sha256 != source.sha256
    another_machine()
    with pytest.raises(FarmError, match=r"w\.bin has changed since the build was planned"):
        materialise(source)


def test_a_worker_waits_out_an_outage_of_the_graphs_bucket(s3_url, s3_endpoint, another_machine, monkeypatch):
    S3Backend(s3_url).upload("m.onnx", Path(graphs.matmul("m.onnx")))
    source, faults = resolve(f"{s3_url}/m.onnx"), [503]
    another_machine()
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        proxy.rule = lambda *request: faults.pop() if faults else None
        assert_whole(materialise(source), source)
    assert len(proxy.requests) == 2
