"""A store behind a web server or a CDN: read only, and with no credentials."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from ssl import SSLCertVerificationError
from typing import NoReturn, TypeVar, cast
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from urllib3 import HTTPResponse, PoolManager, ProxyManager
from urllib3.exceptions import HTTPError
from urllib3.util import parse_url

from farm import __version__
from farm.errors import BadInput, StoreUnavailable
from farm.records import MAX_RECORD_BYTES
from farm.store import layout
from farm.store.backends.base import (
    ObjectInfo,
    ReadOnlyBackend,
    StoredObject,
    buffered_read1,
    clock_advice,
    is_web_page,
    read_chunks,
    web_page_error,
)
from farm.util.backoff import Backoff

T = TypeVar("T")
_TIMEOUT, _CONNECTIONS, _REDIRECTS = 20, 32, 10
_PARTIAL, _NOT_MODIFIED, _PAST_THE_END = 206, 304, 416
# An unwanted body up to this size is read, so that its connection can be used again.
_WORTH_DRAINING = 16 << 10
# OpenSSL's codes for a certificate that is not valid yet, or no longer.
_OUT_OF_DATE = (9, 10)


class HttpBackend(ReadOnlyBackend):
    """A read-only back end on a web server."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            parse_url(url)
            plain = parts.hostname and parts.port != 0 and not re.search(r"[?#]", url) and not parts.username
        except ValueError:
            plain = False
        if not plain:
            raise BadInput(
                "Write a web store like https://host/prefix, with no user name, query or fragment."
            )
        self.url = f"{parts.scheme}://{parts.netloc}{quote(parts.path, safe='/%')}".rstrip("/")
        self._proxies, self._direct = getproxies(), PoolManager(maxsize=_CONNECTIONS)
        self._proxied: dict[str, ProxyManager] = {}

    def _pool(self, url: str) -> PoolManager:
        """urllib3 leaves the proxy variables, and a password in them, to its caller."""
        parts = urlsplit(url)
        if not (proxy := self._proxies.get(parts.scheme)) or proxy_bypass(parts.netloc):
            return self._direct
        if proxy not in self._proxied:
            scheme, _, rest = proxy.partition("://") if "://" in proxy else ("http", "", proxy)
            login, _, host = rest.rpartition("@")
            secret = b64encode(unquote_to_bytes(login)).decode()
            headers = {"Proxy-Authorization": f"Basic {secret}"} if login else {}
            manager = ProxyManager(f"{scheme}://{host}", proxy_headers=headers, maxsize=_CONNECTIONS)
            self._proxied.setdefault(proxy, manager)
        return self._proxied[proxy]

    def _request(self, method: str, key: str, headers: dict[str, str]) -> HTTPResponse:
        """Redirects are followed here, since each host may need another proxy and none may drop https."""
        url = f"{self.url}/{quote(key)}"
        headers = headers | {"User-Agent": f"trt-farm/{__version__}"}
        headers |= {} if key.startswith(layout.BLOBS) else {"Cache-Control": "no-cache"}
        for _ in range(_REDIRECTS):
            response = self._pool(url).urlopen(
                method,
                url,
                headers=headers,
                timeout=_TIMEOUT,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            if not (location := response.get_redirect_location()):
                response.url = url  # urllib3 notes only the path
                return cast(HTTPResponse, response)
            _finish(cast(HTTPResponse, response))
            scheme, url = urlsplit(url).scheme, urljoin(url, location)
            if (target := urlsplit(url)).scheme not in (scheme, "https"):
                # The rest of the address may be a signed link.
                place = f"{target.scheme}://{target.hostname}"
                raise BadInput(f"{self.url}/{key} redirects to {place}, which is not https.")
        raise BadInput(f"{self.url}/{key} redirects {_REDIRECTS} times or more. Check the server's settings.")

    @contextmanager
    def _open(
        self, key: str, headers: dict[str, str], method: str = "GET", also: int | None = None
    ) -> Iterator[HTTPResponse]:
        """An answer whose status is a success, or is `also`."""
        try:
            with self._request(method, key, headers) as response:
                if wanted := response.status < 300 or response.status == also:
                    yield response
                _finish(response)
        except (HTTPError, OSError, ValueError) as error:
            raise self._unreachable(error) from error
        if not wanted:
            answer = f"{self.url}/{key} answered {response.status} {response.reason}."
            if response.status in (404, 410):
                raise FileNotFoundError(answer)
            if response.status >= 500 or response.status in (407, 408, 429):
                raise StoreUnavailable(answer)
            raise BadInput(f"{answer} A web store must be readable with no credentials.")

    def _unreachable(self, error: Exception) -> StoreUnavailable:
        if isinstance(cause := next(iter(error.args), None), SSLCertVerificationError):
            dated = cause.verify_code in _OUT_OF_DATE
            advice = clock_advice() if dated else "For a private authority, set SSL_CERT_FILE."
            return StoreUnavailable(
                f"The certificate of {self.url} is not trusted: {cause.verify_message}. {advice}"
            )
        return StoreUnavailable(f"{self.url} cannot be reached: {error}")

    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        tag = known.tag if known else ""
        condition = {"If-None-Match" if '"' in tag else "If-Modified-Since": tag} if tag else {}

        def read() -> StoredObject:
            with self._open(key, condition, also=_NOT_MODIFIED if condition else None) as response:
                data = b"".join(_chunks(response, 0, MAX_RECORD_BYTES + 1))
            if is_web_page(data, response.headers.get("Content-Type", "").lower()):
                raise web_page_error(f"{self.url}/{key}")
            unchanged = known if response.status == _NOT_MODIFIED else None
            return unchanged or StoredObject(data, _validator(response))

        return _unless_absent(read)

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        if size == 0:
            return
        span = {"Range": f"bytes={offset}-{'' if size is None else offset + size - 1}"}
        with self._open(key, span if offset or size else {}, also=_PAST_THE_END) as response:
            if response.status != _PAST_THE_END:
                yield from _chunks(response, 0 if response.status == _PARTIAL else offset, size)

    def serves_ranges(self, key: str) -> bool:
        """Some servers answer every request with the whole file."""

        def ask() -> bool:
            with self._open(key, {"Range": "bytes=0-0"}) as response:
                return response.status == _PARTIAL

        return bool(_unless_absent(ask))

    def stat(self, key: str) -> ObjectInfo | None:
        def ask() -> ObjectInfo:
            with self._open(key, {}, "HEAD") as response:
                modified, length = 0.0, response.headers.get("Content-Length", "")
            with suppress(TypeError, ValueError):
                modified = parsedate_to_datetime(response.headers.get("Last-Modified", "")).timestamp()
            size = int(length) if length.isdecimal() else sum(map(len, self.stream(key)))
            return ObjectInfo(key, size, modified)

        return _unless_absent(ask)

    def list(self, prefix: str) -> NoReturn:
        self._refuse("listed")


def _unless_absent(request: Callable[[], T]) -> T | None:
    """A request with a few tries. None if the object is not there."""
    with suppress(FileNotFoundError):
        return Backoff().call(request)
    return None


def _finish(response: HTTPResponse) -> None:
    """Give the connection back to its pool, still open unless much of the body is unread."""
    if response.length_remaining is not None and response.length_remaining <= _WORTH_DRAINING:
        response.drain_conn()
    response.close()
    response.release_conn()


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
    """Up to `size` bytes of the body, from `skip` on."""
    read1 = buffered_read1(response, response.url or "")
    for _ in read_chunks(read1, skip):
        yield b""  # so that a deadline sees progress
    yield from read_chunks(read1, size)
