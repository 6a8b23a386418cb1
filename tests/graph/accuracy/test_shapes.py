import json
import subprocess
import sys

from farm.graph.accuracy.shapes import analysis_shapes
from farm.graph.info import GraphInfo, GraphTensor
from farm.records import Range
from tests.graph.accuracy.support import profile_of

TEXT = GraphInfo((GraphTensor("ids", "int64", ("batch", "sequence")),), ())


def shapes(info, **dims):
    return json.loads(json.dumps(analysis_shapes(info, [profile_of(info, **dims)])))


def test_larger_batches_and_lengths_share_one_analysis():
    wanted = {"smallest": [{"ids": [1, 1]}], "small": {"ids": [1, 16]}}
    for batch in ((1, 8, 32), (1, 1, 2)):
        for length in range(64, 88):
            assert shapes(TEXT, batch=batch, sequence=(1, length, 256)) == wanted


def test_a_fixed_batch_is_run_once_and_measured_on_one_row():
    wanted = {"smallest": [{"ids": [32, 128]}], "small": {"ids": [1, 128]}}
    assert shapes(TEXT, batch=(32, 32, 32), sequence=(128, 128, 512)) == wanted


def test_a_dimension_that_is_the_sum_of_two_stays_so():
    inputs = (GraphTensor(name, "int64", ("batch", name)) for name in ("new", "past", "total"))
    found = shapes(GraphInfo(tuple(inputs), ()), new=(1, 1, 9), past=(0, 64, 255), total=(1, 65, 264))
    assert found["small"] == {"new": [1, 9], "past": [1, 16], "total": [1, 25]}


def test_a_shape_tensor_is_no_batch():
    info = GraphInfo((GraphTensor("size", "int64", (2,), shape_tensor=True),), ())
    found = analysis_shapes(info, [{"size": Range(min=(1, 32), opt=(9, 50), max=(99, 64))}])
    assert found == {"smallest": [{"size": [1, 32]}], "small": {"size": [16, 32]}}


def test_planning_loads_no_numerical_library():
    modules = ", ".join(f"farm.graph.accuracy.{name}" for name in ("shapes", "findings", "memory"))
    script = f"import sys, {modules}; assert not {{'numpy', 'onnx'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
