"""What newcomers type, and whether the answer leads them on."""

import subprocess
from pathlib import Path

import pytest

import farm
from farm.cli.main import COMMANDS
from farm.errors import BadInput, IntegrityError, StoreUnavailable
from farm.records import Range
from farm.store import layout
from farm.store.signing import load_keys
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.deploy import DEVICE
from tests.support.faults import interrupted
from tests.support.jobs import model, write_jobs
from tests.support.releases import make_entry, publish


@pytest.fixture
def prod(store, monkeypatch):
    monkeypatch.setenv("FARM_STORE", store.url)
    publish(store, make_entry(store), channel="prod")
    return store


@pytest.mark.parametrize("address", ["s3:/engines/prod", "s3:engines/prod", Path("s3://engines/prod")])
def test_a_bucket_that_lacks_a_slash_is_not_taken_for_a_folder(address, prod):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    for act in (
        lambda: farm.build(store=address),
        lambda: farm.pull("m", store=address, device=DEVICE),
        lambda: farm.mirror(prod, address, channel="prod"),
        lambda: farm.inspect(address),
    ):
        with pytest.raises(BadInput, match=r"lacks a slash.*s3://engines/prod"):
            act()
    assert not list(Path().glob("s3*"))


def test_a_wrong_channel_or_store_is_told_from_an_empty_one(prod):
    for command, code in (["ls"], 0), (["pull", "m", "--target", "t"], 3):
        ran = farm_cli(*command, "--channel", "prd", code=code)
        assert 'Did you mean "prod"?' in ran.out + ran.err
        ran = farm_cli(*command, "--store", "nope", code=code)
        assert f"There is no store at {Path('nope').absolute()}" in ran.out + ran.err
    assert "--models all --channel prd" in farm_cli("ls", "--channel", "prd").out
    assert "all 64 digits" in farm_cli("diff", "8c554921", "prod", code=2).err


def test_an_outage_while_looking_for_a_likely_channel_changes_no_answer(prod):
    def down():
        raise StoreUnavailable("down")

    with pytest.raises(farm.NoEngineFits, match='no channel "prd"'):
        farm.pull("m", store=interrupted(prod, "list", layout.CHANNELS, down), channel="prd", target="t")


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("cache --max-size 20", "20GiB"),
        ("cache --older-than 30", "30d"),
        ("submit net det", "--models net,det"),
        ("history prod", "--channel prod"),
        ("rollback prod", "--channel prod"),
        ("pull --models=net", "pull MODEL..."),
        ("diff a b c", "takes no argument c."),
        ("pull m --device L4", "--target NAME"),
    ],
)
def test_a_slip_on_the_command_line_gets_its_correction(typed, advice, prod):
    assert advice in farm_cli(*typed.split(), code=2).err


def test_zero_and_a_count_of_bytes_need_no_unit():
    assert "holds 0 B" in farm_cli("cache", "--max-size", "1073741824", "--older-than", "0").out


def test_help_cuts_off_no_name_in_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    assert "--trt-forward-compatible" in farm_cli("submit", "--help").out
    assert not [name for names in COMMANDS.values() for name in names if "…" in farm_cli(name, "-h").out]


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"builder": {"workspace": 4096}}, "only 4096 bytes. Give a unit"),
        ({"onnx": {"fp32": "m.onnx"}}, "Did you mean ../m.onnx?"),
        ({"files": ["data/labels.txt"]}, "Did you mean ../data/labels.txt?"),
    ],
)
def test_a_slip_in_a_job_file_gets_its_correction(keys, advice):
    Path("data").mkdir()
    Path("data/labels.txt").touch()
    write_jobs({"m": model(graphs.relu(Path("m.onnx"))) | keys})
    assert advice in farm_cli("plan", code=2).err


def test_what_cannot_be_built_here_says_what_would_help():
    targets = {
        "old": {"runtime": "tensorrt-rtx", "cc": "8.9", "version": "1.4"},
        "b200": {"runtime": "tensorrt", "gpu": "B200"},
    }
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, targets)
    ran = farm_cli("build", "--upgrade", code=1)
    assert "Change the target's version" in ran.err and "--upgrade" not in ran.err
    assert "--address" in ran.err and "--allow-partial" not in ran.out


def test_a_submit_names_its_store_and_keeps_the_default_one_out_of_git():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    assert 'Channel "latest" of .farm/store is now' in farm_cli("build").out
    subprocess.run(["git", "init", "-q"], check=True)
    untracked = subprocess.check_output(["git", "status", "--short"], text=True)
    assert "m.onnx" in untracked and ".farm" not in untracked


def test_fewer_shapes_are_warned_of_and_more_are_not(prod):
    for channel, most in ("wide", 32), ("narrow", 4):
        profiles = ({"x": Range(min=(1, 3), opt=(2, 3), max=(most, 3))},)
        publish(prod, make_entry(prod, profiles=profiles), channel=channel)
    assert farm.diff("narrow", "wide").changes[0].narrowed == ()
    warning = 'fewer shapes for m: "x" took [1, 3] to [32, 3], and now takes [1, 3] to [4, 3]'
    assert warning in farm_cli("diff", "wide", "narrow").out
    assert warning in farm_cli("promote", "narrow", "wide", "--allow", "interface").out


def test_a_wrong_key_is_told_from_an_altered_step(store):
    ours, theirs = farm.keygen("ours"), farm.keygen("theirs")
    publish(store, make_entry(store), keys=load_keys("theirs"))
    with pytest.raises(IntegrityError, match=f"names key {theirs.id[:12]}, and you trust {ours.id[:12]}"):
        farm.ls(store=store, trust="ours.pub")
    key = layout.channel_key("latest")
    store.backend.write(key, store.backend.read(key).data.replace(b'"submit"', b'"rm"'))
    with pytest.raises(IntegrityError, match="was altered"):
        farm.ls(store=store, trust="theirs.pub")


def test_a_rollback_says_when_gc_took_its_steps(prod):
    publish(prod, make_entry(prod, b"newer"), channel="prod")
    farm.gc(keep=1, grace=0, yes=True)
    assert "gc removed the steps before 2" in farm_cli("rollback", "--channel", "prod", code=2).err
