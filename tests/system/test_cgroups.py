"""Quotas, read from files laid out as the kernel lays them out."""

from pathlib import Path

import pytest

from farm.system import host
from farm.system.host import cpu_quota, memory_left

V2 = "30 25 0:26 / {0} rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = (
    "31 25 0:27 /docker/a {0}/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 /docker/a {0}/memory ro - cgroup cgroup rw,memory"
)


def process(cgroup, mounts, files):
    mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts.format(Path("sys").absolute())
    for name, text in {"../proc/cgroup": cgroup, "../proc/mountinfo": mounts, **files}.items():
        (path := Path("sys", name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return Path("proc")


def test_the_tightest_group_above_the_process_decides_and_cached_files_are_free():
    files = {
        "pod/cpu.max": "250000 100000",
        "pod/memory.max": 1000,
        "pod/memory.current": 900,
        "pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
        "pod/app/cpu.max": "max 100000",
        "pod/app/memory.max": 5000,
        "pod/app/memory.current": 10,
        "pod/app/memory.stat": "anon 10",
    }
    found = process("0::/pod/app", V2, files)
    assert (cpu_quota(found), memory_left(found)) == (2.5, 400)


def test_a_container_on_cgroup_v1_has_its_own_group_at_the_top():
    files = {
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 300,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
    }
    found = process("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a", V1, files)
    assert (cpu_quota(found), memory_left(found)) == (0.5, 750)


def test_no_quota():
    files = {"cpu.max": "max 100000", "memory.max": "max", "cpu/cpu.cfs_quota_us": -1}
    unlimited = process("0::/\n2:cpu:/docker/a", f"{V2}\n{V1}", files | {"cpu/cpu.cfs_period_us": 100000})
    for found in (unlimited, Path("not-linux")):
        assert (cpu_quota(found), memory_left(found)) == (None, None)


@pytest.mark.parametrize(("quota", "cores"), [(None, 64), (0.5, 1), (2.5, 2), (100, 64)])
def test_a_host_offers_no_more_than_its_quotas(monkeypatch, quota, cores):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    monkeypatch.setattr(host, "memory_left", lambda: 0)
    assert (host.host_cpus(), host.available_memory()) == (cores, 0)
