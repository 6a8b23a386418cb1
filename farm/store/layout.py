"""Where things are in a store."""

import re

from farm.errors import BadInput

ANALYSES = "analyses/"
BLOBS = "blobs/sha256/"
BUILDS = "builds/"
CHANNELS = "channels/"
CHECKS = "checks/"
FAILED = "-failed"
DAMAGED = "damaged/"
HINTS = "hints/"
LEASES = "leases/"
LOGS = "logs/"
PINS = "pins/"
# Blobs that devices may not read: samples, the outputs computed from them, graphs and logs.
PRIVATE = "private/sha256/"
PROBES = "probes/"
REFERENCES = "references/"
TIMINGS = "timings/"
PRUNED = "gc/pruned.json"
GC_LOCK = "locks/gc.json"
# Whatever else shares the folder or the prefix is not the store's, and is never touched.
FOLDERS = (
    *(BLOBS, PRIVATE, CHANNELS, PINS, DAMAGED),
    *(ANALYSES, BUILDS, CHECKS, REFERENCES, TIMINGS, LOGS, HINTS),
    *(LEASES, PROBES, "locks/", "gc/"),
)


def blob_key(digest: str, *, private: bool = False) -> str:
    return (PRIVATE if private else BLOBS) + digest


def is_private(key: str) -> bool:
    return key.removeprefix(DAMAGED).startswith(PRIVATE)


def analysis_key(key: str) -> str:
    return f"{ANALYSES}{key}.json"


def reference_key(key: str) -> str:
    return f"{REFERENCES}{key}.json"


def build_key(recipe: str, toolchain: str) -> str:
    return f"{BUILDS}{recipe}/{toolchain}.json"


def check_key(engine: str, key: str, *, failed: bool = False) -> str:
    """A failure has a name of its own, so that a listing shows it beside an earlier pass."""
    return f"{CHECKS}{engine}/{key}{FAILED if failed else ''}.json"


def log_key(model: str, key: str) -> str:
    return f"{LOGS}{model}/{key}.json"


def pin_key(manifest: str) -> str:
    return f"{PINS}{manifest}.json"


def is_channel_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name) is not None


def channel_key(name: str) -> str:
    if not is_channel_name(name):
        raise BadInput(f'"{name}" cannot name a channel. Use up to 63 letters, digits, ".", "_" and "-".')
    return f"{CHANNELS}{name}.json"
