"""The inputs on which an engine is checked."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm.errors import BadInput
from farm.graph.accuracy.input_ranges import Domain, input_domains
from farm.graph.accuracy.sample_files import Arrays, is_float, numpy_dtype, read_samples
from farm.graph.info import GraphInfo, GraphTensor
from farm.records import Profile

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """One run of an engine under the profile of that index. `expected` is what the user supplied."""

    name: str
    profile: int
    inputs: Arrays
    expected: Arrays | None


def check_samples(info: GraphInfo, profiles: Sequence[Profile], inputs: Path, outputs: Path | None) -> None:
    """Refuse sample files that no check could use, before anything is built."""
    read_samples(info, profiles, inputs, outputs)


def make_cases(
    graph: Path,
    info: GraphInfo,
    profiles: Sequence[Profile],
    *,
    inputs: Path | None = None,
    outputs: Path | None = None,
    seed: int = 0,
) -> list[Case]:
    """The user's samples, if any, then each profile's min, opt and max. Every profile has an "opt"."""
    if inputs is None and outputs is not None:
        raise BadInput(f"{outputs}: expected outputs need their inputs.\nAdd:  verify: {{inputs: FILE.npz}}")
    samples = read_samples(info, profiles, inputs, outputs) if inputs else None
    cases = [Case("samples", samples.profile, samples.inputs, samples.expected)] if samples else []
    given = {name: array for name, array in samples.inputs.items() if array.size} if samples else {}
    domains = input_domains(graph) if len(given) < len(info.inputs) else {}
    rng = np.random.default_rng(seed)

    def make(tensor: GraphTensor, sizes: _Shape) -> NDArray[Any]:
        if tensor.shape_tensor:
            values = np.array(sizes).reshape(() if tensor.shape == () else -1)
        elif tensor.name in given:
            values = _resized(tensor, given[tensor.name], sizes)
        else:
            values = _seeded(tensor, domains.get(tensor.name, Domain()), sizes, rng)
        return np.asarray(values, dtype=numpy_dtype(tensor.dtype), order="C")

    for index, profile in enumerate(profiles):
        for point, sizes in _points(profile):
            cases.append(Case(point, index, {t.name: make(t, sizes[t.name]) for t in info.inputs}, None))
    return cases


def _points(profile: Profile) -> Iterator[tuple[str, dict[str, _Shape]]]:
    optimum = {name: allowed.opt for name, allowed in profile.items()}
    for point in ("min", "opt", "max"):
        sizes = {name: getattr(allowed, point) for name, allowed in profile.items()}
        if point == "opt" or sizes != optimum:
            yield point, sizes


def _is_mask(tensor: GraphTensor) -> bool:
    return "mask" in tensor.name.lower()


def _resized(tensor: GraphTensor, array: NDArray[Any], shape: _Shape) -> NDArray[Any]:
    """Cropped or repeated along each axis, so that the inputs of one sample stay side by side."""
    for axis, size in enumerate(shape):
        array = np.take(array, np.arange(size), axis=axis, mode="wrap")
    if _is_mask(tensor) and array.dtype.kind in "iu" and array.ndim == 2 and array.size:
        # Cropping a row that is padded on the left can leave nothing to attend to.
        array[~array.any(axis=1), 0] = 1
    return array


def _seeded(tensor: GraphTensor, domain: Domain, shape: _Shape, rng: np.random.Generator) -> NDArray[Any]:
    dtype = numpy_dtype(tensor.dtype)
    if _is_mask(tensor):
        # PyTorch's key_padding_mask marks what to ignore; other masks mark what to use.
        inverted = dtype.kind == "b" and "key_padding" in tensor.name.lower()
        return ~_mask(shape, rng) if inverted else _mask(shape, rng)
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
