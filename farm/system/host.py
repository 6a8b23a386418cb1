"""The platform that this process runs on, and the cores and memory that its cgroups leave it.

It loads with the standard library alone, for the builder process.
"""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_L4T_RELEASE = Path("/etc/nv_tegra_release")
_PROCESS = Path("/proc/self")
# The files of the limit and the use, and the prefix of the statistics: cgroup v2, then v1.
_MEMORY = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_CPU = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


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
    """The cores that this process may keep busy, which in a container may be far fewer than it sees."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(seen, int(cpu_quota() or seen)))


def available_memory() -> int:
    """The bytes that can be taken now without swapping, or being killed for passing a container's limit."""
    import psutil

    free, left = int(psutil.virtual_memory().available), memory_left()
    return free if left is None else min(free, left)


def cpu_quota(process: Path = _PROCESS) -> float | None:
    """How many cores' worth of time the tightest quota allows; None if there is no quota."""
    quotas = []
    for group in _groups("cpu", process):
        for names in _CPU:
            with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas, default=None)


def memory_left(process: Path = _PROCESS) -> int | None:
    """The bytes that the tightest limit still allows. Cached files count as free: the kernel drops them."""
    left = []
    for group in _groups("memory", process):
        for limit, use, prefix in _MEMORY:
            with suppress(OSError, ValueError):
                free = int((group / limit).read_text()) - int((group / use).read_text())
                stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                left.append(max(0, free + cached))
    return min(left, default=None)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, since the quota of each applies."""
    with suppress(OSError):
        rows = (line.split(":", 2) for line in (process / "cgroup").read_text().splitlines())
        own = {name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}
        for line in (process / "mountinfo").read_text(errors="replace").splitlines():
            fields = line.split(" ")
            root, mounted, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
            in_v1 = kind == "cgroup" and controller in options
            path = own.get("") if kind == "cgroup2" else own.get(controller) if in_v1 else None
            # A container often has its own group mounted as the top of the tree.
            if path and path.is_relative_to(root):
                below = path.relative_to(root)
                yield from (Path(mounted, each) for each in (below, *below.parents))
