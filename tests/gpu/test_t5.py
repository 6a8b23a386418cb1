"""examples/t5 on a GPU: from an export through init, build and pull to the tokens of the fp32 graphs."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import farm
from tests.support import exports
from tests.support.gpu_engines import IS_RTX, RUNTIME
from tests.support.toolchains import ROOT

pytestmark = pytest.mark.gpu
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "t5" / "generate.py"))
T5_SMALL = Path(os.environ.get("FARM_TEST_T5", ROOT / "build" / "zoo" / "optimum" / "t5-small"))
PROMPTS = (
    "translate English to German: The house is wonderful and the garden is full of flowers.",
    "translate English to French: I would like a cup of coffee, please.",
    "summarize: The committee met on Tuesday. After three hours of debate, its members agreed to raise "
    "spending on schools by five percent, and to look at the matter again next spring.",
)


def release(export):
    """Only the target is ours: the model stays as init wrote it."""
    Path("jobs").mkdir()
    target = {"runtime": RUNTIME} | ({"allow_unsupported_gpu": True} if IS_RTX else {})
    Path("jobs/targets.yaml").write_text(json.dumps({"targets": {"local": target}}))
    name = farm.init(export).stem
    assert farm.build().ok
    farm.promote("latest", "prod")
    return name


def by_onnx_runtime(export, prompt_ids, most=64):
    """With no cache: the decoder reads all its tokens again at each step."""
    from onnxruntime import InferenceSession

    encoder, decoder = (InferenceSession(export / f"{part}_model.onnx") for part in ("encoder", "decoder"))
    config, ids = json.loads((export / "config.json").read_text()), np.array([prompt_ids], np.int64)
    (encoded,) = encoder.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    given = {"encoder_hidden_states": encoded, "encoder_attention_mask": np.ones_like(ids)}
    tokens = [config["decoder_start_token_id"]]
    while len(tokens) <= most and tokens[-1] != config["eos_token_id"]:
        (logits,) = decoder.run(["logits"], given | {"input_ids": np.array([tokens], np.int64)})
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[1:]


def test_the_example_gives_the_tokens_of_a_made_up_model():
    export, prompt = exports.seq2seq(Path("small")), [5, 9, 31, 1]
    with farm.load(release(export), channel="prod", precision="fp32") as model:
        tokens = EXAMPLE["generate"](model, prompt, 12)
    assert tokens == by_onnx_runtime(export, prompt, 12) and len(set(tokens)) > 4


@pytest.mark.skipif(not T5_SMALL.is_dir(), reason="needs the export of:  make zoo-optimum ARGS=t5-small")
def test_the_example_gives_the_tokens_of_pretrained_t5(capsys):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(T5_SMALL / "tokenizer.json"))
    name, prompts = release(T5_SMALL), [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    expected = [by_onnx_runtime(T5_SMALL, ids) for ids in prompts]
    for precision in ("fp32", "fp16"):
        with farm.load(name, channel="prod", precision=precision) as model:
            assert [EXAMPLE["generate"](model, ids) for ids in prompts] == expected
    EXAMPLE["main"](PROMPTS[0], name)
    assert capsys.readouterr().out.splitlines()[-1] == tokenizer.decode(expected[0])
