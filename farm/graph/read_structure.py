"""An ONNX model without its weights, read by stepping over them in the protobuf wire format."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTH = {1: 8, 5: 4}
# A field up to this size is copied without a look inside, so that most nodes are not parsed in Python.
_SMALL = 512
_MAX_DEPTH = 100  # protobuf's own limit
_PAYLOADS = {
    "TensorProto": {
        f"{kind}_data" for kind in ("raw", "float", "double", "int32", "int64", "uint64", "string")
    },
    "AttributeProto": {"floats", "ints", "strings", "s"},
}


class MalformedGraph(Exception):
    """The bytes are not a protobuf message of the expected type."""


class TruncatedGraph(MalformedGraph):
    """The file ends inside a field."""


def read_structure(path: Path) -> onnx.ModelProto:
    """The model in which large tensors keep their name, type and shape but have no values."""
    with path.open("rb") as file:
        data = _strip(file, os.fstat(file.fileno()).st_size, onnx.ModelProto.DESCRIPTOR, 0)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        raise MalformedGraph from error
    return model


def _strip(file: BinaryIO, end: int, message: Any, depth: int) -> bytes:
    """The message that runs from the file's position to `end`, without its payloads."""
    if depth > _MAX_DEPTH:
        raise MalformedGraph
    kept = bytearray()
    payloads = _PAYLOADS.get(message.name, ())
    while file.tell() < end:
        tag = _read_varint(file)
        number, wire = tag >> 3, tag & 7
        if not 0 < number < 1 << 29:
            raise MalformedGraph
        field = message.fields_by_number.get(number)
        wanted = field is not None and field.name not in payloads
        if wire == _VARINT:
            value = _read_varint(file)
            if wanted:
                kept += _varint(tag) + _varint(value)
            continue
        if wire != _DELIMITED and wire not in _FIXED_WIDTH:
            raise MalformedGraph
        size = _read_varint(file) if wire == _DELIMITED else _FIXED_WIDTH[wire]
        stop = file.tell() + size
        if stop > end:
            raise TruncatedGraph if depth == 0 and wanted else MalformedGraph
        if not wanted:
            file.seek(stop)
        elif wire == _DELIMITED:
            nested = size > _SMALL and field.message_type is not None
            body = _strip(file, stop, field.message_type, depth + 1) if nested else file.read(size)
            kept += _varint(tag) + _varint(len(body)) + body
        else:
            kept += _varint(tag) + file.read(size)
    if file.tell() != end:
        raise MalformedGraph
    return bytes(kept)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise TruncatedGraph
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise MalformedGraph


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
