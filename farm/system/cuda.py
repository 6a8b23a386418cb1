"""The GPUs as CUDA numbers them, asked of the driver itself.

This needs only the standard library, so the builder process can use it in any toolchain, and it
works on Jetson, where NVML may not.
"""

import ctypes
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

_MULTIPROCESSORS, _CC_MAJOR, _CC_MINOR = 16, 75, 76
_BOARD = Path("/proc/device-tree/model")


@dataclass(frozen=True)
class Gpu:
    """A GPU as CUDA describes it. `memory` is in bytes."""

    name: str
    cc: str
    uuid: str
    memory: int
    multiprocessors: int = 0


def load_driver() -> ctypes.CDLL | None:
    """The initialised driver library, or None on a machine with no usable GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves. CUDA reads that variable once in a process."""
    driver = load_driver()
    count = ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    return [_describe(driver, index) for index in range(count.value)]


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    multiprocessors = ctypes.c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CC_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CC_MINOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(multiprocessors), _MULTIPROCESSORS, device)
    # The first form of this function gives every MIG slice the id of its card.
    getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid)(identity, device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    return Gpu(
        name=_jetson_board(name.value.decode()),
        cc=f"{major.value}.{minor.value}",
        uuid=f"{'MIG' if b' MIG ' in name.value else 'GPU'}-{uuid.UUID(bytes=identity.raw)}",
        memory=memory.value,
        multiprocessors=multiprocessors.value,
    )


def _jetson_board(name: str) -> str:
    """CUDA calls a Jetson by its chip ("Orin"); the device tree knows which module it is."""
    try:
        board = _BOARD.read_text().strip("\0\n ")
    except OSError:
        return name
    chip = name.replace("NVIDIA", "").split()[:1]
    return board if "Jetson" in board and chip and chip[0] in board else name
