"""From token ids to an image with FLUX.1-dev's four engines, on one CUDA stream with one scratch buffer.

    python generate.py TOKENS.npz IMAGE.png [VARIANT]

The .npz file has the arrays `clip` [1, 77] and `t5` [1, 512], from the two tokenizers. The image has the
size that the engines were built for. They come from the store that FARM_STORE names, or .farm/store.
"""

import math
import sys
from itertools import pairwise

import numpy as np
import torch

import farm

VAE_SCALE, VAE_SHIFT = 0.3611, 0.1159


def call(engine, **tensors):
    """Give each input the type that its graph wants, and take the one output."""
    inputs = {each.name: tensors[each.name].to(getattr(torch, each.source_dtype)) for each in engine.inputs}
    (output,) = engine(inputs).values()
    return output


def noise_levels(steps, tokens):
    """From 1 down to 0. A larger image spends more of its steps at high noise."""
    shift = math.exp(0.5 + 0.65 * (tokens - 256) / (4096 - 256))
    return [shift * level / (1 + (shift - 1) * level) for level in np.linspace(1, 0, steps + 1)]


class Flux:
    """The pipeline. Nothing leaves the GPU between the token ids and the image."""

    def __init__(self, variant=None, **options):
        self.stream, self.scratch = torch.cuda.Stream(), farm.Scratch()
        shared = {"stream": self.stream, "scratch": self.scratch, **options}
        self.clip = farm.load("flux-dev.clip", **shared)
        self.t5 = farm.load("flux-dev.t5", **shared)
        self.transformer = farm.load("flux-dev.transformer", variant=variant, **shared)
        self.vae = farm.load("flux-dev.vae", variant=variant, **shared)
        # The transformer sees the latent image in patches of 2 x 2.
        self.rows, self.columns = (side // 2 for side in self.vae.profiles[0]["latent"].opt[2:])

    def __call__(self, clip_ids, t5_ids, noise, steps=28, guidance=3.5):
        """`noise` is [1, rows * columns, 64]. The image is [height, width, 3], in bytes."""
        with torch.cuda.stream(self.stream), torch.device("cuda"):
            text = call(self.t5, input_ids=t5_ids.cuda())
            places = torch.cartesian_prod(*map(torch.arange, (1, self.rows, self.columns)))
            conditions = {
                "encoder_hidden_states": text,
                "pooled_projections": call(self.clip, input_ids=clip_ids.cuda()),
                "img_ids": places,
                "txt_ids": torch.zeros(text.shape[1], 3),
                "guidance": torch.full([1], guidance),
            }
            patches, levels = noise.cuda().float(), noise_levels(steps, len(places))
            for level, lower in pairwise(levels):
                velocity = call(
                    self.transformer, hidden_states=patches, timestep=torch.full([1], level), **conditions
                )
                patches = patches + (lower - level) * velocity.float()
            latent = torch.pixel_shuffle(patches.mT.unflatten(2, (self.rows, self.columns)), 2)
            image = call(self.vae, latent=latent / VAE_SCALE + VAE_SHIFT)[0].float()
            return ((image.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).cpu().numpy()


if __name__ == "__main__":
    from PIL import Image

    flux, ids = Flux(*sys.argv[3:]), np.load(sys.argv[1])
    start = torch.randn(1, flux.rows * flux.columns, 64)
    Image.fromarray(flux(torch.from_numpy(ids["clip"]), torch.from_numpy(ids["t5"]), start)).save(sys.argv[2])
