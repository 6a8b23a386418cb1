"""What an engine takes and gives, and the check of a call against that. Needs no GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from farm.compat.profiles import tightest_profile
from farm.errors import BadInput
from farm.records import Profile, Range, Tensor
from farm.runtime.arrays import Library, dtype_name, finite_extremes, library_of, numpy_dtype
from farm.util.text import one_line, suggest

Shape = tuple[int, ...]


class CheckedInput(NamedTuple):
    """A checked input. `sizes` is what a profile bounds: its shape, or a shape tensor's values."""

    array: Any
    sizes: Shape
    on_device: bool


class Call(NamedTuple):
    """The arguments in the order of the inputs, and the library of those on the device."""

    arguments: tuple[CheckedInput, ...]
    library: Library | None


@dataclass(frozen=True)
class EngineSignature:
    """An engine's inputs, outputs and profiles, against which a call is checked."""

    model: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]

    def check(self, given: Mapping[str, Any], gpu: int = 0) -> Call:
        """Check names, types and devices. Sizes are left to `profile_for`, whose answer can be kept."""
        self._check_names(given)
        arguments = []
        common = None
        for tensor in self.inputs:
            value = given[tensor.name]
            if library := library_of(value):
                if library.gpu != gpu:
                    raise self._refusal(tensor, f"is on GPU {library.gpu}, and the engine on GPU {gpu}.")
                if common not in (None, library):
                    raise self._refusal(tensor, "mixes torch and CuPy with the other inputs. Use one.")
                common = library
            arguments.append(self._argument(tensor, value, library))
        return Call(tuple(arguments), common)

    def profile_for(self, arguments: Sequence[CheckedInput]) -> int:
        """The tightest of the profiles that hold the arguments."""
        given = {t.name: argument.sizes for t, argument in zip(self.inputs, arguments, strict=True)}
        profiles = [
            {t.name: profile.get(t.name) or _fixed(t.shape) for t in self.inputs}
            for profile in self.profiles or ({},)
        ]
        if (index := tightest_profile(profiles, given)) is not None:
            return index
        misses = [
            next(
                _miss(t, given[t.name], ranges[t.name])
                for t in self.inputs
                if not ranges[t.name].holds(given[t.name])
            )
            for ranges in profiles
        ]
        if len(misses) == 1:
            raise BadInput(f"{self.model}: {misses[0]}")
        reasons = "".join(f"\n  profile {index}: {miss}" for index, miss in enumerate(misses))
        raise BadInput(f"{self.model}: no profile holds these inputs:{reasons}")

    def _check_names(self, given: Mapping[str, Any]) -> None:
        names = [tensor.name for tensor in self.inputs]
        for name in given:
            if name not in names:
                raise BadInput(f'{self.model}: there is no input "{name}". {suggest(str(name), names)}')
        if absent := [tensor for tensor in self.inputs if tensor.name not in given]:
            missing = (f'"{one_line(t.name)}" ({t.source_dtype} {list(t.shape)})' for t in absent)
            raise BadInput(f"{self.model}: the call lacks input {', '.join(missing)}.")

    def _argument(self, tensor: Tensor, value: Any, library: Library | None) -> CheckedInput:
        array = value if library else self._on_host(tensor, value)
        dtype = library.dtype(array) if library else dtype_name(array.dtype)
        shape = tuple(array.shape)
        if dtype != tensor.dtype:
            if dtype != tensor.source_dtype:
                raise self._refusal(tensor, f"is {dtype}, and must be {tensor.source_dtype}. Convert it.")
            self._check_fit(tensor, library.extremes(array) if library else finite_extremes(array))
        if not tensor.shape_tensor:
            return CheckedInput(array, shape, library is not None)
        if shape != tensor.shape:
            raise self._refusal(tensor, f"has shape {list(shape)}, and must have {list(tensor.shape)}.")
        values = np.array(array.tolist(), numpy_dtype(tensor.dtype))
        return CheckedInput(values, tuple(values.ravel().tolist()), False)

    def _on_host(self, tensor: Tensor, value: Any) -> Any:
        """An array as it is; Python's numbers and lists, which have no dtype, in that of the input."""
        if isinstance(value, np.ndarray):
            return value
        if hasattr(value, "__cuda_array_interface__"):
            raise self._refusal(tensor, "is a device array of neither torch nor CuPy. Use cupy.asarray.")
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise self._refusal(tensor, f"cannot be read as an array: {error}") from error
        if isinstance(value, np.generic) or not isinstance(value, int | float | list | tuple):
            return array
        wanted = numpy_dtype(tensor.source_dtype)
        if array.size and array.dtype.kind not in {"b": "b", "i": "iu", "u": "iu"}.get(wanted.kind, "iuf"):
            return array
        self._check_fit(tensor, finite_extremes(array))
        return array.astype(wanted)

    def _check_fit(self, tensor: Tensor, extremes: tuple[float, float]) -> None:
        """In the engine's type, a larger integer would wrap around and a larger float become infinite."""
        dtype = numpy_dtype(tensor.dtype)
        if dtype.kind == "b":
            return
        limits_of: Any = np.iinfo if dtype.kind in "iu" else ml_dtypes.finfo
        low, high = np.array([limits_of(dtype).min, limits_of(dtype).max], dtype).tolist()
        for value in extremes:
            if not low <= value <= high:
                option = "truncate_long_and_double" if tensor.source_dtype.endswith("64") else "io_precision"
                advice = (
                    f" Clip it, or build without {option}." if tensor.dtype != tensor.source_dtype else ""
                )
                raise self._refusal(
                    tensor, f"holds {value}, which does not fit in {tensor.dtype} ({low} to {high}).{advice}"
                )

    def _refusal(self, tensor: Tensor, cause: str) -> BadInput:
        return BadInput(f'{self.model}: input "{one_line(tensor.name)}" {cause}')


def _fixed(shape: Shape) -> Range:
    return Range(min=shape, opt=shape, max=shape)


def _miss(tensor: Tensor, sizes: Shape, allowed: Range) -> str:
    span = f"{list(allowed.min)}" + (f" to {list(allowed.max)}" if allowed.min != allowed.max else "")
    what = "values" if tensor.shape_tensor else "shape"
    return f'input "{one_line(tensor.name)}" has {what} {list(sizes)}, and the engine takes {span}.'
