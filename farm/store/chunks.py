"""The chunk index of an engine, by which a reader finds the bytes that it has already.

Chunks are cut by content (FastCDC), so bytes that have only moved give the same chunks. An index is
`farmcdc1`, the cutter's average size as u32, and for each chunk its size as u32 and the first 8 bytes of
its SHA-256, all little-endian. The short hashes only find candidates: the blob's own hashes check the result.
"""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from farm.errors import IntegrityError

MAX_INDEX_BYTES = 8 << 20
_MAGIC = b"farmcdc1"
_HEADER, _ROW = struct.Struct("<8sI"), struct.Struct("<I8s")
_AVERAGES = [1 << power for power in range(13, 23)]
_MOST_CHUNKS = 1 << 18
_SMALLEST_ENGINE = 256 << 10


def chunk_hash(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:8]


def cut(stream: BinaryIO, average: int) -> Iterator[memoryview]:
    """The chunks of a stream. Each lasts only until the next is asked for."""
    from pyfastcdc import FastCDC

    return (chunk.data for chunk in FastCDC(average).cut_stream(stream))


def make_index(engine: Path) -> bytes | None:
    """The index of an engine, unless that is too small to gain by one. Large ones get large chunks."""
    size = engine.stat().st_size
    if size < _SMALLEST_ENGINE:
        return None
    average = next((each for each in _AVERAGES if size <= each * _MOST_CHUNKS), _AVERAGES[-1])
    with engine.open("rb") as file:
        rows = [_ROW.pack(len(chunk), chunk_hash(chunk)) for chunk in cut(file, average)]
    return _HEADER.pack(_MAGIC, average) + b"".join(rows)


@dataclass(frozen=True)
class ChunkIndex:
    """The chunks of one blob. Chunk `n` lies from `edges[n]` to `edges[n + 1]`."""

    average: int
    edges: list[int]
    hashes: list[bytes]

    @classmethod
    def decode(cls, data: bytes, size: int) -> "ChunkIndex":
        """Read the index of a blob of `size` bytes."""
        rows = data[_HEADER.size :]
        if data.startswith(_MAGIC) and rows and not len(rows) % _ROW.size:
            average = _HEADER.unpack_from(data)[1]
            edges = [0, *accumulate(length for length, _ in _ROW.iter_unpack(rows))]
            if average in _AVERAGES and edges[-1] == size:
                return cls(average, edges, [digest for _, digest in _ROW.iter_unpack(rows)])
        raise IntegrityError("The chunk index is of an unknown kind, or describes another file.")
