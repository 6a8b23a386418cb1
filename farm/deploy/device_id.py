"""The name by which a device reports, and which decides whether a rollout includes it."""

import platform
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from farm.errors import BadInput
from farm.util.hashing import hash_value

_LONGEST = 64


def clean_device_id(given: str | None) -> str:
    if given is None:
        return _default()
    name = str(given).strip()
    if (
        not 0 < len(name.encode(errors="replace")) <= _LONGEST
        or not name.isprintable()
        or name.startswith(".")
    ):
        raise BadInput(f'--device-id "{name}" is not one line of up to {_LONGEST} bytes with no dot first.')
    return name


@cache
def _default() -> str:
    """A cloned image may have the host name and the machine id of its twins, but not their hardware."""
    host = platform.node()
    return f"{host[: _LONGEST - 13]}-{hash_value([host, *_marks(Path('/'))])[:12]}"


def _marks(root: Path) -> Iterator[str]:
    """Only what every user may read, so that `sudo` does not make another device."""
    if sys.platform != "linux":
        yield str(uuid.getnode())
    cards = (card for card in root.glob("sys/class/net/*") if _is_built_in(card))
    for path in (root / "etc/machine-id", root / "proc/device-tree/serial-number"):
        yield _text(path)
    yield from sorted(_text(card / "address") for card in cards)


def _is_built_in(card: Path) -> bool:
    """Bridges, tunnels and USB adapters come and go, and some drivers draw an address at each boot."""
    is_hardware = (card / "device").exists() and "/usb" not in str(card.resolve())
    return is_hardware and _text(card / "addr_assign_type") == "0"


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("ascii", "replace").strip()
    return ""
