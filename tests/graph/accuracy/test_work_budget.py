import numpy as np
import pytest
from onnx import TensorProto

from farm.graph import lazy_weights
from farm.graph.accuracy import work_budget
from farm.graph.accuracy.cpu import CpuGraph
from farm.graph.info import Rewrites
from tests.graph.accuracy.support import analyze, reference, rows, special_token
from tests.support.networks import FLOAT, Network

ROW = 64 * 64


@pytest.fixture
def path(tmp_path):
    net = Network()
    net.MatMul("x", net.random(64, 64), out="y")
    return rows(net, tmp_path / "graph/m.onnx")


def test_multiplications_are_counted(path):
    net = Network()
    flat = net.Flatten(net.Conv("x", net.random(5, 3, 3, 3)))
    net.MatMul(net.Gemm(flat, net.random(7, 180), transB=1), net.random(7, 4), out="y")
    net.save(path, {"x": (FLOAT, [2, 3, 8, 8])}, {"y": (FLOAT, [2, 4])})
    found = CpuGraph(*lazy_weights.load(path)).measure({"x": np.ones((2, 3, 8, 8))})
    assert found.multiplications.total() == 2 * (180 * 27 + 7 * 180 + 4 * 7)


def test_a_costly_graph_that_is_not_converted_runs_once(path, monkeypatch):
    monkeypatch.setattr(work_budget, "MULTIPLICATIONS", ROW / 2)
    assert analyze(path, Rewrites()).note.endswith("left out: larger shapes.")
    net = Network()
    net.MatMul("x", net.random(64, 64).astype(np.float16), out="y")
    result = analyze(rows(net, path, dtype=TensorProto.FLOAT16), Rewrites())
    assert not result.ran and "left out: larger shapes, rounding of the ordinary inputs, loud" in result.note


def test_a_costly_fp16_conversion_still_meets_its_special_tokens(path, monkeypatch):
    monkeypatch.setattr(work_budget, "MULTIPLICATIONS", 1)
    result = analyze(special_token(path, 4999), batch=(1, 1, 1))
    assert "down" in result.kept_fp32 and result.note.endswith("left out: padding.")


@pytest.mark.parametrize(
    ("budget", "compared", "left_out"),
    [(1, ["min"], "opt, max, the edge inputs."), (9 * ROW, ["min", "opt"], "max, the edge inputs.")],
)
def test_a_costly_reference_has_its_smallest_cases(path, monkeypatch, budget, compared, left_out):
    monkeypatch.setattr(work_budget, "MULTIPLICATIONS", budget)
    found = reference(path)
    assert [case.name for case in found.cases] == ["min", "opt", "max"]
    assert [case.name for case in found.cases if case.expected and case.sensitivity] == compared
    assert found.note == f"Too costly to run on a CPU, and left out: {left_out}"


def test_a_case_that_is_too_large_to_hold_is_compared_at_the_largest_shapes_that_fit(path, monkeypatch):
    monkeypatch.setattr(work_budget, "CASE_VALUES", 20 * 2 * 64)
    found = reference(path, batch=(1, 2, 64))
    cases = [(case.name, len(case.inputs["x"]), bool(case.expected)) for case in found.cases[:4]]
    assert cases == [("min", 1, True), ("opt", 2, True), ("near max", 16, True), ("max", 64, False)]
    assert found.cases[3].judged and found.note.endswith("left out: max.")
