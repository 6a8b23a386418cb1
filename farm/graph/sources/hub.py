"""Graphs at hf://org/repo@revision/path, on the model hub."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from farm.errors import BadInput, FarmError, IntegrityError, Transient
from farm.graph.sources.downloads import NoSuchFile, RemoteFile
from farm.util.backoff import Backoff
from farm.util.extras import require
from farm.util.hashing import hash_file

_ADDRESS = re.compile(
    r"hf://(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/(?:pr|convert|heads|tags)/[^/]+|[^/]+))?/(?P<path>.+)"
)
_COMMIT = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
# The hub keeps every larger file outside Git.
_LARGEST_IN_GIT = 10 << 20
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)
_XET_TRIES = 3


def repository_of(address: str) -> str:
    """A hub address without its path, like hf://org/repo@revision."""
    match = _ADDRESS.fullmatch(address)
    return f"hf://{match['repo']}@{match['revision'] or 'main'}" if match else address


class HubOffline(Transient):
    """The user has set HF_HUB_OFFLINE, so the hub is not asked."""


class _XetFailed(Transient):
    """The hub has granted a file, but its storage did not deliver it. Another try gets new links."""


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
        self._token: str | bool | None = (token or "").strip() or None
        self._cache_only = False

    @property
    def identity(self) -> tuple[str, ...]:
        return (self._endpoint, self._repo, self.revision, self._path)

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision))

    def pin(self) -> None:
        if self.is_pinned:
            return
        self._pin_to(self._metadata(self.graph).commit_hash)

    def names(self) -> list[str]:
        """The files in and below the folder. This pins too, so that they are those of `revision`."""
        with self._explained(self.graph):
            from huggingface_hub import HfApi

            found = HfApi(self._endpoint, token=self._token).model_info(self._repo, revision=self.revision)
        self._pin_to(found.sha or "")
        folder, paths = self._in_repo(""), (file.rfilename for file in found.siblings or ())
        return [path.removeprefix(folder) for path in paths if path.startswith(folder)]

    def _pin_to(self, commit: str) -> None:
        if not _COMMIT.fullmatch(commit or ""):
            raise Transient(
                f"{self.url(self.graph)}: the answer of {self._endpoint} names no commit, so it is not the "
                "hub's.\nCheck HF_ENDPOINT and the proxy settings."
            )
        self.revision = commit

    def needed_login(self) -> str | None:
        """The user's saved token, if the hub refuses the graph to those who have none."""
        from huggingface_hub import get_token

        if login := get_token():
            anonymous = copy(self)
            anonymous._token = False
            try:
                anonymous._metadata(self.graph)
            except BadInput:
                return login
            except Transient:
                pass
        return None

    def _in_repo(self, name: str) -> str:
        return self._path.removesuffix(self.graph) + name

    def url(self, name: str) -> str:
        return f"hf://{self._repo}/{self._in_repo(name)}"

    def _metadata(self, name: str) -> Any:
        with self._explained(name):
            from huggingface_hub import get_hf_file_metadata, hf_hub_url

            url = hf_hub_url(self._repo, self._in_repo(name), revision=self.revision, endpoint=self._endpoint)
            return get_hf_file_metadata(url, token=self._token, endpoint=self._endpoint, retry_on_errors=True)

    def _cached(self, name: str) -> Path | None:
        """The file in the user's hub cache, where other tools may have left it."""
        require("build", "huggingface_hub")
        from huggingface_hub import try_to_load_from_cache

        with self._explained(name):
            found = try_to_load_from_cache(self._repo, self._in_repo(name), revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def keep_to_cache(self) -> bool:
        """Pin to the commit at which the user's hub cache has the graph, and ask the hub about it no more."""
        if cached := self._cached(self.graph):
            self.revision, self._cache_only = cached.parents[self._path.count("/")].name, True
        return self._cache_only

    def stat(self, name: str) -> RemoteFile:
        if self._cache_only and (cached := self._cached(name)):
            return RemoteFile((self._endpoint, self.url(name), self.revision), size=cached.stat().st_size)
        metadata = self._metadata(name)
        # A file in Git is tagged with its blob id, which is as long as a commit and no hash of its bytes.
        may_be_blob_id = len(metadata.commit_hash or "") == 64 and (metadata.size or 0) <= _LARGEST_IN_GIT
        digest = metadata.etag if _SHA256.fullmatch(metadata.etag or "") and not may_be_blob_id else None
        return RemoteFile(
            (self._endpoint, self.url(name), metadata.etag or self.revision), digest, metadata.size
        )

    def fetch(self, name: str, path: Path, moved: Callable[[int], None], expected: str | None) -> str:
        # A tool that saves a graph in place changes the hub cache, so only a known hash makes it safe.
        if (expected or self._cache_only) and (cached := self._cached(name)):
            # A copy, since ONNX refuses external data behind a link of either kind.
            shutil.copyfile(cached, path)
            if expected in (None, digest := hash_file(path)):
                moved(path.stat().st_size)
                return digest
        bar = _silent_bar(moved)
        for _ in Backoff(_XET_TRIES):
            try:
                self._download(name, path, bar)
                return hash_file(path)
            except _XetFailed as error:
                failure = error
        raise failure

    def _download(self, name: str, path: Path, bar: Any) -> None:
        with self._explained(name), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            from huggingface_hub import hf_hub_download

            try:
                arrived = hf_hub_download(
                    self._repo,
                    self._in_repo(name),
                    revision=self.revision,
                    token=self._token,
                    endpoint=self._endpoint,
                    local_dir=folder,
                    cache_dir=folder,  # or it would take the copy that has just proved wrong
                    tqdm_class=bar,
                )
            except RuntimeError as error:  # hf_xet's one class for every fault, those of the disk too
                if (found := re.search(r"os error (\d+)", str(error))) and int(found[1]) in _DISK_FAULTS:
                    raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
                raise self._xet_failed(name, str(error)) from None
            os.replace(arrived, path)

    def _xet_failed(self, name: str, cause: str) -> _XetFailed:
        unsigned = re.sub(r"\?[^\s)]+", "", cause)
        return _XetFailed(
            f"{self.url(name)}: the download from the hub's Xet storage failed: {unsigned}\n"
            "Try again. If a firewall, proxy or mirror keeps Xet out, set HF_HUB_DISABLE_XET=1."
        )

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

        if not re.fullmatch(r"[!-~]*", str(self._token or get_token() or "")):
            raise BadInput(
                f"{self.url(name)}: the hub token has spaces or other characters that no token has.\n"
                "Copy it again into --api-key or HF_TOKEN."
            )
        # Releases of huggingface_hub differ in their HTTP library; this is the base of its errors.
        network_fault: type[Exception] = errors.HfHubHTTPError.__bases__[0]
        try:
            try:
                yield
            except errors.LocalEntryNotFoundError as error:  # it wraps whatever kept the file from coming
                raise error.__cause__ or error from None
        except errors.HfHubHTTPError as error:
            raise self._refusal(name, error.response) from None
        except errors.HFValidationError as error:
            raise BadInput(f"{self.url(name)}: {error}") from None
        except errors.OfflineModeIsEnabled:
            raise HubOffline(f"{self.url(name)}: the hub is not asked while HF_HUB_OFFLINE is set.") from None
        except (network_fault, OSError) as error:
            if getattr(error, "errno", None) in _DISK_FAULTS:
                raise
            raise Transient(
                f"{self.url(name)}: {self._endpoint} cannot be reached ({type(error).__name__}: {error}).\n"
                f"Check the network, and try again.{self._without_hub()}"
            ) from None

    def _without_hub(self) -> str:
        return (
            "" if self.is_pinned else " To use the commit that this machine saw last, set HF_HUB_OFFLINE=1."
        )

    def _refusal(self, name: str, response: Any) -> FarmError:
        status, code = response.status_code, response.headers.get("X-Error-Code")
        place, page = self.url(name), f"{self._endpoint}/{self._repo}"
        give_token = "give a token that may read it, with --api-key or HF_TOKEN."
        if status >= 500 or status in (408, 429):
            return Transient(
                f"{place}: the hub answered with status {status}.\nTry again later.{self._without_hub()}"
            )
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
        if "/xet-read-token/" in str(response.url):
            return self._xet_failed(name, f"{self._endpoint} gave no token for it (status {status})")
        if status == 404:
            return NoSuchFile(
                f'{place}: there is no file "{self._in_repo(name)}" in "{self._repo}" at {self.revision}.\n'
                f"See its files at {page}/tree/{self.revision}"
            )
        return FarmError(f"{place}: the hub answered with status {status}.\nSee {page}")


def _silent_bar(moved: Callable[[int], None]) -> Any:
    """A tqdm class that calls `moved` and prints nothing. Of a download's bars, the furthest counts."""
    from tqdm import tqdm

    told = 0

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: int = 1) -> None:
            nonlocal told
            self.n += n
            if (more := self.n - told) > 0:
                told += more
                moved(more)

    return Bar
