"""Tensors as NumPy arrays, and what an input is for, as far as its name and shape tell."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from farm.graph.info import GraphTensor, names_batch

Arrays = dict[str, NDArray[Any]]


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(dtype: np.dtype[Any]) -> bool:
    """True for the types of ml_dtypes too, which NumPy does not count as floating."""
    return "float" in dtype.name


def is_mask(tensor: GraphTensor) -> bool:
    return "mask" in tensor.name.lower()


def is_setting(tensor: GraphTensor) -> bool:
    """Whether an input is one number, or one for each sample, such as a time step."""
    if tensor.shape is None or len(tensor.shape) > 1:
        return False
    return all(size == 1 or names_batch(size) for size in tensor.shape)


def is_signal(tensor: GraphTensor) -> bool:
    """Whether an input holds measurements, rather than a mask or a setting."""
    return is_float(numpy_dtype(tensor.dtype)) and not is_mask(tensor) and not is_setting(tensor)
