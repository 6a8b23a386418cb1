"""The S3 client's settings, and those of them that a cluster's nodes take from the driver."""

import base64
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config

from farm.errors import BadInput
from farm.store.backends.s3_errors import explained
from farm.util.hashing import CHUNK

_ENDPOINT, _REGION = "AWS_ENDPOINT_URL_S3", "AWS_DEFAULT_REGION"
_CONNECT_SECONDS, _STALL_SECONDS = 5, 20


def make_client(session: Any, *, for_uploads: bool = False) -> Any:
    """urllib3 sends a body under the connect timeout, so a client for uploads has a longer one."""
    attempts = os.environ.get("AWS_MAX_ATTEMPTS") or "4"
    if not attempts.isdecimal() or not int(attempts):
        raise BadInput(f'AWS_MAX_ATTEMPTS is "{attempts}". Set it to a number, 1 or more.')
    config = Config(
        connect_timeout=_STALL_SECONDS if for_uploads else _CONNECT_SECONDS,
        read_timeout=_STALL_SECONDS,
        max_pool_connections=32,
        retries={"mode": "standard", "total_max_attempts": int(attempts)},
        # The default checksums break some servers, and blobs are checked by their own hash.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.create_client("s3", config=config)
    for operation in ("PutObject", "UploadPart"):
        client.meta.events.register(f"before-parameter-build.s3.{operation}", _add_md5)
    return client


def _add_md5(params: dict[str, Any], **_: Any) -> None:
    """A bucket with Object Lock refuses a write with no checksum, and MD5 is one that all servers take."""
    body, digest = params["Body"], hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        start = body.tell()
        while chunk := body.read(CHUNK):
            digest.update(chunk)
        body.seek(start)
    params["ContentMD5"] = base64.b64encode(digest.digest()).decode()


def own_settings() -> dict[str, str]:
    """The endpoint and region that this machine's variables or AWS config set, as variables. No secrets."""
    with explained("S3"):
        session = botocore.session.get_session()
        # An unsigned client looks for no credentials.
        endpoint, usual = (
            session.create_client(
                "s3", config=Config(signature_version=UNSIGNED, ignore_configured_endpoint_urls=ignore)
            ).meta.endpoint_url
            for ignore in (None, True)
        )
        found = {_ENDPOINT: endpoint != usual and endpoint, _REGION: session.get_config_variable("region")}
    return {name: value for name, value in found.items() if value}


def adopt_settings(settings: Mapping[str, str]) -> None:
    """Set another machine's `own_settings` here. This machine's own settings win."""
    own = own_settings()
    os.environ.update({name: value for name, value in settings.items() if name not in own})
