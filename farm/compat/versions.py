"""TensorRT's four-part versions, and the names of runtimes and platforms."""

import re
from collections.abc import Mapping

from farm.errors import BadInput
from farm.records import CLASSIC, RTX
from farm.util.text import suggest

# The runtime alone, which loads only forward-compatible engines. A device may have it; no engine names it.
LEAN = "tensorrt-lean"

_DOTTED = re.compile(r"v?(\d+(?:\.\d+){0,3})(?:\.post\d+|\.[*x]|(?:-\d+)?(?:[+.]cuda[\w.]+)?)")
# "[TensorRT v8601]" is 8.6.1, and "[TensorRT v101601] [b11]" is 10.16.1.11.
_TRTEXEC = re.compile(r"v?(?:([7-9])(\d)|(1\d)(\d\d))(\d\d)\]?(?:\s*\[b(\d+)\])?")
_CONTAINER_TAG = re.compile(r"(?:\S+:|[rv])?(?:1[89]|[23]\d)\.(?:0?[1-9]|1[0-2])(?:\.\d)?(?:-[\w.-]+)?")
_RUNTIMES = {"tensorrt": CLASSIC, "trt": CLASSIC, "tensorrt-rtx": RTX, "trt-rtx": RTX, "rtx": RTX}
_SYSTEMS = {"linux": "linux", "windows": "windows", "win32": "windows"}
_ARCHITECTURES = {
    "x86-64": "x86_64",
    "amd64": "x86_64",
    "x64": "x86_64",
    "aarch64": "aarch64",
    "arm64": "aarch64",
}


def clean_version(text: str) -> str:
    """A version or a prefix of one, from the form that pip, apt, dnf or trtexec shows it in."""
    typed = re.sub(r"^\[?(tensorrt(\.trtexec)?[\s\[]*)*(version:?\s*)?", "", text.strip().lower())
    if _CONTAINER_TAG.fullmatch(typed):
        raise BadInput(
            f'"{text}" is the tag of an NVIDIA container, not a TensorRT version. To see the version in '
            'it, run there:  python3 -c "import tensorrt; print(tensorrt.__version__)"'
        )
    if match := _TRTEXEC.fullmatch(typed):
        parts = [part for part in match.groups() if part]
    elif match := _DOTTED.fullmatch(typed):
        parts = match[1].split(".")
    else:
        raise BadInput(f'"{text}" is not a TensorRT version. Write it like "10.16" or "10.16.1.11".')
    return ".".join(str(int(part)) for part in parts)


def numbers(version: str) -> tuple[int, ...]:
    """A clean version or compute capability in a form that compares rightly."""
    return tuple(int(part) for part in version.split(".") if part)


def is_exact(version: str) -> bool:
    return version.count(".") == 3


def starts_with(version: str, prefix: str) -> bool:
    """Whether `version` is one of those that `prefix` names; the empty prefix names all."""
    length = 3 if _lacks_build(version) or _lacks_build(prefix) else 4
    return numbers(version)[: min(length, len(numbers(prefix)))] == numbers(prefix)[:length]


def _lacks_build(version: str) -> bool:
    """Before 10.8 the Python package reports three numbers, and an unknown fourth is written as 0."""
    return (8,) <= numbers(version) < (10, 8) and numbers(version)[3:] == (0,)


def with_build_number(version: str) -> str:
    """Add the fourth number 0, as a probe does, to a release that reports only three."""
    return f"{version}.0" if version.count(".") == 2 and _lacks_build(f"{version}.0") else version


def same_release(first: str, second: str) -> bool:
    """Whether two versions agree in three numbers, and in the fourth where both have it."""
    return min(map(len, map(numbers, (first, second)))) >= 3 and (
        starts_with(first, second) or starts_with(second, first)
    )


def version_in(runtimes: Mapping[str, str], runtime: str) -> str | None:
    """The version that would load an engine of `runtime`, among those that a device has."""
    return runtimes.get(runtime) or (runtimes.get(LEAN) if runtime == CLASSIC else None)


def surely_before(prefix: str, release: str) -> bool:
    """Whether every version that `prefix` names is older than `release`."""
    return numbers(prefix) < numbers(release)[: len(numbers(prefix))]


def _pick(what: str, text: str, spellings: dict[str, str]) -> str:
    found = spellings.get(re.sub(r"[\s_]+", "-", text.strip().lower()))
    if found is None:
        raise BadInput(f'unknown {what} "{text}". {suggest(text, set(spellings.values()))}')
    return found


def clean_runtime(text: str) -> str:
    return _pick("runtime", text, _RUNTIMES)


def clean_device_runtime(text: str) -> str:
    return _pick("runtime", text, _RUNTIMES | dict.fromkeys((LEAN, "trt-lean", "lean"), LEAN))


def clean_os(text: str) -> str:
    return _pick("operating system", text, _SYSTEMS)


def clean_arch(text: str) -> str:
    return _pick("architecture", text, _ARCHITECTURES)


def runtime_title(runtime: str) -> str:
    return {RTX: "TensorRT-RTX", LEAN: "TensorRT's lean runtime"}.get(runtime, "TensorRT")
