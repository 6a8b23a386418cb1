"""The header for Ultralytics, and the engines that it cannot load."""

import ast
import json

import pytest

from farm.deploy.choose import EngineQuery, choose
from farm.deploy.formats.ultralytics import UltralyticsFormat
from farm.records import DeclaredTensor, SideFile
from tests.support.deploy import classic, ranged, tensor

FORMAT = UltralyticsFormat()
EXPORT = {
    "task": "segment",
    "stride": "32",
    "batch": "1",
    "imgsz": "[320, 320]",
    "names": "{0: 'café'}",
    "args": "{'nms': False, 'dynamic': True}",
}


def yolo(batch=(1,), side=(640,), **fields):
    shape = [axis[0] if len(axis) == 1 else -1 for axis in (batch, (3,), side, side)]
    profiles = (ranged("images", batch, (3,), side, side),) if -1 in shape else ()
    tensors = {"inputs": (tensor("images", *shape),), "outputs": (tensor("output0", shape[0], 84, 8400),)}
    return tensors | {"profiles": profiles, "metadata": EXPORT} | fields


def header(fields):
    entry = classic(fields=fields)
    assert FORMAT.objection(entry) is None
    data = FORMAT.header(entry, {})
    assert int.from_bytes(data[:4], "little") == len(data) - 4
    return json.loads(data[4:]), " ".join(FORMAT.cautions(entry))


@pytest.mark.parametrize(
    ("batch", "side", "expected", "caution"),
    [
        ((2,), (416,), (False, 2, [416, 416], "32"), ""),
        ((1, 8), (640,), (True, "1", [640, 640], 640), ""),
        ((1, 8), (1280,), (True, "1", [1280, 1280], 1280), ""),
        ((1, 8), (320,), (True, "1", [320, 320], 320), "imgsz="),
        ((1, 8), (32, 640, 1280), (True, "1", [640, 640], "32"), ""),
        ((1, 8), (320, 1280), (True, "1", [1280, 1280], "32"), "rect=False"),
    ],
)
def test_the_header_has_the_sizes_of_the_engine(batch, side, expected, caution):
    found, cautions = header(yolo(batch, side))
    arguments = ast.literal_eval(found["args"])
    assert (arguments["dynamic"], found["batch"], found["imgsz"], found["stride"]) == expected
    assert (found["task"], found["names"], arguments["nms"]) == ("segment", "{0: 'café'}", False)
    assert caution in cautions and bool(caution) == bool(cautions)


def test_a_graph_with_no_metadata_still_tells_its_sizes():
    found, cautions = header(yolo(side=(416,), metadata={}))
    assert found["imgsz"] == [416, 416] and "task=" in cautions


def test_an_import_keeps_its_own_header_but_for_what_its_graph_fixes():
    own = {"task": "detect", "imgsz": [640, 640], "args": {"dynamic": True}, "dla": 0}
    assert header({"metadata": own}) == (own, "")
    images = DeclaredTensor(name="images", dtype="float32", shape=(1, 3, 320, 320))
    assert header({"metadata": own, "graph_inputs": (images,)})[0]["imgsz"] == [320, 320]


@pytest.mark.parametrize(
    ("fields", "built_for", "reason"),
    [
        ({}, {"runtime": "tensorrt-rtx"}, "TensorRT-RTX engine, which Ultralytics"),
        ({}, {"forward_compatible": True, "host_code": True}, "native code, which"),
        ({"files": (SideFile(sha256="0" * 64, size=1, name="p.so", plugin=True),)}, {}, "native code, which"),
        ({"inputs": (tensor("x", 1, 3, 8, 8),)}, {}, 'takes "x"'),
        ({"inputs": (tensor("images", 1, 3, 8, 8), tensor("sizes", 2))}, {}, 'takes "images", "sizes"'),
        ({"inputs": (tensor("images", 1, 3, 8, 8, dtype="uint8"),)}, {}, "float32 or float16"),
        ({"inputs": (tensor("images", 3, 8, 8),)}, {}, "four dimensions"),
        ({"outputs": (tensor("y", 1, dtype="bfloat16"),)}, {}, '"y" as bfloat16'),
        ({"outputs": (tensor("boxes", -1, 4),)}, {}, "depends on the data"),
        ({"inputs": (), "outputs": (), "metadata": {}}, {}, "import it with --onnx"),
        ({"metadata": {"args": "--half ("}}, {}, '"args"'),
    ],
)
def test_what_it_cannot_load_is_passed_over(fields, built_for, reason):
    entry = classic(fields=yolo(**fields), **built_for)
    choice = choose([entry], "m", EngineQuery(target="l4", allow_host_code=True, format=FORMAT))
    assert not choice.ranked and reason in choice.rejected[0].reason
