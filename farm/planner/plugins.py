"""Which plugin libraries a target gets, and whether they are for its platform."""

import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from farm.errors import BadInput
from farm.planner.targets import ResolvedTarget
from farm.records import RTX, SideFile

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_PE_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64"}


@dataclass(frozen=True)
class TargetPlugins:
    """One target's plugins: those that its builder loads, and those that travel with its engine.

    They differ only for a cross-build, where Linux builds an engine for Windows.
    """

    for_build: tuple[SideFile, ...] = ()
    shipped: tuple[SideFile, ...] = ()


def target_plugins(
    listed: tuple[str, ...] | Mapping[str, tuple[str, ...]],
    name: str,
    target: ResolvedTarget,
    describe: Callable[[tuple[str, ...]], tuple[SideFile, ...]],
) -> TargetPlugins:
    """`listed` is `builder.plugins`, in which the target goes by `name`. `describe` reads the files."""
    if isinstance(listed, Mapping) and listed and name not in listed:
        raise BadInput(
            f'builder.plugins has lists for {", ".join(listed)}, and none for target "{name}".\n'
            f"Add its libraries, or if it needs none:  {name}: []"
        )
    paths = listed.get(name, ()) if isinstance(listed, Mapping) else listed
    files, platforms = describe(paths), [_platform_of(path) for path in paths]
    if files and target.runtime == RTX and target.config.os == "windows" and not target.config.external:
        raise BadInput(
            f'target "{name}" is for Windows, whose plugins TensorRT-RTX cannot load on a Linux builder.\n'
            "Build it on Windows:  external: true"
        )
    device = f"{target.config.os} {target.arch}"
    builder = "linux x86_64" if target.cross and device in platforms else device
    for path, platform in zip(paths, platforms, strict=True):
        if platform not in (None, device, builder):
            raise BadInput(
                f'the plugin {path} is a library for {platform}, and target "{name}" is {device}.\n'
                f"Give each target its own:  builder: {{plugins: {{{name}: [LIBRARY], ...}}}}"
            )
    pairs = list(zip(files, platforms, strict=True))
    return TargetPlugins(
        for_build=tuple(f for f, platform in pairs if platform in (None, builder)),
        shipped=tuple(f for f, platform in pairs if platform in (None, device)),
    )


def _platform_of(path: str) -> str | None:
    """The system and CPU that a library's header names; None if it has no header that is known here."""
    with suppress(OSError, struct.error), open(path, "rb") as file:
        header = file.read(64)
        if header.startswith(b"\x7fELF"):
            return f"linux {_ELF_MACHINES.get(struct.unpack_from('<H', header, 18)[0], 'on another CPU')}"
        if header.startswith(b"MZ"):
            file.seek(struct.unpack_from("<I", header, 60)[0] + 4)
            return f"windows {_PE_MACHINES.get(struct.unpack('<H', file.read(2))[0], 'on another CPU')}"
        if header.startswith(b"\xcf\xfa\xed\xfe"):
            return "macOS"
    return None
