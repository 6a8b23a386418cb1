"""Made-up inputs: ordinary ones that a graph should take, and ones at the edges that real inputs reach."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.graph.accuracy import lifelike
from farm.graph.accuracy.arrays import Arrays, is_float, is_mask, is_signal, numpy_dtype
from farm.graph.accuracy.input_ranges import Domain
from farm.graph.info import GraphInfo, GraphTensor, names_batch

_Sizes = Mapping[str, Sequence[int]]
_Shape = tuple[int, ...]

# Ranges for a graph that gives NaN on normally distributed floats, as one with an Asin or an Acosh does.
_OTHER_RANGES = ((0.1, 0.9), (-0.1, 0.1), (1.1, 2.0))
_SOFTER = (1 / 4, 1 / 16)
LOUD = "loud"
_LEVELS = {LOUD: 10.0, "very quiet": 1e-5, "quiet": 1e-3}
# Tokenizers put padding, start, end and unknown among this many ids at either end of a vocabulary.
_SPECIAL_IDS = 4


class InputMaker:
    """A source of seeded inputs for one graph. Ordinary ones are cut from `samples`, if there are any."""

    def __init__(self, info: GraphInfo, domains: Mapping[str, Domain], samples: Arrays | None = None) -> None:
        self._inputs = info.inputs
        self._domains = {tensor.name: domains.get(tensor.name, Domain()) for tensor in info.inputs}
        self._samples = {name: array for name, array in (samples or {}).items() if array.size}
        lengths = {t.name for t in info.inputs if _is_length(t, self._domains[t.name])}
        self._measured = [t for t in info.inputs if t.name not in lengths and _may_have_a_length(t)]
        self._lengths = lengths if self._measured else set()

    def ordinary(self, sizes: _Sizes, seed: int = 0) -> Arrays:
        rng = np.random.default_rng(seed)

        def make(tensor: GraphTensor, shape: _Shape) -> NDArray[Any]:
            if tensor.shape_tensor:
                return np.array(shape).reshape(() if tensor.shape == () else -1)
            if tensor.name in self._lengths:
                return np.full(shape, _true_length(tensor, self._measured, sizes))
            if tensor.name in self._samples:
                return _resized(tensor, self._samples[tensor.name], shape)
            return _seeded(tensor, self._domains[tensor.name], shape, rng)

        return self._typed({tensor.name: make(tensor, tuple(sizes[tensor.name])) for tensor in self._inputs})

    def attempts(self, sizes: _Sizes) -> Iterator[Arrays]:
        """Ordinary inputs, then others to try while the graph fails or gives NaN."""
        yield (first := self.ordinary(sizes))
        if self._lengths:  # They may be something else, such as a place in a cache.
            given = (t for t in self._inputs if t.name in self._lengths and t.name in self._samples)
            real = {t.name: _resized(t, self._samples[t.name], first[t.name].shape) for t in given}
            yield self._typed(first | {name: np.ones_like(first[name]) for name in self._lengths} | real)
        rng = np.random.default_rng(0)
        floats = [t.name for t in self._inputs if is_float(first[t.name].dtype) and not is_mask(t)]
        for low, high in _OTHER_RANGES if floats else ():
            yield self._typed(first | {name: rng.uniform(low, high, first[name].shape) for name in floats})

    def redrawn(self, base: Arrays) -> Arrays:
        """Other values of the same shapes and lengths."""
        rng = np.random.default_rng(2)
        drawn = (t for t in self._inputs if not (t.shape_tensor or t.name in self._lengths))
        return self._typed(
            base | {t.name: _seeded(t, self._domains[t.name], base[t.name].shape, rng) for t in drawn}
        )

    def softer(self, base: Arrays) -> Iterator[Arrays]:
        """The same inputs at smaller scales, if the scale of some was only a guess."""
        guessed = [t.name for t in self._inputs if is_signal(t) and t.name not in self._samples]
        for scale in _SOFTER if guessed else ():
            yield self._typed(base | {name: base[name] * scale for name in guessed})

    def guesses(self, base: Arrays) -> Iterator[tuple[str, Arrays]]:
        """Ordinary inputs at the scale of raw pictures or sound, which a float input may or may not take."""
        signals = [tensor for tensor in self._inputs if is_signal(tensor)]
        pictures = [t.name for t in signals if lifelike.picture_axes(t)]
        sounds = [t.name for t in signals if lifelike.time_axis(t, self._domains[t.name]) is not None]
        for label, names, scale in (
            ("pixels from 0 to 255", pictures, lifelike.as_pixels),
            ("16-bit sound", sounds, lifelike.as_16_bit_sound),
        ):
            if names:
                yield (
                    label,
                    self._typed(base | {name: scale(base[name].astype(np.float32)) for name in names}),
                )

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
        padded |= {name: np.maximum(base[name] // 4, 1) for name in self._lengths}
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


def _is_one_for_each(tensor: GraphTensor) -> bool:
    return tensor.shape is not None and all(size == 1 for size in tensor.shape[1:]) and len(tensor.shape) < 3


def _may_have_a_length(tensor: GraphTensor) -> bool:
    if tensor.shape is None or tensor.shape_tensor:
        return False
    return not _is_one_for_each(tensor) or is_signal(tensor)


def _is_length(tensor: GraphTensor, domain: Domain) -> bool:
    """Whether an input says how much of each row of another is not padding."""
    if tensor.shape_tensor or (domain.limit or 0) > 1 or is_mask(tensor) or not _is_one_for_each(tensor):
        return False
    if is_float(numpy_dtype(tensor.dtype)):
        return bool(re.search(r"len(gth)?s?$", tensor.name.lower()))
    named = re.search(r"len(gth)?s?(\b|_)", tensor.name.lower())
    return tensor.dtype != "bool" and bool(named or (domain.bounds and domain.limit is None))


def _true_length(length: GraphTensor, inputs: Sequence[GraphTensor], sizes: _Sizes) -> int:
    """That of the input whose name starts alike, else of the largest, along its dynamic or longest axis."""
    tensor = max(
        inputs, key=lambda t: (t.name.split("_")[0] == length.name.split("_")[0], np.prod(sizes[t.name]))
    )
    declared = enumerate(tensor.shape or ())
    has_batch_name = any(map(names_batch, tensor.shape or ()))
    dynamic = [
        sizes[tensor.name][axis]
        for axis, size in declared
        if not (isinstance(size, int) or names_batch(size)) and (axis or has_batch_name)
    ]
    return max(dynamic or sizes[tensor.name][0 if _is_one_for_each(tensor) else 1 :])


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
    if is_float(dtype) and (domain.positive or not shape):
        return rng.uniform(0.5, 1.5, shape)
    if domain.limit is None and 0 not in shape:
        if (axes := lifelike.picture_axes(tensor)) and (is_float(dtype) or dtype == np.uint8):
            values = lifelike.picture(shape, axes, rng)
            return values if is_float(dtype) else lifelike.as_pixels(values)
        may_be_sound = is_float(dtype) or dtype == np.int16 or (dtype == np.int32 and domain.framed)
        if may_be_sound and (axis := lifelike.time_axis(tensor, domain)) is not None:
            values = lifelike.sound(shape, axis, rng)
            return values if is_float(dtype) else lifelike.as_16_bit_sound(values)
    if is_float(dtype):
        return rng.standard_normal(shape, dtype=np.float32)
    if dtype.kind not in "iu":
        return rng.integers(0, 2, shape)
    highest = int(np.iinfo(dtype).max)
    if domain.limit is not None:
        return rng.integers(0, min(domain.limit - 1, highest), shape, dtype=dtype, endpoint=True)
    if domain.positive or not shape:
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
