"""The values of `builder.env` are stored and shown nowhere, and logs are private."""

import json
import shlex
from pathlib import Path
from urllib.parse import quote

import pytest

import farm
from farm.store import layout
from farm.store.logs import LogRecord, note_log
from farm.store.store import open_store
from farm.util.masking import mask
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.faults import snapshot
from tests.support.jobs import model, write_jobs
from tests.support.s3 import proxy_for

SECRET = "hunter2'hunter2\\ hunter2"
# What a builder with a talkative plugin does. With FAIL it gives up, in a line that is too long to show.
TALKATIVE = """
import os, sys
if "serve" in sys.argv:
    print(dict(os.environ), "the licence is " + os.environ.get("LICENCE", ""), sep="\\n", file=sys.stderr)
    if "FAIL" in os.environ:
        print("[E] error 1: the licence", os.environ["LICENCE"], "has expired", file=sys.stderr)
        os._exit(3)
"""


@pytest.fixture
def talkative(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(TALKATIVE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


def test_no_value_is_stored_or_shown(talkative):
    graph = graphs.relu(Path("m.onnx"))
    variables = {
        "good": {"LICENCE": SECRET, "LEVEL": 1},
        "bad": {"LICENCE": SECRET, "FAIL": 1},
        "long": {"LICENCE": "hunter2" * 100, "FAIL": 1},
    }
    write_jobs({name: model(graph, analyze=False, builder={"env": env}) for name, env in variables.items()})
    built = farm_cli("build", "--json", code=1)
    errors = {build["model"]: build["error"] for build in built.json["builds"]}
    for name in ("bad", "long"):
        assert "error 1: the licence ***LICENCE*** has expired" in errors[name]
    log = farm_cli("logs", "good").out
    assert "\n$ LEVEL=*** LICENCE=*** polygraphy convert" in log and "'LEVEL': '***'" in log
    assert "the licence is ***LICENCE***" in log and "min=[1, 4]" in log

    commands = [["plan"], ["models"], ["ls"], ["logs", "bad"], ["logs", "long"], ["report", "--out", "page"]]
    shown = [built, *(farm_cli(*words, *more) for words in commands for more in ([], ["--json"]))]
    assert [ran for ran in shown if "hunter2" in ran.out + ran.err] == []
    assert "has expired" in Path("page").read_text()
    files = [Path("page"), *Path(".farm").rglob("*"), *Path("cache").rglob("*")]
    assert [path for path in files if path.is_file() and b"hunter2" in path.read_bytes()] == []

    farm.mirror(".farm/store", "copy")
    farm.gc(keep=1, grace="0s", yes=True)
    assert farm.logs("good").text.strip() == log.strip() and farm.fsck().problems == ()
    for url in (".farm/store", "copy"):
        store = open_store(url)
        logs = [key for key in snapshot(store) if b"$ LEVEL" in store.backend.read(key).data]
        assert [layout.is_private(key) for key in logs] == [True] * (url != "copy")


@pytest.mark.parametrize("value", [SECRET, 'p"ss$wörd/+=', "hunter2"])
@pytest.mark.parametrize("spell", [str, repr, ascii, json.dumps, shlex.quote, lambda v: quote(v, safe="")])
def test_a_value_is_masked_however_it_is_quoted(value, spell):
    assert mask(f"got {spell(value)}.", [("A", value)]).replace('"', "").replace("'", "") == "got ***A***."


def test_a_short_value_is_masked_only_where_it_cannot_be_anything_else():
    variables = {"LEVEL": "1", "ON_FAILURE": "error", "DOOR_PIN": "4711", "USE_TOKEN": "1", "EMPTY": ""}
    text = "LEVEL=1 error 1 in [1, 14711] with 4711, ('ON_FAILURE', 'error')"
    expected = "LEVEL=*** error 1 in [1, 14711] with ***DOOR_PIN***, ('ON_FAILURE', '***')"
    assert mask(text, variables.items()) == expected


@pytest.mark.parametrize("env", [{"TOKEN=hunter2": None}, {"TOKEN:hunter2": None}, {"TOKEN": "hunter2\n"}])
def test_a_refusal_does_not_repeat_the_value(env):
    write_jobs({"m": model("m.onnx", builder={"env": env})})
    said = farm_cli("models", code=2).err
    assert "TOKEN" in said and "hunter2" not in said


@pytest.mark.parametrize(
    "keys",
    [
        "builder: {env: {TOKEN: *hunter2}}",
        "builder: {env: {TOKEN: !hunter2 }}",
        "profiles: {builder: {env: {TOKEN: hunter2}}}",
        "builder: {tf32: {env: {TOKEN: hunter2}}}",
    ],
)
def test_a_slip_near_a_value_does_not_show_it(keys):
    Path("job.yaml").write_text(f"models:\n  m:\n    onnx: m.onnx\n    {keys}\n")
    said = farm_cli("models", "--jobs", "job.yaml", code=2).err
    assert "job.yaml:4" in said and "hunter2" not in said


def test_a_config_in_python_does_not_show_a_value():
    keys = {"name": "m", "builder": {"env": {"T": "hunter2"}}}
    assert "hunter2" not in repr(farm.ModelConfig(onnx="m.onnx", **keys))
    with pytest.raises(ValueError, match="onnx") as refused:
        farm.ModelConfig(**keys)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("where", ["node", "file"])
def test_a_builder_does_not_get_the_variable_that_outweighs_tf32(talkative, monkeypatch, where):
    Path("vars").write_text("MINE=1\n" + "NVIDIA_TF32_OVERRIDE=0\n" * (where == "file"))
    if where == "node":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), analyze=False)})
    farm.build(env_file_path="vars")
    assert "'MINE'" in farm.logs("m").text and "TF32_OVERRIDE" not in farm.logs("m").text


def test_the_variables_in_the_heading_of_a_public_log_are_masked_when_it_is_shown(store):
    heading = f"A=1 EMPTY='' LICENCE={shlex.quote(SECRET)} Z={shlex.quote('x polygraphy hunter2')}"
    text = f"# TensorRT 10.16\n$ {heading} polygraphy convert --flag=1\n[E] 1: {SECRET} has expired\n"
    record = LogRecord(key="a" * 64, status="failed", log=store.put_bytes(text.encode()))
    store.backend.write(layout.log_key("m", record.key), record.encode())
    assert farm.logs("m", store=store).text.splitlines()[1:] == [
        "$ A=*** EMPTY=*** LICENCE=*** Z=*** polygraphy convert --flag=1",
        "[E] 1: ***LICENCE*** has expired",
    ]
    page = Path(farm.report(store=store).path).read_text()
    assert "has expired" in page and "hunter2" not in page


def test_a_reader_with_no_right_to_private_blobs_is_told_so_and_gets_a_report(
    s3_url, s3_endpoint, monkeypatch
):
    store = open_store(s3_url)
    note_log(
        store, "m", "a" * 64, "failed", store.put_bytes(b"no such operator", private=True), "fp16", ("t",)
    )
    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.rule = lambda method, path, headers: (403, "AccessDenied") if layout.PRIVATE in path else None
        assert "Logs are private" in farm_cli("logs", "m", "--store", s3_url, code=2).err
        page = Path(farm.report(store=s3_url).path).read_text()
    assert "Logs are private" in page and "no such operator" not in page


def test_a_log_record_names_a_public_blob_as_earlier_releases_require(store):
    log = store.put_bytes(b"no such operator", private=True)
    note_log(store, "m", "a" * 64, "failed", log, "fp16", ("t",))
    record = store.get_record(LogRecord, layout.log_key("m", "a" * 64))
    assert b"0.3 or later" in store.get_bytes(record.log.sha256)
    store.backend.delete(layout.blob_key(log.sha256, private=True))
    assert [problem.key for problem in farm.fsck(store=store).problems] == [layout.log_key("m", "a" * 64)]
