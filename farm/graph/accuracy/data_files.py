"""The user's .npz files, checked against the graph and read a batch at a time."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from farm.errors import BadInput
from farm.graph.accuracy.arrays import Arrays, is_float, is_signal, numpy_dtype
from farm.graph.info import GraphInfo, GraphTensor, names_batch
from farm.records import Profile

_WRITE = "Write it with:  numpy.savez(file, **{name: array})"


@dataclass(frozen=True)
class Batch:
    """Samples from a data file: `rows` of them from row `start`. Any further rows are repeats.

    `place` names the file. `extras` are the file's other arrays, such as labels.
    """

    place: str
    start: int
    rows: int
    inputs: Arrays
    extras: Arrays


class DataFile:
    """An .npz file with an array for each input of a graph. Messages call it `shown`."""

    def __init__(self, info: GraphInfo, path: Path, shown: str | None = None) -> None:
        self._info, self._path, self.shown = info, path, shown or str(path)
        with self._archive() as archive:
            if not all(name.endswith(".npy") for name in archive.namelist()):
                raise BadInput(f"{self.shown}: is a zip file, but not of NumPy arrays.\n{_WRITE}")
            headers = {name[:-4]: _header(archive.open(name)) for name in archive.namelist()}
        self.shapes = {name: shape for name, (shape, _, _) in headers.items()}
        self._pickled = {name for name, (_, _, dtype) in headers.items() if dtype.hasobject}

    def read(self, name: str) -> NDArray[Any]:
        with self._archive() as archive:
            return np.asarray(np.lib.format.read_array(archive.open(f"{name}.npy"), allow_pickle=False))

    @cached_property
    def batched(self) -> dict[str, int]:
        """The inputs that have a row for each sample, and their rows. With none, the file is one sample."""
        fewest = batch_inputs(self._info)
        for tensor in self._info.inputs:
            self.require(tensor, "input", self._info.inputs, from_axis=int(tensor.name in fewest))
        rows = {name: self.shapes[name][0] for name in fewest}
        leads = [tensor.shape[0] for tensor in self._info.inputs if tensor.shape and tensor.name in rows]
        if len(set(rows.values())) > 1:
            if isinstance(leads[0], int):  # An array that has the graph's own size serves every batch.
                rows = {name: count for name, count in rows.items() if count != leads[0]}
            elif not names_batch(leads[0]) and (None in leads or len(set(leads)) > 1):
                return {}  # They count unlike things, such as the nodes and edges of a mesh.
        if len(set(rows.values())) > 1:
            listed = ", ".join(f'{length} of "{name}"' for name, length in rows.items())
            raise BadInput(f"{self.shown}: its arrays differ in their rows: {listed}.\nSave as many of each.")
        if 0 in rows.values():
            raise BadInput(f"{self.shown}: has no rows.\nRemove it, or save some.")
        return rows

    def count(self) -> int:
        return max(self.batched.values(), default=1)

    def batches(self, least: int, most: int, *, extras: bool = False) -> Iterator[Batch]:
        """`most` rows at a time. A last batch of fewer than `least` is filled up with its own rows."""
        count, batched = self.count(), self.batched
        tensors = {tensor.name: tensor for tensor in self._info.inputs}
        others = [name for name in self.shapes if name not in tensors and name not in self._pickled]
        names = [*tensors, *(others if extras else ())]
        cut = [
            n for n in names if n in batched or (batched and n in others and self.shapes[n][:1] == (count,))
        ]
        whole = {name: self.read(name) for name in names if name not in cut}
        pieces = {name: self._pieces(name, most) for name in cut}
        for start in range(0, count, most):
            rows = min(most, count - start)
            arrays = whole | {name: next(pieces[name]) for name in cut}
            if rows < least:
                arrays |= {name: np.take(arrays[name], range(least), axis=0, mode="wrap") for name in cut}
            inputs = {
                name: self._input(t, arrays.pop(name), start if name in cut else None)
                for name, t in tensors.items()
            }
            span = f"row {start}" if rows == 1 else f"rows {start} to {start + rows - 1}"
            yield Batch(f"{self.shown}, {span}" if batched else self.shown, start, rows, inputs, arrays)

    def profile_for(self, profiles: Sequence[Profile]) -> tuple[int, tuple[int, int, int]]:
        """The profile that takes it whole, else in batches, and the min, opt and max rows of those."""
        batched, reasons = self.batched, []
        for in_batches in (False, True):
            reasons = [self._misfit(profile, batched if in_batches else ()) for profile in profiles]
            if None in reasons:
                return (index := reasons.index(None)), batch_range(self._info, profiles[index])
        listed = "".join(f"\n  profile {index}: {reason}" for index, reason in enumerate(reasons))
        raise BadInput(
            f"{self.shown}: the samples fit no profile:{listed}\nSave samples that fit, or widen the range."
        )

    def require(self, tensor: GraphTensor, role: str, every: Sequence[GraphTensor], from_axis: int) -> None:
        """Refuse an array that is missing, or that differs from the sizes that the graph fixes."""
        if (shape := self.shapes.get(tensor.name)) is None:
            names = ", ".join(other.name for other in every)
            raise BadInput(
                f'{self.shown}: has no array for {role} "{tensor.name}".\nSave one for each of: {names}'
            )
        about = f'{self.shown}: "{tensor.name}" has shape {list(shape)}'
        if tensor.shape is not None and len(shape) != len(tensor.shape):
            sizes = ", ".join("?" if size is None else str(size) for size in tensor.shape)
            raise BadInput(
                f"{about}, and the {role} is [{sizes}].\nSave it with {len(tensor.shape)} dimensions."
            )
        for axis, size in enumerate(tensor.shape or ()):
            is_fixed = isinstance(size, int) and axis not in tensor.numbered
            if axis >= from_axis and is_fixed and size != shape[axis]:
                raise BadInput(
                    f"{about}, and dimension {axis} of the {role} is {size}.\nSave it as the graph has it."
                )

    def numbers(self, tensor: GraphTensor, array: NDArray[Any], start: int | None = 0) -> NDArray[Any]:
        """Refuse what is no number. `start` is the array's first row in the file."""
        wanted = numpy_dtype(tensor.dtype)
        # An .npz file does not know bfloat16 and its kin, and keeps them as plain bytes.
        if (
            array.dtype.kind == "V"
            and array.dtype.itemsize == wanted.itemsize
            and hasattr(ml_dtypes, wanted.name)
        ):
            array = array.view(wanted)
        if array.dtype.kind not in "biuf" and array.dtype != wanted:
            raise BadInput(
                f'{self.shown}: "{tensor.name}" has type {array.dtype}.\nSave it as {tensor.dtype}.'
            )
        self._refuse(tensor, np.isnan(array), "NaN", start)
        return array

    def _input(self, tensor: GraphTensor, array: NDArray[Any], start: int | None) -> NDArray[Any]:
        """Floats may be rounded, since NumPy makes float64 by default; nothing else may change."""
        array, about = self.numbers(tensor, array, start), f'{self.shown}: "{tensor.name}" is {array.dtype}'
        if is_signal(tensor) and array.dtype.kind in "iu" and array.dtype.itemsize <= 2:
            raise BadInput(
                f"{about}, and the input is {tensor.dtype}, so its scale is ambiguous: the model may take "
                f"these values as they are, or scaled.\nSave it as {tensor.dtype}, as the model is given it."
            )
        with np.errstate(all="ignore"):
            converted = array.astype(numpy_dtype(tensor.dtype), order="C")
        rounds = is_float(array.dtype) and is_float(converted.dtype)
        if not (np.isinf(array) == np.isinf(converted) if rounds else array == converted).all():
            raise BadInput(
                f"{about}, with values that {tensor.dtype} cannot hold.\nSave it as {tensor.dtype}."
            )
        # Masks and scores that are masked out hold -inf.
        self._refuse(tensor, converted == np.inf if is_signal(tensor) else np.False_, "infinity", start)
        return converted

    def _refuse(self, tensor: GraphTensor, wrong: Any, what: str, start: int | None) -> None:
        if wrong.any():
            row = (
                f" in row {start + int(np.argwhere(wrong)[0][0])}" if wrong.ndim and start is not None else ""
            )
            raise BadInput(f'{self.shown}: "{tensor.name}" holds {what}{row}.\nMend or remove that sample.')

    def _misfit(self, profile: Profile, batched: Collection[str]) -> str | None:
        for tensor in self._info.inputs:
            allowed = profile[tensor.name]
            sizes = (
                self.read(tensor.name).ravel().tolist()
                if tensor.shape_tensor
                else [*self.shapes[tensor.name]]
            )
            if not allowed.holds([*allowed.max[:1], *sizes[1:]] if tensor.name in batched else sizes):
                what = "values" if tensor.shape_tensor else "shape"
                return (
                    f'"{tensor.name}" has {what} {sizes}, outside {list(allowed.min)} to {list(allowed.max)}'
                )
        return None

    def _pieces(self, name: str, step: int) -> Iterator[NDArray[Any]]:
        """NumPy reads an array of an .npz file only as a whole, which may not fit in memory."""
        with self._archive() as archive, archive.open(f"{name}.npy") as member:
            shape, by_column, dtype = _header(member)
            whole = self.read(name) if by_column or dtype.hasobject else None
            for start in range(0, shape[0], step):
                piece = (min(step, shape[0] - start), *shape[1:])
                if whole is None:
                    yield np.frombuffer(member.read(math.prod(piece) * dtype.itemsize), dtype).reshape(piece)
                else:
                    yield whole[start : start + step]

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with self._path.open("rb") as file:
                if not zipfile.is_zipfile(file):
                    raise BadInput(f"{self.shown}: is not an .npz file.\n{_WRITE}")
                yield zipfile.ZipFile(file)
        except OSError as error:
            raise BadInput(f"{self.shown}: cannot be read: {error.strerror or error}.") from error
        except MemoryError as error:
            raise BadInput(f"{self.shown}: its arrays do not fit in memory.\nSave fewer rows.") from error
        except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise BadInput(
                f"{self.shown}: is damaged, or holds Python objects instead of numbers.\n{_WRITE}"
            ) from error


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first = np.lib.format.read_magic(member) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(member)


def batch_inputs(info: GraphInfo) -> dict[str, int]:
    """The inputs that lead with the batch, each with the fewest rows that the graph takes."""
    shapes = {tensor.name: tensor.shape for tensor in info.inputs if tensor.shape and not tensor.shape_tensor}
    named = [axis for shape in shapes.values() for axis, size in enumerate(shape) if names_batch(size)]
    if not shapes or any(named) or any(tensor.shape_tensor for tensor in info.inputs):
        return {}
    if named:
        return {name: 1 for name, shape in shapes.items() if names_batch(shape[0])}
    if isinstance(lead := max(shapes.values(), key=len)[0], int):
        return {name: lead for name, shape in shapes.items() if shape[0] == lead}
    # Exporters name the one batch after each input, like `ids_dynamic_axes_1`.
    return {name: 1 for name, shape in shapes.items() if not isinstance(shape[0], int)}


def batch_range(info: GraphInfo, profile: Profile) -> tuple[int, int, int]:
    """The min, opt and max rows of a batch."""
    ranges = [profile[name] for name in batch_inputs(info)]
    if not ranges:
        return 1, 1, 1
    return max(ranges[0].min[0], 1), max(ranges[0].opt[0], 1), max(ranges[0].max[0], 1)
