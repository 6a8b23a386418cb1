"""A cluster of separate hosts with Ray's real autoscaler, driven from a laptop that is none of its nodes.

The tests share the cluster, and the last one ends it. GPUs and classic TensorRT are stand-ins.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support import graphs
from tests.support.cli import FARM, farm_cli
from tests.support.cluster import eventually
from tests.support.hosts import Lan, local_network
from tests.support.jobs import model, statuses, write_jobs
from tests.support.toolchains import ROOT, standin_machine

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900), pytest.mark.xdist_group("hosts")]
HEAD, DASHBOARD = "head:6379", "http://head:8265"
GPUS = {"t4": "Tesla T4:7.5", "l4": "NVIDIA L4:8.9"}
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def launcher_config(instances):
    """The node types of the project's own file, on a cloud of hosts."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    kinds = {name: config["available_node_types"][name] for name in ("head", *GPUS, "h100")}
    for name, kind in kinds.items():
        kind.update(node_config={}, resources={"CPU": 0} if name == "head" else {"CPU": 0, "GPU": 1})
    provider = {"type": "external", "module": "tests.support.cloud.FileProvider", "folder": str(instances)}
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    return {
        **{key: config[key] for key in ("cluster_name", "max_workers", "head_node_type")},
        **{f"{name}_commands": [] for name in commands},
        "available_node_types": kinds,
        "provider": {**provider, "disable_node_updaters": True},
        "idle_timeout_minutes": 0.3,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }


@dataclass
class Site:
    lan: Lan
    store: str
    cloud: object = None
    worker: subprocess.Popen = None

    def __getattr__(self, host):
        return self.lan.hosts[host]

    def start(self, *words, host="laptop", variables=(), program=FARM):
        settings = {"FARM_STORE": self.store, "AWS_ENDPOINT_URL": f"http://{self.minio.address}:9000"}
        return self.lan.hosts[host].start(
            *program, *words, variables=settings | dict(variables), folder=Path.cwd(), **PIPES
        )

    def farm(self, *words, code=0, **options):
        return outcome(self.start(*words, "--json", **options), code)

    def objects(self, folder):
        return list((self.minio.home / "data" / self.store.removeprefix("s3://") / folder).glob("*"))


def outcome(process, code=0):
    out, err = process.communicate()
    assert process.returncode == code and "Traceback" not in err, out + err
    return json.loads(out or "null"), err


def interrupt(process):
    """`nsenter` passes no signal on."""
    psutil.Process(process.pid).children()[0].send_signal(signal.SIGINT)


def frozen_builder(host):
    builder = eventually(lambda: host.processes("__main__.py serve"), "a builder", 180)[0]
    builder.suspend()
    return builder


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ("ip", "nsenter", "minio"))):
        pytest.skip("needs root, iproute2 and MinIO")
    if subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode:
        pytest.skip("needs the right to make namespaces")
    from tests.support.cloud import Cloud, add_instance

    projects = [tmp_path_factory.getbasetemp()]
    with tempfile.TemporaryDirectory(prefix="h-", dir="/tmp") as folder, local_network(Path(folder)) as lan:
        site, instances = Site(lan, ""), lan.folder / "instances"
        minio, head, _ = lan.add("minio"), lan.add("head", projects), lan.add("laptop")
        (minio.home / "data" / "engines").mkdir(parents=True)
        account = {"MINIO_ROOT_USER": "AWS_ACCESS_KEY_ID", "MINIO_ROOT_PASSWORD": "AWS_SECRET_ACCESS_KEY"}
        settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        minio.start(
            "minio", "server", "data", variables=settings | {k: os.environ[v] for k, v in account.items()}
        )

        instances.mkdir()
        add_instance(instances, "head", "head", role="head")
        (head.home / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(launcher_config(instances)))
        options = f"--head --node-ip-address {head.address} --num-cpus 0 --dashboard-host {head.address}"
        options += (
            " --dashboard-agent-grpc-port 7001 --metrics-export-port 7002 --runtime-env-agent-port 7003"
        )
        options += " --autoscaling-config ~/ray_bootstrap_config.yaml --disable-usage-stats"
        settings = {
            "RAY_CLOUD_INSTANCE_ID": "head",
            "RAY_NODE_TYPE_NAME": "head",
            "RAY_enable_autoscaler_v2": "1",
        }
        settings["AUTOSCALER_UPDATE_INTERVAL_S"] = "1"
        assert head.start("ray", "start", *options.split(), variables=settings).wait() == 0, head.log

        def boot(name, kind):
            if kind not in GPUS:
                return None
            host = lan.add(name, projects)
            settings = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": kind}
            settings |= standin_machine(host.home, GPUS[kind])
            settings["PYTHONPATH"] += f":{ROOT}"
            host.start(*FARM, "worker", "--address", HEAD, "--cpus", "0", variables=settings)
            return host

        site.worker = lan.add("n1", projects).start(*FARM, "worker", "--address", HEAD, "--cpus", "1")
        logs = Path(f"/proc/{site.n1.pid}/root{lan.folder}/ray/ray")
        eventually(
            lambda: (
                site.worker.poll() is not None
                or any(
                    re.search("Raylet of id.*started", path.read_text())
                    for path in logs.glob("session_2*/logs/raylet.out")
                )
            ),
            "n1",
            180,
        )
        assert site.worker.poll() is None, site.n1.log
        assert head.processes("v2/monitor.py"), "the autoscaler has ended"
        site.cloud = Cloud(instances, boot)
        try:
            yield site
        finally:
            site.cloud.close()


@pytest.fixture
def site(running, tmp_path):
    running.store = f"s3://engines/{tmp_path.name.replace('_', '-')}"
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")), analyze=False)})
    yield running
    for host in running.lan.hosts.values():
        print(host.name, host.log[-1000:])


def test_a_laptop_plans_and_submits_with_its_key_and_secrets_off_the_job(site):
    farm_cli("keygen", "key")
    Path("vars").write_text("MY_TOKEN=hunter2-hunter2\n")
    planned, _ = site.farm("plan", "--address", DASHBOARD)
    assert statuses(planned) == ["to-build"] and not site.objects("")
    options = ["--address", HEAD, "--sign-key", "key", "--env-file-path", "vars", "--json"]

    driver = site.start("submit", *options)
    builder = frozen_builder(site.n1)
    assert next(line for line in driver.stderr if line.startswith("build")).endswith(" m fp32 for desktop\n")
    assert builder.environ()["MY_TOKEN"] == "hunter2-hunter2"
    interrupt(driver)
    assert driver.wait() == 130 and not site.objects("leases")
    eventually(
        lambda: not site.n1.processes("serve") and not site.head.processes("gateway"), "the job to end"
    )

    result, _ = outcome(site.start("submit", *options))
    assert statuses(result) == ["built"] and result["builds"][0]["key"] == planned["builds"][0]["key"]
    assert statuses(site.farm("plan", "--trust", "key.pub")[0]) == ["cached"]
    site.farm("pull", "m", "--target", "desktop", "--trust", "key.pub")
    jobs = site.laptop.start("ray", "job", "list", "--address", DASHBOARD, **PIPES).communicate()[0]
    assert "farm.cluster.gateway" in jobs and "hunter2" not in jobs


def test_what_keeps_a_laptop_out_is_named(site):
    assert (
        "refuses this Ray token"
        in site.farm("plan", "--address", HEAD, variables={"RAY_AUTH_TOKEN": "x"}, code=2)[1]
    )
    assert "no Ray node runs on this machine" in site.farm("plan", "--address", "auto", code=1)[1]
    _, err = site.farm("plan", "--address", f"{site.minio.address}:9000", code=1)
    assert "is not a node" in err and "--address http://localhost:8265" in err


def test_the_autoscaler_goes_from_zero_to_two_kinds_and_back_while_a_third_never_comes(site):
    targets = {
        name: {"runtime": "tensorrt", "gpu": name.upper(), "version": "10"} for name in (*GPUS, "h100")
    }
    write_jobs({"m": model("m.onnx")}, targets)
    driver = site.start("submit", "--address", HEAD, "--wait", "1h", "--json")
    finished = (line for line in driver.stderr if line.startswith("build") and line.endswith(" s\n"))
    assert {next(finished).split()[4], next(finished).split()[4]} == {"t4:", "l4:"}
    assert sorted(site.cloud.launched) == ["h100", "l4", "t4"]
    interrupt(driver)
    assert driver.wait() == 130

    # With the exact version, what was built is known to be cached with or without its node.
    exact = {name: targets[name] | {"version": "10.16.1.11"} for name in GPUS}
    write_jobs({"m": model("m.onnx")}, targets | exact)
    result, _ = site.farm("submit", "--address", HEAD, "--wait", "2s", "--allow-partial", code=1)
    assert statuses(result) == ["cached", "cached", "unschedulable"]
    assert "did not supply such a node in time" in result["builds"][2]["error"]
    eventually(lambda: not any(site.cloud.running.values()), "the idle nodes to be ended", 180)

    result, _ = site.farm("verify", "--address", DASHBOARD, "--recheck")
    assert {each["target"]: each["checked"] for each in result["engines"]} == {
        "t4": {"7.5": "compared"},
        "l4": {"8.9": "compared"},
    }


def test_doctor_names_the_node_that_cannot_reach_the_store(site):
    site.n1.ip(f"route add unreachable {site.minio.address}")
    try:
        result, _ = site.farm("doctor", "--address", HEAD, code=1)
    finally:
        site.n1.ip(f"route del unreachable {site.minio.address}")
    found = [(each["state"], each["detail"]) for each in result["findings"] if each["topic"] == "store"]
    assert ("ok", "head can read and write it") in found
    assert [detail.partition(":")[0] for state, detail in found if state == "problem"] == ["n1 cannot use it"]


def test_losing_the_head_is_an_error_to_every_driver_and_leaves_no_lease(site, monkeypatch):
    program = f"""if True:
        import farm
        try:
            farm.submit(address={HEAD!r}, wait="1h", progress=lambda event: print(event.name, flush=True))
        except farm.FarmError as error:
            print("caught", error)
    """
    monkeypatch.chdir(site.n1.home)
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"h100": {"runtime": "tensorrt", "gpu": "H100"}})
    drivers = [site.start(program=[sys.executable, "-c", program], host=host) for host in ("laptop", "n1")]
    for driver in drivers:
        said = next(
            line for line in driver.stdout if line.startswith(("Waiting for the autoscaler", "caught"))
        )
        assert said.startswith("Waiting")
    assert len(site.objects("leases")) == 2 and site.n1.processes("farm.cluster.gateway")
    site.head.power_off()
    for driver in drivers:
        assert "caught The connection to the cluster" in driver.stdout.read() and driver.wait() == 0
    assert not site.objects("leases")
    assert site.worker.wait() == 1 and f"its head at {HEAD} no longer answers" in site.n1.log
