"""Real architectures with seeded weights. They need torch, timm and transformers.

    python -m benchmarks.architectures export NAME FOLDER
    python -m benchmarks.architectures time NAME

The first writes model.onnx in fp32, and dims.json with the range of each dimension. The second compiles
the model with torch.compile, says so, and waits for a line. It then prints the milliseconds at the opt shape
and at a batch of 1.
"""

import json
import sys
import warnings
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Architecture(NamedTuple):
    """A model of timm or a class of transformers, the opt of each dimension, and which exporter writes it."""

    model: str
    opt: dict[str, int]
    dynamo: bool
    config: dict[str, int] = {}


_LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
_QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
_SIX = {"num_hidden_layers": 6}
_VOCABULARY = 8000
_DECODER = _SIX | {"vocab_size": _VOCABULARY, "use_cache": False}
ARCHITECTURES = {
    "bert": Architecture("BertModel", {"batch": 32, "sequence": 128}, False),
    "llama": Architecture("LlamaModel", {"batch": 8, "sequence": 256}, False, _LLAMA | _DECODER),
    "t5": Architecture("T5EncoderModel", {"batch": 32, "sequence": 128}, False),
    "whisper": Architecture("WhisperModel", {"batch": 8}, False),
    "resnet50": Architecture("resnet50", {"batch": 32}, False),
    "convnext": Architecture("convnext_tiny", {"batch": 32}, False),
    "vit": Architecture("vit_base_patch16_224", {"batch": 32}, False),
    "distilbert": Architecture("DistilBertModel", {"batch": 16, "sequence": 256}, True),
    "mpnet": Architecture("MPNetModel", {"batch": 16, "sequence": 256}, True, _SIX),
    "modernbert": Architecture("ModernBertModel", {"batch": 16, "sequence": 256}, True, _SIX),
    "qwen": Architecture("Qwen2Model", {"batch": 16, "sequence": 256}, True, _QWEN | _DECODER),
    "clip": Architecture("CLIPVisionModel", {"batch": 16}, True),
    "swin": Architecture("swin_tiny_patch4_window7_224", {"batch": 16}, True),
    "mobilenet": Architecture("mobilenetv3_large_100", {"batch": 16}, True),
    "regnet": Architecture("regnety_016", {"batch": 16}, True),
}


def inputs_at(name: str, batch: int, sequence: int = 0):
    import torch

    if sequence:
        ids = torch.randint(_VOCABULARY, (batch, sequence))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "whisper":
        return {"input_features": torch.randn(batch, 80, 3000)}
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def make(name: str):
    """The model as its library seeds it. It takes its inputs in order, and gives one tensor."""
    import torch

    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    if architecture.model.islower():
        import timm

        # With the last scale of each block at zero, no input would pass through a ResNet's blocks.
        model = timm.create_model(
            architecture.model, **{"zero_init_last": False} if name == "resnet50" else {}
        )
        # Batch norms get true statistics, as training would give them.
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(*inputs_at(name, 8).values())
        return model.eval()

    import transformers

    kind, names = getattr(transformers, architecture.model), list(inputs_at(name, **architecture.opt))
    whole = kind(kind.config_class(**architecture.config))

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = whole.encoder if name == "whisper" else whole

        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    return FirstOutput().eval()


def export(name: str, folder: Path) -> None:
    import torch

    architecture, model = ARCHITECTURES[name], make(name)
    inputs = inputs_at(name, **architecture.opt | {"batch": 2})
    axes = {each: dict(enumerate(architecture.opt)) for each in inputs}
    if architecture.dynamo:
        shapes = tuple(axes.values())
        options = {"dynamic_shapes": shapes if architecture.model.islower() else (shapes,)}
    else:
        options = {"dynamic_axes": axes, "opset_version": 20}
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model,
        tuple(inputs.values()),
        str(folder / "model.onnx"),
        input_names=list(inputs),
        output_names=["y"],
        dynamo=architecture.dynamo,
        external_data=False,
        verbose=False,
        **options,
    )
    dims = {each: [1, size, 2 * size] for each, size in architecture.opt.items()}
    (folder / "dims.json").write_text(json.dumps(dims))


def time_compiled(name: str) -> None:
    """With fp16 weights, channels last, and as a CUDA graph."""
    import torch

    torch.set_grad_enabled(False)
    model = torch.compile(make(name).half().cuda().to(memory_format=torch.channels_last), dynamic=False)
    opt, graphs, times = ARCHITECTURES[name].opt, [], []
    for sizes in (opt, opt | {"batch": 1}):
        inputs = [each.cuda() for each in inputs_at(name, **sizes).values()]
        inputs = [each.half() if each.is_floating_point() else each for each in inputs]
        inputs = [each.to(memory_format=torch.channels_last) if each.ndim == 4 else each for each in inputs]
        for _ in range(3):
            model(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(*inputs)
        graphs.append((graph, inputs))
    print("compiled", flush=True)
    input()
    for graph, _ in graphs:
        events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(150)]
        for start, end in events:
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
        times.append(median(start.elapsed_time(end) for start, end in events))
    print(json.dumps(times), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"export": export, "time": time_compiled}[sys.argv[1]](sys.argv[2], *map(Path, sys.argv[3:]))
