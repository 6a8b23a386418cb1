"""The text of a first job file."""

import json

from farm.graph.info import GraphInfo
from farm.planner.profiles import as_key
from farm.planner.shape_guesses import Guess

_TARGETS = """\
targets:
  desktop: {runtime: tensorrt-rtx, cc: [8.6, 8.9, 12.0]}  # RTX 30, 40 and 50; built with no GPU
"""

MINILM = """\
models:
  minilm:
    onnx: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    precision: [fp16, fp32]  # the preferred one first
    dims:                    # [min, opt, max]
      batch_size: [1, 8, 32]
      sequence_length: [1, 128, 256]
    # hot: [{batch_size: 1, sequence_length: 128}]  # shapes that get faster profiles of their own
    # tune: true             # with a GPU of the target at hand, publish the fastest of several builds
"""


def job_text(models: str, *, with_targets: bool) -> str:
    return f"{models}\n{_TARGETS}" if with_targets else models


def model_text(name: str, address: str, info: GraphInfo, guess: Guess, doubt: str | None) -> str:
    precision = "[fp16, fp32]" if info.precision == "fp32" else info.precision
    lines = [f"onnx: {json.dumps(address, ensure_ascii=False)}", f"precision: {precision}"]
    if info.doubles:
        lines.append("truncate_long_and_double: true  # TensorRT has no float64")
    if doubt:
        lines.append(f"# {''.join(filter(str.isprintable, doubt))}")
    remark = "are guesses" if doubt else "are guesses that ran on the CPU"
    for key, items in guess.job_keys().items():
        if items:
            lines.append(f"{key}:  # min, opt and max {remark}: set them to your real sizes")
            lines += [f"  {as_key(item)}: {_value(value)}" for item, value in items.items()]
    lines += _speed_hints(guess)
    return f"models:\n  {as_key(name)}:\n" + "".join(f"    {line}\n" for line in lines)


def _speed_hints(guess: Guess) -> list[str]:
    """Commented keys. The hot shape is the smallest of the first range."""
    ranges = {name: value for items in guess.job_keys().values() for name, value in items.items()}
    least = {
        name: value["min"] if isinstance(value, dict) else value[0]
        for name, value in ranges.items()
        if isinstance(value, dict | list)
    }
    hot = [f"{as_key(name)}: {sizes}" for name, sizes in least.items()][:1]
    return [
        *(f"# hot: [{{{each}}}]  # shapes that get faster profiles of their own" for each in hot),
        "# tune: true  # with a GPU of the target at hand, publish the fastest of several builds",
    ]


def _value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{bound}: {sizes}' for bound, sizes in value.items())}}}"
    return str(value)
