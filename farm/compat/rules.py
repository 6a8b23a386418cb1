"""Whether a device can load an engine: the rules of hardware, platform and version."""

from collections.abc import Iterator, Mapping

from farm.compat.device import Device
from farm.compat.gpus import DROPPED_IN, JETSON_CCS, KNOWN_CCS, KNOWN_SINCE, gpu_model, same_gpu
from farm.compat.precisions import LEAST_CC, has_precision
from farm.compat.versions import (
    is_exact,
    numbers,
    runtime_title,
    same_release,
    starts_with,
    version_in,
    with_build_number,
)
from farm.records import CLASSIC, RTX, BuiltFor, Entry
from farm.util.text import format_size

_LEAST_DRIVER = {12: 535, 13: 580}
# A card and a slice of it differ by at least these factors; an A100 comes with 40 or 80 GB.
_SLICE_MULTIPROCESSORS, _SLICE_MEMORY = 1.5, 2.2
_LATER_MAJORS = {8: (9, 10), 9: (10,), 10: (11,)}


def incompatibility(entry: Entry, device: Device) -> str | None:
    """Why `device` cannot load the engine, or None if it can."""
    built = entry.built_for
    return (
        _platform_incompatibility(built, device)
        or _gpu_incompatibility(entry, device)
        or runtime_incompatibility(built, device.runtimes)
        or _driver_incompatibility(built, device)
    )


def version_cautions(entry: Entry, runtimes: Mapping[str, str]) -> Iterator[str]:
    """Why an engine that the rules allow may still not load. The caller puts its name before each."""
    built = entry.built_for
    if (present := version_in(runtimes, built.runtime)) is None:
        return
    major = numbers(present)[0]
    # NVIDIA promises that it loads, but one project reports that an engine of 10.16 did not on 11.3.
    if major != numbers(built.version)[0] and all(numbers(c.version)[0] != major for c in entry.checks):
        yield (
            f"was built by TensorRT {built.version}, and no check has run it on TensorRT {major}. Across "
            "major versions it may not load. To find out, run `farm verify` on such a device."
        )
    elif (
        built.runtime == CLASSIC and not built.forward_compatible and not is_exact(with_build_number(present))
    ):
        yield f"needs exactly TensorRT {built.version}, and the device says only {present}."


def is_jetson(device: Device) -> bool:
    return device.l4t is not None or device.cc in JETSON_CCS


def _platform_incompatibility(built: BuiltFor, device: Device) -> str | None:
    if built.arch != device.arch:
        return f"needs an {built.arch} CPU"
    if built.runtime == RTX:
        return None
    if built.os != device.os:
        return f"needs {built.os.capitalize()}"
    needed, present = (".".join((l4t or "").split(".")[:2]) for l4t in (built.l4t, device.l4t))
    if needed != present:
        return f"needs a Jetson with L4T {needed}" if needed else f"was not built on L4T {present}"
    return None


def _gpu_incompatibility(entry: Entry, device: Device) -> str | None:
    built = entry.built_for
    portable = not is_jetson(device)
    if built.ampere_plus and portable and device.cc not in built.cc:
        return _ampere_plus_incompatibility(entry, device.cc)
    if device.cc not in built.cc:
        jetson = " (hardware compatibility does not reach Jetson)" if built.ampere_plus else ""
        return f"needs CC {' or '.join(built.cc)}{jetson}"
    if built.runtime == RTX or built.gpu is None:
        return None
    if portable and (built.same_cc_compatible or built.ampere_plus):
        return None
    if device.gpu is None:
        return f"needs the GPU model {gpu_model(built.gpu)}, and the device names none"
    if not same_gpu(built.gpu, device.gpu):
        return f"needs the GPU model {gpu_model(built.gpu)}"
    return _size_incompatibility(built, device)


def _size_incompatibility(built: BuiltFor, device: Device) -> str | None:
    """Tell a slice from its card where both have one name. Cards of one name differ too, but by less.

    With fewer multiprocessors than it was built on, an engine may deadlock. A Jetson's number depends on
    its power mode, and its memory is the host's.
    """
    discrete = not is_jetson(device)
    needed, present = built.multiprocessors, device.multiprocessors
    if needed and present and (present < needed or (discrete and present >= needed * _SLICE_MULTIPROCESSORS)):
        return f"was built on a GPU with {needed} multiprocessors, and this one has {present}"
    needed, present = built.gpu_memory, device.memory
    if discrete and needed and present and max(needed, present) >= min(needed, present) * _SLICE_MEMORY:
        return f"was built on a GPU with {format_size(needed)}, and this one has {format_size(present)}"
    return None


def _ampere_plus_incompatibility(entry: Entry, cc: str) -> str | None:
    version = entry.built_for.version
    if numbers(cc) < (8, 0):
        return "needs CC 8.0 or higher"
    if not has_precision(cc, entry.precision):
        return f"needs CC {LEAST_CC[entry.precision]} or higher for {entry.precision}"
    if cc not in KNOWN_CCS or numbers(version) < numbers(KNOWN_SINCE.get(cc, "0")):
        return f"was built by TensorRT {version}, which is not known to support CC {cc}"
    return None


def runtime_incompatibility(built: BuiltFor, runtimes: Mapping[str, str]) -> str | None:
    """Why none of a device's runtimes can load the engine."""
    present = version_in(runtimes, built.runtime)
    if present and built.runtime == CLASSIC and CLASSIC not in runtimes and not built.forward_compatible:
        return "needs the full TensorRT: the lean runtime loads only forward-compatible engines"
    return version_incompatibility(built, present)


def version_incompatibility(built: BuiltFor, present: str | None) -> str | None:
    """Why the engine's runtime, in the version that is `present`, cannot load it."""
    forward = built.forward_compatible and built.runtime != RTX
    needs = f"needs {runtime_title(built.runtime)} {built.version}{' or newer' if forward else ''}"
    if present is None:
        return needs
    have, want = numbers(present), numbers(built.version)
    if have == want or (built.runtime == CLASSIC and same_release(present, built.version)):
        return None
    if not is_exact(present) and starts_with(built.version, present):
        return f'{needs}; give all four numbers of the device\'s "{present}"'
    if not forward or have < want:
        return needs
    majors = (want[0], *_LATER_MAJORS.get(want[0], ()))
    if have[0] not in majors:
        return f"{needs}, up to {majors[-1]}.x"
    for cc, release in DROPPED_IN.items():
        if cc in built.cc and have >= numbers(release):
            return f"{needs}, but older than {release}, which dropped CC {cc}"
    return None


def _driver_incompatibility(built: BuiltFor, device: Device) -> str | None:
    """A Jetson's driver is part of L4T, and is numbered apart."""
    least = _LEAST_DRIVER.get(built.cuda or 0)
    if least and device.driver and not is_jetson(device) and numbers(device.driver)[0] < least:
        return f"needs driver {least} or newer, for CUDA {built.cuda}"
    return None
