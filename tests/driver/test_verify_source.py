"""Which graph a check compares with. The GPU and the hub are stand-ins."""

from pathlib import Path

import farm
from tests.driver.test_classic import L4, unchecked_release
from tests.support import exports, graphs
from tests.support.hub import REPO, hub_server
from tests.support.jobs import entries, write_jobs
from tests.support.toolchains import set_all, standin_machine


def test_it_takes_the_recorded_commit_of_a_branch_that_has_moved_on(tmp_path, monkeypatch):
    branch = "refs/pr/7"
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9", ("10.16.1.11",)))
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with hub_server() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        hub.commit(graphs.matmul(Path("first/m.onnx")).parent, branch)
        unchecked_release(f"hf://{REPO}@{branch}/m.onnx")
        hub.commit(graphs.matmul(Path("second/m.onnx"), seed=1).parent, branch)
        assert farm.verify().engines[0].checked == {"8.9": "compared"}


def test_an_opened_batch_with_16_bit_ends_is_compared_with_the_source_graph(tmp_path, monkeypatch):
    set_all(monkeypatch, standin_machine(tmp_path, "NVIDIA L4:8.9", ("10.16.1.11",)))
    keys = {"shapes": {"x": ["1x4", "2x4", "8x4"]}, "io_precision": {"*": "fp16"}}
    write_jobs({"m": {"onnx": str(exports.batch_of_one(Path("m.onnx"))), **keys}}, L4)
    assert farm.build().builds[0].checked == {"8.9": "compared"}
    assert not entries()[0].checks[0].note
