"""Which inputs are pictures or sound, and made-up values like theirs.

Noise cancels in a sum, where a smooth picture or a tone adds up. So noise alone finds too few overflows.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.graph.accuracy.input_ranges import Domain
from farm.graph.info import GraphTensor, names_batch

_Shape = tuple[int, ...]
_LEAST_SIDE = 8
# Half a second of speech. A shorter row of fixed length is more likely a vector of features.
_LEAST_SAMPLES = 8000


def picture_axes(tensor: GraphTensor) -> tuple[int, int] | None:
    """The height and width of an input with 1 or 3 channels beside them."""
    shape = tensor.shape or ()
    if not 3 <= len(shape) <= 5 or re.search("past|cache", tensor.name.lower()):
        return None
    channels, last = (1, 3) if len(shape) > 3 else (3,), len(shape) - 1

    def are_sides(*axes: int) -> bool:
        sizes = (shape[axis] for axis in axes)
        return all(size >= _LEAST_SIDE if isinstance(size, int) else not names_batch(size) for size in sizes)

    if any(size in channels for size in shape[min(1, last - 2) : -2]) and are_sides(last - 1, last):
        return last - 1, last
    return (last - 2, last - 1) if shape[-1] in channels and are_sides(last - 2, last - 1) else None


def time_axis(tensor: GraphTensor, domain: Domain) -> int | None:
    """The one long axis of a waveform, which may have a batch and up to two channels beside it."""
    shape = tensor.shape or ()
    axes = [axis for axis, size in enumerate(shape) if size not in (1, 2)]
    axes = axes[1:] if axes[1:] and axes[0] == 0 else axes
    if len(axes) != 1 or len(shape) > 4 or names_batch(size := shape[axes[0]]):
        return None
    named = re.search("audio|wav|speech|pcm|sound", tensor.name.lower())
    is_long = size >= _LEAST_SAMPLES if isinstance(size, int) else axes[0] > 0
    if axes[0] == 0 and len(shape) > 1 and not isinstance(size, int):  # More likely a batch.
        return None
    return axes[0] if named or is_long or domain.framed else None


def picture(shape: _Shape, axes: tuple[int, int], rng: np.random.Generator) -> NDArray[Any]:
    """Smooth shades, flat patches with sharp edges, and some grain. Its RMS is about 1."""
    values = 0.15 * rng.standard_normal(shape, np.float32)
    for cells, weight, smooth in ((3, 1.0, True), (8, 0.5, False), (32, 0.4, True)):
        grid = [cells + 1 if axis in axes else size for axis, size in enumerate(shape)]
        field = rng.standard_normal(grid, np.float32)
        for axis in axes:
            place = np.arange(shape[axis], dtype=np.float32) * cells / shape[axis]
            before, after = (np.take(field, place.astype(int) + step, axis) for step in (0, 1))
            field = before + smooth * _along(place % 1, axis, len(shape)) * (after - before)
        values += weight * field
    return values


def sound(shape: _Shape, axis: int, rng: np.random.Generator) -> NDArray[Any]:
    """A steady tone that goes on to sweep through all frequencies, over some hiss. Its peak is about 1."""
    pitch = rng.uniform(0.03, 0.3, [1 if each == axis else size for each, size in enumerate(shape)])
    sweep = _along(np.linspace(-np.pi, np.pi, shape[axis]), axis, len(shape))
    tone = np.sin(np.cumsum(np.maximum(pitch, sweep), axis))
    return np.asarray(0.9 * tone + 0.03 * rng.standard_normal(shape), np.float32)


def as_pixels(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.clip(np.round(128 + 80 * values), 0, 255))


def as_16_bit_sound(values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.clip(np.round(32767 * values), -32768, 32767))


def _along(values: NDArray[Any], axis: int, rank: int) -> NDArray[Any]:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])
