"""Submits to a real multi-node Ray cluster with real TensorRT-RTX builds, and what may go wrong there."""

import json
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import farm
from farm.cluster.jobs import JobServer
from farm.store.store import open_store
from tests.support import graphs
from tests.support.cli import FARM, farm_cli
from tests.support.cluster import eventually, ray_cluster
from tests.support.jobs import entries, model, statuses, write_jobs
from tests.support.s3 import proxy_for
from tests.support.toolchains import set_all, standin_machine

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


@pytest.fixture(scope="module")
def running():
    with ray_cluster() as cluster:
        cluster.add("head", num_cpus=0, memory=1 << 30, include_dashboard=True, dashboard_port=0)
        cluster.add("a", memory=6 << 30)
        cluster.add("b", memory=6 << 30)
        yield cluster


@pytest.fixture
def cluster(running, monkeypatch, s3_url):
    """Every test ends with a sound store, and with no process or working file left on any node."""
    set_all(monkeypatch, running.settings | {"FARM_STORE": s3_url})
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")))})
    yield running
    eventually(lambda: not running.leftovers(), "the nodes to be tidy")
    if any(open_store(s3_url).backend.list("blobs/")):
        farm_cli("fsck")


@contextmanager
def submitting(cluster, *options, program=FARM):
    command = [*program, "submit", "--json", "--address", cluster.address, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
        try:
            yield driver
        finally:
            driver.kill()


def outcome(driver, code=0):
    out, err = driver.communicate()
    assert driver.returncode == code and "Traceback" not in err, out + err
    return json.loads(out), err


def frozen_builder(cluster, other_than=()):
    """A builder stopped in its tracks, so that the test decides what becomes of its build."""
    builder = eventually(
        lambda: [each for each in cluster.builders() if each not in other_than], "a builder"
    )[0]
    builder.suspend()
    return builder


def submit(cluster, *options, code=0):
    return farm_cli("submit", "--json", "--address", cluster.address, *options, code=code, process=True)


def test_builds_fan_out_and_local_graphs_travel_through_the_store(cluster):
    graph = graphs.matmul(Path("big/model.onnx"), sidecar="weights.bin")
    write_jobs({f"m{size}": model(graph, dims={"n": size}) for size in range(1, 7)})
    with submitting(cluster) as driver:
        frozen = frozen_builder(cluster)
        other = frozen_builder(cluster, [frozen])
        assert {Path(each.environ()["FARM_CACHE"]).name for each in (frozen, other)} == {"a", "b"}
        # As on nodes that never saw the driver's disk.
        Path("big").rename("gone")
        frozen.kill()
        other.kill()
        result, _ = outcome(driver)
    assert statuses(result) == ["built"] * 6
    assert list(cluster.folder.glob("cache/[ab]/sources/**/weights.bin"))


@pytest.mark.parametrize("victim", ["builder", "actor"])
def test_a_killed_process_costs_one_more_try(cluster, victim):
    with submitting(cluster) as driver:
        builder = frozen_builder(cluster)
        (builder if victim == "builder" else builder.parent()).kill()
        if victim == "actor" and builder.is_running():
            builder.resume()
        result, err = outcome(driver)
    assert statuses(result) == ["built"] and err.count("Trying again") == 1
    assert len(entries()) == 1


def test_retries_are_bounded(cluster):
    killed = []
    with submitting(cluster) as driver:
        for _ in range(3):
            killed.append(frozen_builder(cluster, killed))
            killed[-1].kill()
        result, _ = outcome(driver, code=1)
    assert "tried 3 times" in result["builds"][0]["error"]
    assert entries() == []


def test_a_crash_fails_one_build_and_nothing_else(cluster):
    write_jobs({name: model("m.onnx", dims={"n": size}) for size, name in enumerate("abc", 1)})
    with submitting(cluster, "--concurrency", "1") as driver:
        builder = frozen_builder(cluster)
        builder.send_signal(signal.SIGSEGV)
        builder.resume()
        result, _ = outcome(driver, code=1)
    assert statuses(result) == ["failed", "built", "built"]
    assert "crashed with SIGSEGV" in result["builds"][0]["error"]


def test_a_parse_error_is_not_retried(cluster):
    write_jobs({"m": model(graphs.unsupported(Path("odd.onnx")))})
    ran = submit(cluster, code=1)
    assert statuses(ran.json) == ["failed"] and "again" not in ran.err


def test_a_removed_nodes_build_moves_to_another(cluster):
    with submitting(cluster) as driver:
        builder = frozen_builder(cluster)
        node = Path(builder.environ()["FARM_CACHE"]).name
        cluster.remove(node)
        try:
            result, err = outcome(driver)
        finally:
            cluster.add(node, memory=6 << 30)
    assert statuses(result) == ["built"] and "Trying again" in err


def test_a_build_is_stopped_at_its_time_limit(cluster):
    with submitting(cluster, "--timeout", "3s") as driver:
        frozen_builder(cluster)
        result, err = outcome(driver, code=1)
    assert "time limit of 3 s" in result["builds"][0]["error"] and "again" not in err


def test_an_outage_of_s3_is_waited_out(cluster, s3_endpoint, monkeypatch):
    refused, surveys = [], []

    def down_for_the_survey(method, path, headers):
        """Longer than three nodes' clients try by themselves."""
        if method == "HEAD" and "/leases/" in path and len(surveys) < 13:
            surveys.append(path)
            return 503

    def down(method, path, headers):
        refused.append(path)
        return 503 if len(refused) <= 10 else None

    with proxy_for(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.rule = down_for_the_survey
        with submitting(cluster) as driver:
            builder = frozen_builder(cluster)
            proxy.rule = down
            builder.resume()
            result, err = outcome(driver)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    assert statuses(result) == ["built"] and len(refused) > 10
    assert len(surveys) >= 13 and "Trying again" not in err and "left out" not in err


def test_engines_that_an_outage_kept_on_their_nodes_are_only_uploaded(cluster, s3_endpoint, monkeypatch):
    write_jobs({name: model("m.onnx", dims={"n": size}, analyze=False) for size, name in enumerate("abc", 1)})
    with proxy_for(s3_endpoint) as proxy, monkeypatch.context() as patch:
        set_all(patch, {"AWS_ENDPOINT_URL": proxy.endpoint, "FARM_STORE_PATIENCE": "1s"})
        with submitting(cluster, "--concurrency", "1") as driver:
            builder = frozen_builder(cluster)
            proxy.rule = lambda *request: (400, "ExpiredToken")
            builder.resume()
            assert "kept on the nodes" in driver.communicate()[1] and driver.returncode == 1
    kept = len(list(cluster.folder.glob("cache/*/outbox/*/*")))
    ran = submit(cluster)
    assert statuses(ran.json) == ["built"] * 3 and ran.err.count("only uploaded") == kept > 0


def test_a_slow_node_and_one_without_the_store_hold_up_nobody(cluster, monkeypatch):
    Path("python").write_text(f"#!/bin/sh\nwhile [ -e {Path.cwd()}/python ]; do sleep 1; done\n")
    Path("python").chmod(0o755)
    monkeypatch.setenv("FARM_STORE_PATIENCE", "1h")
    cluster.add("slow", {"FARM_TOOLCHAINS": str(Path("python").absolute())})
    cluster.add("cut", {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_MAX_ATTEMPTS": "1"})
    try:
        ran = submit(cluster)
    finally:
        Path("python").unlink()
        for name in ("slow", "cut"):
            cluster.remove(name, gracefully=True)
        eventually(lambda: cluster.evaluate("sum(n['Alive'] for n in ray.nodes())") == 3, "them to leave")
    assert statuses(ran.json) == ["built"] and "left out" not in ran.err


def test_a_node_with_a_full_disk_gives_way_to_another(cluster):
    work = cluster.folder / "cache" / "a" / "work"
    work.mkdir(parents=True, exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", work]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        graph = graphs.matmul(Path("m.onnx"), size=512)
        write_jobs({f"m{size}": model(graph, dims={"n": size}) for size in range(1, 5)})
        ran = submit(cluster)
        eventually(lambda: not cluster.leftovers(), "the nodes to be tidy")
    finally:
        subprocess.run(["umount", "--lazy", work], check=True)
    assert statuses(ran.json) == ["built"] * 4 and "No space left on device" in ran.err


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_an_ended_driver_publishes_nothing_and_the_next_resumes(cluster, how, code):
    write_jobs({name: model("m.onnx", dims={"n": size}) for size, name in enumerate("abcdefgh", 1)})
    with submitting(cluster, "--concurrency", "1") as driver:
        next(line for line in driver.stderr if line.startswith("build") and line.endswith(" s\n"))
        builder = frozen_builder(cluster)
        driver.send_signal(how)
        assert driver.wait() == code
    if builder.is_running():
        builder.resume()
    eventually(lambda: not cluster.leftovers(), "the nodes to be tidy")
    assert entries() == []
    assert set(statuses(farm.build())) == {"cached", "built"}


def test_a_large_build_waits_for_memory_that_another_job_holds(cluster):
    write_jobs({"m": model(graphs.wide(Path("wide/model.onnx"), 600 << 20))})
    cluster.evaluate("[ray.util.placement_group([{'memory': 5 << 30}], name=n).wait(60) for n in 'ab']")
    Path("sitecustomize.py").write_text("import farm.cluster.workers as workers; workers.LEAST_WAIT = 1")
    try:
        with submitting(
            cluster, "--wait", "1s", program=["env", f"PYTHONPATH={Path.cwd()}", *FARM]
        ) as driver:
            (build,) = outcome(driver, code=1)[0]["builds"]
        assert build["status"] == "unschedulable" and "held the memory" in build["error"]
        eventually(lambda: not cluster.pending_groups(), "the reservation to be withdrawn")
        with submitting(cluster):
            (bundles,) = eventually(cluster.pending_groups, "a reservation")
            assert bundles["0"]["memory"] > 3 * (600 << 20) and not cluster.builders()
            cluster.evaluate("ray.util.remove_placement_group(ray.util.get_placement_group('a'))")
            cluster.evaluate("ray.util.remove_placement_group(ray.util.get_placement_group('b'))")
            assert eventually(cluster.builders, "the build to start")
    finally:
        cluster.evaluate("ray.shutdown()")


def test_a_folder_that_the_nodes_do_not_share_is_refused(cluster):
    assert "does not share" in submit(cluster, "--store", "/proc/self/cwd/store", code=2).err


def test_another_ray_version_gets_a_clear_message(cluster):
    Path("sitecustomize.py").write_text("import ray; ray.__version__ = '2.0.0'")
    command = ["env", f"PYTHONPATH={Path.cwd()}", *FARM, "submit", "--address", cluster.address]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "this machine has Ray 2.0.0" in done.stderr


def test_a_program_in_another_ray_goes_through_the_dashboard_that_it_names(cluster):
    """Its own connection is feigned, as no call may go there. Nor does `RAY_ADDRESS` count."""
    program = f"""if True:
        import farm, os, sys, types
        sys.modules["ray"] = types.SimpleNamespace(is_initialized=lambda: True, __spec__=os.__spec__)
        os.environ["RAY_ADDRESS"] = "127.0.0.1:9"
        print(farm.submit(address={cluster.dashboard!r}).builds[0].status)
    """
    assert subprocess.check_output([FARM[0], "-c", program], text=True) == "built\n"


def test_a_program_that_has_joined_lends_its_runtime_env_and_not_the_modules_of_its_folder(cluster):
    lent = str(Path("lent").absolute())
    program = f"""if True:
        import farm, pathlib, ray
        ray.init({cluster.address!r}, runtime_env={{"env_vars": {{"FARM_CACHE": {lent!r}}}}})
        pathlib.Path("pickle.py").write_text("raise SystemExit('this is not the module')")
        assert farm.submit(address="auto").ok
    """
    subprocess.run([FARM[0], "-c", program], check=True)
    assert Path(lent, "work").is_dir()


def test_a_detached_submit_needs_nothing_more_of_the_submitter(cluster):
    Path("labels.txt").write_text("cat\n")
    builder = {"tactic_sources": [], "env": {"LICENCE": "hunter2"}}
    write_jobs({"m": model("m.onnx", precision="fp16", files=["../labels.txt"], builder=builder)})
    job = farm_cli("submit", "--detach", "--address", cluster.dashboard, "--json", process=True).json["job"]
    Path("m.onnx").rename("kept.onnx")
    Path("labels.txt").rename("kept.txt")
    found = farm_cli("status", "--json", process=True).json
    assert (found["job"], found["status"], statuses(found)) == (job, "succeeded", ["built"])
    Path("kept.onnx").rename("m.onnx")
    Path("kept.txt").rename("labels.txt")
    assert farm.build().manifest == found["manifest"]
    backend, server = open_store(None).backend, JobServer(cluster.dashboard)
    stored = [backend.read(each.key).data for each in backend.list("")]
    shown = [server._call("GET", f"jobs/{job}{part}").content for part in ("", "/logs")]
    assert not any(b"hunter2" in data for data in stored + shown)


def test_doctor_lists_the_nodes(cluster):
    findings = farm_cli("doctor", "--address", cluster.address, "--json", process=True).json["findings"]
    assert ["TensorRT-RTX" in each["detail"] for each in findings if each["topic"] == "cluster"] == [True] * 3


def test_farm_worker_hands_its_labels_to_ray_start(cluster, monkeypatch):
    """Ray takes the command line, and then lets no node join a cluster that is kept on loopback."""
    set_all(monkeypatch, standin_machine(Path.cwd(), "NVIDIA H100 PCIe:9.0") | {"HOME": str(cluster.folder)})
    expected = {"trt-farm/arch": "x86_64", "trt-farm/cc": "9.0", "trt-farm/gpu": "H100-PCIe"}
    assert farm_cli("worker", "--json").json["labels"] == expected
    assert (
        "Multi-node Ray clusters"
        in farm_cli("worker", "--address", cluster.address, code=1, process=True).err
    )
