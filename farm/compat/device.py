"""A machine that is to load engines, and the runtimes that it has."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from farm.compat.versions import clean_device_runtime, clean_version
from farm.errors import BadInput
from farm.records import Value
from farm.util.text import split_list


class Device(Value):
    """A machine that is to load engines: its GPU, its system and the version of each runtime.

    `cuda` is the CUDA major that its TensorRT libraries were made for. `multiprocessors` and `memory`
    (in bytes) are the GPU's, and tell a slice from its card.
    """

    gpu: str | None = None
    cc: str
    os: str = "linux"
    arch: str = "x86_64"
    driver: str | None = None
    cuda: int | None = None
    l4t: str | None = None
    multiprocessors: int | None = None
    memory: int | None = None
    runtimes: dict[str, str] = {}


DeviceLike = Device | Mapping[str, Any] | str | os.PathLike[str]
Runtimes = Mapping[str, str] | Iterable[str] | str


class DeviceField(NamedTuple):
    """One key of a device as it was typed, with the place to name if its value is wrong."""

    place: str
    key: str
    value: "str | list[DeviceField] | None"


def read_runtimes(runtimes: Runtimes | None) -> dict[str, str]:
    """Versions by runtime, from a mapping or from words like `tensorrt=10.16.1.11`."""
    if isinstance(runtimes, Mapping):
        return clean_runtimes(mapping_fields(runtimes, "runtime"))
    fields = []
    for word in split_list(runtimes):
        name, _, version = word.partition("=")
        if not version:
            raise BadInput(f'--runtime "{word}" has no version. Write it like tensorrt=10.16.1.11.')
        fields.append(DeviceField("--runtime", name, version.lstrip("=")))
    return clean_runtimes(fields)


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def mapping_fields(
    mapping: Mapping[str, Any], place: str = "device", nested: bool = False
) -> list[DeviceField]:
    fields = []
    for key, value in mapping.items():
        if isinstance(value, Mapping) and not nested:
            fields.append(DeviceField(place, str(key), mapping_fields(value, place, nested=True)))
        elif isinstance(value, float) and (nested or place == "runtime"):
            raise BadInput(f'{place}: write the version of "{key}" as a string: as a number, 10.10 is 10.1.')
        else:
            fields.append(DeviceField(place, str(key), None if value is None else str(value)))
    return fields


def clean_runtimes(fields: list[DeviceField]) -> dict[str, str]:
    versions: dict[str, str | None] = {}
    for place, key, value in fields:
        with errors_at(place):
            runtime = clean_device_runtime(key)
            if runtime in versions:
                raise BadInput(f'runtime "{runtime}" is given twice. Keep one.')
            if isinstance(value, list):
                raise BadInput(f'runtime "{runtime}" takes a version, like "10.16.1.11".')
            versions[runtime] = clean_version(value) if value else None
    return {runtime: version for runtime, version in versions.items() if version}
