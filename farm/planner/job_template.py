"""The text of a first job file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from farm.graph.info import GraphInfo
from farm.planner.profiles import as_key
from farm.planner.shape_guesses import Found, Guess

_MOST_NAMED = 8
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


@dataclass(frozen=True)
class PartDraft:
    """One graph, as the job file gives it."""

    address: str
    files: Sequence[str]
    info: GraphInfo
    found: Found

    @property
    def precision(self) -> str:
        return "[fp16, fp32]" if self.info.precision == "fp32" else self.info.precision


def model_text(
    name: str, parts: Mapping[str, PartDraft], files: Sequence[str], left_out: Sequence[str]
) -> str:
    """A plain model for one part. `files` are those of the whole model."""
    first, *others = parts.values()
    lines = _files(files)
    if left_out:
        more = f" and {len(left_out) - _MOST_NAMED} more" * (len(left_out) > _MOST_NAMED)
        lines.append(_comment(f"Left out: {', '.join(left_out[:_MOST_NAMED])}{more}"))
    if others:
        lines = [f"precision: {first.precision}", *lines, "parts:"]
        for key, part in parts.items():
            lines += _indented([f"{as_key(key)}:", *_indented(_graph_lines(part, first.precision))])
    else:
        lines = [*_graph_lines(first, None), *lines, *_speed_hints(first.found.guess)]
    return "".join(f"{line}\n" for line in ("models:", f"  {as_key(name)}:", *_indented(_indented(lines))))


def _graph_lines(part: PartDraft, models_precision: str | None) -> list[str]:
    lines = [f"onnx: {_quoted(part.address)}", *_files(part.files)]
    if part.precision != models_precision:
        lines.append(f"precision: {part.precision}")
    if part.info.doubles:
        lines.append("truncate_long_and_double: true  # TensorRT has no float64")
    if doubt := part.found.doubt:
        lines.append(_comment(doubt))
    remark = "are guesses" if doubt else "are guesses that ran on the CPU"
    for key, items in part.found.guess.job_keys().items():
        if items:
            lines.append(f"{key}:  # min, opt and max {remark}: set them to your real sizes")
            lines += [f"  {as_key(item)}: {_value(value)}" for item, value in items.items()]
    return lines


def _files(files: Sequence[str]) -> list[str]:
    return ["files:", *(f"  - {_quoted(file)}" for file in files)] if files else []


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _quoted(text: str) -> str:
    """YAML takes some characters that JSON leaves as they are for line breaks, and refuses others."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def _comment(text: str) -> str:
    return f"# {''.join(filter(str.isprintable, text))}"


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
