"""Made-up inputs: ordinary ones that a graph should take, and ones at the edges that real inputs reach."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.graph.accuracy.input_ranges import Domain
from farm.graph.accuracy.sample_files import Arrays, is_float, numpy_dtype
from farm.graph.info import GraphInfo, GraphTensor, names_batch

_Sizes = Mapping[str, Sequence[int]]
_Shape = tuple[int, ...]

# Ranges for a graph that gives NaN on normally distributed floats, as one with an Asin or an Acosh does.
_OTHER_RANGES = ((0.1, 0.9), (-0.1, 0.1), (1.1, 2.0))
_LEVELS = {"loud": 10.0, "very quiet": 1e-5, "quiet": 1e-3}
# Tokenizers put padding, start, end and unknown among this many ids at either end of a vocabulary.
_SPECIAL_IDS = 4


def is_mask(tensor: GraphTensor) -> bool:
    return "mask" in tensor.name.lower()


def is_signal(tensor: GraphTensor) -> bool:
    """Whether an input holds measurements, rather than a mask or a setting such as a time step."""
    return is_float(numpy_dtype(tensor.dtype)) and not is_mask(tensor) and not _is_setting(tensor)


def _is_setting(tensor: GraphTensor) -> bool:
    if tensor.shape is None or len(tensor.shape) > 1:
        return False
    return all(size == 1 or names_batch(size) for size in tensor.shape)


class InputMaker:
    """A source of seeded inputs for one graph. Ordinary ones are cut from `samples`, if there are any."""

    def __init__(self, info: GraphInfo, domains: Mapping[str, Domain], samples: Arrays | None = None) -> None:
        self._inputs = info.inputs
        self._domains = {tensor.name: domains.get(tensor.name, Domain()) for tensor in info.inputs}
        self._samples = {name: array for name, array in (samples or {}).items() if array.size}

    def ordinary(self, sizes: _Sizes, seed: int = 0) -> Arrays:
        rng = np.random.default_rng(seed)

        def make(tensor: GraphTensor, shape: _Shape) -> NDArray[Any]:
            if tensor.shape_tensor:
                return np.array(shape).reshape(() if tensor.shape == () else -1)
            if tensor.name in self._samples:
                return _resized(tensor, self._samples[tensor.name], shape)
            return _seeded(tensor, self._domains[tensor.name], shape, rng)

        return self._typed({tensor.name: make(tensor, tuple(sizes[tensor.name])) for tensor in self._inputs})

    def attempts(self, sizes: _Sizes) -> Iterator[Arrays]:
        """Ordinary inputs, then others to try while the graph gives NaN."""
        yield (first := self.ordinary(sizes))
        rng = np.random.default_rng(0)
        floats = [t.name for t in self._inputs if is_float(first[t.name].dtype) and not is_mask(t)]
        for low, high in _OTHER_RANGES if floats else ():
            yield self._typed(first | {name: rng.uniform(low, high, first[name].shape) for name in floats})

    def edges(self, base: Arrays) -> Iterator[tuple[str, Arrays]]:
        """Named variations of ordinary inputs, the most telling first. Each changes one kind of input."""
        rng = np.random.default_rng(1)
        for name, changes in (*self._tokens(base, rng), *self._signals(base, rng)):
            if any(array.size for array in changes.values()):
                yield name, self._typed(base | changes)

    def _typed(self, arrays: Arrays) -> Arrays:
        with np.errstate(over="ignore"):
            return {t.name: np.asarray(arrays[t.name], numpy_dtype(t.dtype), order="C") for t in self._inputs}

    def _tokens(self, base: Arrays, rng: np.random.Generator) -> Iterator[tuple[str, Arrays]]:
        limits = {
            tensor.name: min(limit, int(np.iinfo(array.dtype).max) + 1)
            for tensor in self._inputs
            if (array := base[tensor.name]).dtype.kind in "iu" and array.size
            if not (tensor.shape_tensor or is_mask(tensor))
            if (limit := self._domains[tensor.name].limit or 0) > 1
        }
        masks = [t for t in self._inputs if is_mask(t) and base[t.name].ndim == 2]
        if limits:
            full = {t.name: _marked(t, np.ones(base[t.name].shape, bool)) for t in masks}
            room = min(_SPECIAL_IDS, base[max(limits, key=limits.__getitem__)].size)
            for end, sign, origin in (("first", 1, 0), ("last", -1, -1)):
                # A decoder may take one token at a time, and then needs a case for each id.
                for start in range(0, _SPECIAL_IDS, room):
                    ids = origin + sign * np.arange(start, start + room)
                    planted = {name: _planted(base[name], ids % limit, rng) for name, limit in limits.items()}
                    yield f"{end} ids" + (f" {start // room + 1}" if start else ""), full | planted
        padded = {name: base[name] * _unpadded(base[name].shape) for name in limits}
        yield "padding", padded | {t.name: _marked(t, _unpadded(base[t.name].shape)) for t in masks}

    def _signals(self, base: Arrays, rng: np.random.Generator) -> Iterator[tuple[str, Arrays]]:
        shapes = {tensor.name: base[tensor.name].shape for tensor in self._inputs if is_signal(tensor)}
        noise = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        noise = {name: abs(array) if self._domains[name].positive else array for name, array in noise.items()}
        pixels = {
            t.name: base[t.name].shape
            for t in self._inputs
            if t.dtype == "uint8" and not is_mask(t) and self._domains[t.name].limit is None
        }
        for label, level in _LEVELS.items():
            yield label, {name: array * level for name, array in noise.items()}
        yield "pause", {name: _half_silent(array) for name, array in noise.items()}
        yield "zeros", {name: np.zeros(shape) for name, shape in (shapes | pixels).items()}
        white = {name: np.full(shape, 255) for name, shape in pixels.items()}
        yield "constant", {name: np.ones(shape) for name, shape in shapes.items()} | white


def _planted(array: NDArray[Any], ids: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """`array` with `ids` among its values, the first of them at the start."""
    result = np.copy(array, order="C")
    places = [0, *(1 + rng.permutation(array.size - 1))][: len(ids)]
    result.flat[places] = ids[: len(places)]
    return result


def _half_silent(array: NDArray[Any]) -> NDArray[Any]:
    """Zeros in the second half of the longest axis: a pause in sound, or the border of a padded image."""
    result = np.copy(array, order="C")
    if result.ndim:
        along = np.moveaxis(result, int(np.argmax(result.shape)), 0)
        along[(len(along) + 1) // 2 :] = 0
    return result


def _unpadded(shape: _Shape) -> NDArray[Any]:
    """True in the first quarter of each row."""
    return np.broadcast_to(np.arange(shape[-1]) < max(1, shape[-1] // 4), shape) if shape else np.array(True)


def _marked(tensor: GraphTensor, used: NDArray[Any]) -> NDArray[Any]:
    """PyTorch's key_padding_mask marks what to ignore; other masks mark what to use."""
    return ~used if tensor.dtype == "bool" and "key_padding" in tensor.name.lower() else used


def _resized(tensor: GraphTensor, array: NDArray[Any], shape: _Shape) -> NDArray[Any]:
    """Cropped or repeated along each axis, so that the inputs of one sample stay side by side."""
    for axis, size in enumerate(shape):
        array = np.take(array, np.arange(size), axis=axis, mode="wrap")
    if is_mask(tensor) and array.dtype.kind in "iu" and array.ndim == 2 and array.size:
        # Cropping a row that is padded on the left can leave nothing to attend to.
        array[~array.any(axis=1), 0] = 1
    return array


def _seeded(tensor: GraphTensor, domain: Domain, shape: _Shape, rng: np.random.Generator) -> NDArray[Any]:
    dtype = numpy_dtype(tensor.dtype)
    if is_mask(tensor):
        return _marked(tensor, _mask(shape, rng))
    if is_float(dtype):
        if domain.positive or not shape:
            return rng.uniform(0.5, 1.5, shape)
        return rng.standard_normal(shape, dtype=np.float32)
    if dtype.kind not in "iu":
        return rng.integers(0, 2, shape)
    highest = int(np.iinfo(dtype).max)
    if domain.limit is not None:
        return rng.integers(0, min(domain.limit - 1, highest), shape, dtype=dtype, endpoint=True)
    if domain.positive or not shape or re.search(r"len(gth)?s?(\b|_)", tensor.name.lower()):
        return np.ones(shape, dtype)
    # Bytes are pixels. Of other integers nothing is known, and 0 and 1 suit the most uses.
    return rng.integers(0, highest if dtype.itemsize == 1 else 1, shape, dtype=dtype, endpoint=True)


def _mask(shape: _Shape, rng: np.random.Generator) -> NDArray[Any]:
    """Rows that are padded on the right. The first is full and none is empty."""
    if len(shape) < 2 or 0 in shape:
        return np.ones(shape, bool)
    lengths = rng.integers((shape[-1] + 1) // 2, shape[-1], (*shape[:-1], 1), endpoint=True)
    lengths.flat[0] = shape[-1]
    return np.arange(shape[-1]) < lengths
