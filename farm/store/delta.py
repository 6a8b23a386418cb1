"""Putting a blob together from similar local files, the seeds, and ranges from the store."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from farm.errors import IntegrityError
from farm.records import Blob
from farm.store.backends.base import Sent
from farm.store.chunks import MAX_INDEX_BYTES, ChunkIndex, chunk_hash, cut
from farm.store.ranges import RangeFetcher, stream_bytes
from farm.store.store import Store

# A blob is read in more ranges than this only where each further request saves so many bytes.
_RANGES, _WORTH_A_REQUEST = 160, 512 << 10
_LONGEST_RANGE = 64 << 20
# A seed is read whole only if samples from so many places promise this share of the blob.
_SAMPLES, _WORTH_READING = 48, 0.02
_MOST_SEEDS = 3

_Span = tuple[int, int]


@dataclass(frozen=True)
class Transfer:
    """The bytes that came from a store, and those that were copied from local files instead."""

    downloaded: int = 0
    reused: int = 0

    def __add__(self, other: "Transfer") -> "Transfer":
        return Transfer(self.downloaded + other.downloaded, self.reused + other.reused)


def merge_spans(spans: Sequence[_Span], most: int) -> list[_Span]:
    """Join ordered spans that touch, and then across the narrowest gaps, until `most` are left.

    A gap that is worth a request of its own stays open in any case.
    """
    gaps = [(end, start) for (_, end), (start, _) in pairwise(spans) if start > end]
    wide = sum(start - end >= _WORTH_A_REQUEST for end, start in gaps)
    kept = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[: max(most - 1, wide)])
    edges = [spans[0][0], *(edge for gap in kept for edge in gap), spans[-1][1]] if spans else []
    return list(zip(edges[::2], edges[1::2], strict=True))


class Delta:
    """One attempt to make `path` hold a blob with few bytes from the store. The caller checks the result.

    `downloaded` counts also after a failure. `advanced` gets the size of each piece put in place.
    """

    def __init__(self, store: Store, blob: Blob, path: Path, advanced: Sent = lambda size: None) -> None:
        self._store, self._blob, self._path, self._advanced = store, blob, path, advanced
        self._fetcher = RangeFetcher(store, blob, path, advanced)
        self._index_size = self.reused = 0

    @property
    def downloaded(self) -> int:
        return self._index_size + self._fetcher.downloaded

    def apply(self, chunks: Blob, seeds: Sequence[Path]) -> bool:
        """False if the seeds have too little to offer, or the store serves no ranges."""
        if not seeds or chunks.size > MAX_INDEX_BYTES:
            return False
        data = stream_bytes(self._store, chunks.sha256)
        self._index_size = len(data)
        index = ChunkIndex.decode(data, self._blob.size)
        lacking: dict[bytes, list[int]] = {}
        for number, digest in enumerate(index.hashes):
            lacking.setdefault(digest, []).append(number)
        samples = {seed: _sample(seed, index.average) for seed in seeds}
        seed = self._best(samples, lacking)
        if seed is None or not self._store.backend.serves_ranges(self._fetcher.key):
            return False
        self._path.touch()
        with self._path.open("r+b") as file:
            left_over = file.seek(0, io.SEEK_END)
            for _ in range(_MOST_SEEDS):
                if seed:
                    self._copy(seed, file, index, lacking)
                    del samples[seed]
                    seed = self._best(samples, lacking)
            numbers = sorted(number for each in lacking.values() for number in each)
            spans = [(index.edges[number], index.edges[number + 1]) for number in numbers]
            copied = self._blob.size - _length(spans)
            # What an earlier attempt fetched before it was cut off need not come again.
            spans = [
                span
                for number, span in zip(numbers, spans, strict=True)
                if span[1] > left_over or chunk_hash(_read(file, *span)) != index.hashes[number]
            ]
        ranges = merge_spans(spans, _RANGES)
        self._advanced(self._blob.size - _length(ranges))
        pieces = [(at, min(at + _LONGEST_RANGE, b)) for a, b in ranges for at in range(a, b, _LONGEST_RANGE)]
        self._fetcher.in_parallel(self._fetch, pieces)
        self.reused = max(0, copied - (_length(ranges) - _length(spans)))
        return True

    def _best(self, samples: dict[Path, dict[bytes, float]], lacking: dict[bytes, list[int]]) -> Path | None:
        gains = {
            seed: sum(weight for digest, weight in found.items() if digest in lacking)
            for seed, found in samples.items()
        }
        best = max(gains, key=gains.__getitem__, default=None)
        return best if best and gains[best] >= _WORTH_READING * self._blob.size else None

    def _copy(self, seed: Path, file: BinaryIO, index: ChunkIndex, lacking: dict[bytes, list[int]]) -> None:
        with suppress(FileNotFoundError), seed.open("rb") as source:  # a trim may have taken it
            for chunk in cut(source, index.average):
                for number in lacking.pop(chunk_hash(chunk), ()):
                    file.seek(index.edges[number])
                    file.write(chunk[: index.edges[number + 1] - index.edges[number]])

    def _fetch(self, span: _Span) -> None:
        if not self._fetcher.fetch(span[0], span[1] - span[0]):
            raise IntegrityError(f"{self._store.url}/{self._fetcher.key} did not give the range asked for.")


def _length(spans: Sequence[_Span]) -> int:
    return sum(end - start for start, end in spans)


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _sample(seed: Path, average: int) -> dict[bytes, float]:
    """Chunks from all over a file, each with the number of its bytes that it stands for."""
    sizes: dict[bytes, int] = {}
    with suppress(OSError), seed.open("rb") as file:
        size, window, seen = file.seek(0, io.SEEK_END), 8 * average, 0
        for start in range(0, size, max(window, size // _SAMPLES)):
            chunks = cut(io.BytesIO(_read(file, start, start + window)), average)
            # The first and the last were cut by the window, and not by their content.
            inner = [(chunk_hash(chunk), len(chunk)) for chunk in chunks][1:-1]
            sizes.update(inner)
            seen += sum(length for _, length in inner)
        return {digest: length * size / seen for digest, length in sizes.items()}
    return {}
