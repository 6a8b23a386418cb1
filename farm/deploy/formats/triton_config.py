"""Triton's `config.pbtxt`: what follows from the engine is written anew, and the user's settings stay."""

import re
from pathlib import Path
from typing import Any

from farm.deploy.formats.pbtxt import Message, messages, parse, quoted, render, strings
from farm.deploy.formats.triton_profiles import max_batch_size, picked_profiles
from farm.errors import BadInput
from farm.records import DeclaredTensor, Entry, Tensor

CONFIG = "config.pbtxt"
PLAN = "model.plan"
TYPES = {
    "bool": "TYPE_BOOL",
    "uint8": "TYPE_UINT8",
    "int8": "TYPE_INT8",
    "int32": "TYPE_INT32",
    "int64": "TYPE_INT64",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "float32": "TYPE_FP32",
}
_TENSOR_FIELDS = ("name", "data_type", "dims", "reshape", "is_shape_tensor")
_ALLOCATION = "execution_context_allocation_strategy"
# Marks a setting with which Triton would not load this engine. The next pull tries it again.
_SET_ASIDE = "# Not with this engine: "


def has_shapes(entry: Entry) -> bool:
    return any(tensor.shape for tensor in entry.inputs or entry.graph_inputs)


def triton_config(entry: Entry, path: Path, earlier: Entry | None) -> bytes:
    """The config to put in place of the one at `path`, if there is one, which served the `earlier` engine.

    If nothing in it has to change, that is the same bytes: Triton reloads a model whose config is touched.
    """
    text = _read(path)
    config = _parse(text.replace(_SET_ASIDE, ""), path)
    config |= {"name": [quoted(entry.model)], "platform": ['"tensorrt_plan"']}
    if earlier and not entry.inputs and (earlier.inputs or has_shapes(earlier) != has_shapes(entry)):
        # What Triton can complete for an import must not be left as it was for another kind of engine.
        for name in ("max_batch_size", "input", "output"):
            config.pop(name, None)
    if has_shapes(entry):
        _write_max_batch_size(config, entry, earlier)
        _write_tensors(config, entry)
    else:
        # Triton reads 0 as unset unless a tensor has dims, and then merges requests.
        described = any("dims" in tensor for tensor in messages(config, "input"))
        config.setdefault("max_batch_size", ["0" if described else "1"])
    if entry.inputs or (earlier and earlier.inputs):
        _write_profiles(config, entry)
    _set_aside_misfits(config, entry)
    written = render(config)
    return (text if written == render(_parse(text, path)) else written).encode(errors="surrogateescape")


def named_files(path: Path) -> set[str]:
    """The files of the model's folder that the config at `path` makes Triton read."""
    config = _parse(_read(path).replace(_SET_ASIDE, ""), path)
    warmups = strings(config, "model_warmup", "inputs", "value", "input_data_file")
    states = strings(config, "sequence_batching", "state", "initial_state", "data_file")
    return {
        *strings(config, "output", "label_filename"),
        *(f"warmup/{name}" for name in warmups),
        *(f"initial_state/{name}" for name in states),
    }


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""


def _parse(text: str, path: Path) -> Message:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(f"{path}:{error}.\nMend that file, or remove it to get a new one.") from None


def _write_max_batch_size(config: Message, entry: Entry, earlier: Entry | None) -> None:
    """The user may lower it. A limit that this engine does not reach follows, to be set aside."""
    given = [_number([value]) for value in config.get("max_batch_size", ())]
    if earlier and given and given[0] >= max_batch_size(earlier):  # an earlier pull's, or too high
        del given[0]
    most, limit = max_batch_size(entry), min(given, default=None)
    sizes = [most] if limit is None else [limit] if limit < most else [most, limit]
    config["max_batch_size"] = [str(size) for size in sizes]


def _write_tensors(config: Message, entry: Entry) -> None:
    # Triton fills these inputs itself, so they are not listed.
    supplied = {
        *strings(config, "sequence_batching", "control_input", "name"),
        *strings(config, "sequence_batching", "state", "input_name"),
        *strings(config, "batch_input", "target_name"),
    }
    inputs = [tensor for tensor in entry.inputs or entry.graph_inputs if tensor.name not in supplied]
    for kind, tensors in (("input", inputs), ("output", entry.outputs)):
        before = {name: each for each in messages(config, kind) for name in strings(each, "name")}
        if tensors:
            config[kind] = [_tensor(each, _batch(config) > 0, before.get(each.name, {})) for each in tensors]


def _tensor(tensor: Tensor | DeclaredTensor, batched: bool, before: Message) -> Message:
    """An import's type is left to Triton, since the engine may differ from its graph in that."""
    fields: Message = {"name": [quoted(tensor.name)]}
    if isinstance(tensor, Tensor):
        fields["data_type"] = [TYPES[tensor.dtype]]
    if tensor.shape:
        dims = [str(size) for size in tensor.shape[batched:]]
        fields |= {"dims": dims} if dims else {"dims": ["1"], "reshape": [{"shape": []}]}
    if tensor.shape_tensor:
        fields["is_shape_tensor"] = ["true"]
    return {name: v for name, v in before.items() if name in fields or name not in _TENSOR_FIELDS} | fields


def _write_profiles(config: Message, entry: Entry) -> None:
    """Triton makes a context for each listed profile, by default each with the scratch of the largest."""
    if len(entry.profiles) <= 1:
        for group in messages(config, "instance_group"):
            group.pop("profile", None)
        return
    config["instance_group"] = messages(config, "instance_group") or [{"kind": ["KIND_GPU"]}]
    for group in config["instance_group"]:
        group["profile"] = [quoted(str(index)) for index in picked_profiles(entry, _batch(config))]
    if _ALLOCATION not in strings(config, "parameters", "key"):
        parameter = {"key": [quoted(_ALLOCATION)], "value": [{"string_value": ['"ON_PROFILE_CHANGE"']}]}
        config["parameters"] = [*messages(config, "parameters"), parameter]


def _set_aside_misfits(config: Message, entry: Entry) -> None:
    """Make comments of the settings with which Triton would refuse the engine, or look for another file."""
    batch, listed = _batch(config), {*strings(config, "input", "name")}
    inputs = {tensor.name for tensor in entry.inputs or entry.graph_inputs}

    def fails(warmup: Message) -> bool:
        other_inputs = bool(inputs) and not listed <= {*strings(warmup, "inputs", "key")} <= inputs
        return other_inputs or _number(warmup.get("batch_size", [])) > max(batch, 1)

    for scheduler in (
        *messages(config, "dynamic_batching"),
        *messages(config, "sequence_batching", "oldest"),
    ):
        sizes = scheduler.get("preferred_batch_size", [])
        _set_aside(scheduler, "preferred_batch_size", [size for size in sizes if _number([size]) > batch])
    _set_aside(config, "max_batch_size", config["max_batch_size"][1:])
    _set_aside(config, "model_warmup", list(filter(fails, messages(config, "model_warmup"))))
    _set_aside(config, "version_policy", [p for p in messages(config, "version_policy") if "specific" in p])
    _set_aside(config, "cc_model_filenames", messages(config, "cc_model_filenames"))
    for name, only in (("default_model_filename", PLAN), ("backend", "tensorrt")):
        _set_aside(config, name, config[name] if {*strings(config, name)} - {only, ""} else [])


def _set_aside(message: Message, name: str, values: list[Any]) -> None:
    if not values:
        return
    message[f"#{name}"] = [_SET_ASIDE + line for line in render({name: values}).splitlines()]
    for value in list(values):
        message[name].remove(value)
    if not message[name]:
        del message[name]


def _batch(config: Message) -> int:
    return _number(config["max_batch_size"])


def _number(values: list[Any]) -> int:
    """The first of a field's values, or 0 if that is no plain number."""
    return int(values[0]) if values and re.fullmatch(r"\d{1,9}", str(values[0])) else 0
