"""What a fault means for the channels that a run was not asked to move. The GPU is a stand-in."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.store.channels import read_step
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, write_jobs
from tests.support.networks import overflowing
from tests.support.releases import make_entry, publish
from tests.support.toolchains import set_all, standin_machine

L4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}
SAMPLES = {"inputs": "../samples.npz"}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Put an fp16 engine that overflows into `latest` and `prod`, with no analysis and no check."""
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))
    np.savez("samples.npz", x=np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32))

    def make(sign_key=None, **keys):
        write_jobs({"m": model(overflowing(Path("m.onnx")), precision="fp16", analyze=False, **keys)}, L4)
        with monkeypatch.context() as patch:
            patch.setattr("farm.driver.pools.Pools.gpu_nodes", lambda self: [])
            digest = farm.build().manifest
        farm.promote(digest, "prod", allow="unmeasured", sign_key=sign_key)

    return make


def advised(shown):
    (line,) = (line for line in shown.splitlines() if "To withdraw it:" in line)
    return shlex.split(line.partition("farm ")[2])


@pytest.mark.parametrize("command", ["build", "verify"])
def test_an_engine_that_is_wrong_on_its_own_samples_leaves_every_channel(release, command):
    release(verify=SAMPLES)
    [wrong] = entries()
    ran = farm_cli(command, code=1)
    assert 'Withdrawn from channel "prod" too' in ran.err and "never run" not in ran.out
    assert entries() == entries(channel="prod") == []
    for channel in ("latest", "prod"):  # so that a device goes back to an earlier release
        assert read_step(open_store(None), channel).step.withdrawn == (wrong.sha256[:12],)


@pytest.mark.parametrize("command", ["build", "verify"])
def test_made_up_inputs_take_it_off_no_other_channel_unasked(release, command):
    release()
    shown = farm_cli(command, code=1).err
    assert entries() == [] and len(entries(channel="prod")) == 1
    assert 'Channel "prod" still serves m fp16' in shown
    farm_cli(*advised(shown))
    assert entries(channel="prod") == []


@pytest.mark.parametrize(("command", "keys"), [("build", {"verify": SAMPLES}), ("verify", {})])
def test_a_rollout_of_a_wrong_engine_ends(release, command, keys):
    release(**keys)
    [wrong] = entries()
    stable = publish(open_store(None), make_entry(open_store(None)), channel="live").manifest.engines
    farm.promote("latest", "live", percent=5, allow=["unmeasured", "lost-target"])
    shown = farm_cli(command, code=1).err
    if keys:
        assert read_step(open_store(None), "live").step.withdrawn == (wrong.sha256[:12],)
    else:
        assert "To withdraw it:  farm rollback --channel live" in shown
        farm.rollback(channel="live")
    assert (tuple(entries(channel="live")), farm.ls(channel="live").rollout) == (stable, None)


def test_a_wrong_part_takes_the_others_out_of_every_channel(release, monkeypatch):
    parts = {"good": model(graphs.matmul(Path("g.onnx"))), "bad": model(overflowing(Path("b.onnx")))}
    write_jobs(
        {"m": {"parts": parts, "precision": ["fp16", "fp32"], "analyze": False, "verify": SAMPLES}}, L4
    )
    with monkeypatch.context() as patch:
        patch.setattr("farm.driver.pools.Pools.gpu_nodes", lambda self: [])
        farm.promote(farm.build().manifest, "prod", allow="unmeasured")
    ran = farm_cli("verify", "m.bad", code=1)
    assert 'The other parts of "m" go with it' in ran.out + ran.err
    for channel in ("latest", "prod"):
        assert [entry.precision for entry in entries(channel=channel)] == ["fp32", "fp32"]


def test_other_samples_than_the_entrys_own_take_it_off_no_other_channel(release):
    release()
    write_jobs({"m": model(Path("m.onnx"), precision="fp16", analyze=False, verify=SAMPLES)}, L4)
    (faulty,) = farm.build().faulty
    assert (faulty.channel, faulty.withdrawn, len(entries(channel="prod"))) == ("prod", False, 1)


def test_a_signed_channel_is_named_when_its_key_is_not_at_hand(release):
    key = str(farm.keygen("key").private_key)
    release(sign_key=key, verify=SAMPLES)
    shown = farm_cli("build", code=1).err
    assert len(entries(channel="prod")) == 1
    farm_cli(*(key if word == "KEY" else word for word in advised(shown)))
    assert entries(channel="prod") == []


@pytest.mark.parametrize("keys", [{"verify": SAMPLES}, {}], ids=["samples", "made up"])
def test_a_graph_that_the_analysis_refuses_is_treated_alike(keys):
    graph = graphs.save(
        Path("m.onnx"),
        [graphs.node("Log", ["x"], ["log"]), graphs.node("MatMul", ["log", "w"], ["y"])],
        *([graphs.tensor(name, graphs.FLOAT, ["n", 4])] for name in "xy"),
        {"w": np.full((4, 4), np.nan, np.float32)},
    )
    np.savez("samples.npz", x=np.ones((2, 4), np.float32))
    write_jobs({"m": model(graph, analyze=False, **keys)})
    farm.build()
    farm.promote("latest", "prod", allow="unmeasured")
    write_jobs({"m": model(graph, **keys)})
    result = farm.build()
    assert not result.ok and entries() == []
    assert [(each.channel, each.withdrawn) for each in result.faulty] == [("prod", bool(keys))]
    assert (entries(channel="prod") == []) == bool(keys)
    for command in (["promote", "latest@1", "other"], ["rollback", "--channel", "latest", "--to", "1"]):
        assert "was refused by the analysis" in farm_cli(*command, code=2).err
    assert "no earlier release" in farm_cli("rollback", "--channel", "latest", code=2).err
