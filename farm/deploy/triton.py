"""A model repository for Triton Inference Server, with `config.pbtxt` from the manifest."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from farm.deploy.choose import EngineQuery
from farm.deploy.layout import Layout
from farm.errors import BadInput
from farm.records import DeclaredTensor, Entry, Tensor

CONFIG = "config.pbtxt"
_PLAN = "model.plan"
_TYPES = {
    "bool": "TYPE_BOOL",
    "uint8": "TYPE_UINT8",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "float32": "TYPE_FP32",
}


@dataclass(frozen=True)
class TritonLayout(Layout):
    """A Triton model repository. A new engine is version 1, or with `rising` the next.

    A Triton that polls loads a new version before it drops the old. It also reloads a model if any file
    in its folder is touched, so with `rising`, `entry.json` is only written along with an engine.
    """

    rising: bool = False
    nests_parts = False
    generated = (CONFIG,)

    @property
    def updates_entry(self) -> bool:
        return not self.rising

    def engine_in(self, folder: Path) -> str:
        return f"{_version(folder) or 1}/{_PLAN}"

    def engine_for(self, folder: Path) -> str:
        return f"{_version(folder) + 1 if self.rising else 1}/{_PLAN}"

    def narrow(self, query: EngineQuery) -> EngineQuery:
        return replace(query, classic_only=True)

    def documents(self, entry: Entry, files: Mapping[str, Path], folder: Path) -> dict[str, bytes]:
        return {CONFIG: triton_config(entry).encode()}

    def approve(self, entry: Entry) -> None:
        for file in entry.files:
            first = file.name.partition("/")[0]
            if first.casefold() == CONFIG or first.isdigit():
                raise BadInput(
                    f'"{entry.model}" has a side file "{file.name}", a name that Triton\'s layout needs. '
                    "Rename it in the job file, or pull with --out."
                )
        triton_config(entry)


def _version(folder: Path) -> int:
    names = (plan.parent.name for plan in folder.glob(f"*/{_PLAN}"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def server_flags(entry: Entry, folder: Path) -> list[str]:
    """What `tritonserver` needs to load the engine in the model's `folder`, quoted for a shell."""
    built = entry.built_for
    settings = ["version-compatible=true"] if built.forward_compatible else []
    plugins = ";".join(str(folder / file.name) for file in entry.files if file.plugin)
    if plugins and not built.embeds_plugins:
        settings.append(f"plugins={plugins}")
    return [shlex.quote(f"--backend-config=tensorrt,{setting}") for setting in settings]


def server_advice(entry: Entry, folder: Path) -> str | None:
    """How to start Triton for the engine, if it takes any flags."""
    if not (flags := server_flags(entry, folder)):
        return None
    advice = f'For "{entry.model}", start Triton with:  {" ".join(flags)}'
    if any(file.plugin for file in entry.files) and not entry.built_for.embeds_plugins:
        advice += (
            "\nTriton only opens a plugin library, so it must register itself (REGISTER_TENSORRT_PLUGIN). "
            "If it exports only getCreators, build the engine with forward_compatible: true."
        )
    return advice


def import_caution(entry: Entry) -> str | None:
    """What can go wrong with an engine whose own tensors are unknown. The caller adds its name."""
    if entry.inputs:
        return None
    if not any(tensor.shape for tensor in entry.graph_inputs):
        return (
            "has no input shapes on record, so Triton will batch along the first axis. That cuts and mixes "
            "any output whose first axis is not the batch. Import it again with --onnx."
        )
    if any(-1 in (tensor.shape or ()) for tensor in entry.graph_inputs):
        return (
            "has the input shapes of its graph. If its build fixed a size that the graph leaves open, Triton "
            "will refuse it: then import it with a graph that has that size."
        )
    return None


def triton_config(entry: Entry) -> str:
    """Triton completes from the engine what is not listed, and batches unless a tensor has all its dims.

    So an import lists its graph's input shapes, but no types or outputs, in which the engine may differ.
    """
    lines = [f"name: {_quoted(entry.model)}", 'platform: "tensorrt_plan"']
    batch = _max_batch_size(entry)
    if entry.inputs or entry.graph_inputs:
        lines.append(f"max_batch_size: {batch}")
    for declared in () if entry.inputs else entry.graph_inputs:
        lines += ["input {", *(f"  {line}" for line in _declared(declared)), "}"]
    for kind, tensors in (("input", entry.inputs), ("output", entry.outputs)):
        for tensor in tensors:
            lines += [f"{kind} {{", *(f"  {line}" for line in _tensor(entry, tensor, batch > 0)), "}"]
    if len(entry.profiles) > 1:
        indices = ", ".join(f'"{index}"' for index in range(len(entry.profiles)))
        lines += ["instance_group {", "  kind: KIND_GPU", f"  profile: [{indices}]", "}"]
    return "\n".join(lines) + "\n"


def _max_batch_size(entry: Entry) -> int:
    """Triton cuts every output along its first axis, so that must be the batch, and start at 1. Else 0."""
    tensors = (*entry.inputs, *entry.outputs)
    if not entry.batch_axis or any(tensor.shape_tensor or tensor.shape[:1] != (-1,) for tensor in tensors):
        return 0
    spans = [{(*r.min[:1], *r.max[:1]) for r in profile.values()} for profile in entry.profiles]
    if not spans or any(len(span) != 1 for span in spans):
        return 0
    edges = [edge for span in spans for pair in span for edge in pair]
    return max(edges) if min(edges, default=0) == 1 else 0


def _tensor(entry: Entry, tensor: Tensor, batched: bool) -> list[str]:
    if tensor.dtype not in _TYPES or not tensor.shape:
        what = f"of type {tensor.dtype}" if tensor.shape else "a scalar"
        raise BadInput(
            f'Tensor "{tensor.name}" of "{entry.model}" is {what}, which Triton does not serve. '
            "Change it in the graph, or pull with --out."
        )
    dims = tensor.shape[1:] if batched else tensor.shape
    lines = [f"name: {_quoted(tensor.name)}", f"data_type: {_TYPES[tensor.dtype]}"]
    lines += [f"dims: {list(dims)}"] if dims else ["dims: [1]", "reshape { shape: [] }"]
    return lines + (["is_shape_tensor: true"] if tensor.shape_tensor else [])


def _declared(tensor: DeclaredTensor) -> list[str]:
    lines = [f"name: {_quoted(tensor.name)}", *([f"dims: {list(tensor.shape)}"] if tensor.shape else [])]
    return lines + (["is_shape_tensor: true"] if tensor.shape_tensor else [])


def _quoted(text: str) -> str:
    """A string in protobuf's text format."""
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(escaped)}"'
