"""Inputs with the outputs that are right for them, and the file that holds some."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from farm.errors import IntegrityError
from farm.graph.accuracy.arrays import Arrays, numpy_dtype
from farm.records import Profile
from farm.util.files import replacing


@dataclass(frozen=True)
class Case:
    """One run of an engine under the profile of that index, and what to hold its outputs against.

    Outputs that `expected` lacks need only be finite. If the graph itself gives NaN, the case is not
    `judged` at all. `sensitivity` tells how far noise moves each value, and `ties` how far near ties may.
    The `ranked` outputs depend on a choice of rows. It holds `rows` samples, with their `extras`, and
    repeats of them if it `is_filled_up`.
    """

    name: str
    profile: int
    inputs: Arrays
    expected: Arrays | None
    sensitivity: Arrays = field(default_factory=dict)
    ties: Arrays = field(default_factory=dict)
    ranked: Sequence[str] = ()
    judged: bool = True
    is_edge: bool = False
    rows: int = 1
    is_filled_up: bool = False
    extras: Arrays = field(default_factory=dict)


def points(profiles: Sequence[Profile]) -> Iterator[tuple[str, int, dict[str, tuple[int, ...]]]]:
    """The name, profile and sizes of each min, opt and max; a min or max that is the opt is left out."""
    for index, profile in enumerate(profiles):
        optimum = {name: allowed.opt for name, allowed in profile.items()}
        for point in ("min", "opt", "max"):
            sizes = {name: getattr(allowed, point) for name, allowed in profile.items()}
            if point == "opt" or sizes != optimum:
                yield point, index, sizes


def write_cases(path: Path, cases: Sequence[Case], **about: object) -> None:
    """An .npz file of plain bytes, which `index` describes: NumPy's format does not know bfloat16."""
    stored: dict[str, Any] = {}

    def store(array: NDArray[Any]) -> list[Any]:
        stored[key := str(len(stored))] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return [
            key,
            array.dtype.name if hasattr(ml_dtypes, array.dtype.name) else array.dtype.str,
            array.shape,
        ]

    described = [
        {
            name: {tensor: store(array) for tensor, array in value.items()}
            if isinstance(value, dict)
            else value
            for name, value in vars(case).items()
        }
        for case in cases
    ]
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, index=np.array(json.dumps({"cases": described, **about})), **stored)


def read_cases(path: Path) -> tuple[list[Case], dict[str, Any]]:
    """The cases, and what was written about them."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            index = json.loads(str(archive["index"]))
            for arrays in (
                value for case in index["cases"] for value in case.values() if isinstance(value, dict)
            ):
                for name, (key, dtype, shape) in arrays.items():
                    arrays[name] = archive[key].view(numpy_dtype(dtype)).reshape(shape)
        return [Case(**case) for case in index.pop("cases")], index
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise IntegrityError(
            f"{path} is not a reference that this release can read. Run:  farm fsck"
        ) from error
