"""What a Ray for one submit can do without as it starts. Ray has options for none of this.

Each shortcut reaches into Ray's private modules. If a release renames them, its start is only slower.
The one that could stop a start is taken only on the releases that it has been tried on.
"""

import time
from contextlib import suppress
from importlib import import_module
from typing import Any

TRIED = ("2.60.", "2.61.")
_RENAMED = (ImportError, AttributeError, TypeError)
_AGENT = "--dashboard_agent_command="
# A raylet ends when its agent does, so something has to stand in the agent's place.
_IDLE_AGENT = 'sh -c "while kill -0 $PPID; do sleep 5; done"'
_REGISTERS_WITHIN = 5.0


def take_shortcuts() -> None:
    """Only for the process that holds the local Ray, since this changes Ray's modules."""
    with suppress(*_RENAMED):
        node, utils = _private("node").Node, _private("utils")
        node.start_api_server = lambda *args, **kwargs: None
        utils.get_dashboard_dependency_error = lambda: ImportError("not wanted")
        start = node.start_raylet

        def start_raylet(self: Any, *args: Any, **kwargs: Any) -> None:
            if import_module("ray").__version__.startswith(TRIED):
                _leave_out_the_dashboards_agent(self)
            start(self, *args, **kwargs)
            with suppress(*_RENAMED):
                _await_the_raylet(self)

        node.start_raylet = start_raylet


def _private(name: str) -> Any:
    return import_module(f"ray._private.{name}")


def _leave_out_the_dashboards_agent(node: Any) -> None:
    """It imports for a second or two and then says that it has no ports, which the raylet waits for."""
    raylet, services = import_module("ray._raylet"), _private("services")
    for name in ("DASHBOARD_AGENT_LISTEN", "METRICS_AGENT", "METRICS_EXPORT"):
        port = getattr(raylet, f"{name}_PORT_NAME")
        raylet.persist_port(node.get_session_dir_path(), node.node_id, port, -1)
    start = services.start_ray_process

    def start_process(command: list[str], *args: Any, **kwargs: Any) -> Any:
        words = [_AGENT + _IDLE_AGENT if word.startswith(_AGENT) else word for word in command]
        return start(words, *args, **kwargs)

    services.start_ray_process = start_process


def _await_the_raylet(node: Any) -> None:
    """Ray itself looks only once a second."""
    deadline = time.monotonic() + _REGISTERS_WITHIN
    while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
        time.sleep(0.02)
