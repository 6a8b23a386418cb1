"""Export a real architecture with seeded weights, in fp32. It needs torch, timm and transformers.

    python -m benchmarks.architectures NAME FOLDER

The folder gets model.onnx, and dims.json with the range of each dimension.
"""

import json
import sys
import warnings
from pathlib import Path

import torch

TIMM = {"resnet50": "resnet50", "vit": "vit_base_patch16_224", "convnext": "convnext_tiny"}


class FirstOutput(torch.nn.Module):
    """A transformers model that takes its inputs in order, and gives its first output alone."""

    def __init__(self, model, names, **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, list(names), fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def vision(name):
    import timm

    model = timm.create_model(TIMM[name], **({"zero_init_last": False} if name == "resnet50" else {}))
    # Seeded as timm does it, these two magnify rounding far more than trained ones, and fail their checks.
    for key, weight in model.named_parameters():
        if key.endswith("bn3.weight"):
            torch.nn.init.constant_(weight, 0.2)
        elif key == "stem.0.bias":
            torch.nn.init.normal_(weight, std=0.02)
    # Without true statistics in its batch norms, a seeded ResNet overflows fp16.
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model, {"x": torch.randn(2, 3, 224, 224)}, {"batch": 32}


def make(name):
    """The model, inputs to trace it with, and the opt size of each dimension."""
    if name in TIMM:
        return vision(name)
    import transformers as t

    if name == "whisper":
        audio = {"input_features": torch.randn(2, 80, 3000)}
        return FirstOutput(t.WhisperModel(t.WhisperConfig()).encoder, audio), audio, {"batch": 8}
    text = {
        "input_ids": torch.randint(8000, (2, 128)),
        "attention_mask": torch.ones(2, 128, dtype=torch.long),
    }
    if name == "llama":
        config = t.LlamaConfig(
            vocab_size=8000,
            hidden_size=1024,
            intermediate_size=4096,
            num_hidden_layers=6,
            num_attention_heads=16,
            num_key_value_heads=4,
        )
        return FirstOutput(t.LlamaModel(config), text, use_cache=False), text, {"batch": 8, "sequence": 256}
    model = {
        "bert": lambda: t.BertModel(t.BertConfig(), add_pooling_layer=False),
        "t5": lambda: t.T5EncoderModel(t.T5Config()),
    }[name]()
    return FirstOutput(model, text), text, {"batch": 32, "sequence": 128}


def export(model, inputs, opt, folder):
    # A max above the opt doubles the CPU's work for a reference. Whisper's leaves room for a tighter range.
    beyond = int("input_features" in inputs)
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        str(folder / "model.onnx"),
        input_names=list(inputs),
        output_names=["y"],
        dynamic_axes={name: dict(enumerate(opt)) for name in inputs},
        opset_version=20,
        dynamo=False,
    )
    (folder / "dims.json").write_text(
        json.dumps({name: [1, size, size + beyond] for name, size in opt.items()})
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    torch.manual_seed(0)
    export(*make(sys.argv[1]), Path(sys.argv[2]))
