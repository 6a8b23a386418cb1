"""What `files` stands for is the same on a disk, on the hub and on S3."""

from pathlib import Path

import pytest

import farm
from farm.errors import BadInput
from farm.graph.sources.side_files import find_files
from farm.store.backends.s3 import S3Backend
from farm.store.store import open_store
from farm.util.progress import silent
from tests.graph.sources.test_resolve import hub  # noqa: F401
from tests.support import graphs
from tests.support.jobs import entries, model, write_jobs

NAMES = [
    "a.json",
    "b.json",
    ".hidden.json",
    "voice.onnx.json",
    "m.onnx",
    "m.onnx_data",
    "tok/a.json",
    "tok/x/c.txt",
]


def fill(folder):
    for name in NAMES:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(name)
    return Path(folder).absolute()


@pytest.fixture(params=["disk", "hub", pytest.param("s3", marks=pytest.mark.s3)])
def root(request):
    if request.param == "disk":
        return str(fill("run [1]/export"))
    fill("tree/export")
    if request.param == "hub":
        request.getfixturevalue("hub").commit(Path("tree"))
        return "hf://org/repo/export"
    url = request.getfixturevalue("s3_url")
    for name in NAMES:
        S3Backend(url).write(f"export/{name}", name.encode())
    return f"{url}/export"


def test_patterns_folders_and_names(root):
    def found(item):
        return {
            name: path.read_text() for name, path in find_files(f"{root}/{item}", {}, None, silent).items()
        }

    assert found("tok/a.json") == {"a.json": "tok/a.json"} and found("m.onnx") == {"m.onnx": "m.onnx"}
    assert list(found("*.json")) == list(found("*")) == ["a.json", "b.json", "voice.onnx.json"]
    assert found("tok/*.json") == {"a.json": "tok/a.json"}
    assert found("*/a.json") == {"tok/a.json": "tok/a.json"}
    assert list(found("**/a.json")) == ["a.json", "tok/a.json"]
    assert list(found("tok/")) == ["tok/a.json", "tok/x/c.txt"]
    for item, words in [("*.jsn", "matches no file"), ("m.onnx*", "graphs"), ("c.json", "c.json")]:
        with pytest.raises(BadInput, match=words):
            found(item)


def test_side_files_come_from_the_commit_of_the_graph_and_then_need_no_hub(hub):  # noqa: F811
    Path("repo/config.json").write_text("first")
    first = hub.commit(Path("repo"))
    Path("repo/config.json").write_text("second")
    hub.commit(Path("repo"))
    for _ in range(2):
        found = find_files("hf://org/repo/*.json", {"hf://org/repo@main": first}, None, silent)
        assert found["config.json"].read_text() == "first"
        hub.status = 503


def test_a_submit_ships_what_a_pattern_on_the_hub_matches_and_follows_a_push(hub):  # noqa: F811
    write_jobs(
        {"m": model(graphs.relu(Path("m.onnx")), files=["hf://org/repo/*.json", "hf://org/repo/a.json"])}
    )
    for text in ("first", "second"):
        Path("repo/a.json").write_text(text)
        hub.commit(Path("repo"))
        farm.build()
        ((file,),) = (entry.files for entry in entries())
        assert (file.name, open_store(None).get_bytes(file.sha256)) == ("a.json", text.encode())
