"""Separate hosts on one machine, each with its own network, process table, home and cache.

They share one switch, and none has a route beyond it. A host ends when its keeper's input closes, so
all of them end with the test process, however that ends.
"""

import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from farm.cluster.local_head import LOCAL_ONLY
from tests.support.toolchains import ROOT

NETWORK = "10.77.0"
_SETTINGS = {
    **LOCAL_ONLY,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_AUTH_MODE": "token",
    "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(80 << 20),
    # Many hosts share a few cores here.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_health_check_failure_threshold": "40",
    "RAY_agent_register_timeout_ms": "120000",
}


class Namespaces:
    """New namespaces, held open by a first process that does nothing."""

    def __init__(self, setup):
        kinds = ["--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = f"set -e; ip link set lo up; {setup}; echo up; cat >/dev/null; :"
        self._keeper = subprocess.Popen(
            ["unshare", *kinds, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._keeper.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._keeper.pid).children()[0].pid

    def ip(self, words):
        subprocess.run(["nsenter", "-t", str(self.pid), "--net", "ip", *words.split()], check=True)

    def power_off(self):
        if self._keeper.poll() is None:
            self._keeper.communicate()


class Host(Namespaces):
    """One machine. What is `hidden` is an empty folder there."""

    def __init__(self, lan, name, number, hidden):
        self.name, self.address, self.home = name, f"{NETWORK}.{number}", lan.folder / name
        self.home.mkdir()
        # This file keeps Ray from asking cloud metadata addresses.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (self.home / "hosts").write_text(f"127.0.0.1 localhost\n{self.address} {name}\n{NETWORK}.10 head\n")
        mounts = "".join(f"; mount -t tmpfs none '{folder}'" for folder in (lan.folder / "ray", *hidden))
        super().__init__(f"hostname {name}; mount --bind '{self.home}/hosts' /etc/hosts{mounts}")
        lan.switch.ip(f"link add name v{number} type veth peer name eth0 netns /proc/{self.pid}/ns/net")
        lan.switch.ip(f"link set v{number} master switch up")
        self.ip(f"addr add {self.address}/24 dev eth0")
        self.ip("link set eth0 up")
        self.environment = {**lan.environment, "HOME": str(self.home), "FARM_CACHE": str(self.home / "cache")}
        self._started = []

    def start(self, *command, variables=(), folder=None, **options):
        """Its output goes to the file `log` of the host's home, unless `options` say otherwise."""
        enter = ["nsenter", "-t", str(self.pid), "--net", "--uts", "--mount", "--pid"]
        enter += ["env", f"--chdir={folder or self.home}"]
        with (self.home / "log").open("a") as log:
            process = subprocess.Popen(
                [*enter, *map(str, command)],
                env={**self.environment, **dict(variables)},
                text=True,
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options},
            )
        self._started.append(process)
        return process

    def processes(self, words):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                here = os.readlink(f"/proc/{process.pid}/ns/pid") == os.readlink(f"/proc/{self.pid}/ns/pid")
                if here and words in " ".join(process.cmdline()):
                    found.append(process)
        return found

    @property
    def log(self):
        return (self.home / "log").read_text()

    def power_off(self):
        super().power_off()
        for process in self._started:
            process.wait()


class Lan:
    """A switch, and the hosts on it."""

    def __init__(self, folder):
        self.folder, self.hosts, self._lock = folder, {}, threading.Lock()
        (folder / "ray").mkdir()
        self.switch = Namespaces("ip link add name switch type bridge; ip link set switch up")
        own = {k: v for k, v in os.environ.items() if not re.search("proxy|^RAY_|ENDPOINT|^FARM_", k, re.I)}
        self.environment = {
            **own,
            **_SETTINGS,
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "RAY_TMPDIR": str(folder / "ray"),
            "PATH": f"{Path(sys.executable).parent}:{own['PATH']}",
            "PYTHONPATH": str(ROOT),
        }

    def add(self, name, hidden=()):
        """The host called `head` has that name on all hosts."""
        with self._lock:
            self.hosts[name] = Host(self, name, 10 if name == "head" else 11 + len(self.hosts), hidden)
            return self.hosts[name]


@contextmanager
def local_network(folder):
    lan = Lan(folder)
    try:
        yield lan
    finally:
        for host in (*lan.hosts.values(), lan.switch):
            host.power_off()
