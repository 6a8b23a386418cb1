"""A store in an S3 bucket, on AWS or on any server that speaks its protocol."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import botocore.session
from botocore import exceptions

from farm.errors import BadInput, FarmError, StoreUnavailable
from farm.records import MAX_RECORD_BYTES
from farm.store import layout
from farm.store.backends.base import (
    Backend,
    CredentialsExpired,
    ObjectInfo,
    Sent,
    StoredObject,
    buffered_read1,
    read_chunks,
    web_page_error,
)
from farm.store.backends.s3_client import make_client
from farm.store.backends.s3_errors import ABSENT, error_code, explained
from farm.util.backoff import Backoff
from farm.util.hashing import CHUNK

_LOST = {"PreconditionFailed", "412"}
_CONFLICT = {"ConditionalRequestConflict", "409"}
_UNSUPPORTED = {"NotImplemented", "501"}
_NOT_MODIFIED = 304
_UPLOAD_PART = 32 << 20


class S3Backend(Backend):
    """A back end under one prefix of an S3 bucket."""

    def __init__(self, url: str) -> None:
        self.bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not self.bucket:
            raise BadInput(f'"{url}" names no bucket. Write it like s3://bucket/prefix.')
        self.prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.url = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        self._temporary = self._expired = self._versioned = False
        self._lock = threading.Lock()
        with explained(self.url):
            self._connect()

    def _connect(self) -> None:
        self._session, self._uploader = botocore.session.get_session(), None
        self._session.register("before-send.s3", self._note_token)
        self._session.register("after-call.s3", self._refuse_pages)
        self.client, self._expired = make_client(self._session), False

    def _upload_client(self) -> Any:
        with self._lock:  # a session is not thread-safe
            if (client := self._uploader) is None:
                client = self._uploader = make_client(self._session, for_uploads=True)
                # boto3 throws all parts away when one of these fails.
                for name in ("upload_part", "complete_multipart_upload"):
                    setattr(client, name, partial(self._continue_upload, getattr(type(client), name)))
            return client

    def _note_token(self, request: Any, **_: Any) -> None:
        self._temporary = "X-Amz-Security-Token" in request.headers

    def _refuse_pages(self, http_response: Any, **_: Any) -> None:
        """A gateway or a portal answers in HTML, with any status and none of the headers of S3."""
        headers = {name.lower(): value for name, value in http_response.headers.items()}
        if "html" in headers.get("content-type", "") and not any(n.startswith("x-amz") for n in headers):
            raise web_page_error(f"{self.url} (status {http_response.status_code})")

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            with explained(self.url, key, temporary=lambda: self._temporary):
                if self._expired:  # a client reads the credentials file only once
                    self._connect()
                yield
        except CredentialsExpired:
            self._expired = True
            raise

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def read(self, key: str, known: StoredObject | None = None) -> StoredObject | None:
        with suppress(FileNotFoundError), self._explained(key):
            try:
                condition = {"IfNoneMatch": known.tag} if known else {}
                answer = self.client.get_object(**self._at(key), **condition)
            except exceptions.ClientError as error:
                if error.response["ResponseMetadata"].get("HTTPStatusCode") == _NOT_MODIFIED:
                    return known
                raise
            self._versioned |= answer.get("VersionId", "null") != "null"
            data = bytearray()
            with closing(answer["Body"]) as body:
                while len(data) <= MAX_RECORD_BYTES and (chunk := body.read(CHUNK)):
                    data += chunk
            if "ETag" not in answer:
                raise web_page_error(f"{self.url}/{key}")
            return StoredObject(bytes(data), answer["ETag"])
        return None

    def stream(self, key: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        if size == 0:
            return
        span = {"Range": f"bytes={offset}-{'' if size is None else offset + size - 1}"}
        with self._explained(key):
            try:
                answer = self.client.get_object(**self._at(key), **(span if offset or size else {}))
            except exceptions.ClientError as error:
                if error_code(error) == "InvalidRange":
                    return
                raise
            with answer["Body"] as response:  # urllib3's, since botocore's wrapper has no `read1`
                yield from read_chunks(buffered_read1(response, self.client.meta.endpoint_url))
                if response.length_remaining:
                    raise StoreUnavailable(f"The connection to {self.url} broke before the end of {key}.")

    def head(self, key: str) -> Any:
        """The answer to a HEAD request; None if the object is not there."""
        with suppress(FileNotFoundError), self._explained(key):
            try:
                return self.client.head_object(**self._at(key))
            except exceptions.ClientError as error:
                if error_code(error) in ("400", "403"):
                    # A refused HEAD has no body to name the cause, and a refused GET has.
                    self.client.get_object(**self._at(key))["Body"].close()
                raise
        return None

    def stat(self, key: str) -> ObjectInfo | None:
        head = self.head(key)
        return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp()) if head else None

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        with self._explained(prefix):
            pages = self.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix):
                for item in page.get("Contents", ()):
                    yield ObjectInfo(
                        item["Key"][len(self.prefix) :],
                        item["Size"],
                        item["LastModified"].timestamp(),
                        item.get("ETag"),
                    )

    def _put(self, key: str, data: bytes, **condition: str) -> str:
        put = self.client.put_object(
            **self._at(key), Body=data, CacheControl=_cache_control(key), **condition
        )
        self._versioned |= put.get("VersionId", "null") != "null"
        return str(put.get("ETag", ""))

    def write(self, key: str, data: bytes) -> None:
        with self._explained(key):
            self._put(key, data)

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        with self._explained(key):
            for _ in Backoff(8, longest=4):
                try:
                    self._put(key, data, **condition)
                    return True
                except exceptions.ClientError as error:
                    if error_code(error) in _LOST | ABSENT:
                        return False
                    if error_code(error) not in _CONFLICT:
                        raise
        raise StoreUnavailable(f"{self.url}/{key} kept conflicting with other writes. Try again.")

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager

        config = TransferConfig(
            multipart_threshold=_UPLOAD_PART,
            multipart_chunksize=_UPLOAD_PART,
            max_concurrency=4,
            preferred_transfer_client="classic",  # the CRT client ignores the endpoint and goes to AWS
        )
        with self._explained(key), create_transfer_manager(self._upload_client(), config) as manager:
            extra = {"CacheControl": _cache_control(key)}
            listeners = [ProgressCallbackInvoker(sent)] if sent else []
            manager.upload(str(path), self.bucket, self.prefix + key, extra, listeners).result()

    def _continue_upload(self, operation: Callable[..., Any], **request: Any) -> Any:
        """One request of an upload in parts, tried again by itself, and with any new credentials."""
        key = request["Key"].removeprefix(self.prefix)

        def attempt() -> Any:
            if "Body" in request:
                request["Body"].seek(0)
            with self._explained(key), suppress(self.client.exceptions.NoSuchUpload):
                return operation(self._upload_client(), **request)
            return None

        if (answer := self.part_backoff.call(attempt)) is None:
            raise StoreUnavailable(f"{self.url}/{key}: the server has dropped the parts of this upload.")
        return answer

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._explained(key):
            self.client.delete_object(**self._at(key))

    def keeps_versions(self) -> bool:
        return self._versioned

    def honours_conditions(self) -> bool:
        return self._probe

    @cached_property
    def _probe(self) -> bool:
        """Two conditional writes must fail and one succeed: some servers accept all, and some none."""
        key = f"{layout.PROBES}{uuid.uuid4().hex}"
        with self._explained(key):
            tag = self._put(key, b"first")
        try:
            if self.swap(key, b"second", None) or self.swap(key, b"third", f'"{"0" * 32}"'):
                return False
            return self.swap(key, b"won", tag) or b"".join(self.stream(key)) == b"won"
        except FarmError as error:
            cause = error.__cause__
            if isinstance(cause, exceptions.ClientError) and error_code(cause) in _UNSUPPORTED:
                return False
            raise
        finally:
            with suppress(FarmError):
                self.delete(key)

    def sweep(self, before: float) -> int:
        ours, removed = tuple(self.prefix + folder for folder in layout.FOLDERS), 0
        with self._explained(""):
            # MinIO takes the prefix for a whole key, and lists uploads only when given none.
            for upload in self._uploads(self.prefix) or self._uploads(""):
                if upload["Key"].startswith(ours) and upload["Initiated"].timestamp() < before:
                    with suppress(self.client.exceptions.NoSuchUpload):
                        self.client.abort_multipart_upload(
                            Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )
                        removed += 1
        return removed

    def _uploads(self, prefix: str) -> tuple[Any, ...]:
        pages = self.client.get_paginator("list_multipart_uploads").paginate(
            Bucket=self.bucket, Prefix=prefix
        )
        return tuple(upload for page in pages for upload in page.get("Uploads", ()))


def _cache_control(key: str) -> str:
    if layout.is_private(key):
        return "private, no-store"
    return "public, max-age=31536000, immutable" if key.startswith(layout.BLOBS) else "no-cache"
