"""What Triton Inference Server can serve, and the flags that it needs."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from farm.deploy.formats.base import Format, plugin_paths
from farm.deploy.formats.triton_config import CONFIG, TYPES, has_shapes
from farm.deploy.formats.triton_profiles import max_batch_size, picked_profiles
from farm.records import Entry, Profile


class TritonFormat(Format):
    """An engine for Triton's TensorRT back end."""

    name = "triton"
    title = "Triton"
    loads_rtx = False
    generated = (CONFIG,)

    def objection(self, entry: Entry) -> str | None:
        if reason := super().objection(entry):
            return reason
        for tensor in (*entry.inputs, *entry.outputs):
            if tensor.dtype not in TYPES or not tensor.shape:
                what = f"of type {tensor.dtype}" if tensor.shape else "as a scalar"
                return f'has "{tensor.name}" {what}, which Triton does not serve'
        for file in entry.files:
            first = file.name.partition("/")[0]
            if first.casefold() == CONFIG or first.isdigit():
                return f'has a side file "{file.name}", a name that Triton\'s layout needs'
        return None

    def profiles(self, entry: Entry) -> tuple[Profile, ...]:
        return tuple(picked_profiles(entry, max_batch_size(entry)).values())

    def cautions(self, entry: Entry) -> Iterator[str]:
        yield from super().cautions(entry)
        if not has_shapes(entry):
            yield (
                "has no input shapes on record, so Triton takes the first axis of every tensor for a batch "
                "of 1. If it is anything else, import the engine again with --onnx."
            )
        elif not entry.inputs and any(-1 in (tensor.shape or ()) for tensor in entry.graph_inputs):
            yield (
                "has the input shapes of its graph. If its build fixed a size that the graph leaves open, "
                "Triton will refuse it: then import it with a graph that has that size."
            )

    def advice(self, entry: Entry, files: Mapping[str, Path]) -> str | None:
        settings = ["version-compatible=true"] if entry.built_for.forward_compatible else []
        if plugins := plugin_paths(entry, files):
            settings.append(f"plugins={plugins}")
        if not settings:
            return None
        flags = shlex.join(f"--backend-config=tensorrt,{setting}" for setting in settings)
        advice = f'For "{entry.model}", start Triton with:  {flags}'
        if plugins:
            advice += (
                "\nTriton opens a plugin library only at its start, and the library must register itself "
                "(REGISTER_TENSORRT_PLUGIN). If it exports only getCreators, build the engine with "
                "forward_compatible: true."
            )
        return advice
