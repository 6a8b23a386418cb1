"""Graphs as exporters write them, through a whole build with TensorRT-RTX."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import farm
from farm.graph.info import Rewrites
from farm.graph.rewrite_cache import rewritten
from farm.store.metadata import read_metadata
from tests.support import exports, graphs
from tests.support.cli import farm_cli
from tests.support.exports import ints, node
from tests.support.graphs import FLOAT, save, tensor
from tests.support.jobs import entries, model, statuses, write_jobs

pytestmark = pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs TensorRT-RTX")
REPAIRS = {
    exports.axes_from_rank: "fold_constants",
    exports.axes_in_a_branch: "fold_constants",
    exports.constant_nonzero: "fold_constants",
    exports.image_bytes: "cast_uint8_early",
    exports.quantised: "fold_int32_bias",
}
OPEN = {"shapes": {"x": ["1x4", "2x4", "8x4"]}}


def run(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)


def test_repaired_graphs_build_with_their_own_inputs_and_outputs():
    paths = {make.__name__: make(Path(f"{make.__name__}.onnx")) for make in REPAIRS}
    write_jobs({name: model(path) for name, path in paths.items()})
    assert [build.repairs for build in farm.plan().builds] == [(name,) for name in REPAIRS.values()]
    assert "image_bytes before its build: cast_uint8_early" in farm_cli("plan").out
    assert [build.error for build in farm.build(concurrency=1).builds] == [None] * len(REPAIRS)
    for entry in entries():
        info = farm.inspect(paths[entry.model]).info
        ends = [(each.name, each.dtype) for each in (*entry.inputs, *entry.outputs)]
        assert ends == [(each.name, each.dtype) for each in (*info.inputs, *info.outputs)]


@pytest.mark.parametrize("make", REPAIRS)
def test_a_repair_changes_no_output_and_leaves_no_obstacle(make):
    source = farm.inspect(make(Path("m.onnx")))
    repaired = rewritten(Path("m.onnx"), source.sha256, Rewrites(repairs=(REPAIRS[make],)))
    onnx.checker.check_model(repaired, full_check=True)
    assert not farm.inspect(repaired).info.obstacles
    shapes = {t: [3 if size == "n" else size for size in t.shape] for t in source.info.inputs}
    rng = np.random.default_rng(2)
    inputs = {t.name: np.asarray(rng.uniform(0, 255, shape)).astype(t.dtype) for t, shape in shapes.items()}
    np.testing.assert_allclose(run(repaired, inputs)[0], run("m.onnx", inputs)[0], rtol=1e-3, atol=0.01)


def test_a_fixed_batch_opens_only_where_the_rows_stay_apart():
    baked, mixing = node("Reshape", "h flat", "y", name="/Reshape"), node("Softmax", "h", "y", axis=0)
    single = node("Squeeze", "h first", "y", name="/Squeeze")
    write_jobs(
        {
            "fine": {"onnx": str(exports.batch_of_one(Path("a.onnx"), baked)), "precision": "fp16", **OPEN},
            "single": {"onnx": str(exports.batch_of_one(Path("b.onnx"), single)), "analyze": False, **OPEN},
            "mixing": {"onnx": str(exports.batch_of_one(Path("c.onnx"), mixing)), **OPEN},
            "named": model(
                exports.batch_of_one(Path("d.onnx"), baked, "n"), dims={"n": [1, 1, 8]}, analyze=False
            ),
        }
    )
    errors = {build.model: build.error for build in farm.build(concurrency=1).builds}
    assert "/Squeeze" in errors["single"] and "dynamic batch axis" in errors["single"]
    assert 'output "y" differs' in errors["mixing"]
    assert "/Reshape" in errors["named"] and "its max shapes" in errors["named"]
    (entry,) = entries()
    assert (entry.inputs[0].shape, entry.outputs[0].shape, entry.profiles[0]["x"].max) == (
        (-1, 4),
        (-1, 6),
        (8, 4),
    )
    assert "--dynamic-batch has no effect" in farm_cli("plan", "--models", "a.onnx", "--dynamic-batch").err


def test_a_failed_build_names_every_obstacle():
    nodes = [
        node("NonMaxSuppression", "boxes scores most", "y", name="/NMS"),
        node("NonMaxSuppression", "boxes scores", "z", name="/NMS_1"),
    ]
    inputs = [tensor("boxes", FLOAT, [1, 9, 4]), tensor("scores", FLOAT, [1, 1, 9])]
    outputs = [tensor(name, TensorProto.INT64, [None, 3]) for name in "yz"]
    save("nms.onnx", nodes, inputs, outputs, {"most": ints(3)})
    write_jobs({"nms": {"onnx": "nms.onnx"}, "shifted": model(exports.quantised(Path("q.onnx"), 5))})
    nms, shifted = (build.error for build in farm.build(concurrency=1).builds)
    assert nms.startswith("NonMaxSuppression, 2 nodes: TensorRT-RTX lacks") and '"/NMS", "/NMS_1"' in nms
    assert shifted.count("symmetrically") == 2 and "DLA" not in shifted


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_decoders_cache_in_fp16(precision):
    dims = {"batch": [1, 2, 4], "sequence": [1, 4, 8], "past_sequence": [0, 8, 16]}
    keys = {"onnx": str(exports.decoder(Path("m.onnx"))), "precision": precision}
    keys["dims"] = dims | {"total_sequence": "sequence + past_sequence"}
    write_jobs({"m": keys | {"io_precision": {"past.*": "half", "present.*": "fp16"}}})
    assert statuses(farm.build(dims=["past_sequence=0,8,32"])) == ["built"]
    (entry,) = entries()
    assert entry.profiles[0]["attention_mask"].max == (4, 40)
    assert [each.dtype for each in entry.inputs] == ["int64", "int64", "float16"]
    assert [(t.dtype, t.source_dtype) for t in entry.outputs] == [("float32",) * 2, ("float16",) * 2]
    for pattern, words in (("pats.*", "matches no float"), ("input_*", "Only floats")):
        write_jobs({"m": keys | {"io_precision": {pattern: "fp16"}}})
        assert words in farm_cli("plan", code=2).err


def test_a_cache_in_fp16_is_not_cast_back_and_forth():
    source = farm.inspect(exports.decoder(Path("m.onnx")))
    types = (("past.0.key", "fp16"), ("present.0.key", "fp16"))
    path = rewritten(Path("m.onnx"), source.sha256, Rewrites(precision="fp16", io_types=types))
    onnx.checker.check_model(path, full_check=True)
    (concat,) = (each for each in onnx.load(path).graph.node if each.op_type == "Concat")
    assert (concat.input[0], concat.output[0]) == ("past.0.key", "present.0.key")


def test_metadata_and_int4_weights_reach_the_entry():
    names = json.dumps([f"class {index}" for index in range(20_000)])
    write_jobs(
        {"m": model(exports.with_metadata(exports.int4_weights(Path("m.onnx")), task="detect", names=names))}
    )
    assert "fp16 (weights: int4)" in farm_cli("build").out
    (entry,) = entries()
    assert (entry.precision, entry.weights, entry.metadata) == ("fp16", "int4", {"task": "detect"})
    assert len(entry.model_dump_json()) < 5000 and "weights: int4" in farm_cli("ls").out
    (pulled,) = farm.pull("m", target="desktop").pulled
    assert read_metadata(pulled.engine, pulled.files) == {"task": "detect", "names": names}


def test_a_graph_may_have_any_file_name():
    write_jobs(
        {f"m{i}": model(graphs.matmul(Path(name), i)) for i, name in enumerate(("UP.ONNX", "net", "a.pb"))}
    )
    assert statuses(farm.build(concurrency=1)) == ["built"] * 3
    assert farm.plan("./net", dims=["n=2"]).builds[0].model == "net"
    assert "write ./net" in farm_cli("plan", "--models", "net", code=2).err
