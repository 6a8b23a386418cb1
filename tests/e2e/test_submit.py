"""`farm submit` as users run it: a process of its own that starts a local Ray."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

import farm
from farm.cluster.pool import ProcessLink
from tests.support import graphs
from tests.support.cli import FARM
from tests.support.cluster import eventually, processes
from tests.support.jobs import entries, model, write_jobs


def ours(words=""):
    """The processes that this test's submits started: they all inherit its cache folder."""
    return processes(words, variable=("FARM_CACHE", os.environ["FARM_CACHE"]))


def test_with_nothing_to_build_ray_is_not_even_imported():
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    farm.build()
    program = "import farm, sys; print(farm.submit().builds[0].status, {'ray', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cached set()\n"


def test_nor_is_it_started_for_external_targets_alone(monkeypatch):
    monkeypatch.setattr("farm.cluster.pool.ProcessLink", None)
    orin = {"runtime": "tensorrt", "gpu": "Jetson AGX Orin", "external": True}
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))}, {"orin": orin})
    assert [build.status for build in farm.submit().builds] == ["external"]


def test_ray_starts_before_a_new_graph_is_inspected_and_ends_if_that_fails(monkeypatch):
    link, before = Mock(wraps=ProcessLink), psutil.Process().children()
    monkeypatch.setattr("farm.cluster.pool.ProcessLink", link)
    Path("m.onnx").write_text("no graph")
    write_jobs({"m": model(Path("m.onnx"))})
    with pytest.raises(farm.BadInput, match=r"m\.onnx"):
        farm.submit()
    assert link.call_count == 1 and set(psutil.Process().children()) <= set(before)


def test_a_program_can_submit_twice_and_keeps_its_environment(s3_url, monkeypatch):
    monkeypatch.setenv("FARM_STORE", s3_url)
    graphs.relu(Path("m.onnx"))
    program = """if True:
        import os, farm, ray
        farm.register(farm.ModelConfig(name="m", onnx="m.onnx", dims={"n": 2}))
        def settings():
            return [os.environ.get(name) for name in ("HOME", "RAY_AUTH_MODE")]
        before = settings()
        print(farm.submit().ok, farm.submit(rebuild=True).ok, settings() == before)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True True True\n"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_local_ray_stays_on_loopback_and_ends_with_its_driver(how, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")  # as for some other cluster
    # One task, so that there is never cause for a second worker.
    write_jobs({"m": model(graphs.relu(Path("m.onnx")), analyze=False)})
    with subprocess.Popen([*FARM, "submit"]) as driver, ExitStack() as stack:
        stack.callback(driver.kill)
        builder = eventually(lambda: ours("__main__.py serve"), "a builder")[0]
        builder.suspend()
        assert builder.environ()["HOME"] == os.path.expanduser("~")
        assert ours("raylet/raylet")[0].environ()["RAY_AUTH_MODE"] == "token"
        folder = Path(ours("farm.cluster.gateway")[0].environ()["HOME"])
        assert len(ours("ray::WorkerActor")) == 1 and not ours("ray::IDLE")
        assert (folder / "ray_bootstrap_config.yaml").exists()
        addresses = set()
        for process in psutil.Process(driver.pid).children(recursive=True) + ours():
            with suppress(psutil.Error):
                addresses |= {
                    end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end
                }
        assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        driver.send_signal(how)
        driver.wait()
    eventually(
        lambda: not ours() and not folder.exists() and not list(tmp_path.glob("cache/work/*")), "tidiness"
    )
    assert entries() == []


def test_ctrl_c_during_an_analysis_ends_a_build_with_130():
    graph = graphs.matmul(Path("m.onnx"))
    write_jobs({f"m{number}": model(graph, precision=["fp16", "fp32"]) for number in range(2)})
    with subprocess.Popen([*FARM, "build"], stderr=subprocess.PIPE, text=True) as driver:
        assert any(line.startswith("analyze") for line in driver.stderr)
        driver.send_signal(signal.SIGINT)
        assert driver.stderr.read().endswith("Interrupted.\n")
    assert driver.returncode == 130


@pytest.mark.slow
def test_eight_writers_at_once_lose_no_entry(any_store):
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({f"m{number}": model(graph, dims={"n": 1 + number // 2}) for number in range(8)})
    commands = [[*FARM, "build", "--models", f"m{number}", "--store", any_store.url] for number in range(8)]
    assert [writer.wait() for writer in [subprocess.Popen(command) for command in commands]] == [0] * 8
    assert len(entries(any_store)) == 8
    assert len({entry.sha256 for entry in entries(any_store)}) == 4


def test_a_terminal_gets_live_progress_with_names_as_they_are():
    graphs.relu(Path("[red]m.onnx"))
    ours_end, theirs = pty.openpty()
    command = [*FARM, "build", "--models", "[red]m.onnx", "--dim", "n=2"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours_end, 4096):
                screen += chunk
    assert process.returncode == 0
    assert b"\x1b[?25l" in screen and b"red-m fp32 for desktop" in screen and b"STATUS" in screen


@pytest.mark.slow
def test_a_graph_past_2_gb_builds_with_a_small_driver():
    write_jobs({"m": model(graphs.wide(Path("wide/model.onnx"), 2200 << 20))})
    program = """if True:
        import farm, re
        assert farm.submit().ok
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    try:
        assert int(subprocess.check_output([sys.executable, "-c", program])) * 1024 < 400e6
        assert entries()[0].size > 2 << 30
    finally:
        for path in Path().rglob("*"):
            if path.is_file() and path.stat().st_size > 1 << 30:
                path.unlink()
