"""FLUX.1 for TensorRT 10: five models of four or five parts, 38 graphs in all.

The repositories are gated: accept each licence on the hub, and give a token.
The file names follow black-forest-labs/flux as of July 2025.

    farm submit --jobs jobs/flux --models flux-dev --targets l40s --set height=768 --set width=1360
"""

from dataclasses import dataclass
from functools import partial
from math import ceil

import farm


@dataclass(frozen=True)
class Family:
    repository: str
    text_length: int = 512
    channels: int = 64
    guidance: bool = True
    encoder: bool = False
    # The smallest and largest side of an image.
    sides: tuple[int, int] = (768, 1360)
    # With a context image: the least and the most tokens of both images together.
    context_tokens: tuple[int, int] | None = None


FAMILIES = {
    "flux-dev": Family("FLUX.1-dev-onnx"),
    "flux-schnell": Family("FLUX.1-schnell-onnx", text_length=256, guidance=False),
    "flux-dev-canny": Family("FLUX.1-Canny-dev-onnx", channels=128, encoder=True),
    "flux-dev-depth": Family("FLUX.1-Depth-dev-onnx", channels=128, encoder=True),
    "flux-dev-kontext": Family(
        "FLUX.1-Kontext-dev-onnx", encoder=True, sides=(672, 1568), context_tokens=(8011, 8375)
    ),
}
FOLDERS = {
    "clip": {"bf16": "clip.opt"},
    "t5": {"bf16": "t5.opt", "fp8": "t5-fp8.opt"},
    "transformer": {precision: f"transformer.opt/{precision}" for precision in ("bf16", "fp8", "fp4")},
    "vae": {"bf16": "vae.opt"},
    "vae_encoder": {"bf16": "vae_encoder.opt"},
}
SETTINGS = {"height": 1024, "width": 1024, "max_batch": 2}


def patches(side):
    return ceil(side / 16)


def batches(options):
    batch = options.batch_size or 1
    if options.static_batch is False:
        return 1, batch, max(batch, options.settings["max_batch"])
    return batch, batch, batch


def images(family, options, dynamic):
    """The height and width at min, opt and max."""
    size = options.settings["height"], options.settings["width"]
    least, most = family.sides
    if any(side < 8 or side % 8 for side in size):
        raise farm.BadInput(f"height and width must be multiples of 8, not {size[0]} and {size[1]}.")
    if not dynamic:
        return size, size, size
    if not all(least <= side <= most for side in size):
        raise farm.BadInput(f"with dynamic shapes a side is {least} to {most}, not {size[0]} x {size[1]}.")
    return (least, least), size, (most, most)


def token_counts(family, sizes):
    counts = [patches(height) * patches(width) for height, width in sizes]
    if family.context_tokens is None:
        return counts
    least, most = family.context_tokens
    if not least <= 2 * counts[1] <= most:
        raise farm.BadInput(
            f"two images of {sizes[1][0]} x {sizes[1][1]} make {2 * counts[1]} tokens, and Kontext takes "
            f"{least} to {most}. Choose about one megapixel."
        )
    return least, 2 * counts[1], most


def inputs(family, module, batch, size, tokens):
    height, width = size
    text = family.text_length
    return {
        "clip": {"input_ids": [batch, 77]},
        "t5": {"input_ids": [batch, text]},
        "transformer": {
            "hidden_states": [batch, tokens, family.channels],
            "encoder_hidden_states": [batch, text, 4096],
            "pooled_projections": [batch, 768],
            "img_ids": [tokens, 3],
            "txt_ids": [text, 3],
            "timestep": [batch],
            **({"guidance": [batch]} if family.guidance else {}),
        },
        "vae": {"latent": [batch, 16, 2 * patches(height), 2 * patches(width)]},
        "vae_encoder": {"images": [batch, 3, height, width]},
    }[module]


def shapes(family, module, options):
    always_dynamic = family.context_tokens is not None and module in ("transformer", "vae_encoder")
    sizes = images(family, options, always_dynamic or options.static_shape is False)
    tokens = token_counts(family, sizes) if module == "transformer" else (0, 0, 0)
    points = [inputs(family, module, *point) for point in zip(batches(options), sizes, tokens, strict=True)]
    return {name: [point[name] for point in points] for name in points[0]}


def part(family, module):
    repository = f"hf://black-forest-labs/{family.repository}"
    return farm.PartConfig(
        onnx={
            precision: f"{repository}/{folder}/model.onnx" for precision, folder in FOLDERS[module].items()
        },
        # diffusers works out the transformer's position embedding in float64.
        truncate_long_and_double=module == "transformer",
        compute=partial(shapes, family, module),
        builder=farm.BuilderConfig(
            optimization_level=3, tactic_sources=[], strongly_typed=not module.startswith("vae")
        ),
    )


for name, family in FAMILIES.items():
    parts = {module: part(family, module) for module in FOLDERS if module != "vae_encoder" or family.encoder}
    farm.register(farm.ModelConfig(name=name, settings=SETTINGS, parts=parts))
