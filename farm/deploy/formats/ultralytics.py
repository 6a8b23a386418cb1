"""Ultralytics reads a 4-byte length, that much JSON about the model, and then the plan."""

import ast
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from farm.deploy.formats.base import Format
from farm.records import Entry, Profile, Range
from farm.store.metadata import read_metadata

_INPUT = "images"
_INPUT_TYPES = ("float32", "float16")
# It makes its buffers with NumPy, which has no bfloat16 or fp8.
_OUTPUT_TYPES = (*_INPUT_TYPES, "bool", "uint8", "int8", "int32", "int64")
# Unless told otherwise, it gives a dynamic engine one image of 640 by any multiple of 32 up to that.
_USUAL_SIDES = (32, 640)


class UltralyticsFormat(Format):
    """An engine for `YOLO("model.engine")`."""

    name = "ultralytics"
    title = "Ultralytics"
    loads_rtx = False

    def objection(self, entry: Entry) -> str | None:
        if reason := super().objection(entry):
            return reason
        if entry.built_for.host_code or any(file.plugin for file in entry.files):
            return "carries native code, which Ultralytics does not load"
        if _export_arguments(entry.metadata) is None:
            return 'has "args" in its metadata that Ultralytics cannot read'
        return _tensor_objection(entry)

    def profiles(self, entry: Entry) -> tuple[Profile, ...]:
        return entry.profiles[:1]

    def cautions(self, entry: Entry) -> Iterator[str]:
        yield from super().cautions(entry)
        if "task" not in entry.metadata:
            yield 'has no "task" in its metadata, so Ultralytics takes it for a detector unless given task=.'
        sizes = _input_range(entry)
        if sizes is None or sizes.min == sizes.max:
            return
        least, most = (max(side, _only_side(sizes) or 0) for side in _USUAL_SIDES)
        if not all(sizes.holds((1, sizes.max[1], side, side)) for side in (least, most)):
            yield (
                f"takes images from {list(sizes.min)} to {list(sizes.max)}. Give Ultralytics rect=False, and "
                "an imgsz= and a batch in that range."
            )

    def header(self, entry: Entry, files: Mapping[str, Path]) -> bytes:
        """The graph's metadata, with the sizes of the engine in place of those of the export."""
        fields = read_metadata(entry, files)
        if sizes := _input_range(entry):
            dynamic = sizes.min != sizes.max
            fields["args"] = repr((_export_arguments(fields) or {}) | {"dynamic": dynamic})
            fields |= {"channels": sizes.opt[1], "imgsz": sizes.opt[2:]}
            if not dynamic:
                fields["batch"] = sizes.opt[0]
            elif side := _only_side(sizes):
                # It pads an image only to the next multiple of the stride, even if just the batch is dynamic.
                fields["stride"] = side
        text = json.dumps(fields, sort_keys=True).encode()
        return len(text).to_bytes(4, "little") + text


def _tensor_objection(entry: Entry) -> str | None:
    inputs = entry.inputs or entry.graph_inputs
    if not inputs:
        # A file that Ultralytics exported has the task in its header.
        return None if "task" in entry.metadata else "has no tensors on record: import it with --onnx"
    if [tensor.name for tensor in inputs] != [_INPUT]:
        names = ", ".join(f'"{tensor.name}"' for tensor in inputs)
        return f'takes {names}, and Ultralytics gives one input, "{_INPUT}"'
    [images] = inputs
    if images.dtype not in (*_INPUT_TYPES, None) or (images.shape is not None and len(images.shape) != 4):
        return f'does not take "{_INPUT}" as Ultralytics gives them: in four dimensions, float32 or float16'
    for output in entry.outputs:
        if output.dtype not in _OUTPUT_TYPES:
            return f'gives "{output.name}" as {output.dtype}, which Ultralytics does not read'
        if -1 in output.shape and -1 not in (images.shape or ()):
            return f'gives "{output.name}" in a size that depends on the data, which Ultralytics cannot read'
    return None


def _input_range(entry: Entry) -> Range | None:
    """The shapes of the input in the first profile. None for an import, unless its graph fixes them."""
    if entry.profiles and _INPUT in entry.profiles[0]:
        return entry.profiles[0][_INPUT]
    inputs = entry.inputs or entry.graph_inputs
    shape = inputs[0].shape if inputs else None
    return Range(min=shape, opt=shape, max=shape) if shape and -1 not in shape else None


def _only_side(sizes: Range) -> int | None:
    """The side of the image, if the engine takes only one square."""
    sides = {*sizes.min[2:], *sizes.max[2:]}
    return sides.pop() if len(sides) == 1 else None


def _export_arguments(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    """A graph has them as a Python literal, and an imported header as JSON. None if they are neither."""
    found = metadata.get("args", {})
    try:
        found = ast.literal_eval(found) if isinstance(found, str) else found
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return found if isinstance(found, dict) else None
