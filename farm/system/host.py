"""The platform that this process runs on. Standard library only, for the builder process."""

import os
import platform
import re
from pathlib import Path

_L4T_RELEASE = Path("/etc/nv_tegra_release")


def host_os() -> str:
    return platform.system().lower()


def host_arch() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def host_l4t(release: Path = _L4T_RELEASE) -> str | None:
    """A Jetson's L4T release, like `36.4.3`; None on any other machine."""
    try:
        match = re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", release.read_text())
    except OSError:
        return None
    return f"{match[1]}.{match[2]}" if match else None


def host_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
