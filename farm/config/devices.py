"""Reading a device from the file that `farm device` wrote, or from what a person typed."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from farm.compat.device import Device, DeviceLike, Runtimes
from farm.compat.gpus import MODELS, cc_of, clean_cc, default_arch
from farm.compat.versions import clean_arch, clean_device_runtime, clean_os, clean_version
from farm.errors import BadInput, errors_at
from farm.util.text import parse_size, split_list, suggest

if TYPE_CHECKING:
    from farm.config.yaml_reader import YamlNode

MAX_DEVICE_BYTES = 1 << 16
_EXAMPLE = '{"gpu": "NVIDIA L4", "runtimes": {"tensorrt": "10.16.1.11"}}'


class _DeviceField(NamedTuple):
    """One key of a device as it was typed, with the place to name if its value is wrong."""

    place: str
    key: str
    value: "str | list[_DeviceField] | None"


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
        return _clean_runtimes(_mapping_fields(runtimes, "runtime"))
    fields = []
    for word in split_list(runtimes):
        name, _, version = word.partition("=")
        if not version:
            raise BadInput(f'--runtime "{word}" has no version. Write it like tensorrt=10.16.1.11.')
        fields.append(_DeviceField("--runtime", name, version.lstrip("=")))
    return _clean_runtimes(fields)


def _mapping_fields(
    mapping: Mapping[str, Any], place: str = "device", nested: bool = False
) -> list[_DeviceField]:
    fields = []
    for key, value in mapping.items():
        if isinstance(value, Mapping) and not nested:
            fields.append(_DeviceField(place, str(key), _mapping_fields(value, place, nested=True)))
        elif isinstance(value, float) and (nested or place == "runtime"):
            raise BadInput(f'{place}: write the version of "{key}" as a string: as a number, 10.10 is 10.1.')
        else:
            fields.append(_DeviceField(place, str(key), None if value is None else str(value)))
    return fields


def _clean_runtimes(fields: list[_DeviceField]) -> dict[str, str]:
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


def _file_fields(path: Path) -> list[_DeviceField]:
    from farm.config.yaml_reader import read_document

    root = read_document(path, limit=MAX_DEVICE_BYTES, or_json=True)
    if not isinstance(root.children, dict):
        raise BadInput(f"{path}: does not hold one device. On the device, run:  farm device --json")
    return _node_fields(path, root.children, root.key_lines, nested=False)


def _node_fields(
    path: Path, nodes: Mapping[str, "YamlNode"], lines: Mapping[str, int], nested: bool
) -> list[_DeviceField]:
    fields = []
    for key, node in nodes.items():
        place = f"{path}:{lines[key]}"
        if node.children is None:
            absent = node.text is None or node.text.lower() in ("none", "null")
            fields.append(_DeviceField(place, key, None if absent else node.text))
        elif isinstance(node.children, dict) and not nested:
            fields.append(_DeviceField(place, key, _node_fields(path, node.children, node.key_lines, True)))
        else:
            raise BadInput(
                f'{place}: "{key}" holds a list or more than two levels. A device looks like {_EXAMPLE}'
            )
    return fields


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


def _multiprocessors(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise BadInput(f'"{text}" is not a number of multiprocessors. Write it like 58.')
    return int(text)


def _memory(text: str) -> int:
    if (size := parse_size(text)) < 1 << 28:
        raise BadInput(f'"{text}" is too little for a GPU\'s memory. Write it with its unit, like 24GiB.')
    return size


_CLEANERS: dict[str, Callable[[str], object]] = {
    "gpu": _gpu_name,
    "cc": clean_cc,
    "os": clean_os,
    "arch": clean_arch,
    "driver": _dotted("a driver version", "580.65"),
    "cuda": lambda text: int(_dotted("a CUDA version", "13")(re.sub(r"^cu", "", text)).split(".")[0]),
    "l4t": _dotted("an L4T release", "36.4"),
    "multiprocessors": _multiprocessors,
    "memory": _memory,
}


def _device(fields: list[_DeviceField], origin: str) -> Device:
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
            values[key] = _clean_runtimes(value)
        elif key != "runtimes" and isinstance(value, str):
            with errors_at(place):
                values[key] = _CLEANERS[key](value.strip())
        else:
            raise BadInput(f'{place}: "{key}" has the wrong form. A device looks like {_EXAMPLE}')
    with errors_at(places.get("cc") or places.get("gpu") or origin):
        values["cc"] = _agreed_cc(values.get("gpu"), values.get("cc"))
    values.setdefault("arch", "aarch64" if "l4t" in values else default_arch(values.get("gpu"), values["cc"]))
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
