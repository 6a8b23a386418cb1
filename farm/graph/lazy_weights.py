"""A model apart from its weights, which are read a piece at a time when they are needed.

ONNX's own tools stop at 2 GB and copy what they are given. A skeleton is small whatever the model's
size: each large tensor is an external one whose location is a key of `Weights`. Changing the type
of such a tensor is all it takes to convert it, since `save` converts as it copies.
"""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from farm.errors import BadInput
from farm.graph.files import check_length, data_file_name, missing_data
from farm.graph.walk import all_graphs, all_tensors
from farm.util.files import sync_file

DATA_FILE = "model.onnx.data"
# Smaller tensors stay in the skeleton, where shape inference can read them.
LARGE_ELEMENTS = 1024
# Weights inside the graph's file cost three times their size in memory to write.
INLINE_BYTES = 256 << 20
_PIECE = 16 << 20
_ALIGNMENT = 64


def convert(values: NDArray[Any], dtype: ir.DataType) -> NDArray[Any]:
    """Floats in a narrower type. A finite value stays finite: masks are often a type's lowest value."""
    limit = float(dtype.max)
    return np.where(np.isinf(values), values, np.clip(values, -limit, limit)).astype(dtype.numpy())


@dataclass(frozen=True)
class _Stored:
    """The bytes of one large tensor: in memory, or a range of a file."""

    dtype: ir.DataType
    where: Path | bytes
    offset: int
    size: int

    def pieces(self) -> Iterator[bytes]:
        with self.where.open("rb") if isinstance(self.where, Path) else io.BytesIO(self.where) as file:
            file.seek(self.offset)
            for start in range(0, self.size, _PIECE):
                yield file.read(min(_PIECE, self.size - start))

    def arrays(self) -> Iterator[NDArray[Any]]:
        return (np.frombuffer(piece, self.dtype.numpy()) for piece in self.pieces())

    def write(self, file: BinaryIO, dtype: ir.DataType) -> None:
        if dtype == self.dtype:
            file.writelines(self.pieces())
        else:
            file.writelines(convert(array, dtype).tobytes() for array in self.arrays())


class Weights:
    """The large tensors of a skeleton, each under its key."""

    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}
        self._largest: dict[str, float] = {}
        self._files: dict[Path, NDArray[np.uint8]] = {}

    def take(self, tensor: onnx.TensorProto, graph: Path) -> None:
        """Move a large tensor's data out of the model, and a small one's into it."""
        dtype = ir.DataType(tensor.data_type)
        large = math.prod(tensor.dims) > LARGE_ELEMENTS
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            stored = _external(tensor, graph)
        elif large and dtype != ir.DataType.STRING:
            data = ir.serde.deserialize_tensor(tensor).tobytes()
            stored = _Stored(dtype, data, 0, len(data))
        else:
            return
        if large:
            key = str(len(self._stored))
            self._stored[key] = stored
            _make_external(tensor, location=key)
        else:
            embed(tensor, b"".join(stored.pieces()))

    def keep(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """A tensor that a pass made, in the form in which it belongs in the skeleton."""
        self.take(proto := ir.serde.serialize_tensor(tensor), Path())
        return ir.serde.deserialize_tensor(onnx.TensorProto.FromString(proto.SerializeToString()))

    def arrays(self, tensor: ir.TensorProtocol) -> Iterator[NDArray[Any]]:
        """A tensor's values, in flat pieces of bounded size."""
        if isinstance(tensor, ir.ExternalTensor):
            return self._stored[str(tensor.location)].arrays()
        return iter([tensor.numpy().reshape(-1)] if tensor.size else [])

    def values(self, tensor: ir.TensorProtocol) -> NDArray[Any]:
        """All values of a tensor of the skeleton."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        return np.concatenate(list(self.arrays(tensor))).reshape(tensor.shape.numpy())

    def read(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        return self.values(ir.serde.deserialize_tensor(tensor))

    def largest(self, tensor: ir.TensorProtocol) -> float:
        """The largest magnitude in a tensor of floats; NaN if it holds one."""
        if not isinstance(tensor, ir.ExternalTensor):
            return _largest(self.arrays(tensor))
        if (key := str(tensor.location)) not in self._largest:
            self._largest[key] = _largest(self.arrays(tensor))
        return self._largest[key]

    def dtype(self, key: str) -> ir.DataType:
        """The type in which a large tensor is stored, whichever type the skeleton now gives it."""
        return self._stored[key].dtype

    def buffer(self, key: str) -> NDArray[np.uint8]:
        """A large tensor's bytes as they are stored. A file is mapped, not read."""
        stored = self._stored[key]
        if not isinstance(stored.where, Path):
            return np.frombuffer(stored.where, np.uint8)
        if stored.where not in self._files:
            self._files[stored.where] = np.memmap(stored.where, np.uint8, "r")
        data = self._files[stored.where][stored.offset : stored.offset + stored.size]
        return np.array(data) if stored.offset % math.ceil(stored.dtype.itemsize) else data

    def save(self, model: onnx.ModelProto, path: Path) -> None:
        """Write a skeleton with its weights. `model` cannot be used afterwards."""
        large = [
            (tensor, self._stored[tensor.external_data[0].value])
            for tensor in all_tensors(model)
            if tensor.data_location == onnx.TensorProto.EXTERNAL
        ]
        if sum(_size(tensor) for tensor, _ in large) <= INLINE_BYTES:
            for tensor, stored in large:
                buffer = io.BytesIO()
                stored.write(buffer, ir.DataType(tensor.data_type))
                embed(tensor, buffer.getvalue())
        else:
            with path.with_name(DATA_FILE).open("wb") as file:
                for tensor, stored in large:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    _make_external(tensor, location=DATA_FILE, offset=file.tell(), length=_size(tensor))
                    stored.write(file, ir.DataType(tensor.data_type))
            sync_file(path.with_name(DATA_FILE))
        path.write_bytes(model.SerializeToString(deterministic=True))
        sync_file(path)


def load(path: Path) -> tuple[onnx.ModelProto, Weights]:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.HasField("graph"):
        raise BadInput(f"{path}: is not an ONNX model.")
    if any(graph.sparse_initializer for graph in all_graphs(model)):
        raise BadInput(f"{path}: has sparse weights, which TensorRT cannot read. Export them as dense ones.")
    weights = Weights()
    for tensor in all_tensors(model):
        weights.take(tensor, path)
    # Protobuf frees cleared fields only with the whole message.
    return onnx.ModelProto.FromString(model.SerializeToString()), weights


def embed(tensor: onnx.TensorProto, data: bytes) -> None:
    _clear(tensor)
    tensor.raw_data = data


def _largest(pieces: Iterator[NDArray[Any]]) -> float:
    wide = (piece if piece.itemsize >= 4 else piece.astype(np.float32) for piece in pieces)
    return float(np.max([end for piece in wide for end in (piece.max(), -piece.min())], initial=0.0))


def _make_external(tensor: onnx.TensorProto, **place: str | int) -> None:
    _clear(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def _clear(tensor: onnx.TensorProto) -> None:
    tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))


def _size(tensor: onnx.TensorProto) -> int:
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _external(tensor: onnx.TensorProto, graph: Path) -> _Stored:
    """Links are followed, since the hub's cache is made of them."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    name = data_file_name(place.get("location", ""), str(graph))
    file, offset, size = graph.parent / name, int(place.get("offset") or 0), _size(tensor)
    if not file.is_file():
        raise missing_data(name, str(graph))
    check_length(name, file.stat().st_size, offset + size, str(graph))
    return _Stored(ir.DataType(tensor.data_type), file, offset, size)
