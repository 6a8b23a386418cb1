"""A store behind a web server or a CDN: read only, and with no credentials."""

import re
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse, IncompleteRead, InvalidURL
from pathlib import Path
from ssl import SSLCertVerificationError
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit

from farm import __version__
from farm.errors import BadInput, StoreUnavailable
from farm.records import MAX_RECORD_BYTES
from farm.store import layout
from farm.store.backends.base import (
    Backend,
    ObjectInfo,
    Sent,
    StoredObject,
    arrivals,
    clock_advice,
    is_web_page,
    ready_reader,
    web_page_error,
)

_TIMEOUT = 20
_ATTEMPTS = 3
_NOT_MODIFIED, _PAST_THE_END = 304, 416
# OpenSSL's codes for a certificate that is not valid yet, or no longer.
_OUT_OF_DATE = (9, 10)


class _NoDowngrade(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *answer: Any) -> Any:
        if urlsplit(answer[-1]).scheme not in (request.type, "https"):
            raise BadInput(f"{request.full_url} redirects to {answer[-1]}, which is not https.")
        return super().redirect_request(request, *answer)


class HttpBackend(Backend):
    """A read-only back end on a web server."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            plain = parts.hostname and parts.port != 0 and not re.search(r"[?#]", url) and not parts.username
        except ValueError:
            plain = False
        if not plain:
            raise BadInput(
                "Write a web store like https://host/prefix, with no user name, query or fragment."
            )
        self.url = f"{parts.scheme}://{parts.netloc}{quote(parts.path, safe='/%')}".rstrip("/")
        self._opener = urllib.request.build_opener(_NoDowngrade)

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except HTTPError as error:
            error.close()
            answer = f"{self.url}/{key} answered {error.code} {error.reason}."
            if error.code in (404, 410):
                raise FileNotFoundError(answer) from error
            if error.code >= 500 or error.code in (407, 408, 429):
                raise StoreUnavailable(answer) from error
            raise BadInput(f"{answer} A web store must be readable with no credentials.") from error
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", None) or error
            if isinstance(cause, SSLCertVerificationError):
                dated = cause.verify_code in _OUT_OF_DATE
                advice = clock_advice() if dated else "For a private authority, set SSL_CERT_FILE."
                raise StoreUnavailable(
                    f"The certificate of {self.url} is not trusted: {cause.verify_message}. {advice}"
                ) from error
            if isinstance(error, InvalidURL):
                raise BadInput(f"{self.url} cannot be used: {error}") from error
            raise StoreUnavailable(f"{self.url} cannot be reached: {cause}") from error

    def _open(self, key: str, method: str = "GET", span: str | None = None, tag: str = "") -> HTTPResponse:
        headers = {"User-Agent": f"trt-farm/{__version__}"}
        headers |= {} if key.startswith(layout.BLOBS) else {"Cache-Control": "no-cache"}
        headers |= {"Range": f"bytes={span}"} if span else {}
        if tag:
            headers["If-None-Match" if '"' in tag else "If-Modified-Since"] = tag
        request = urllib.request.Request(f"{self.url}/{quote(key)}", headers=headers, method=method)
        response: HTTPResponse = self._opener.open(request, timeout=_TIMEOUT)
        return response

    def read(self, key: str) -> StoredObject | None:
        return self.read_again(key, StoredObject(b"", ""))

    def read_again(self, key: str, known: StoredObject) -> StoredObject | None:
        for attempt in range(1, _ATTEMPTS):
            with suppress(StoreUnavailable):
                return self._read(key, known)
            time.sleep(0.1 * attempt)
        return self._read(key, known)

    def _read(self, key: str, known: StoredObject) -> StoredObject | None:
        with suppress(FileNotFoundError), self._explained(key):
            try:
                response = self._open(key, tag=known.tag)
            except HTTPError as error:
                if error.code != _NOT_MODIFIED or not known.tag:
                    raise
                error.close()
                return known
            with response:
                data = b"".join(_chunks(response, 0, MAX_RECORD_BYTES + 1))
            if is_web_page(data, response.headers.get_content_type()):
                raise web_page_error(f"{self.url}/{key}")
            return StoredObject(data, _validator(response))
        return None

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        if size == 0:
            return
        span = f"{offset}-{'' if size is None else offset + size - 1}" if offset or size else None
        with self._explained(key):
            try:
                response = self._open(key, span=span)
            except HTTPError as error:
                if error.code != _PAST_THE_END:
                    raise
                error.close()
                return
            with response:
                yield from _chunks(response, 0 if response.status == 206 else offset, size)

    def serves_ranges(self, key: str) -> bool:
        """Some servers answer every request with the whole file."""
        with suppress(FileNotFoundError), self._explained(key), self._open(key, span="0-0") as response:
            return response.status == 206
        return False

    def stat(self, key: str) -> ObjectInfo | None:
        with suppress(FileNotFoundError), self._explained(key), self._open(key, "HEAD") as response:
            modified = 0.0
            with suppress(TypeError, ValueError):
                modified = parsedate_to_datetime(response.headers["Last-Modified"]).timestamp()
            length = response.headers.get("Content-Length", "")
            return ObjectInfo(
                key, int(length) if length.isdecimal() else sum(map(len, self.stream(key))), modified
            )
        return None

    def _refusal(self, what: str) -> BadInput:
        return BadInput(f"{self.url} is a web store, which cannot be {what}. Give the s3:// store behind it.")

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        raise self._refusal("listed")

    def write(self, key: str, data: bytes) -> None:
        raise self._refusal("written to")

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        raise self._refusal("written to")

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        raise self._refusal("written to")

    def delete(self, key: str) -> None:
        raise self._refusal("written to")


def _validator(response: HTTPResponse) -> str:
    """The ETag or the date to ask with next time, if it can be relied on.

    Servers make both from a time in whole seconds, which a second write in that second leaves as it is.
    """
    modified, now = response.headers.get("Last-Modified", ""), response.headers.get("Date", "")
    with suppress(TypeError, ValueError):
        if (parsedate_to_datetime(now) - parsedate_to_datetime(modified)).total_seconds() < 2:
            return ""
    etag = response.headers.get("ETag", "")
    return etag if '"' in etag else modified


def _chunks(response: HTTPResponse, skip: int, size: int | None) -> Iterator[bytes]:
    """The body from `skip` on. One that ends before its stated length is a broken connection."""
    read1 = ready_reader(response, response.url)
    for _ in arrivals(read1, skip):
        yield b""  # of no use to the caller, but progress
    given = 0
    for chunk in arrivals(read1, size):
        given += len(chunk)
        yield chunk
    if given != size and response.length:
        raise IncompleteRead(b"", response.length)
