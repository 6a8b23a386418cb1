"""Export FLUX.1-dev's modules at their real widths, with few layers and random weights.

The real weights are gated. These graphs stand in for them, where `farm submit --onnx-dir` looks:

    python export.py FOLDER [MODULE...]

It needs torch, transformers, diffusers and onnxscript.
"""

import sys
from pathlib import Path

import torch

FOLDERS = {"clip": "clip.opt", "t5": "t5.opt", "transformer": "transformer.opt/bf16", "vae": "vae.opt"}


def make(module):
    """The same weights every time. As in the published graphs, the VAE is fp32 and the rest bf16."""
    if module in ("clip", "t5"):
        import transformers
    else:
        import diffusers

    torch.manual_seed(0)
    if module == "clip":
        config = transformers.CLIPTextConfig(
            hidden_size=768, intermediate_size=3072, num_attention_heads=12, num_hidden_layers=2
        )
        model = transformers.CLIPTextModel(config)
    elif module == "t5":
        config = transformers.T5Config(
            d_model=4096, d_ff=10240, num_heads=64, num_layers=2, feed_forward_proj="gated-gelu"
        )
        model = transformers.T5EncoderModel(config)
    elif module == "transformer":
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2, guidance_embeds=True)
    else:
        return diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=1,
            latent_channels=16,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ).eval()
    return model.bfloat16().eval()


class Wrapper(torch.nn.Module):
    """One module, with plain tensors in and one out."""

    def __init__(self, module):
        super().__init__()
        self.module, self.model = module, make(module)

    def forward(self, *tensors):
        if self.module == "vae":
            return self.model.decode(tensors[0]).sample
        result = self.model(**dict(zip(INPUTS[self.module], tensors, strict=True)))
        return result.pooler_output if self.module == "clip" else result[0]


# For each input its type and shape. A name stands for a dynamic size, which is traced at SIZES.
INPUTS = {
    "clip": {"input_ids": (torch.int32, ["B", 77])},
    "t5": {"input_ids": (torch.int32, ["B", 512])},
    "transformer": {
        "hidden_states": (torch.bfloat16, ["B", "L", 64]),
        "encoder_hidden_states": (torch.bfloat16, ["B", 512, 4096]),
        "pooled_projections": (torch.bfloat16, ["B", 768]),
        "timestep": (torch.bfloat16, ["B"]),
        "img_ids": (torch.float32, ["L", 3]),
        "txt_ids": (torch.float32, [512, 3]),
        "guidance": (torch.float32, ["B"]),
    },
    "vae": {"latent": (torch.float32, ["B", 16, "H", "W"])},
}
SIZES = {"B": 2, "L": 16, "H": 8, "W": 12}
OUTPUTS = {"clip": "pooled_embeddings", "t5": "text_embeddings", "transformer": "latent", "vae": "images"}


def plain_rms_norm(self, values):
    """The exporter writes torch's own as an operator of opset 23, which early TensorRT 10 lacks."""
    wide = values.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(values.dtype) * self.weight


def export(module, folder):
    path, inputs = Path(folder, FOLDERS[module], "model.onnx"), INPUTS[module].values()
    path.parent.mkdir(parents=True, exist_ok=True)
    examples = tuple(torch.ones([SIZES.get(size, size) for size in shape], dtype=t) for t, shape in inputs)
    axes = tuple({axis: size for axis, size in enumerate(shape) if size in SIZES} for _, shape in inputs)
    with torch.no_grad():
        torch.onnx.export(
            Wrapper(module).eval(),
            examples,
            path,
            input_names=list(INPUTS[module]),
            output_names=[OUTPUTS[module]],
            dynamic_shapes=(axes,),
            dynamo=True,
            verbose=False,
        )


if __name__ == "__main__":
    torch.nn.RMSNorm.forward = plain_rms_norm
    for name in sys.argv[2:] or FOLDERS:
        export(name, sys.argv[1])
