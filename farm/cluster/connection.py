"""Finding the way to a Ray cluster, and saying why there is none."""

import json
import os
import re
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from farm.errors import BadInput, FarmError

_DASHBOARD_PORT = 8265
_CONNECT_SECONDS = 3
# The variable in which a gateway gets the runtime environment of a program that has joined Ray itself.
RUNTIME_ENV = "FARM_RUNTIME_ENV"
START_HEAD = "ray get-auth-token --generate && RAY_AUTH_MODE=token ray start --head"
TOKEN_ADVICE = (
    "Put the cluster's token into ~/.ray/auth_token or RAY_AUTH_TOKEN. "
    "For a cluster without one:  RAY_AUTH_MODE=disabled"
)


@dataclass(frozen=True)
class Route:
    """The way to a cluster: through its `dashboard`, or else by joining its `head` as one of its nodes.

    `join_error` is set if this machine may not be a node. It is the message for a join that takes too long.
    """

    head: str | None
    dashboard: str | None = None
    join_error: str | None = None


def auth_mode() -> str:
    """With a token, unless the user turns that off. Ray 2.60 by itself would go without."""
    return "disabled" if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled" else "token"


def joining_environment() -> dict[str, str]:
    """The variables of a process that joins a running cluster, as a node or as a driver."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    return {**quiet, **os.environ, "RAY_AUTH_MODE": auth_mode()}


def python_calling(module: str, arguments: str = "") -> list[str]:
    """Python's options to call a module's `main`. With `-m`, a user's own queue.py would be imported."""
    path = "import sys; sys.path[:] = filter(None, sys.path)"
    return ["-c", f"{path}; from {module} import main; main({arguments})"]


def own_runtime_env(address: str) -> dict[str, str]:
    """What this program has asked of Ray for its tasks, if `address` is the cluster that it has joined."""
    ray = sys.modules.get("ray")
    context = ray.get_runtime_context() if ray and ray.is_initialized() else None
    return (
        {RUNTIME_ENV: json.dumps(dict(context.runtime_env))}
        if context and context.gcs_address == address
        else {}
    )


def host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        place = urlsplit(address if "://" in address else f"//{address}")
        port = place.port or {"http": 80, "https": 443}.get(place.scheme)
        if port and place.hostname and place.scheme in ("", "http", "https"):
            return place.hostname, port
    raise BadInput(
        f'"{address}" is no address of a Ray cluster. Give HEAD:6379, http://HEAD:8265, '
        "or auto on one of its nodes."
    )


def why_silent(address: str) -> str | None:
    try:
        socket.create_connection(host_and_port(address), timeout=_CONNECT_SECONDS).close()
    except OSError as error:
        return str(error.strerror or error)
    return None


def require_listening(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    if cause := why_silent(address):
        raise FarmError(
            f"No Ray cluster answers at {address}: {cause}.\n"
            "Check the address, that the head node is up, and that a firewall lets this machine through."
        )


def _heads_of_local_nodes() -> list[str]:
    """The head's address, for each Ray node that runs on this machine."""
    import psutil

    raylets = (p for p in psutil.process_iter(["name"]) if (p.info["name"] or "").startswith("raylet"))
    heads = []
    for raylet in raylets:
        with suppress(psutil.Error):
            heads += [
                word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--gcs-address=")
            ]
    return heads


def _addresses_of(host: str) -> set[object]:
    try:
        return {found[4][0] for found in socket.getaddrinfo(host, None)}
    except OSError:
        return set()


def _auto() -> str:
    """The cluster that this program has joined, or that `RAY_ADDRESS` names, else `auto` still."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    return os.environ.get("RAY_ADDRESS") or "auto"


def route(address: str) -> Route:
    """Ray lets only its nodes join. Any other machine goes through the dashboard."""
    address = _auto() if address == "auto" else address
    if address == "auto":
        if not _heads_of_local_nodes():
            raise FarmError(
                "--address auto: no Ray node runs on this machine.\nGive the head:  --address HEAD:6379"
            )
        return Route(address)
    require_listening(address)
    if "://" in address:
        return Route(None, address)
    host, port = host_and_port(address)
    own = [name for name, number in map(host_and_port, _heads_of_local_nodes()) if number == port]
    if any(_addresses_of(name) & _addresses_of(host) for name in own):
        return Route(address)
    dashboard = f"http://{f'[{host}]' if ':' in host else host}:{_DASHBOARD_PORT}"
    cause = why_silent(dashboard)
    if cause is None:
        return Route(address, dashboard)
    no_way = (
        f"This machine is not a node of the cluster at {address}, so it needs the head's dashboard, "
        f"and nothing answers at {dashboard}: {cause}.\n"
        "Open a tunnel to it (ssh -L, ray dashboard, kubectl port-forward), and give its address:  "
        f"--address http://localhost:{_DASHBOARD_PORT}\n"
        f"Or, on a network that you trust, start the head like this:  {START_HEAD} --dashboard-host 0.0.0.0"
    )
    if own:  # A node may know its head by another name.
        return Route(address, join_error=f"{no_way}\nIf it is a node after all:  --address auto")
    raise FarmError(no_way)


def explain_refusal(address: str, error: BaseException) -> FarmError:
    versions = re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))
    if len(versions) == 2:
        (their_ray, their_python), (our_ray, our_python) = versions
        return BadInput(
            f"The cluster at {address} has Ray {their_ray} on Python {their_python}, and this machine "
            f"has Ray {our_ray} on Python {our_python}; they must be the same.\n"
            "Install the cluster's versions here. A submit can also go through the dashboard:  "
            f"--address http://HEAD:{_DASHBOARD_PORT}"
        )
    advice = f"\n{TOKEN_ADVICE}" if "authentication" in str(error).lower() else ""
    return FarmError(f"The Ray cluster at {address} could not be joined: {error}{advice}")
