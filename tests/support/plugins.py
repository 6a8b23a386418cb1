"""Plugin libraries that hold no plugin, and leave a mark when TensorRT asks them for theirs."""

import struct
import subprocess
from pathlib import Path

_LISTING = """
void setLoggerFinder(void *finder) {}
void *getCreators(int *count) { static void *none; fclose(fopen(MARK, "w")); *count = 0; return &none; }
"""
_SELF_REGISTERING = '__attribute__((constructor)) void enrol() { fclose(fopen(MARK, "w")); }'


def compile_plugin(path, *, lists_creators=True):
    """Gives the path of its mark."""
    mark = Path(path).absolute().with_suffix(".registered")
    source = f'#include <stdio.h>\n#define MARK "{mark}"\n{_LISTING if lists_creators else _SELF_REGISTERING}'
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
    return mark


def library_header(os, arch):
    """The first bytes of a shared library for that platform."""
    if os == "windows":
        return b"MZ".ljust(60, b"\0") + struct.pack(
            "<I4sH", 64, b"PE", {"x86_64": 0x8664, "aarch64": 0xAA64}[arch]
        )
    return b"\x7fELF\2\1\1".ljust(16, b"\0") + struct.pack("<HH", 3, {"x86_64": 62, "aarch64": 183}[arch])
