"""Making this machine a node of a cluster."""

import re
import subprocess
import sys
import tempfile
from contextlib import suppress

from farm.cluster.connection import (
    explain_refusal,
    joining_environment,
    python_calling,
    require_listening,
    why_silent,
)
from farm.cluster.labels import Labels
from farm.cluster.local_head import agent_ports
from farm.errors import FarmError

_PORT_OPTIONS = {
    "runtime-env-agent-port": "runtime_env_agent_port",
    "dashboard-agent-grpc-port": "metrics_agent_port",
    "metrics-export-port": "metrics_export_port",
}


def join(address: str, labels: Labels, *, gpus: int, cpus: int, block: bool) -> str:
    """Run `ray start`, and say how that ended. With `block` the node lasts as long as this call."""
    require_listening(address)
    command = [sys.executable, *python_calling("ray.scripts.scripts"), "start", f"--address={address}"]
    command += [f"--num-gpus={gpus}", f"--num-cpus={cpus}", *(["--block"] if block else [])]
    command += ["--labels", ",".join(f"{key}={value}" for key, value in labels.items())]
    ports = agent_ports()
    command += [f"--{option}={ports[name]}" for option, name in _PORT_OPTIONS.items()]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, env=joining_environment(), stdout=output, stderr=output)
        try:
            code = _wait_for_node(process)
        except KeyboardInterrupt:
            return f"This node was stopped, and has left the cluster at {address}."
        finally:
            process.terminate()
            process.wait()
        output.seek(0)
        said = re.sub(r"\x1b\[\d+m", "", output.read()).strip()
    if code == 0 and not block:
        return f"This node stays in the cluster at {address} until:  ray stop"
    if "Ray runtime started" not in said:
        raise explain_refusal(address, FarmError(_end_of(said)))
    if why_silent(address):
        raise FarmError(f"This node has left the cluster, because its head at {address} no longer answers.")
    if not code:
        return f"This node was told to leave the cluster at {address}, as by the autoscaler or `ray stop`."
    crashed = ", ".join(re.findall(r"\w+ \[exit code=-?\d+\]", said)) or "ray start"
    raise FarmError(
        f"This node has left the cluster at {address}, because a process of Ray ended: {crashed}.\n"
        "Ray's logs say why, by default in /tmp/ray/session_latest/logs."
    )


def _end_of(output: str) -> str:
    """The end of what Ray said, without the frames of a traceback."""
    after_frames = re.split(r"(?m)^  File .*\n(?:    .*\n)*", output)[-1]
    return "\n".join(after_frames.splitlines()[-8:])


def _wait_for_node(process: "subprocess.Popen[bytes]") -> int | None:
    """The exit code of `ray start`, or None if its raylet ended cleanly, after which it would never exit."""
    import psutil

    raylet, checks_since_its_end = None, 0
    while checks_since_its_end < 5:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(1)
        with suppress(psutil.Error):
            children = [] if raylet else psutil.Process(process.pid).children()
            raylet = raylet or next((child for child in children if child.name() == "raylet"), None)
        checks_since_its_end += bool(raylet and not raylet.is_running())
    return None
