"""A machine that is to load engines, as `farm device` describes it or a person types it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from farm.compat.gpus import MODELS, cc_of, clean_cc
from farm.compat.versions import clean_arch, clean_os, clean_runtime, clean_version
from farm.errors import BadInput
from farm.records import Value
from farm.util.text import read_text, split_list, suggest

MAX_DEVICE_BYTES = 1 << 16
_EXAMPLE = '{"gpu": "NVIDIA L4", "runtimes": {"tensorrt": "10.16.1.11"}}'


class Device(Value):
    """`cuda` is the CUDA major that the device's TensorRT libraries were made for."""

    gpu: str | None = None
    cc: str
    os: str = "linux"
    arch: str = "x86_64"
    driver: str | None = None
    cuda: int | None = None
    l4t: str | None = None
    runtimes: dict[str, str] = {}


DeviceLike = Device | Mapping[str, Any] | str | os.PathLike[str]
Runtimes = Mapping[str, str] | Iterable[str] | str


class _Field(NamedTuple):
    place: str
    key: str
    value: "str | list[_Field] | None"


def read_device(device: DeviceLike) -> Device:
    """A device from a JSON or YAML file or from a mapping, with every value in its one spelling."""
    if isinstance(device, Device):
        device = device.to_json()
    if isinstance(device, Mapping):
        return _device(_mapping_fields(device), "device")
    path = Path(device).expanduser()
    if not path.suffix and not os.path.lexists(path):
        raise BadInput(
            f"{path}: cannot be read: there is no such file. A device is a file, made on it with:  "
            "farm device --json\nTo choose by the job file's name for it:  --target NAME"
        )
    return _device(_file_fields(path), str(path))


def read_runtimes(runtimes: Runtimes | None) -> dict[str, str]:
    """Versions by runtime, from a mapping or from words like `tensorrt=10.16.1.11`."""
    if isinstance(runtimes, Mapping):
        return _runtimes(_mapping_fields(runtimes, "runtime"))
    fields = []
    for word in split_list(runtimes):
        name, _, version = word.partition("=")
        if not version:
            raise BadInput(f'--runtime "{word}" has no version. Write it like tensorrt=10.16.1.11.')
        fields.append(_Field("--runtime", name, version.lstrip("=")))
    return _runtimes(fields)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def _mapping_fields(mapping: Mapping[str, Any], place: str = "device", nested: bool = False) -> list[_Field]:
    fields = []
    for key, value in mapping.items():
        if isinstance(value, Mapping) and not nested:
            fields.append(_Field(place, str(key), _mapping_fields(value, place, nested=True)))
        elif isinstance(value, float) and (nested or place == "runtime"):
            raise BadInput(f'{place}: write the version of "{key}" as a string: as a number, 10.10 is 10.1.')
        else:
            fields.append(_Field(place, str(key), None if value is None else str(value)))
    return fields


def _file_fields(path: Path) -> list[_Field]:
    """Read the parser's events: they keep lines, repeated keys and the digits of 10.10."""
    import yaml

    # JSON may be indented with tabs or have // comments, which YAML forbids.
    text = read_text(path, limit=MAX_DEVICE_BYTES).replace("\t", " ")
    events = yaml.parse(re.sub(r"(?m)^ *//.*", "", text), yaml.BaseLoader)

    def mapping(nested: bool) -> list[_Field]:
        fields = []
        while not isinstance(key := next(events), yaml.MappingEndEvent):
            place, value = f"{path}:{key.start_mark.line + 1 if key.start_mark else 1}", next(events)
            if not isinstance(key, yaml.ScalarEvent):
                raise BadInput(f"{place}: a key must be a word. A device looks like {_EXAMPLE}")
            if isinstance(value, yaml.ScalarEvent):
                absent = not value.style and value.value.lower() in ("", "~", "null", "none")
                fields.append(_Field(place, key.value, None if absent else value.value))
            elif isinstance(value, yaml.MappingStartEvent) and not nested:
                fields.append(_Field(place, key.value, mapping(nested=True)))
            else:
                raise BadInput(
                    f'{place}: "{key.value}" holds a list, an alias or more than two levels. '
                    f"A device looks like {_EXAMPLE}"
                )
        return fields

    framing = (yaml.StreamStartEvent, yaml.DocumentStartEvent, yaml.DocumentEndEvent)
    content = (event for event in events if not isinstance(event, framing))
    try:
        if isinstance(next(content), yaml.MappingStartEvent):
            fields = mapping(nested=False)
            if isinstance(next(content), yaml.StreamEndEvent):
                return fields
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}:{line}: is neither JSON nor YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise BadInput(f"{path}: is not text. Save it as UTF-8.") from None
    raise BadInput(f"{path}: does not hold one device. On the device, run:  farm device --json")


def _dotted(what: str, example: str) -> Callable[[str], str]:
    def clean(text: str) -> str:
        if match := re.fullmatch(r"[rRvV]?([0-9]{1,6}(?:\.[0-9]{1,6}){0,3})", text):
            return match[1]
        raise BadInput(f'"{text}" is not {what}. Write it like "{example}".')

    return clean


def _gpu_name(text: str) -> str:
    name = " ".join(text.rstrip("\0").split())
    if not name.isprintable():
        raise BadInput(f"the GPU's name {name!a} has characters that cannot be shown. Remove them.")
    return name


_CLEANERS: dict[str, Callable[[str], object]] = {
    "gpu": _gpu_name,
    "cc": clean_cc,
    "os": clean_os,
    "arch": clean_arch,
    "driver": _dotted("a driver version", "580.65"),
    "cuda": lambda text: int(_dotted("a CUDA version", "13")(re.sub(r"^cu", "", text)).split(".")[0]),
    "l4t": _dotted("an L4T release", "36.4"),
}


def _runtimes(fields: list[_Field]) -> dict[str, str]:
    versions: dict[str, str | None] = {}
    for place, key, value in fields:
        with _at(place):
            runtime = clean_runtime(key)
            if runtime in versions:
                raise BadInput(f'runtime "{runtime}" is given twice. Keep one.')
            if isinstance(value, list):
                raise BadInput(f'runtime "{runtime}" takes a version, like "10.16.1.11".')
            versions[runtime] = clean_version(value) if value else None
    return {runtime: version for runtime, version in versions.items() if version}


def _device(fields: list[_Field], origin: str) -> Device:
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for place, typed, value in fields:
        key = typed.strip().lower()
        if key not in Device.model_fields:
            raise BadInput(f'{place}: unknown key "{typed}". {suggest(typed, Device.model_fields)}')
        if key in places:
            raise BadInput(f'{place}: "{key}" is given twice. Keep one.')
        places[key] = place
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if key == "runtimes" and isinstance(value, list):
            values[key] = _runtimes(value)
        elif key != "runtimes" and isinstance(value, str):
            with _at(place):
                values[key] = _CLEANERS[key](value.strip())
        else:
            raise BadInput(f'{place}: "{key}" has the wrong form. A device looks like {_EXAMPLE}')
    with _at(places.get("cc") or places.get("gpu") or origin):
        values["cc"] = _agreed_cc(values.get("gpu"), values.get("cc"))
    return Device(**values)


def _agreed_cc(gpu: str | None, cc: str | None) -> str:
    known = cc_of(gpu) if gpu else None
    if known and cc and known != cc:
        raise BadInput(f'"{gpu}" has CC {known}, not {cc}. Correct "gpu" or "cc".')
    if found := cc or known:
        return found
    if gpu:
        short = re.sub(r"(?i)^(nvidia |geforce |tesla )+", "", gpu)
        raise BadInput(f'unknown GPU "{gpu}". {suggest(short, MODELS)} For any other model, add its "cc".')
    raise BadInput(f'names neither "gpu" nor "cc". A device looks like {_EXAMPLE}')
