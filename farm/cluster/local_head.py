"""A Ray for one submit, which listens on loopback and contacts nothing.

The gateway starts it, so that its private `HOME` never touches the caller's, and ends it when the
driver ends, however that does.
"""

import os
import secrets
import shutil
import site
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.system.cuda import visible_gpus
from farm.system.host import host_cpus

LOCAL_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Ray puts sockets below its folder, and their paths overflow at 107 bytes.
_LONGEST_PARENT = 16
_OBJECT_STORE = 80 << 20
_TUNING = {
    # Ray would start a worker for each core, even for one build.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # On a busy machine a raylet can take longer than the 30 s that Ray allows it.
    "RAY_raylet_start_wait_time_s": "120",
    # A raylet that is up before its own object store would sleep for a second.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
}


def private_home(folder: Path) -> dict[str, str]:
    """Settings for a Ray head. Without this file in `HOME` it asks metadata addresses for its cloud."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **LOCAL_ONLY,
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def prepare() -> tuple[Path, dict[str, str]]:
    """A folder for a local Ray, and the environment of the process that starts it."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    folder = Path(tempfile.mkdtemp("", "farm-", parent if len(parent) <= _LONGEST_PARENT else "/tmp"))
    # Any user of this machine can reach loopback, so this Ray has a token even with RAY_AUTH_MODE=disabled.
    token = folder / "token"
    token.write_text(secrets.token_hex(32))
    environment = {**_TUNING, **os.environ, **private_home(folder)}
    environment.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"):
        environment.pop(name, None)
    return folder, environment


def _reserved_port() -> int:
    """It stays bound without listening, so that only a server which asks for it by number gets it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


def agent_ports() -> dict[str, Any]:
    """A raylet that is not told its agents' ports waits for them, and on a busy machine gives up."""
    agents = ("runtime_env_agent", "metrics_agent", "metrics_export", "dashboard_agent_listen")
    return {f"{agent}_port": _reserved_port() for agent in agents}


def start() -> str:
    """Start it without the autoscaler, the log monitor and the dashboard, and give its address."""
    with ThreadPoolExecutor(1) as pool:
        gpus = pool.submit(visible_gpus)
        from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=host_cpus(),
            num_gpus=len(gpus.result()),
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            object_store_memory=_OBJECT_STORE,
            **agent_ports(),
        )
    except Exception as error:
        raise FarmError(f"A local Ray did not start: {error!r}\nTo build without Ray:  farm build") from error
    return str(cluster.address)


def stop(folder: str) -> None:
    """Kill all that this process has started. A graceful end takes seconds, and would save nothing."""
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)
