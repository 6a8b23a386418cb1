"""The FLUX registry. The real weights are gated, so builds use small graphs with the same inputs."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import farm
from tests.support import graphs
from tests.support.cli import farm_cli
from tests.support.jobs import entries, statuses
from tests.support.toolchains import ROOT

JOBS = ROOT / "jobs" / "flux"
# Repository, text length, channels, whether it takes guidance, whether it has an encoder.
FAMILIES = {
    "flux-dev": ("dev", 512, 64, True, False),
    "flux-schnell": ("schnell", 256, 64, False, False),
    "flux-dev-canny": ("Canny-dev", 512, 128, True, True),
    "flux-dev-depth": ("Depth-dev", 512, 128, True, True),
    "flux-dev-kontext": ("Kontext-dev", 512, 64, True, True),
}
FOLDERS = [
    ("clip", "bf16", "clip.opt"),
    ("t5", "bf16", "t5.opt"),
    ("t5", "fp8", "t5-fp8.opt"),
    *(("transformer", precision, f"transformer.opt/{precision}") for precision in ("bf16", "fp8", "fp4")),
    ("vae", "bf16", "vae.opt"),
    ("vae_encoder", "bf16", "vae_encoder.opt"),
]


def inputs(family, module, batch, tokens, latent, side):
    _, text, channels, guidance, _ = FAMILIES[family]
    transformer = {
        "hidden_states": [batch, tokens, channels],
        "encoder_hidden_states": [batch, text, 4096],
        "pooled_projections": [batch, 768],
        "img_ids": [tokens, 3],
        "txt_ids": [text, 3],
        "timestep": [batch],
    }
    return {
        "clip": {"input_ids": [batch, 77]},
        "t5": {"input_ids": [batch, text]},
        "transformer": transformer | ({"guidance": [batch]} if guidance else {}),
        "vae": {"latent": [batch, 16, latent, latent]},
        "vae_encoder": {"images": [batch, 3, side, side]},
    }[module]


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_entrys_address_and_shapes(dynamic):
    options = ["--dynamic-batch", "--dynamic-shape"] if dynamic else []
    listed = farm_cli("models", "--jobs", JOBS, "--json", *options).json["models"]
    expected = {}
    for family, (repository, *_, encoder) in FAMILIES.items():
        kontext = family.endswith("kontext")
        tokens = (8011, 8192, 8375) if kontext else (2304, 4096, 7225) if dynamic else (4096,) * 3
        latents = ((84, 128, 196) if kontext else (96, 128, 170)) if dynamic else (128,) * 3
        sides = (672, 1024, 1568) if kontext else (768, 1024, 1360) if dynamic else (1024,) * 3
        sizes = list(zip((1, 1, 2) if dynamic else (1, 1, 1), tokens, latents, sides, strict=True))
        for module, precision, folder in FOLDERS if encoder else FOLDERS[:-1]:
            points = dict(
                zip(("min", "opt", "max"), (inputs(family, module, *each) for each in sizes), strict=True)
            )
            shapes = {name: {bound: point[name] for bound, point in points.items()} for name in points["min"]}
            address = f"hf://black-forest-labs/FLUX.1-{repository}-onnx/{folder}/model.onnx"
            expected[f"{family}.{module}", precision] = (address, shapes)
    assert len(expected) == len(listed) == 38
    assert {(each["model"], each["precision"]): (each["onnx"], each["shapes"]) for each in listed} == expected


def test_settings_are_checked():
    (found,) = farm.models("flux-dev.vae", jobs=JOBS, settings=["height=776", "width=1360"], batch_size=3)
    assert found.shapes["latent"]["max"] == [3, 16, 98, 170]
    for options, words in [
        (["--set", "height=1001"], "multiples of 8"),
        (["--set", "heigth=768"], 'Did you mean "height"?'),
        (["--set", "width=512", "--dynamic-shape"], "768 to 1360"),
    ]:
        assert words in farm_cli("models", "--jobs", JOBS, "--models", "flux-dev.*", *options, code=2).err


def stand_in(path, shapes, precision):
    """Each input goes through a cast, and one weight gives the graph its precision.

    The position ids go through doubles, as in the transformer that diffusers exports.
    """
    tensor, nodes, given, results = helper.make_tensor_value_info, [], [], []
    weights = {"scale": np.array(2, helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))}
    for name, shape in shapes.items():
        given.append(tensor(name, TensorProto.INT32 if name == "input_ids" else TensorProto.BFLOAT16, shape))
        source = "angles" if name == "img_ids" else name
        if source != name:
            nodes.append(helper.make_node("Cast", [name], ["positions"], to=TensorProto.DOUBLE))
            nodes.append(helper.make_node("Mul", ["positions", "frequencies"], [source]))
            weights["frequencies"] = np.array([1, 1e-2, 1e-4])
        nodes.append(helper.make_node("Cast", [source], [f"{name}_cast"], to=TensorProto.BFLOAT16))
        nodes.append(helper.make_node("Mul", [f"{name}_cast", "scale"], [f"{name}_out"]))
        results.append(tensor(f"{name}_out", TensorProto.BFLOAT16, shape))
    if precision != "bf16":
        kind = TensorProto.FLOAT8E4M3FN if precision == "fp8" else TensorProto.FLOAT4E2M1
        weights["packed"] = np.ones((16, 16), helper.tensor_dtype_to_np_dtype(kind))
        nodes.append(helper.make_node("DequantizeLinear", ["packed", "scale"], ["unpacked"]))
        results.append(tensor("unpacked", TensorProto.BFLOAT16, [16, 16]))
    graphs.save(path, nodes, given, results, weights, opset=23)


@pytest.fixture
def on_disk():
    for family, (repository, *_) in FAMILIES.items():
        for module, precision, folder in FOLDERS:
            shapes = inputs(family, module, "B", "L", None, None)
            stand_in(Path("onnx", f"FLUX.1-{repository}-onnx", folder, "model.onnx"), shapes, precision)


def test_the_plan_for_tensorrt_10(on_disk):
    builds = farm.plan(jobs=JOBS, onnx_dir="onnx").builds
    assert len(builds) == 38 * 4
    skipped = {(build.precision, *build.targets) for build in builds if build.status == "skipped"}
    assert skipped == {("fp4", "l40s"), ("fp4", "h100")}
    for build in (build for build in builds if build.command):
        command = " ".join(build.command)
        assert "--tf32 --builder-optimization-level 3 --tactic-sources --trt-min-shapes" in command
        vae = ".vae" in build.model
        assert ("--bf16" in command, "--strongly-typed" in command, "--fp8" in command) == (
            vae,
            not vae,
            False,
        )
    options = ["--jobs", JOBS, "--onnx-dir", "onnx", "--precision", "fp4", "--targets", "h100"]
    assert "fp4 needs CC 10.0" in farm_cli("plan", *options, code=2).err


def test_stand_ins_build_and_a_second_resolution_is_a_variant(on_disk):
    Path("pc.yaml").write_text("targets: {pc: {runtime: tensorrt-rtx, cc: 12.0}}")
    options = {"jobs": [JOBS, "pc.yaml"], "onnx_dir": "onnx", "targets": "pc", "precision": "bf16"}
    assert statuses(farm.build(**options)) == ["built"] * 23
    assert statuses(farm.build("flux-dev.*", settings={"height": 768, "width": 1360}, **options)) == [
        "cached",
        "cached",
        "built",
        "built",
    ]
    latents = {e.variant: e.profiles[0]["latent"].opt for e in entries() if e.model == "flux-dev.vae"}
    assert latents == {"": (1, 16, 128, 128), "height768-width1360": (1, 16, 96, 170)}


def test_one_folder_does_not_stand_for_two_repositories(on_disk):
    options = ["plan", "--jobs", JOBS, "--onnx-dir", "onnx/FLUX.1-dev-onnx", "--models"]
    farm_cli(*options, "flux-dev.*")
    assert "would stand for both" in farm_cli(*options, "*.clip", code=2).err
