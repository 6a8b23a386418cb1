"""ONNX Runtime loads a plan through a graph of one EPContext node, which names the plan's file.

A device has neither onnx nor protobuf, so the graph is encoded here, with the field numbers of onnx.proto.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from farm.compat.versions import numbers
from farm.deploy.formats.base import Format, plugin_paths
from farm.deploy.names import ENGINE
from farm.records import RTX, BuiltFor, DeclaredTensor, Entry, Profile, Tensor
from farm.store.metadata import read_metadata

WRAPPER = "model.onnx"
_DOMAIN = "com.microsoft"
_IR_VERSION, _OPSET = 8, 17
_INT_ATTRIBUTE, _STRING_ATTRIBUTE = 2, 3
# What its providers bind, with the numbers of TensorProto.DataType.
_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "bfloat16": 16,
}
# The major of TensorRT that onnxruntime-gpu links, as of 1.32.
_NEWEST_TENSORRT = 10


class OnnxRuntimeFormat(Format):
    """An engine for `InferenceSession("model.onnx")`, with the provider for TensorRT or TensorRT-RTX."""

    name = "onnxruntime"
    title = "ONNX Runtime"
    generated = (WRAPPER,)

    def objection(self, entry: Entry) -> str | None:
        built, (inputs, outputs) = entry.built_for, _tensors(entry)
        if built.runtime == RTX:
            if built.unsupported_gpu:
                return "is for a GPU that ONNX Runtime's TensorRT-RTX provider refuses"
            if any(file.plugin for file in entry.files):
                return "needs a plugin, which ONNX Runtime's TensorRT-RTX provider does not load"
        elif numbers(built.version)[0] > _NEWEST_TENSORRT:
            return f"needs TensorRT {built.version}, and ONNX Runtime is linked with {_NEWEST_TENSORRT}"
        if built.forward_compatible and built.runtime != RTX:
            return "is forward-compatible, and ONNX Runtime does not allow the runtime that it embeds"
        if not outputs:
            return "has no tensors on record, which ONNX Runtime has to be told: import it with --onnx"
        for tensor in (*inputs, *outputs):
            if tensor.dtype not in _TYPES:
                return (
                    f'has "{tensor.name}" of {tensor.dtype or "unknown"} type, which ONNX Runtime cannot bind'
                )
        if any(file.name.partition("/")[0].casefold() == WRAPPER for file in entry.files):
            return f'has a side file "{WRAPPER}", where the graph for ONNX Runtime goes'
        return None

    def profiles(self, entry: Entry) -> tuple[Profile, ...]:
        return entry.profiles[:1]

    def cautions(self, entry: Entry) -> Iterator[str]:
        yield from super().cautions(entry)
        if not entry.outputs:
            yield (
                "has the tensors of its graph, which ONNX Runtime does not compare with the engine's. If its "
                "build changed their names or types, the answers will be wrong."
            )

    def advice(self, entry: Entry, files: Mapping[str, Path]) -> str | None:
        if entry.built_for.runtime == RTX:
            return (
                f'"{entry.model}" needs ONNX Runtime\'s provider for TensorRT-RTX, not the one for TensorRT.'
            )
        if plugins := plugin_paths(entry, files):
            return f'For "{entry.model}", give the provider the option trt_extra_plugin_lib_paths={plugins}'
        return None

    def documents(self, entry: Entry, files: Mapping[str, Path]) -> dict[str, bytes]:
        opsets = (_field(1, name) + _field(2, n) for name, n in (("", _OPSET), (_DOMAIN, 1)))
        metadata = sorted(read_metadata(entry, files).items())
        props = (_field(1, key) + _field(2, str(value)) for key, value in metadata)
        model = _field(1, _IR_VERSION) + _field(2, "trt-farm") + _field(7, _graph(entry))
        return {WRAPPER: model + _field(8, *opsets) + _field(14, *props)}


def _tensors(entry: Entry) -> tuple[tuple[Tensor | DeclaredTensor, ...], tuple[Tensor | DeclaredTensor, ...]]:
    return (entry.inputs, entry.outputs) if entry.outputs else (entry.graph_inputs, entry.graph_outputs)


def _graph(entry: Entry) -> bytes:
    inputs, outputs = _tensors(entry)
    # With no `source`, either provider takes the node.
    attributes = [_attribute("embed_mode", 0), _attribute("ep_cache_context", ENGINE)]
    if architecture := _architecture(entry.built_for):
        attributes.append(_attribute("hardware_architecture", architecture))
    node = _field(1, *(tensor.name for tensor in inputs)) + _field(2, *(tensor.name for tensor in outputs))
    node += _field(3, "engine") + _field(4, "EPContext") + _field(5, *attributes) + _field(7, _DOMAIN)
    tensors = _field(11, *map(_value_info, inputs)) + _field(12, *map(_value_info, outputs))
    return _field(1, node) + _field(2, entry.model) + tensors


def _architecture(built: BuiltFor) -> str | None:
    """The provider compares this with its GPU. It has no word for a list of compute capabilities."""
    if built.ampere_plus:
        return "80+"
    return built.cc[0].replace(".", "") if len(built.cc) == 1 else None


def _attribute(name: str, value: int | str) -> bytes:
    number, kind = (3, _INT_ATTRIBUTE) if isinstance(value, int) else (4, _STRING_ATTRIBUTE)
    return _field(1, name) + _field(number, value) + _field(20, kind)


def _value_info(tensor: Tensor | DeclaredTensor) -> bytes:
    tensor_type = _field(1, _TYPES[str(tensor.dtype)])
    if tensor.shape is not None:
        dimensions = (_field(1, size) if size >= 0 else b"" for size in tensor.shape)
        tensor_type += _field(2, _field(1, *dimensions))
    return _field(1, tensor.name) + _field(2, _field(1, tensor_type))


def _field(number: int, *values: int | str | bytes) -> bytes:
    """A field in protobuf's wire format, once for each value: a number from 0 up, a text or a message."""
    return b"".join(_encoded(number, value) for value in values)


def _encoded(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
