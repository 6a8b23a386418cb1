"""Where an engine from elsewhere loads: its owner's claim, held against what the file itself tells."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from farm.compat.device import Device
from farm.compat.gpus import RTX_CCS, gpu_model
from farm.compat.rules import is_jetson
from farm.compat.versions import is_exact, numbers, runtime_title, starts_with, with_build_number
from farm.deploy.explain import slug
from farm.errors import BadInput
from farm.records import CLASSIC, RTX, BuiltFor, Entry
from farm.releases.engine_file import EngineFile

# TensorRT-RTX does not document its header: magic, file size, version, and a bit for each CC.
_RTX_HEADER = struct.Struct("<4s12xQ4B4xI")
_RTX_MAGIC = b"vtrt"
_RTX_BITS = {"7.5": 1, "8.0": 2, "8.6": 4, "8.9": 8, "12.0": 16, "12.1": 32}


@dataclass(frozen=True)
class ImportFlags:
    """The compatibility flags that an imported engine is said to have been built with."""

    forward_compatible: bool = False
    same_cc_compatible: bool = False
    ampere_plus: bool = False


def built_for(file: EngineFile, device: Device, runtime: str, flags: ImportFlags) -> BuiltFor:
    """Refuse a claim that cannot be true of the file."""
    path, header, size = file.path, file.head[: _RTX_HEADER.size], file.plan.stat().st_size
    version = device.runtimes.get(runtime)
    if version is None:
        raise BadInput(
            f"The device has no {runtime_title(runtime)}. Name the one that built {path}:  "
            f"--runtime {runtime}=VERSION"
        )
    place = device.model_dump(include={"cuda", "os", "arch", "l4t"}) | {"runtime": runtime}
    if runtime == RTX:
        if flags != ImportFlags():
            raise BadInput(
                "TensorRT-RTX has no compatibility flags: its engine lists its CCs. Drop the flag."
            )
        version, ccs = _rtx_claim(path, header, size, version, device.cc)
        return BuiltFor(**place, version=version, cc=ccs, unsupported_gpu=device.cc not in RTX_CCS)
    if header.startswith(_RTX_MAGIC):
        raise BadInput(f"{path}: is a TensorRT-RTX engine. Import it with:  --runtime {RTX}")
    version = with_build_number(version)
    _require_possible(device, version, flags)
    return BuiltFor(
        **place,
        **vars(flags),
        version=version,
        cc=(device.cc,),
        gpu=gpu_model(device.gpu) if device.gpu else None,
        host_code=flags.forward_compatible,
        multiprocessors=device.multiprocessors,
        gpu_memory=device.memory,
    )


def slot_name(built: BuiltFor) -> str:
    """A target's name that differs wherever two engines serve different machines."""
    if built.runtime == RTX:
        words = ["rtx", built.version, *(f"sm{cc.replace('.', '')}" for cc in built.cc)]
    else:
        words = [built.gpu or f"sm{built.cc[0].replace('.', '')}", f"trt{built.version}"]
        words += [built.os] if built.os != "linux" else []
        words += [f"l4t{built.l4t}"] if built.l4t else []
    words += [f"cu{built.cuda}"] if built.cuda else []
    words += [built.arch] if built.arch != "x86_64" else []
    flags = {
        "fwd": built.forward_compatible,
        "same-cc": built.same_cc_compatible,
        "ampere": built.ampere_plus,
    }
    return slug(*words, *(word for word, given in flags.items() if given))


def present_graphs(entry: Entry, others: Iterable[Entry]) -> set[str]:
    """The hashes of the graphs behind the engines of the entry's model that are not stale."""
    return {e.source.sha256 for e in others if e.model == entry.model and e.source and not e.stale}


def _rtx_claim(path: Path, header: bytes, size: int, version: str, cc: str) -> tuple[str, tuple[str, ...]]:
    if len(header) < _RTX_HEADER.size or not header.startswith(_RTX_MAGIC):
        raise BadInput(f"{path}: has no TensorRT-RTX header. If TensorRT built it, use:  --runtime {CLASSIC}")
    _, stated, *digits, mask = _RTX_HEADER.unpack(header)
    if stated != size:
        raise BadInput(f"{path}: has {size} bytes, and its header says {stated}. Copy the engine again.")
    found = ".".join(map(str, digits))
    # The header has one byte for each number.
    if not starts_with(found, ".".join(str(number % 256) for number in numbers(version))):
        raise BadInput(
            f"{path}: was built by TensorRT-RTX {found}, not {version}. Correct the device, or use:  "
            f"--runtime {RTX}={found}"
        )
    # An engine that was built on a GPU has no bits.
    ccs = tuple(name for name, bit in _RTX_BITS.items() if mask & bit) if mask else (cc,)
    if cc not in ccs:
        raise BadInput(f"{path}: was built for CC {', '.join(ccs)}, not {cc}. Give a device that it is for.")
    return version if is_exact(version) else found, ccs


def _require_possible(device: Device, version: str, flags: ImportFlags) -> None:
    if not is_exact(version):
        raise BadInput(
            f'TensorRT "{version}" is not enough to say where an engine loads. Give all four numbers, '
            f"as in:  --runtime {CLASSIC}=10.16.1.11"
        )
    if flags.same_cc_compatible and flags.ampere_plus:
        raise BadInput("An engine has one hardware level. Give --trt-same-cc-compatible or --ampere-plus.")
    portable = flags.same_cc_compatible or flags.ampere_plus
    if portable and is_jetson(device):
        raise BadInput("Hardware compatibility is not supported on Jetson. Drop the flag.")
    if not portable and device.gpu is None:
        raise BadInput('With no hardware flag, an engine is for one GPU model. Add "gpu" to the device.')
    for flag, given, least_version, least_cc in (
        ("--trt-forward-compatible", flags.forward_compatible, "8.6", "0"),
        ("--trt-same-cc-compatible", flags.same_cc_compatible, "10.9", "7.5"),
        ("--ampere-plus", flags.ampere_plus, "8.6", "8.0"),
    ):
        if given and numbers(version) < numbers(least_version):
            raise BadInput(f"{flag} needs TensorRT {least_version} or newer, not {version}. Drop the flag.")
        if given and numbers(device.cc) < numbers(least_cc):
            raise BadInput(f"{flag} needs CC {least_cc} or higher, not {device.cc}. Drop the flag.")
