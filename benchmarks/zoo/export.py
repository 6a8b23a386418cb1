"""Export pretrained models, each to FOLDER/NAME/model.onnx with real inputs in real.npz.

    python benchmarks/zoo/export.py FOLDER [NAME...]

It needs requirements.txt, not farm. A model that is already in FOLDER is left as it is.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly
from skimage import data, transform

SENTENCES = [
    "The film is a gorgeous, witty and deeply moving portrait of a family.",
    "I wanted my money back after ten minutes.",
    "translate English to German: The house is wonderful and the garden is full of flowers.",
    "summarize: The committee met on Tuesday. After three hours, members agreed to raise spending.",
]
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
PHONEMES = Path(__file__).with_name("phonemes.txt")
BATCH, TEXT = {0: "batch"}, {0: "batch", 1: "sequence"}


class Call(torch.nn.Module):
    """A model as a function of positional tensors, which is what the exporters trace."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def export(folder, module, inputs, axes, outputs=("y",), dynamo=False):
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes[name] for name in inputs),)}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    with torch.no_grad():
        path = str(folder / "model.onnx")
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), path, dynamo=dynamo, verbose=False, **names, **options
        )
    np.savez(folder / "real.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})


def first_output(folder, model, inputs, axes, dynamo=False):
    call = Call(model, lambda model, *tensors: model(**dict(zip(inputs, tensors, strict=True)))[0])
    export(folder, call, inputs, dict.fromkeys(inputs, axes), dynamo=dynamo)


def tokens(repository, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(*(texts or [SENTENCES]), padding=True, return_tensors="pt"))


def speech():
    """Two sentences that a Piper voice speaks, at 16 kHz."""
    session = onnxruntime.InferenceSession(hf_hub_download(*VOICE))
    ids = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_text("utf-8"))["phoneme_id_map"]
    for line in PHONEMES.read_text("utf-8").splitlines():
        symbols = [each for symbol in f"^{line}" for each in ids[symbol] + ids["_"]] + ids["$"]
        feed = {"input": [symbols], "input_lengths": [len(symbols)], "scales": np.float32([0, 1, 0])}
        yield resample_poly(session.run(None, feed)[0].ravel(), 16_000, 22_050)


def text(folder, kind, repository, dynamo=False):
    inputs = tokens(repository)
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    first_output(folder, kind.from_pretrained(repository), inputs, TEXT, dynamo)


def reranker(folder, repository="cross-encoder/ms-marco-MiniLM-L6-v2"):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
    first_output(folder, model, tokens(repository, ["When did the committee meet?"] * 4, SENTENCES), TEXT)


def image(folder, kind, repository, dynamo=False):
    photos = [
        transform.resize(photo(), (224, 224))
        for photo in (data.chelsea, data.coffee, data.astronaut, data.rocket)
    ]
    scaled = (np.stack(photos) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    pixels = torch.from_numpy(np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32))
    first_output(folder, kind.from_pretrained(repository), {"pixel_values": pixels}, BATCH, dynamo)


def whisper(folder, repository="openai/whisper-tiny"):
    extract = transformers.WhisperFeatureExtractor.from_pretrained(repository)
    features = extract(list(speech()), sampling_rate=16_000, return_tensors="pt").input_features
    encoder = transformers.WhisperModel.from_pretrained(repository).encoder
    first_output(folder, encoder, {"input_features": features}, BATCH)


def wav2vec2(folder, repository="facebook/wav2vec2-base-960h"):
    extract = transformers.Wav2Vec2FeatureExtractor.from_pretrained(repository)
    sound = extract(list(speech()), sampling_rate=16_000, padding=True, return_tensors="pt").input_values
    model = transformers.Wav2Vec2ForCTC.from_pretrained(repository)
    first_output(folder, model, {"input_values": sound}, {0: "batch", 1: "samples"})


def decoder(folder, repository="distilbert/distilgpt2"):
    """Three new tokens after nine cached ones."""
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    ids = tokens(repository)["input_ids"][::3, :12]
    inputs = {
        "input_ids": ids[:, 9:].contiguous(),
        "attention_mask": torch.ones_like(ids),
        "position_ids": torch.arange(9, 12).repeat(2, 1),
    }
    axes = {"input_ids": TEXT, "attention_mask": {0: "batch", 1: "total_sequence"}, "position_ids": TEXT}
    past = {}
    with torch.no_grad():
        for index, layer in enumerate(model(input_ids=ids[:, :9], use_cache=True).past_key_values.layers):
            past |= {
                f"past.{index}.key": layer.keys.contiguous(),
                f"past.{index}.value": layer.values.contiguous(),
            }

    def step(model, ids, mask, positions, *cached):
        cache = transformers.DynamicCache()
        for index in range(len(cached) // 2):
            cache.update(*cached[2 * index : 2 * index + 2], index)
        result = model(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
        )
        return result.logits, *(
            each for layer in result.past_key_values.layers for each in (layer.keys, layer.values)
        )

    axes |= {name: {0: "batch", 2: "past_sequence"} for name in past}
    outputs = ["logits", *(name.replace("past", "present") for name in past)]
    export(folder, Call(model, step), inputs | past, axes, outputs, dynamo=True)


SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = {
    "flan-t5": lambda to: text(to, transformers.T5EncoderModel, "google/flan-t5-small"),
    "flan-t5-dynamo": lambda to: text(to, transformers.T5EncoderModel, "google/flan-t5-small", dynamo=True),
    "minilm": lambda to: text(to, transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "ms-marco": reranker,
    "distilbert": lambda to: text(
        to, transformers.AutoModelForSequenceClassification, SENTIMENT, dynamo=True
    ),
    "distilgpt2": decoder,
    "resnet-50": lambda to: image(to, transformers.ResNetForImageClassification, "microsoft/resnet-50"),
    "dinov2": lambda to: image(to, transformers.AutoModel, "facebook/dinov2-small", dynamo=True),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]}. Choose from: {', '.join(MODELS)}")
    for name in arguments.names or MODELS:
        if not (folder := arguments.folder / name).exists():
            draft = folder.with_name(f"{name}.partial")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            MODELS[name](draft)
            draft.rename(folder)
            print(f"exported {name}", flush=True)


if __name__ == "__main__":
    main()
