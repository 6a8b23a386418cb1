"""What passes between a driver and its gateway, and what is said when there is no way to one."""

import socket
import sys
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

import farm
from farm.cluster import gateway
from farm.cluster.links import ProcessLink
from farm.cluster.protocol import Relayed, from_line, to_line
from farm.cluster.ray_internals import take_package
from farm.records import Blob, Check, CheckRecord
from farm.worker.tasks import Completed
from farm.worker.worker import Done
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import model, write_jobs


def test_a_result_comes_back_as_it_was_sent_and_nothing_else_can():

    check = Check(key="c" * 64, cc="8.9", gpu="L4\n“é”", version="10.16.1.11", level="loaded")
    result = Completed(CheckRecord(engine="a" * 64, check=check), 1.5, Blob(sha256="b" * 64, size=1))
    _, line = to_line(7, [Relayed(3, Done("key", result))]).splitlines(keepends=True)
    assert from_line(line) == (7, (Relayed(3, Done("key", result)),))
    assert from_line(line[:-9]) is None and from_line(b"Runtime env is setting up.\n") is None
    with pytest.raises(KeyError):
        from_line(to_line(0, [make_dataclass("Popen", ["args"])("true")])[1:])


def test_a_ray_that_has_renamed_its_internals_still_leaves_other_ways(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.experimental.internal_kv", object())
    with pytest.raises(farm.FarmError, match="Run the command on a node, or let the cluster drive"):
        take_package("any.zip")


@pytest.mark.parametrize(
    ("join_error", "said"), [(None, "No message has come from the cluster"), ("Not a node.", "Not a node.")]
)
def test_a_silent_gateway_is_given_up(monkeypatch, join_error, said):
    monkeypatch.setattr("farm.cluster.links._GATEWAY", ["-c", "import signal; signal.pause()"])
    monkeypatch.setattr(f"farm.cluster.links.{'_UNSURE_JOIN' if join_error else '_CHILD_SILENCE'}", 1)
    link = ProcessLink([], {}, "the cluster", join_error)
    assert said in link.reports.get().error
    link.close()


def test_a_job_whose_driver_has_slept_says_so(monkeypatch):
    monkeypatch.setattr(gateway, "_DRIVER_SILENCE", 0)
    monkeypatch.setitem(sys.modules, "ray.experimental.internal_kv", SimpleNamespace(_internal_kv_get={}.get))
    with pytest.raises(farm.FarmError, match=r"(?s)as when it sleeps.*cached.*--detach"):
        next(gateway._from_packages("job"))


def test_a_port_that_is_no_dashboard_is_not_waited_on(monkeypatch):
    monkeypatch.setattr("farm.cluster.jobs._FIRST_ANSWER_SECONDS", 0.2)
    write_jobs({"m": model(graphs.relu(Path("m.onnx")))})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ran = farm_cli("plan", "--address", f"http://127.0.0.1:{silent.getsockname()[1]}", code=1)
    assert "does not answer" in ran.err and "usually 8265" in ran.err


def test_build_refuses_a_cluster_and_one_cause_is_printed_once():
    graph = graphs.relu(Path("m.onnx"))
    write_jobs({name: model(graph) for name in "ab"}, {"t": {"runtime": "tensorrt", "gpu": "B200"}})
    with pytest.raises(farm.BadInput, match=r"use farm\.submit"):
        farm.build(address="127.0.0.1:9")
    err = farm_cli("build", code=1).err
    assert err.count("It needs") == 1 and "a fp32 for t: unschedulable\nb fp32 for t: unschedulable" in err
