"""The HTTP API of Ray's dashboard, through which any machine can run a job on a cluster.

Ray's own client waits for ever on a silent server, and lets `RAY_ADDRESS` outweigh the address it is given.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from farm.cluster.connection import START_HEAD, TOKEN_ADVICE, auth_mode, host_and_port, require_listening
from farm.errors import BadInput, FarmError, Transient
from farm.util.extras import require

_CONNECT_SECONDS, _FIRST_ANSWER_SECONDS, _ANSWER_SECONDS = 5, 6, 30
# After so many seconds without an answer, the head counts as lost. Ray's own nodes wait as long.
HEAD_SILENCE = 60.0


@dataclass(frozen=True)
class JobState:
    """Where a job stands, and on which `node`. `status` and `message` are Ray's."""

    status: str
    message: str
    node: str | None

    @property
    def ended(self) -> bool:
        return self.status in ("succeeded", "failed", "stopped")


def _token() -> str | None:
    """From where Ray itself takes it."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if auth_mode() != "token":
        return None
    return os.environ.get("RAY_AUTH_TOKEN", "").strip() or (
        path.read_text().strip() if path.is_file() else None
    )


class JobServer:
    """A cluster's dashboard. A call that gets no answer raises `Transient`."""

    def __init__(self, address: str | None) -> None:
        if not address or not address.startswith(("http://", "https://")):
            raise BadInput("A detached submit needs the cluster's dashboard:  --address http://HEAD:8265")
        require("build", "requests")
        require_listening(address)
        self.address, token = address.rstrip("/"), _token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        if b"ray_version" not in self._call("GET", "version", seconds=_FIRST_ANSWER_SECONDS).content:
            raise FarmError(
                f"What answers at {address} is not a Ray dashboard. That is usually on port 8265."
            )
        if auth_mode() == "token" and b"disabled" in self._call("GET", "authentication_mode").content:
            raise BadInput(
                f"The cluster at {address} has no token, so whoever reaches it can run code there and read "
                f"what a submit sends.\nStart its head like this:  {START_HEAD}\n"
                "To use it all the same:  RAY_AUTH_MODE=disabled"
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        import requests

        try:
            yield
        except requests.RequestException as error:
            raise Transient(
                f"The Ray dashboard at {self.address} does not answer ({type(error).__name__}).\n"
                "Check that the head node is up, and that this is its dashboard's port, usually 8265."
            ) from error

    def _call(self, method: str, path: str, seconds: float = _ANSWER_SECONDS, **options: Any) -> Any:
        import requests

        url = f"{self.address}/api/{path}"
        with self._explained():
            answer = requests.request(
                method,
                url,
                headers=self._headers,
                timeout=(_CONNECT_SECONDS, seconds),
                # The dashboard has answered directly, and a proxy would see the token and all secrets.
                proxies={"no_proxy": host_and_port(self.address)[0]},
                **options,
            )
        if answer.status_code in (401, 403):
            raise BadInput(
                f"The cluster at {self.address} refuses {'this' if self._headers else 'a machine with no'} "
                f"Ray token.\n{TOKEN_ADVICE}"
            )
        if not answer.ok:
            kind = (
                BadInput
                if answer.status_code == 404
                else Transient
                if answer.status_code >= 500
                else FarmError
            )
            detail = answer.text.strip().rpartition("\n")[2][:300] or answer.reason
            raise kind(f"The Ray dashboard at {self.address} answered: {detail}")
        return answer

    def _json(self, path: str) -> Any:
        with self._explained():  # a gateway's page, or an answer that was cut short
            return self._call("GET", path).json()

    def start(self, name: str, command: str) -> None:
        """The job is told the cluster's mode, which the head's own variables may not show on Ray 2.60."""
        job = {"entrypoint": f"RAY_AUTH_MODE={auth_mode()} {command}", "submission_id": name}
        self._call("POST", "jobs/", 2 * _ANSWER_SECONDS, json=job)

    def state(self, name: str) -> JobState:
        job = self._json(f"jobs/{quote(name, safe='')}")
        return JobState(job["status"].lower(), job.get("message") or "", job.get("driver_node_id"))

    def output(self, name: str) -> str:
        return str(self._json(f"jobs/{quote(name, safe='')}/logs")["logs"])

    def follow(self, name: str, node: str | None) -> Iterator[bytes]:
        """A running job's whole lines, from its first and as they are written."""
        query = {"submission_id": name, "node_id": node, "lines": -1, "interval": 0.05}
        with self._call("GET", "v0/logs/stream", params=query, stream=True) as answer, self._explained():
            rest = b""
            for chunk in answer.iter_content(None):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from (line + b"\n" for line in lines)

    def let_expire(self, package: str) -> None:
        """Asking for a package, even one that is yet to come, has Ray remove it after ten minutes."""
        with suppress(BadInput):
            self._call("GET", f"packages/gcs/{package}")

    def upload(self, package: str, data: bytes) -> None:
        self._call("PUT", f"packages/gcs/{package}", data=data)

    def stop(self, name: str, seconds: float = _ANSWER_SECONDS) -> None:
        self._call("POST", f"jobs/{quote(name, safe='')}/stop", seconds)
