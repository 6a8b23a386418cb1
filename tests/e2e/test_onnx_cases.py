"""Graphs at the edges of ONNX: each builds, or gets a cause that a person can act on."""

from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto

import farm
from farm.builder.log_parser import NO_OPERATOR, cause_in
from tests.support.graphs import FLOAT, node, save, tensor
from tests.support.jobs import write_jobs

DATA = Path(onnx.__file__).parent / "backend/test/data"
needs_data = pytest.mark.skipif(not (DATA / "simple").is_dir(), reason="this onnx ships no test graphs")
needs_rtx = pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs TensorRT-RTX")


def errors_of(paths):
    write_jobs({name: {"onnx": str(path)} for name, path in paths.items()})
    return {build.model: build.error for build in farm.build(concurrency=1).builds}


def one_node(operator, dtype, shape, inputs="x", **attributes):
    nodes = [node(operator, list(inputs), ["y"], **attributes)]
    ends = [tensor(name, dtype, shape) for name in inputs], [tensor("y", dtype, None)]
    return save(f"{operator}.onnx", nodes, *ends, opset=19)


@needs_data
def test_every_graph_that_onnx_ships_is_read_or_refused_with_its_tensor():
    read = 0
    for path in DATA.rglob("*.onnx"):
        try:
            read += bool(farm.inspect(path).info.outputs)
        except farm.BadInput as error:
            assert "only tensors of numbers" in str(error), path
    assert read > 10


@needs_data
@needs_rtx
def test_graphs_that_onnx_ships():
    names = ("shrink", "sign_model", "sequence_model4")
    assert errors_of({name: DATA / f"simple/test_{name}/model.onnx" for name in names}) == {
        "shrink": None,
        "sign_model": None,
        "sequence_model4": f"SequenceConstruct node 0: {NO_OPERATOR}\n"
        f"ConcatFromSequence node 1: {NO_OPERATOR}",
    }


@needs_rtx
def test_a_refusal_by_the_parser_is_put_in_words():
    errors = errors_of(
        {
            "attribute": one_node("LpNormalization", FLOAT, [1, 8], p=3),
            "input": one_node("Abs", TensorProto.UINT64, [4]),
            "layer": one_node("Div", TensorProto.UINT8, [4], inputs="ab"),
        }
    )
    assert errors["attribute"].startswith("LpNormalization node 0: Only L1 and L2")
    assert errors["input"] == 'TensorRT cannot take the element type of input "x".'
    assert errors["layer"].startswith("Div node 0: ") and "uint8" in errors["layer"]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "[E] In node 7 with name: /a and operator: NonZero (importNonZero): UNSUPPORTED_NODE: Assertion "
            "failed: creator && getPluginCreatorVersion(creator) == CreatorVersion::kV3ONE: not found.",
            'NonZero node "/a": TensorRT has no such operator, and no plugin for it.',
        ),
        (
            "[E] In node 0 with name:  and operator: Clip (importClip): UNSUPPORTED_NODE: "
            "Assertion failed: (type == DataType::kFLOAT): Not for INT8: cast it.",
            "Clip node 0: Not for INT8: cast it.",
        ),
        (
            "[E] In node -1 with name:  and operator:  (importScatterElements): UNSUPPORTED_NODE: No min",
            "ScatterElements node: No min",
        ),
        (
            "[E] In node 2 with name:  and operator: Pad (parseNode): INVALID_NODE: Invalid Node - y\n"
            "    Attribute not found: pads\n[!] Could not parse ONNX correctly",
            "Pad node 2: Attribute not found: pads",
        ),
        ("[E] [supply.cpp::formats::48] Error Code 2: Internal Error (none)", "Internal Error (none)"),
    ],
)
def test_a_cause_keeps_the_message_and_drops_the_code(log, cause):
    assert cause_in(log) == cause
