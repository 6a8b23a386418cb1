"""examples/flux on a real GPU: export, build, check, and an image that is held against diffusers' own."""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from tests.support.cli import FARM
from tests.support.jobs import entries
from tests.support.toolchains import ROOT

pytestmark = pytest.mark.gpu
EXAMPLE, SIDE, STEPS = ROOT / "examples" / "flux", 128, 4
MODULES = ("clip", "t5", "transformer", "vae")


def export_and_build(module):
    subprocess.run([sys.executable, EXAMPLE / "export.py", "onnx", module], check=True)
    options = [
        "--jobs",
        ROOT / "jobs" / "flux",
        "--jobs",
        "here.yaml",
        "--targets",
        "local",
        "--onnx-dir",
        "onnx",
    ]
    options += ["--precision", "bf16", "--set", f"height={SIDE}", "--set", f"width={SIDE}"]
    subprocess.run([*FARM, "build", "--models", f"flux-dev.{module}", *options], check=True)


def by_diffusers(models, clip_ids, t5_ids, noise, device="cuda"):
    import diffusers
    import torch

    clip, t5, transformer, vae = (model.to(device, torch.float32) for model in models)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    with torch.no_grad():
        return (
            diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)(
                prompt_embeds=t5(t5_ids.to(device))[0],
                pooled_prompt_embeds=clip(clip_ids.to(device)).pooler_output,
                latents=noise.to(device),
                height=SIDE,
                width=SIDE,
                num_inference_steps=STEPS,
                guidance_scale=3.5,
                output_type="np",
            ).images[0]
            * 255
        )


def test_from_token_ids_to_an_image():
    torch = pytest.importorskip("torch")
    if not all(map(find_spec, ("diffusers", "transformers", "onnxscript", "tensorrt_rtx"))):
        pytest.skip("needs diffusers, transformers, onnxscript and TensorRT-RTX")
    Path("here.yaml").write_text("targets: {local: {runtime: tensorrt-rtx, allow_unsupported_gpu: true}}")
    with ThreadPoolExecutor(len(MODULES)) as pool:
        builds = pool.map(export_and_build, MODULES)
        models = list(map(runpy.run_path(str(EXAMPLE / "export.py"))["make"], MODULES))
        list(builds)
    for entry in entries():
        print(entry.model, entry.size, *entry.checks)
    clip_ids, t5_ids = torch.randint(1000, (1, 77)), torch.randint(1000, (1, 512))
    clip_ids[0, 20:], t5_ids[0, 20:] = 49407, 0
    noise = torch.randn(1, (SIDE // 16) ** 2, 64)
    flux = runpy.run_path(str(EXAMPLE / "generate.py"))["Flux"](f"height{SIDE}-width{SIDE}")
    image, expected = flux(clip_ids, t5_ids, noise, STEPS), by_diffusers(models, clip_ids, t5_ids, noise)
    error = np.sqrt(np.mean((image - expected) ** 2))
    other = np.sqrt(np.mean((flux(clip_ids, t5_ids, -noise, STEPS) - expected) ** 2))
    print(f"RMS error {error:.2f} of 255, from other noise {other:.2f}; scratch {flux.scratch.size} bytes")
    assert image.shape == (SIDE, SIDE, 3) and error < 0.1 * other
    assert [entry.reaches("compared") for entry in entries()] == [True] * len(MODULES)
