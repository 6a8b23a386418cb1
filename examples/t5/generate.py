"""Generate text with a T5 that was exported and released as docs/exporting.md shows.

    python generate.py "translate English to German: The house is wonderful." [MODEL [CHANNEL]]

It needs the package `tokenizers`. The engines come from the store that FARM_STORE names, or .farm/store.
"""

import json
import sys

import numpy as np

import farm


def call(engine, tensors):
    """Give an engine those of the tensors that it takes."""
    return engine({each.name: tensors[each.name] for each in engine.inputs})


def generate(model, prompt_ids, most=64):
    """The tokens that follow, always taking the likeliest."""
    config = json.loads(model.files["config.json"].read_text(encoding="utf-8"))
    ids = np.array([prompt_ids], np.int64)
    mask = np.ones_like(ids)
    encoded = model["encoder"](input_ids=ids, attention_mask=mask)["last_hidden_state"]
    tensors = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
    # The first step fills the cache of keys and values. Each later one adds a token to it.
    decoder, tokens = model["decoder"], [config["decoder_start_token_id"]]
    while len(tokens) <= most and tokens[-1] != config["eos_token_id"]:
        outputs = call(decoder, tensors | {"input_ids": np.array([tokens[-1:]], np.int64)})
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        tensors |= {name.replace("present", "past_key_values"): array for name, array in outputs.items()}
        decoder = model["decoder_with_past"]
    return tokens[1:]


def main(prompt, name="t5-small", channel="prod"):
    from tokenizers import Tokenizer

    with farm.load(name, channel=channel) as model:
        tokenizer = Tokenizer.from_file(str(model.files["tokenizer.json"]))
        print(tokenizer.decode(generate(model, tokenizer.encode(prompt).ids)))


if __name__ == "__main__":
    main(*sys.argv[1:])
