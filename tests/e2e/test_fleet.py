"""Matching builds to GPU nodes on a real Ray cluster. The GPUs and classic TensorRT are stand-ins."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

import farm
from tests.support import graphs
from tests.support.cli import FARM, farm_cli
from tests.support.cluster import eventually, ray_cluster
from tests.support.jobs import entries, model, standin_engine, statuses, write_jobs
from tests.support.toolchains import ROOT, set_all, standin_machine

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fleet")]
CLUSTER_FILE = (ROOT / "cluster.yaml").read_text()


def classic(gpu, **keys):
    return {"runtime": "tensorrt", "gpu": gpu, **keys}


@pytest.fixture(scope="module")
def running():
    with ray_cluster(CLUSTER_FILE) as cluster:
        cluster.add("head", num_cpus=0)
        cluster.add("mixed", standin_machine(cluster.folder, "Tesla T4:7.5,NVIDIA L4:8.9"), num_gpus=2)
        cluster.add(
            "h100", standin_machine(cluster.folder, "NVIDIA H100 80GB HBM3:9.0", ["11.4.0.106"]), num_gpus=1
        )
        yield cluster


@pytest.fixture
def cluster(running, monkeypatch):
    set_all(monkeypatch, running.settings)
    return running


def test_each_engine_is_built_and_checked_on_a_gpu_that_may(cluster):
    targets = {
        "l4": classic("L4"),
        "t4": classic("T4"),
        "h100": classic("H100"),
        "b200": classic("B200"),
        "old": classic("H100", version="10.9"),
        "orin": classic("Jetson AGX Orin", external=True),
    }
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")))}, targets)
    ran = farm_cli("submit", "--address", cluster.address, "--allow-partial", "--json", code=1, process=True)
    assert statuses(ran.json) == ["built"] * 3 + ["unschedulable"] * 2 + ["external"]
    error = ran.json["builds"][3]["error"]
    assert "needs TensorRT and B200 (CC 10.0)" in error and "L4 (CC 8.9), T4 (CC 7.5)" in error
    assert "autoscaler" not in ran.err
    found = {e.target: (standin_engine(e)["gpu"], e.built_for.version, e.checks[0].gpu) for e in entries()}
    assert found == {
        "l4": ("NVIDIA L4", "10.16.1.11", "NVIDIA L4"),
        "t4": ("Tesla T4", "10.16.1.11", "Tesla T4"),
        "h100": ("NVIDIA H100 80GB HBM3", "11.4.0.106", "NVIDIA H100 80GB HBM3"),
    }
    # Nothing has changed, and no cluster is needed to know it.
    assert statuses(farm.submit(targets="l4,t4,h100", address="127.0.0.1:9")) == ["cached"] * 3


def test_a_node_that_the_autoscaler_can_supply_is_waited_for(cluster):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"t": classic("A10G", version="10")})
    ran = farm_cli("submit", "--address", cluster.address, "--wait", "1s", "--json", code=1, process=True)
    assert "did not supply such a node in time" in ran.json["builds"][0]["error"]
    kind = yaml.safe_load(CLUSTER_FILE)["available_node_types"]["a10g"]
    with subprocess.Popen(
        [*FARM, "submit", "--address", cluster.address, "--json"], stdout=subprocess.PIPE
    ) as driver:
        assert eventually(cluster.pending_groups, "a request") == [{"0": {"GPU": 1.0}}]
        cluster.add("new", standin_machine(Path.cwd(), "NVIDIA A10G:8.6"), num_gpus=1, labels=kind["labels"])
        try:
            assert statuses(json.loads(driver.communicate()[0])) == ["built"]
        finally:
            cluster.remove("new", gracefully=True)
            eventually(lambda: cluster.evaluate("sum(n['Alive'] for n in ray.nodes())") == 3, "it to leave")
    assert cluster.pending_groups() == []


def test_an_analysis_wakes_the_gpu_node_that_its_build_needs_and_runs_there_with_no_cpus(monkeypatch):
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"t": classic("A10G", version="10.16.1.11")})
    kind = yaml.safe_load(CLUSTER_FILE)["available_node_types"]["a10g"]
    with ray_cluster(CLUSTER_FILE) as empty:
        empty.add("head", num_cpus=0)
        set_all(monkeypatch, empty.settings)
        with subprocess.Popen([*FARM, "submit", "--address", empty.address]) as driver:
            try:
                assert eventually(empty.pending_groups, "a request") == [{"0": {"GPU": 1.0}}]
                machine = standin_machine(Path.cwd(), "NVIDIA A10G:8.6")
                empty.add("new", machine, num_cpus=0, num_gpus=1, labels=kind["labels"])
                assert driver.wait() == 0
            finally:
                driver.kill()
    assert entries()[0].analysis
