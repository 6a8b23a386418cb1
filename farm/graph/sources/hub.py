"""Graphs at hf://org/repo@revision/path, on the model hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from farm.errors import BadInput, FarmError, IntegrityError, Transient
from farm.graph.sources.remote import NoSuchFile, RemoteFile
from farm.util.extras import require
from farm.util.hashing import CHUNK

_ADDRESS = re.compile(
    r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?/(?P<path>.+)"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Large files are tagged with their SHA-256, and small ones with Git's SHA-1.
_SHA256 = re.compile(r"[0-9a-f]{64}")


class HubFolder:
    """A graph's folder in a Hugging Face repository. `pin` makes `revision` a commit."""

    def __init__(self, address: str, token: str | None, commit: str | None = None) -> None:
        match = _ADDRESS.fullmatch(address)
        if not match or {"", ".", ".."} & set(match["path"].split("/")):
            raise BadInput(
                f'"{address}" names no file on the hub.\n'
                "Write it like hf://org/repo/path/model.onnx or hf://org/repo@revision/path/model.onnx."
            )
        self._repo, self._path = match["repo"], match["path"]
        self.revision = commit or unquote(match["revision"] or "main")
        self.graph = self._path.rpartition("/")[2]
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._token = (token or "").strip() or None

    @property
    def identity(self) -> tuple[str, ...]:
        return (self._endpoint, self._repo, self.revision, self._path)

    def pin(self) -> None:
        if _COMMIT.fullmatch(self.revision):
            return
        commit = self._metadata(self.graph).commit_hash
        if not _COMMIT.fullmatch(commit or ""):
            raise Transient(
                f"{self.url(self.graph)}: the answer of {self._endpoint} names no commit, so it is not the "
                "hub's.\nCheck HF_ENDPOINT and the proxy settings."
            )
        self.revision = commit

    def _in_repo(self, name: str) -> str:
        return self._path.removesuffix(self.graph) + name

    def url(self, name: str) -> str:
        return f"hf://{self._repo}/{self._in_repo(name)}"

    def _link(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._repo, self._in_repo(name), revision=self.revision, endpoint=self._endpoint)

    def _metadata(self, name: str) -> Any:
        with self._explained(name):
            from huggingface_hub import get_hf_file_metadata

            return get_hf_file_metadata(self._link(name), token=self._token, endpoint=self._endpoint)

    def look(self, name: str) -> RemoteFile:
        metadata = self._metadata(name)
        digest = metadata.etag if _SHA256.fullmatch(metadata.etag or "") else None
        return RemoteFile(
            (self._endpoint, self.url(name), metadata.etag or self.revision), digest, metadata.size
        )

    def stream(self, name: str) -> Iterator[bytes]:
        with self._explained(name):
            from huggingface_hub import constants, get_session
            from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

            # The client drops the token when a redirect leads to another host.
            with get_session().stream(
                "GET",
                self._link(name),
                headers=build_hf_headers(token=self._token),
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                hf_raise_for_status(response)
                yield from response.iter_bytes(CHUNK)

    def mismatch(self, name: str) -> FarmError:
        return IntegrityError(
            f"{self.url(name)}: the download does not match its SHA-256 at commit {self.revision}.\n"
            "Try again. If it stays so, check the proxy or mirror in front of the hub."
        )

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        """Errors are raised without their causes, whose text may quote a token or a signed link."""
        require("build", "huggingface_hub")
        from huggingface_hub import errors, get_token

        if not re.fullmatch(r"[!-~]*", self._token or get_token() or ""):
            raise BadInput(
                f"{self.url(name)}: the hub token has spaces or other characters that no token has.\n"
                "Copy it again into --api-key or HF_TOKEN."
            )
        # Releases of huggingface_hub differ in their HTTP library; this is the base of its errors.
        network_fault: type[Exception] = errors.HfHubHTTPError.__bases__[0]
        try:
            yield
        except errors.HfHubHTTPError as error:
            raise self._refusal(name, error.response) from None
        except errors.HFValidationError as error:
            raise BadInput(f"{self.url(name)}: {error}") from None
        except errors.OfflineModeIsEnabled:
            raise Transient(f"{self.url(name)}: the hub is not asked while HF_HUB_OFFLINE is set.") from None
        except (network_fault, OSError) as error:
            raise Transient(
                f"{self.url(name)}: {self._endpoint} cannot be reached ({type(error).__name__}: {error}).\n"
                "Check the network, and try again."
            ) from None

    def _refusal(self, name: str, response: Any) -> FarmError:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        place, page = self.url(name), f"{self._endpoint}/{self._repo}"
        give_token = "give a token that may read it, with --api-key or HF_TOKEN."
        if status >= 500 or status in (408, 429):
            return Transient(f"{place}: the hub answered with status {status}.\nTry again later.")
        if code == "RevisionNotFound":
            return BadInput(f'{place}: the repository has no revision "{self.revision}".\nSee {page}')
        if code == "RepoNotFound":
            return BadInput(
                f'{place}: the repository "{self._repo}" does not exist, or is private.\n'
                f"Check its name, or {give_token}"
            )
        if code == "GatedRepo" or status in (401, 403):
            return BadInput(
                f"{place}: the hub refused access (status {status}): the repository is gated or private, "
                f"or its name is misspelt.\nAccept the licence at {page} and {give_token}"
            )
        if status == 404:
            return NoSuchFile(
                f'{place}: there is no file "{self._in_repo(name)}" in "{self._repo}" at {self.revision}.\n'
                f"See its files at {page}/tree/{self.revision}"
            )
        return FarmError(f"{place}: the hub answered with status {status}.\nSee {page}")
