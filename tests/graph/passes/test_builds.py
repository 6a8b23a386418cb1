"""Rewritten graphs in the real TensorRT-RTX, which builds without a GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from farm.graph.info import Rewrites
from farm.graph.rewrite_cache import rewritten
from tests.support import graphs
from tests.support.networks import FLOAT, Network, bert_like, resnet_like

pytestmark = pytest.mark.skipif(find_spec("tensorrt_rtx") is None, reason="needs TensorRT-RTX")


def build(path, rewrites, *shapes):
    """The engine's bytes and the builder's log."""
    engine = path.with_suffix(".engine")
    command = [sys.executable, "-c", "import sys, polygraphy.tools as t; sys.exit(t.main())", "convert"]
    command += [rewritten(path, "hash", rewrites), "-o", engine, "--convert-to", "trt"]
    command += ["--compute-capabilities", "8.9"]
    for point in ("min", "opt", "max"):
        command += [f"--trt-{point}-shapes", *shapes]
    environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return engine.read_bytes(), done.stdout + done.stderr


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_bert_halves_and_keeps_its_attention_fused(tmp_path, precision):
    path = bert_like(tmp_path / "m.onnx", layers=1, hidden=128, vocab=30_000)
    shapes = [f"{name}:[2,32]" for name in ("input_ids", "attention_mask", "token_type_ids")]
    engine, log = build(path, Rewrites(precision, truncate=True), *shapes)
    assert len(engine) < 0.6 * path.stat().st_size
    assert b"gemm_mha" in engine
    assert "layernorm" not in log.lower() and "Int64 binding" not in log


def test_convolutions_build_in_bf16(tmp_path):
    engine, _ = build(resnet_like(tmp_path / "m.onnx"), Rewrites("bf16"), "images:[2,3,64,64]")
    assert b"logits" in engine


def test_operators_that_tensorrt_lacks_in_bf16_still_build(tmp_path):
    net = Network()
    features = net.HardSwish(net.Conv("x", net.random(8, 8, 1, 1)))
    net.ConvTranspose(features, net.random(8, 8, 3, 3), out="upsampled")
    ends = {"x": (FLOAT, ["n", 8, 4, 4])}, {"upsampled": (FLOAT, ["n", 8, 6, 6])}
    engine, _ = build(net.save(tmp_path / "m.onnx", *ends), Rewrites("bf16"), "x:[1,8,4,4]")
    assert b"upsampled" in engine


def test_a_truncated_shape_tensor_builds(tmp_path):
    graphs.shape_tensor(path := tmp_path / "m.onnx")
    _, log = build(path, Rewrites("fp16", truncate=True), "size:[3,5]")
    assert "size [min=[3, 5], opt=[3, 5], max=[3, 5]]" in log and "Int64 binding" not in log
