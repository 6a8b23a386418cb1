"""Graphs at s3://bucket/key."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from farm.errors import BadInput, FarmError
from farm.graph.sources.downloads import NoSuchFile, RemoteFile
from farm.store.backends.retry import RetryingBackend


class BucketFolder:
    """A graph's folder in an S3 bucket. With `patient`, a download waits out an outage and resumes."""

    def __init__(self, address: str, *, patient: bool = False) -> None:
        bucket, _, key = address.removeprefix("s3://").partition("/")
        self.graph = key.rpartition("/")[2]
        if not bucket or self.graph in ("", ".", ".."):
            raise BadInput(f'"{address}" names no file. Write it like s3://bucket/path/model.onnx.')
        from farm.store.backends.s3 import S3Backend

        self._backend = S3Backend(f"s3://{bucket}")
        self._reader = RetryingBackend(self._backend) if patient else self._backend
        self._prefix = key.removesuffix(self.graph)

    def url(self, name: str) -> str:
        return f"{self._backend.url}/{self._prefix}{name}"

    def names(self) -> list[str]:
        keys = (info.key for info in self._reader.list(self._prefix))
        return [key.removeprefix(self._prefix) for key in keys if not key.endswith("/")]

    def stat(self, name: str) -> RemoteFile:
        if (head := self._backend.head(self._prefix + name)) is None:
            raise self._absent(name)
        identity = (self._backend.client.meta.endpoint_url, self.url(name), head["ETag"])
        return RemoteFile(identity, size=head["ContentLength"])

    def fetch(self, name: str, path: Path, moved: Callable[[int], None], expected: str | None) -> str:
        digest = hashlib.sha256()
        with path.open("wb") as file:
            try:
                for chunk in self._reader.stream(self._prefix + name):
                    digest.update(chunk)
                    moved(file.write(chunk))
            except FileNotFoundError:
                raise self._absent(name) from None
        return digest.hexdigest()

    def mismatch(self, name: str) -> FarmError:
        return FarmError(f"{self.url(name)} has changed since the build was planned.\nSubmit again.")

    def _absent(self, name: str) -> NoSuchFile:
        return NoSuchFile(f"{self.url(name)}: the object does not exist.\nCheck the bucket and the key.")
