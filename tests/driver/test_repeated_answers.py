"""A check runs what a device runs. The GPU is a stand-in, with each fault that only a repeat can show."""

from pathlib import Path

import pytest

import farm
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, model, write_jobs
from tests.support.toolchains import set_all, standin_machine

L4 = {"l4": {"runtime": "tensorrt", "gpu": "L4", "version": "10"}}


@pytest.fixture(autouse=True)
def _machine(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9"))
    write_jobs({"m": model(graphs.matmul(Path("m.onnx")))}, L4)


@pytest.mark.parametrize(
    ("trouble", "when"),
    [
        ("wrong with dirty scratch", "after other inputs, with dirty scratch memory"),
        ("wrong when captured", "as a CUDA graph"),
        ("wrong on its fifth run", "in farm.load"),
    ],
)
def test_an_engine_that_is_right_only_at_first_fails(trouble, when, monkeypatch):
    monkeypatch.setenv("STANDIN_TROUBLE", trouble)
    (build,) = farm.build().builds
    assert f"gives another answer {when}" in build.error and entries() == []


def test_a_pass_by_an_earlier_rule_says_so_until_it_is_repeated(monkeypatch):
    with monkeypatch.context() as earlier:
        for module in ("checks.keys", "worker.comparison"):
            earlier.setattr(f"farm.{module}.COMPARE_VERSION", 2)
        farm.build()
    assert "by an earlier rule" in farm_cli("ls").out
    assert (
        "only by an earlier rule" in farm_cli("promote", "latest", "prod", "--require-check", "compared").err
    )
    with monkeypatch.context() as no_gpu:
        no_gpu.setattr("farm.driver.pools.Pools.gpu_nodes", lambda self: [])
        assert "only by an earlier rule" in farm.build(require_check="compared").builds[0].error
    assert len(entries()) == 1
    farm.verify()
    assert "earlier rule" not in farm_cli("ls").out
