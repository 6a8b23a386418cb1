"""A Ray for one submit, which listens on loopback and contacts nothing.

It runs in a process of its own, so that its private `HOME` never touches the caller's, and so that
it can clean up when the driver is killed: it ends when its input closes.
"""

import inspect
import json
import os
import secrets
import shutil
import site
import socket
import subprocess
import sys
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


def auth_mode() -> str:
    """With a token, unless the user says otherwise. Ray 2.60 by itself would go without."""
    return os.environ.get("RAY_AUTH_MODE", "token").lower()


def _token_path() -> str:
    """The user's own Ray token, made as `ray.init` would make it."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            file.write(secrets.token_hex(32))
            file.flush()
            os.link(file.name, path)
    return str(path)


class LocalHead:
    """The process that holds a local Ray.

    It counts the GPUs itself, so that it can start while the driver probes the machine.
    """

    def __init__(self) -> None:
        parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
        token = _token_path()
        self._folder = Path(
            tempfile.mkdtemp("", "farm-", parent if len(parent) <= _LONGEST_PARENT else "/tmp")
        )
        environment = {**_TUNING, **os.environ, **private_home(self._folder), "RAY_AUTH_TOKEN_PATH": token}
        environment["RAY_AUTH_MODE"] = auth_mode()
        environment.pop("RAY_ADDRESS", None)
        with (self._folder / "head.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(self._folder)],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def address(self) -> str:
        """Wait until it is up."""
        assert self._process.stdout
        answer = json.loads(self._process.stdout.readline() or '{"error": "it ended at once"}')
        if "error" in answer:
            raise FarmError(
                f"A local Ray did not start: {answer['error']}\nTo build without Ray:  farm build"
            )
        return str(answer["address"])

    def stop(self) -> None:
        self._process.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


def _reserved_port() -> int:
    """Bound and not listening, a port is kept for the server that is told of it."""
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


def _start() -> str:
    """Leave out the autoscaler, the log monitor and the dashboard."""
    with ThreadPoolExecutor(1) as pool:
        gpus = pool.submit(visible_gpus)
        from ray.cluster_utils import Cluster

    # From Ray 2.61 on, this argument outweighs the variable.
    asks = "enable_token_auth" in inspect.signature(Cluster).parameters
    cluster = Cluster(enable_token_auth=auth_mode() == "token") if asks else Cluster()
    cluster.add_node(
        num_cpus=host_cpus(),
        num_gpus=len(gpus.result()),
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        object_store_memory=_OBJECT_STORE,
        **agent_ports(),
    )
    return str(cluster.address)


def _serve(folder: str) -> None:
    import psutil

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        print(json.dumps({"address": _start()}), file=answers)
        sys.stdin.read()
    except Exception as error:
        print(json.dumps({"error": repr(error)}), file=answers)
    finally:
        # Nothing in this Ray is worth a graceful end, which takes seconds.
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
