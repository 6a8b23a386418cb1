"""The user's sample inputs and expected outputs, read from .npz files and checked against the graph."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from farm.errors import BadInput
from farm.graph.info import GraphInfo, GraphTensor
from farm.records import Profile
from farm.util.text import suggest

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Samples:
    """The user's inputs, the first profile that holds them, and the outputs that the user expects."""

    profile: int
    inputs: Arrays
    expected: Arrays | None


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype: np.dtype[Any]) -> bool:
    """True for the types of ml_dtypes too, which NumPy does not count as floating."""
    return "float" in dtype.name


def read_inputs(info: GraphInfo, inputs: Path) -> Arrays:
    """The inputs alone, whatever their shapes."""
    arrays = _read(inputs)
    return {tensor.name: _input(inputs, arrays, tensor, info) for tensor in info.inputs}


def read_samples(info: GraphInfo, profiles: Sequence[Profile], inputs: Path, outputs: Path | None) -> Samples:
    arrays = _read(inputs)
    _refuse_unknown(inputs, arrays, (*info.inputs, *info.outputs))
    given = {tensor.name: _input(inputs, arrays, tensor, info) for tensor in info.inputs}
    profile = _first_profile(inputs, info, profiles, given)
    results = {name: array for name, array in arrays.items() if name not in given}
    if outputs is not None and outputs != inputs:
        separate = _read(outputs)
        _refuse_unknown(outputs, separate, info.outputs)
        results |= separate
    elif not results and outputs is None:
        return Samples(profile, given, None)
    # An output that is also an input is expected to come back as it went in.
    expected = {t.name: _output(outputs or inputs, given | results, t, info) for t in info.outputs}
    return Samples(profile, given, expected)


def _read(path: Path) -> Arrays:
    advice = "Write it with:  numpy.savez(file, **{name: array})"
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise BadInput(f"{path}: is not an .npz file.\n{advice}")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in archive.files}
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror or error}.") from error
    except MemoryError as error:
        raise BadInput(f"{path}: its arrays do not fit in memory.\nKeep one batch of samples.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(
            f"{path}: is damaged, or holds Python objects instead of numbers.\n{advice}"
        ) from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise BadInput(f"{path}: is a zip file, but not of NumPy arrays.\n{advice}")
    return arrays


def _refuse_unknown(path: Path, arrays: Arrays, tensors: Sequence[GraphTensor]) -> None:
    known = {tensor.name for tensor in tensors}
    for name in arrays:
        if name not in known:
            raise BadInput(f'{path}: array "{name}" is not a name that belongs here.\n{suggest(name, known)}')


def _find(
    path: Path, arrays: Arrays, tensor: GraphTensor, role: str, every: Sequence[GraphTensor]
) -> NDArray[Any]:
    if tensor.name not in arrays:
        names = ", ".join(other.name for other in every)
        raise BadInput(f'{path}: has no array for {role} "{tensor.name}".\nSave one for each of: {names}')
    array = arrays[tensor.name]
    if tensor.shape is not None and array.ndim != len(tensor.shape):
        shape = ", ".join("?" if size is None else str(size) for size in tensor.shape)
        raise BadInput(
            f'{path}: "{tensor.name}" has shape {list(array.shape)}, and the {role} is [{shape}].\n'
            f"Save it with {len(tensor.shape)} dimensions."
        )
    wanted = numpy_dtype(tensor.dtype)
    # An .npz file does not know bfloat16 and its kin, and keeps them as plain bytes.
    if (
        array.dtype.kind == "V"
        and array.dtype.itemsize == wanted.itemsize
        and hasattr(ml_dtypes, wanted.name)
    ):
        return array.view(wanted)
    if array.dtype.kind not in "biuf" and array.dtype != wanted:
        raise BadInput(f'{path}: "{tensor.name}" has type {array.dtype}.\nSave it as {tensor.dtype}.')
    if is_float(array.dtype) and np.isnan(array).any():
        raise BadInput(f'{path}: "{tensor.name}" holds NaN, which fails every check.\nSave other samples.')
    return array


def _input(path: Path, arrays: Arrays, tensor: GraphTensor, info: GraphInfo) -> NDArray[Any]:
    """Floats may be rounded, since NumPy makes float64 by default; nothing else may change."""
    array = _find(path, arrays, tensor, "input", info.inputs)
    with np.errstate(all="ignore"):
        converted = array.astype(numpy_dtype(tensor.dtype), order="C")
    rounds = is_float(array.dtype) and is_float(converted.dtype)
    if not (np.isinf(array) == np.isinf(converted) if rounds else array == converted).all():
        raise BadInput(
            f'{path}: "{tensor.name}" is {array.dtype}, with values that {tensor.dtype} cannot hold.\n'
            f"Save it as {tensor.dtype}."
        )
    return converted


def _output(path: Path, arrays: Arrays, tensor: GraphTensor, info: GraphInfo) -> NDArray[Any]:
    array = _find(path, arrays, tensor, "output", info.outputs)
    # A job file may open a batch that the graph fixes.
    opened = any(
        t.shape and t.shape[0] == 1 and len(arrays[t.name]) > 1 for t in info.inputs if not t.shape_tensor
    )
    for axis, size in enumerate(tensor.shape or ()):
        if isinstance(size, int) and size != array.shape[axis] and not (opened and axis == 0):
            raise BadInput(
                f'{path}: "{tensor.name}" has shape {list(array.shape)}, and dimension {axis} of the '
                f"output is {size}.\nSave what the graph gives for these inputs."
            )
    return array


def _first_profile(path: Path, info: GraphInfo, profiles: Sequence[Profile], given: Arrays) -> int:
    reasons = [_incompatibility(info, profile, given) for profile in profiles]
    if None in reasons:
        return reasons.index(None)
    listed = "".join(f"\n  profile {index}: {reason}" for index, reason in enumerate(reasons))
    raise BadInput(f"{path}: the samples fit no profile:{listed}\nSave samples that fit, or widen the range.")


def _incompatibility(info: GraphInfo, profile: Profile, given: Arrays) -> str | None:
    for tensor in info.inputs:
        array, allowed = given[tensor.name], profile[tensor.name]
        sizes = array.reshape(-1).tolist() if tensor.shape_tensor else list(array.shape)
        if not allowed.holds(sizes):
            what = "values" if tensor.shape_tensor else "shape"
            return f'"{tensor.name}" has {what} {sizes}, outside {list(allowed.min)} to {list(allowed.max)}'
    return None
