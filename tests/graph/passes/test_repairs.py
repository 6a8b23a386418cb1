"""Each repair of a fused operator or of a shape gives the source's answers, and TensorRT-RTX builds it."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import farm
from farm.graph.accuracy.reference import read_reference, write_reference
from farm.graph.equivalence import confirm_rewrites
from farm.graph.info import Rewrites
from farm.graph.inspect import inspect_graph
from farm.graph.obstacles import fitted_to, repairs_for
from farm.graph.rewrite_cache import rewritten
from farm.graph.trial import GraphTrial
from farm.records import Range
from farm.store.store import open_store
from tests.support import exports
from tests.support.attention import DIMS, attention
from tests.support.cli import farm_cli
from tests.support.exports import ints, node, noise
from tests.support.graphs import FLOAT, save, tensor
from tests.support.jobs import entries, write_jobs

builds = pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs TensorRT-RTX")
RTX = "tensorrt-rtx", "1.7"
# What TensorRT takes in 16 bits, and what it never takes.
FUSED = {
    "plain": {},
    "grouped": {"kv_heads": 2, "is_causal": 1, "extras": "flat"},
    "masked": {"extras": "mask", "scale": 0.3},
    "called": {"extras": "function"},
}
UNFUSED = {
    "branch": {"extras": "if"},
    "cache": {"extras": "cache", "kv_heads": 1, "is_causal": 1},
    "masked-cache": {"extras": "cache mask flat"},
    "half-cache": {"extras": "cache", "dtype": TensorProto.FLOAT16, "scale": 0.3},
    "lengths": {"extras": "lengths", "opset": 24},
    "scores": {"extras": "scores", "qk_matmul_output_mode": 3},
    "causal-mask": {"extras": "mask", "is_causal": 1},
    "softcap": {"softcap": 2.0},
    "precise": {"softmax_precision": FLOAT},
    "small-heads": {"sizes": (8, 8)},
    "two-sizes": {"sizes": (16, 32)},
}


def job(path, **keys):
    names = {str(size) for each in farm.inspect(path).info.inputs for size in each.shape}
    return {"onnx": str(path), "dims": {name: DIMS[name] for name in DIMS.keys() & names}, **keys}


def confirmed(path, rewrites, profile):
    """The rewritten graph, once it has given the answers of its source."""
    source = farm.inspect(path)
    assert confirm_rewrites(path, source, rewrites, profile) is None
    return rewritten(path, source.sha256, rewrites)


def profile_of(path, **ranges):
    ranges = DIMS | {"past + seq": [1, 16, 32]} | ranges
    return {
        each.name: Range(
            **{
                bound: tuple(ranges[size][index] if size in ranges else size for size in each.shape)
                for index, bound in enumerate(("min", "opt", "max"))
            }
        )
        for each in farm.inspect(path).info.inputs
    }


def errors(**options):
    return {(each.model, each.precision): each.error for each in farm.build(concurrency=1, **options).builds}


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_attention_is_expanded_only_where_it_must_be(name):
    path = attention(Path("m.onnx"), **(FUSED | UNFUSED)[name])
    info = inspect_graph(path)
    assert (
        repairs_for(info, *RTX)
        == repairs_for(info, "tensorrt", "10.3", stays_in_fp32=False)
        == ("expand_attention",)
    )
    assert bool(repairs_for(info, *RTX, stays_in_fp32=False)) == (name in UNFUSED)
    repaired = confirmed(path, Rewrites(repairs=("expand_attention",)), profile_of(path))
    assert not farm.inspect(repaired).info.obstacles


def test_a_window_is_not_left_for_tensorrt_to_ignore():
    info = farm.inspect(attention(Path("m.onnx"), opset=25, left_window_size=2)).info
    assert repairs_for(info, *RTX, stays_in_fp32=False) == ("expand_attention",)


def test_a_plugin_that_is_called_attention_is_left_alone():
    assert not farm.inspect(attention(Path("m.onnx"), opset=17)).info.obstacles


@builds
def test_attention_builds_in_fp32_and_stays_fused_in_fp16():
    write_jobs(
        {
            "plain": job(attention(Path("a.onnx")), precision=["fp16", "fp32"]),
            "branch": job(attention(Path("b.onnx"), **UNFUSED["branch"]), precision="fp16"),
            "cache": job(attention(Path("c.onnx"), **UNFUSED["cache"]), precision="fp16"),
            "kept": job("a.onnx", precision="fp16", keep_fp32=["Attention"]),
        }
    )
    assert not any(errors().values())
    fused = {
        (e.model, e.precision) for e in entries() if b"_gemm_mha" in open_store(None).get_bytes(e.sha256)
    }
    assert fused == {("plain", "fp16"), ("branch", "fp16"), ("cache", "fp16")}


@builds
def test_a_padding_mask_and_a_shared_key_build_and_are_compared():
    rows, y = ["batch", 4, "seq", 16], [tensor("y", FLOAT, None)]
    q, k, v = (tensor(name, FLOAT, rows) for name in "qkv")
    mask = tensor("mask", TensorProto.BOOL, ["batch", 1, 1, "seq"])
    padded = save("a.onnx", [node("Attention", "q k v mask", "y")], [q, k, v, mask], y, opset=23)
    layers = [node("Attention", "q k v", "a"), node("Attention", "a k v", "y")]
    shared = save("b.onnx", layers, [q, k, v], y, opset=23)
    confirmed(padded, Rewrites(repairs=("expand_attention",)), profile_of(padded))
    write_jobs({"padded": job(padded, precision="fp16"), "shared": job(shared, precision="fp16")})
    assert errors() == {("padded", "fp16"): None, ("shared", "fp16"): None}


def test_angles_that_the_whole_batch_shares():
    ends = ([tensor(name, FLOAT, ["batch", 2, 5, 16])] for name in "xy")
    weights = {"cos": np.cos(noise(1, 5, 8)), "sin": np.sin(noise(1, 5, 8))}
    path = save("m.onnx", [node("RotaryEmbedding", "x cos sin", "y")], *ends, weights, opset=23)
    rewrites = Rewrites(repairs=repairs_for(inspect_graph(path), *RTX))
    assert rewrites.repairs == ("expand_rotary_embedding",)
    assert not inspect_graph(confirmed(path, rewrites, profile_of(path))).obstacles


def squeezed_by_torchscript(path):
    def branch(operator, operands):
        return helper.make_graph(
            [node(operator, operands, operator)], operator, [], [tensor(operator, FLOAT, None)]
        )

    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Equal", "rows one", "single"),
        node(
            "If", "single", "y", then_branch=branch("Squeeze", "x zero"), else_branch=branch("Identity", "x")
        ),
    ]
    ends = [tensor("x", FLOAT, ["batch", 16])], [tensor("y", FLOAT, None)]
    return save(path, nodes, *ends, {"zero": ints(0), "one": ints(1)})


@builds
def test_a_squeeze_drops_the_axes_that_are_always_one():
    bare, old, guarded = (
        exports.bare_squeeze("a.onnx"),
        exports.bare_squeeze("b.onnx", 11),
        squeezed_by_torchscript("c.onnx"),
    )
    cases = {
        "fixed": (bare, 1, ()),
        "range": (bare, [1, 2, 4], (-1,)),
        "never-one": (bare, [2, 2, 4], (-1,)),
        "attribute": (old, [1, 1, 4], (-1,)),
        "guarded-fixed": (guarded, 1, (16,)),
        "guarded-range": (guarded, [2, 2, 4], (-1, 16)),
    }
    write_jobs(
        {name: {"onnx": str(path), "dims": {"batch": batch}} for name, (path, batch, _) in cases.items()}
    )
    assert [each.model for each in farm.plan().builds if not each.repairs] == ["never-one"]
    assert not any(errors().values())
    assert {e.model: e.outputs[0].shape for e in entries()} == {name: case[2] for name, case in cases.items()}


@pytest.mark.parametrize("shape", [["batch", 1, 8], ["batch", "seq", 8]])
def test_a_squeeze_is_not_repaired_where_a_size_of_one_gives_other_answers(shape):
    nodes = [node("Squeeze", "x", "rows"), node("Softmax", "rows", "y", axis=0)]
    path = save("m.onnx", nodes, [tensor("x", FLOAT, shape)], [tensor("y", FLOAT, None)])
    rewrites = Rewrites(repairs=("name_squeeze_axes",))
    confirmed(path, rewrites, profile_of(path, batch=[2, 2, 4]))
    with pytest.raises(farm.FarmError, match="start its range at 2"):
        confirmed(path, rewrites, profile_of(path))


def test_a_squeeze_of_a_size_is_no_obstacle():
    nodes = [node("Shape", "x", "rows", end=1), node("Squeeze", "rows", "y")]
    save("m.onnx", nodes, [tensor("x", FLOAT, ["batch", 4])], [tensor("y", TensorProto.INT64, [])])
    assert not farm.inspect("m.onnx").info.obstacles


def reshape(source, result):
    return node("Reshape", f"{source} {result}_sizes", result)


# The shape of "x", the nodes from there to "y", their weights, and the shape of "y" for five rows.
FIXED_BATCHES = {
    "flatten": ([1, 6, 1, 1], [reshape("x", "y")], {"y_sizes": ints(1, 6)}, (5, 6)),
    "flatten-the-rest": ([1, 2, 3], [reshape("x", "y")], {"y_sizes": ints(1, -1)}, (5, 6)),
    "batch-of-two": ([2, 2, 3], [reshape("x", "y")], {"y_sizes": ints(2, -1)}, (5, 6)),
    "tokens-as-rows": (
        [1, 3, 4],
        [reshape("x", "rows"), node("Gemm", "rows w", "h"), reshape("h", "y")],
        {"rows_sizes": ints(3, 4), "w": noise(4, 2), "y_sizes": ints(1, 3, 2)},
        (5, 3, 2),
    ),
    "tokens-first": (
        [1, 3, 4],
        [
            node("Transpose", "x", "t", perm=[1, 0, 2]),
            reshape("t", "rows"),
            node("Gemm", "rows w", "h"),
            reshape("h", "y"),
        ],
        {"rows_sizes": ints(3, 4), "w": noise(4, 2), "y_sizes": ints(3, 1, 2)},
        (3, 5, 2),
    ),
    "class-token": (
        [1, 3, 4],
        [node("Concat", "token x", "y", axis=1)],
        {"token": noise(1, 1, 4)},
        (5, 4, 4),
    ),
    "stored-mask": ([2, 3], [node("Add", "x mask", "y")], {"mask": np.tile(noise(1, 3), (2, 1))}, (5, 3)),
    "initial-state": (
        [1, 5, 3],
        [node("Transpose", "x", "t", perm=[1, 0, 2]), node("GRU", "t w r - - h", "all y", hidden_size=4)],
        {"w": noise(1, 12, 3), "r": noise(1, 12, 4), "h": noise(1, 1, 4)},
        (1, 5, 4),
    ),
    "resize": ([1, 2, 4, 4], [node("Resize", "x - - sizes", "y")], {"sizes": ints(1, 2, 8, 8)}, (5, 2, 8, 8)),
    "squeeze": ([1, 6, 1], [node("Squeeze", "x", "y")], {}, (5, 6)),
}


@pytest.mark.parametrize("name", FIXED_BATCHES)
def test_sizes_that_an_exporter_wrote_out_follow_an_opened_batch(name):
    shape, nodes, weights, expected = FIXED_BATCHES[name]
    path = save("m.onnx", nodes, [tensor("x", FLOAT, shape)], [tensor("y", FLOAT, None)], weights)
    source, rest = farm.inspect(path), shape[1:]
    profile = {"x": Range(min=(1, *rest), opt=(5, *rest), max=(8, *rest))}
    trial = GraphTrial(confirmed(path, fitted_to(source.info, [profile]), profile), source)
    assert trial.run({"x": noise(5, *rest)})["y"].shape == expected
    write_reference(path, source, [profile], Path("reference.npz"))
    (opt,) = (case for case in read_reference(Path("reference.npz")).cases if case.name == "opt")
    assert opt.expected["y"].shape == expected


@builds
def test_a_dimension_that_is_named_by_a_number_has_that_size_unless_the_job_ranges_it():
    ends = ([tensor(name, FLOAT, ["batch", "512"])] for name in "xy")
    path = save("m.onnx", [node("Relu", "x", "y")], *ends)
    assert farm.inspect(path).info.inputs[0].shape == ("batch", 512)
    assert "512" not in farm.init(path, jobs="first").read_text()
    write_jobs({"sized": job(path), "ranged": job(path, dims={"batch": 2, "512": [1, 8, 16]})})
    assert not any(errors().values())
    found = {e.model: (e.inputs[0].shape[1], e.profiles[0]["x"].max) for e in entries()}
    assert found == {"sized": (512, (4, 512)), "ranged": (-1, (2, 16))}


def packed(path, depth=64, zero_points=None, **attributes):
    rng, blocks = np.random.default_rng(0), -(-depth // 32)
    weights = {
        "b": rng.integers(0, 256, (48, blocks, 16), np.uint8),
        "s": noise(48 * blocks) / 50,
        "bias": noise(48),
    }
    if zero_points:
        count = 48 * (-(-blocks // 2) if zero_points == np.uint8 else blocks)
        weights["z"] = rng.integers(0, 256 if zero_points == np.uint8 else 16, count).astype(zero_points)
    attributes = {"K": depth, "N": 48, "bits": 4, "block_size": 32, "domain": "com.microsoft"} | attributes
    product = node(
        "MatMulNBits", f"x b s {'z' if zero_points else '-'} - bias", "y", name="dense", **attributes
    )
    ends = [tensor("x", FLOAT, ["batch", "seq", depth])], [tensor("y", FLOAT, ["batch", "seq", 48])]
    return save(path, [product], *ends, weights, opset=14)


@pytest.mark.parametrize(
    "form", [{}, {"accuracy_level": 4}, {"depth": 80, "zero_points": np.uint8}, {"zero_points": np.float32}]
)
def test_packed_weights_give_the_same_answers_and_stay_int4(form):
    path = packed(Path("m.onnx"), **form)
    repaired = confirmed(path, Rewrites(repairs=repairs_for(farm.inspect(path).info, *RTX)), profile_of(path))
    onnx.checker.check_model(repaired, full_check=True)
    info = farm.inspect(repaired).info
    assert (info.weights, info.obstacles) == ("int4", ())


@builds
def test_packed_weights_build_in_an_fp32_graph():
    write_jobs({"m": job(packed(Path("m.onnx"), 80, np.uint8), precision=["fp16", "fp32"])})
    assert errors() == {("m", "fp16"): None, ("m", "fp32"): None}


@builds
def test_what_is_sure_to_fail_is_neither_analysed_nor_built():
    branches = {
        f"{side}_branch": helper.make_graph([node("Relu", "x", side)], side, [], [tensor(side, FLOAT, None)])
        for side in ("then", "else")
    }
    inputs = [tensor("x", FLOAT, ["batch", 4]), tensor("use_cache_branch", TensorProto.BOOL, [1])]
    merged = node("If", "use_cache_branch", "y", name="optimum::if", **branches)
    save("merged.onnx", [merged], inputs, [tensor("y", FLOAT, None)])
    write_jobs({"merged": job("merged.onnx"), "wide": job(packed(Path("wide.onnx"), bits=8))})
    events = []
    found = errors(progress=events.append)
    assert not {event.activity for event in events} & {"analyze", "build"}
    for name, words in (
        ("merged", ('"optimum::if"', "decoder_with_past_model")),
        ("wide", ('"dense"', "4 bits")),
    ):
        assert all(word in found[name, "fp32"] for word in words)
        assert found[name, "fp32"] in " ".join(farm_cli("inspect", f"{name}.onnx").out.split())
