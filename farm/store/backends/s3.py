"""A store in an S3 bucket, on AWS or on any server that speaks its protocol."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import botocore.session
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from farm.errors import BadInput, FarmError, StoreUnavailable
from farm.records import MAX_RECORD_BYTES
from farm.store import layout
from farm.store.backends.base import Backend, ObjectInfo, Sent, StoredObject
from farm.util.hashing import CHUNK

_ABSENT = {"NoSuchKey", "404", "NotFound"}
_LOST = {"PreconditionFailed", "412"}
_CONFLICT = {"ConditionalRequestConflict", "409"}
_UNSUPPORTED = {"NotImplemented", "501"}
_UPLOAD_PART = 32 << 20


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


class S3Backend(Backend):
    """A back end under one prefix of an S3 bucket."""

    def __init__(self, url: str) -> None:
        self.bucket, _, prefix = url.removeprefix("s3://").partition("/")
        if not self.bucket:
            raise BadInput(f'"{url}" names no bucket. Write it like s3://bucket/prefix.')
        self.prefix = "".join(f"{part}/" for part in prefix.split("/") if part)
        self.url = f"s3://{self.bucket}/{self.prefix}".rstrip("/")
        attempts = os.environ.get("AWS_MAX_ATTEMPTS") or "4"
        if not attempts.isdecimal() or not int(attempts):
            raise BadInput(f'AWS_MAX_ATTEMPTS is "{attempts}". Set it to a number, 1 or more.')
        config = Config(
            connect_timeout=5,
            read_timeout=60,
            max_pool_connections=32,
            retries={"mode": "standard", "total_max_attempts": int(attempts)},
            # The default checksums break some servers, and blobs are checked by their own hash.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._explained(""):
            self.client = botocore.session.get_session().create_client("s3", config=config)

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            code, status = _code(error), error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
            if code in _ABSENT:
                raise FileNotFoundError(f"{self.url}/{key}") from error
            if code == "NoSuchBucket":
                raise BadInput(f'The bucket "{self.bucket}" does not exist. Create it first.') from error
            if status >= 500 or status in (408, 429) or code == "RequestTimeout":
                raise StoreUnavailable(f"{self.url} failed: {error}") from error
            raise BadInput(
                f"{self.url}/{key} was refused: {error}\nCheck the credentials and their rights:  farm doctor"
            ) from error
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
            raise BadInput(
                f"{self.url} needs AWS credentials, and none were found.\n"
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from error
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound, ValueError) as error:
            raise BadInput(f"{self.url} cannot be used: {error}") from error
        except (exceptions.BotoCoreError, HTTPError) as error:
            raise StoreUnavailable(f"{self.url} cannot be reached: {error}") from error

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def read(self, key: str) -> StoredObject | None:
        with suppress(FileNotFoundError), self._explained(key):
            answer = self.client.get_object(**self._at(key))
            data = bytearray()
            with closing(answer["Body"]) as body:
                while len(data) <= MAX_RECORD_BYTES and (chunk := body.read(CHUNK)):
                    data += chunk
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
                if _code(error) == "InvalidRange":
                    return
                raise
            with closing(answer["Body"]) as body:
                yield from body.iter_chunks(CHUNK)

    def _head(self, key: str) -> Any:
        with suppress(FileNotFoundError), self._explained(key):
            return self.client.head_object(**self._at(key))
        return None

    def stat(self, key: str) -> ObjectInfo | None:
        head = self._head(key)
        return ObjectInfo(key, head["ContentLength"], head["LastModified"].timestamp()) if head else None

    def tag(self, key: str) -> str | None:
        """What changes when an object of any size is replaced."""
        head = self._head(key)
        return str(head["ETag"]) if head else None

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        with self._explained(prefix):
            pages = self.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix):
                for item in page.get("Contents", ()):
                    yield ObjectInfo(
                        item["Key"][len(self.prefix) :], item["Size"], item["LastModified"].timestamp()
                    )

    def _put(self, key: str, data: bytes, **condition: str) -> str:
        put = self.client.put_object(
            **self._at(key), Body=data, CacheControl=_cache_control(key), **condition
        )
        return str(put.get("ETag", ""))

    def write(self, key: str, data: bytes) -> None:
        with self._explained(key):
            self._put(key, data)

    def swap(self, key: str, data: bytes, tag: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if tag is None else {"IfMatch": tag}
        with self._explained(key):
            for attempt in range(8):
                try:
                    self._put(key, data, **condition)
                    return True
                except exceptions.ClientError as error:
                    if _code(error) in _LOST | _ABSENT:
                        return False
                    if _code(error) not in _CONFLICT:
                        raise
                time.sleep(0.05 * 2**attempt)
        raise StoreUnavailable(f"{self.url}/{key} kept meeting other writes. Try again.")

    def upload(self, key: str, path: Path, sent: Sent | None = None) -> None:
        from boto3.s3.transfer import TransferConfig, create_transfer_manager
        from s3transfer.subscribers import BaseSubscriber

        class Listener(BaseSubscriber):  # type: ignore[misc]
            def on_progress(self, bytes_transferred: int, **kwargs: Any) -> None:
                if sent:
                    sent(bytes_transferred)

        config = TransferConfig(
            multipart_threshold=_UPLOAD_PART,
            multipart_chunksize=_UPLOAD_PART,
            max_concurrency=4,
            preferred_transfer_client="classic",  # the CRT client ignores the endpoint and goes to AWS
        )
        with self._explained(key), create_transfer_manager(self.client, config) as manager:
            extra = {"CacheControl": _cache_control(key)}
            manager.upload(str(path), self.bucket, self.prefix + key, extra, [Listener()]).result()

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._explained(key):
            self.client.delete_object(**self._at(key))

    def honours_conditions(self) -> bool:
        return self._probe

    @cached_property
    def _probe(self) -> bool:
        """Lose two races on purpose and win one: servers ignore the conditions, or fail every one."""
        key = f"{layout.PROBES}{uuid.uuid4().hex}"
        with self._explained(key):
            tag = self._put(key, b"first")
        try:
            if self.swap(key, b"second", None) or self.swap(key, b"third", f'"{"0" * 32}"'):
                return False
            return self.swap(key, b"won", tag) or b"".join(self.stream(key)) == b"won"
        except FarmError as error:
            cause = error.__cause__
            if isinstance(cause, exceptions.ClientError) and _code(cause) in _UNSUPPORTED:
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
    return "public, max-age=31536000, immutable" if key.startswith(layout.BLOBS) else "no-cache"
