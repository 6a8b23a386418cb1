"""Classic TensorRT and checks, with real Polygraphy over the stand-ins of tests/support/standin."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.driver.publish import publish
from farm.store import layout
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, standin_engine, statuses, write_jobs
from tests.support.networks import overflowing
from tests.support.toolchains import set_all, standin_machine

L4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def become(gpus="NVIDIA L4:8.9", versions=("10.16.1.11",)):
        set_all(monkeypatch, standin_machine(tmp_path, gpus, versions))

    become()
    return become


def test_a_host_with_mixed_gpus_builds_each_engine_on_its_own(machine):
    machine("Tesla T4:7.5,NVIDIA A10G:8.6,NVIDIA L40S:8.9", ("10.16.1.11", "11.4.0.106"))
    same_cc = {"runtime": "tensorrt", "version": "10", "same_cc_compatible": True}
    targets = {
        "l4": same_cc | {"gpu": "L4"},
        "l40s": same_cc | {"gpu": "L40S"},
        "any": {"runtime": "tensorrt", "gpu": "A10G", "ampere_plus": True, "forward_compatible": True},
    }
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, targets)
    assert [build.targets for build in farm.build().builds] == [("l4", "l40s"), ("any",)]
    anywhere, l4, l40s = entries()
    assert l4.sha256 == l40s.sha256
    for entry, expected in [
        (l4, ("NVIDIA L40S", "10.16.1.11", "SAME_COMPUTE_CAPABILITY", ["TF32"])),
        (anywhere, ("NVIDIA A10G", "11.4.0.106", "AMPERE_PLUS", ["TF32", "VERSION_COMPATIBLE"])),
    ]:
        engine = standin_engine(entry)
        assert (engine["gpu"], engine["version"], engine["hardware"], engine["flags"]) == expected
        assert (entry.built_for.gpu, entry.built_for.version) == expected[:2]
    assert (anywhere.built_for.host_code, l4.built_for.host_code) == (True, False)


def test_weak_typing_uses_the_builders_flag_only_where_there_is_one(machine):
    machine(versions=("10.16.1.11", "11.4.0.106"))
    weak = model(graphs.matmul(Path("m.onnx")), precision="fp16", builder={"strongly_typed": False})
    write_jobs({"m": weak}, {"l4": L4["l4"] | {"version": ["10", "11"]}})
    farm.build()
    ten, eleven = map(standin_engine, entries())
    assert (ten["strongly_typed"], ten["flags"]) == (False, ["FP16", "TF32"])
    assert (eleven["strongly_typed"], eleven["flags"]) == (True, ["TF32"])
    assert len(eleven["graph"]) < 0.6 * len(ten["graph"])


def test_timing_caches_are_shared_and_a_bad_one_is_dropped(machine):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, L4)
    backend = open_store(None).backend

    def timings_seen():
        assert statuses(farm.build(rebuild=True)) == ["built"]
        return standin_engine(entries()[0])["timings"]

    assert [timings_seen(), timings_seen()] == [0, 1]
    (cache,) = backend.list(f"{layout.HINTS}timing/")
    backend.write(cache.key, b"rubbish")
    assert timings_seen() == 0
    assert backend.read(cache.key).data == b"timed\n"


def test_an_external_target_is_built_on_the_device_and_then_cached(machine, monkeypatch):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"edge": L4["l4"] | {"external": True}})
    assert statuses(farm.submit()) == ["external"]
    assert statuses(farm.build(targets="edge")) == ["built"]
    monkeypatch.delenv("STANDIN_GPUS")
    assert statuses(farm.submit()) == ["cached"]


def test_a_check_compares_the_engine_with_the_graph(machine):
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")), precision="fp16")}, L4)
    assert farm.build(require_check="compared").builds[0].checked == {"8.9": "compared"}
    (entry,) = entries()
    (check,) = entry.checks
    assert (check.gpu, check.version, entry.unchecked) == ("NVIDIA L4", "10.16.1.11", ())
    assert 0 < check.errors["y"].max_rel < 0.01


def test_an_engine_that_overflows_is_never_published_or_cached(machine, monkeypatch):
    graph = overflowing(Path("m.onnx"))
    write_jobs({"m": model(graph, precision=["fp16", "fp32"], analyze=False)}, L4)
    result = farm.build()
    assert statuses(result) == ["failed", "built"]
    assert "wrong results on NVIDIA L4" in result.builds[0].error
    assert "opt case (x [2, " in farm.logs(result.builds[0].log).text
    assert entries() == []
    monkeypatch.delenv("STANDIN_GPUS")
    exact = {"l4": L4["l4"] | {"version": "10.16.1.11"}}
    write_jobs({"m": model(graph, precision=["fp16", "fp32"], verify={"atol": 1e30}, analyze=False)}, exact)
    assert statuses(farm.build()) == statuses(farm.plan()) == ["failed", "cached"]


def test_a_changed_tolerance_checks_again_without_a_build(machine):
    graph = graphs.matmul(Path("m.onnx"))

    def status(**verify):
        write_jobs({"m": model(graph, precision="fp16", verify=verify)}, L4)
        return statuses(farm.build())

    assert status(atol=1e-9) == ["failed"]
    assert status(atol=0.5) == ["cached"]
    (entry,) = entries()
    assert entry.reaches("compared")
    assert status(atol=1e-9) == ["failed"]
    assert entries() == [entry]


def test_the_users_expected_outputs_are_the_reference(machine):
    graph, x = graphs.relu(Path("m.onnx")), np.array([[1, -2, 3, -4]], np.float32)
    write_jobs({"m": model(graph, verify={"inputs": "../samples.npz"})}, L4)
    np.savez("samples.npz", x=x, y=x)
    assert "for the samples case" in farm.build().builds[0].error
    np.savez("samples.npz", x=x, y=np.maximum(x, 0))
    assert statuses(farm.build()) == ["cached"]
    np.savez("samples.npz", z=x)
    assert '"z"' in farm_cli("plan", code=2).err


def unchecked_release(graph, **keys):
    """A release whose checks never happened, as when the cluster had no such GPU."""
    write_jobs({"m": model(graph, precision="fp16", **keys)}, L4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("farm.driver.pools.Pools.gpu_nodes", lambda self: [])
        assert "not met on CC 8.9" in farm.build(require_check="loaded").builds[0].error
        farm.build()
    assert [(entry.checks, entry.unchecked) for entry in entries()] == [((), ("8.9",))]


@pytest.mark.parametrize("later", ["verify", "submit"])
def test_a_check_is_added_later_in_a_new_step(machine, later):
    unchecked_release(graphs.matmul(Path("m.onnx")))
    (before,) = entries()
    assert farm_cli(later, "--json").json["sequence"] == 2
    (after,) = entries()
    assert (after.sha256, after.unchecked, after.checks[0].level) == (before.sha256, (), "compared")
    assert farm_cli(later, "--json").json["sequence"] == 2


@pytest.mark.parametrize("later", ["verify", "submit"])
def test_a_published_engine_that_proves_wrong_is_withdrawn(machine, later):
    unchecked_release(overflowing(Path("m.onnx")), analyze=False)
    farm_cli(later, code=1)
    assert entries() == []


def test_verify_without_the_graph_only_loads(machine):
    unchecked_release(graphs.matmul(Path("m.onnx")))
    Path("m.onnx").rename("moved.onnx")
    assert farm.verify().engines[0].checked == {"8.9": "loaded"}
    assert "graph was not at hand" in entries()[0].checks[0].note
    assert farm.verify(onnx="moved.onnx").engines[0].checked == {"8.9": "compared"}
    machine("Tesla T4:7.5")
    assert "T4" in farm_cli("verify", code=3).err


def test_only_the_engines_own_fault_is_a_verdict(machine, monkeypatch):
    unchecked_release(graphs.matmul(Path("m.onnx")))
    for trouble, withdrawn in [("CUDA_ERROR_NO_DEVICE", False), ("TensorRT cannot load the engine", True)]:
        monkeypatch.setenv("STANDIN_TROUBLE", trouble)
        (engine,) = farm.verify().engines
        assert trouble in engine.error
        assert (engine.withdrawn, entries() == []) == (withdrawn, withdrawn)


def test_a_check_without_a_reference_does_not_clear_a_failed_comparison(machine):
    graph = graphs.matmul(Path("m.onnx"))
    write_jobs({"m": model(graph, precision="fp16", verify={"atol": 1e-9})}, L4)
    farm.build()
    shutil.rmtree(".farm/store/references")
    write_jobs({"m": model(graph, precision="fp16", verify={"atol": 0.5})}, L4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("farm.graph.accuracy.memory.available_memory", lambda: 0)
        assert statuses(farm.build()) == ["failed"]
    assert farm.build().builds[0].checked == {"8.9": "compared"} and len(entries()) == 1


def test_a_later_failure_counts_in_every_slot_and_channel_until_a_pass_clears_it(machine, monkeypatch):
    shared = {gpu: {"runtime": "tensorrt", "gpu": gpu, "same_cc_compatible": True} for gpu in ("L4", "L40S")}
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")))}, shared)
    farm.build()
    for channel in ("prod", "spare"):
        farm.promote("latest", channel)
    monkeypatch.setenv("STANDIN_TROUBLE", "TensorRT cannot run the engine")
    assert not farm.verify(recheck=True).ok
    monkeypatch.delenv("STANDIN_TROUBLE")
    assert statuses(farm.build(channel="prod", targets="L4")) == ["failed"]
    assert entries(channel="prod") == []
    assert farm.verify(channel="spare", recheck=True).ok
    assert statuses(farm.build(channel="prod")) == ["cached"]


def test_a_running_submit_does_not_bring_back_what_was_withdrawn_meanwhile(machine, monkeypatch):
    async def unchecked(run, outcome):
        return outcome

    unchecked_release(overflowing(Path("m.onnx")), analyze=False)
    monkeypatch.setattr("farm.driver.engine.check", unchecked)
    monkeypatch.setattr("farm.api.submit.publish", lambda *made: farm.verify() and publish(*made))
    assert statuses(farm.build()) == ["failed"]
    assert entries() == []


def test_each_device_builds_its_own_version_of_an_external_target(machine):
    edge = {"edge": L4["l4"] | {"external": True, "version": ["10", "11"]}}
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, edge)
    assert statuses(farm.build()) == ["built", "external"]
    machine(versions=("11.4.0.106",))
    assert statuses(farm.build()) == ["cached", "built"]
    assert len(entries()) == 2


def test_a_version_is_the_newest_that_has_the_gpu_and_then_sticks_to_its_slot(machine):
    graph = graphs.relu(Path("m.onnx"))
    machine("Tesla V100:7.0,NVIDIA L4:8.9", ("10.4.0.26", "10.16.1.11"))
    write_jobs({"m": model(graph)}, {"old": L4["l4"] | {"gpu": "V100"}})
    assert farm.plan().builds[0].version == "10.4.0.26"
    write_jobs({"m": model(graph, precision=["fp16", "fp32"])}, L4)
    machine(versions=("10.4.0.26",))
    farm.build()
    machine(versions=("10.4.0.26", "10.16.1.11"))
    farm.build(upgrade=True, precision="fp32")
    assert [build.version for build in farm.plan().builds] == ["10.4.0.26", "10.16.1.11"]
