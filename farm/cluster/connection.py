"""Joining a Ray cluster as a driver."""

import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from farm.cluster.local_head import LOCAL_ONLY, auth_mode
from farm.cluster.ray_internals import reread_settings
from farm.errors import BadInput, FarmError
from farm.util.extras import require

_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def import_ray() -> Any:
    require("build", "ray")
    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"):
        os.environ.setdefault(name, LOCAL_ONLY[name])
    import ray

    return ray


@contextmanager
def on_loopback() -> Iterator[None]:
    """Set this driver up for a local Ray. A first import of Ray needs nothing but the variables."""
    settings = {_MULTI_NODE: "0", "RAY_AUTH_MODE": auth_mode()}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    imported = "ray" in sys.modules
    os.environ.update(settings)
    try:
        import_ray()
        if imported and not reread_settings(multi_node=False) and before != settings:
            variables = " ".join(f"{name}={value}" for name, value in settings.items())
            raise FarmError(
                "This program imported Ray with settings that do not suit a local Ray.\n"
                f"Use farm.build(), which needs no Ray, or start the program with:  {variables}"
            )
        yield
    finally:
        for name in settings:
            os.environ.pop(name)
        os.environ.update(before)
        reread_settings(multi_node=before.get(_MULTI_NODE) != "0")


def require_listening(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        port = place.port or {"http": 80, "https": 443}.get(place.scheme)
    except ValueError:
        port = None
    if not port or not place.hostname:
        raise BadInput(
            f'"{address}" is no address of a Ray cluster. Give HOST:PORT, or auto on one of its nodes.'
        )
    try:
        socket.create_connection((place.hostname, port), timeout=5).close()
    except OSError as error:
        raise FarmError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from error


def explain_refusal(address: str, error: BaseException) -> FarmError:
    versions = re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))
    if len(versions) == 2:
        (their_ray, their_python), (our_ray, our_python) = versions
        return BadInput(
            f"The cluster at {address} has Ray {their_ray} on Python {their_python}, and this machine "
            f"has Ray {our_ray} on Python {our_python}; they must be the same.\n"
            "Install the cluster's versions here, or let the cluster run the driver:  --detach"
        )
    return FarmError(f"The Ray cluster at {address} could not be joined: {error}")


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yield the `ray` module. A program that is connected already keeps its connection."""
    ray = import_ray()
    if ray.is_initialized():
        yield ray
        return
    if "://" in address:
        raise BadInput(
            f'"{address}": without --detach, give the head node\'s HOST:PORT (usually 6379), or auto.'
        )
    if address != "auto":
        require_listening(address)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        ray.shutdown()
        raise explain_refusal(address, error) from error
    # Ray takes the signal over, and would end the program without its tidying up.
    if signal.getsignal(signal.SIGTERM) != on_terminate:
        signal.signal(signal.SIGTERM, on_terminate)
    try:
        yield ray
    finally:
        ray.shutdown()
