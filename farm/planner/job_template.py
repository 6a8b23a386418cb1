"""The text of a first job file."""

import json
import re

from farm.graph.info import GraphInfo, GraphTensor
from farm.planner.profiles import as_key, example_shapes, example_values, is_named

_LENGTH = "seq|len|token"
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
"""


def job_text(models: str, *, with_targets: bool) -> str:
    return f"{models}\n{_TARGETS}" if with_targets else models


def _guess(tensor: GraphTensor, axis: int, name: str) -> list[int]:
    if "channel" in name:
        return [3, 3, 3]
    if "batch" in name or (axis == 0 and not re.search(_LENGTH, name)):
        return [1, 8, 32]
    tokens = tensor.dtype in ("int32", "int64")
    return [1, 128, 256] if tokens or re.search(_LENGTH, name) else [32, 224, 640]


def _needs_shapes(tensor: GraphTensor) -> bool:
    return tensor.shape is None or any(
        not isinstance(size, int) and not is_named(size) for size in tensor.shape
    )


def model_text(name: str, address: str, info: GraphInfo) -> str:
    data = [tensor for tensor in info.inputs if not tensor.shape_tensor]
    shaped = list(filter(_needs_shapes, data))
    given = {size for tensor in shaped for size in tensor.shape or ()}
    dims: dict[str, list[int]] = {}
    for tensor in data:
        for axis, size in enumerate(tensor.shape or ()):
            if is_named(size):
                dims.setdefault(str(size), _guess(tensor, axis, str(size).lower()))
    precision = "[fp16, fp32]" if info.precision == "fp32" else info.precision
    lines = [f"onnx: {json.dumps(address, ensure_ascii=False)}", f"precision: {precision}"]
    if info.doubles:
        lines.append("truncate_long_and_double: true  # TensorRT has no float64")
    sections = {
        "dims": [f"{as_key(dim)}: {sizes}" for dim, sizes in dims.items() if dim not in given],
        "shapes": [example_shapes(tensor, dims) for tensor in shaped],
        "values": [example_values(tensor) for tensor in info.inputs if tensor.shape_tensor],
    }
    for key, items in sections.items():
        if items:
            lines += [
                f"{key}:  # min, opt and max are guesses: set them to your real sizes",
                *(f"  {i}" for i in items),
            ]
    return f"models:\n  {as_key(name)}:\n" + "".join(f"    {line}\n" for line in lines)
