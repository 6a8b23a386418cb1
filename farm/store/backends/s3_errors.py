"""Turning botocore's exceptions into errors that name the cause and the way out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from botocore import exceptions
from urllib3.exceptions import HTTPError

from farm.errors import BadInput, FarmError, StoreUnavailable
from farm.store.backends.base import CredentialsExpired, LoginExpired, clock_advice

ABSENT = {"NoSuchKey", "404", "NotFound"}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
# Servers forget temporary credentials after a while, and then call them unknown.
_UNKNOWN = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"}
_NOT_RENEWED = (exceptions.SSOError, exceptions.TokenRetrievalError, exceptions.CredentialRetrievalError)
# How S3, STS and TLS refuse a machine whose clock is wrong.
_WRONG_TIME = re.compile(
    r"RequestTimeTooSkewed|RequestExpired|Signature (expired|not yet current)"
    r"|certificate (is not yet valid|has expired)"
)


def error_code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


@contextmanager
def explained(url: str, key: str = "", *, temporary: Callable[[], bool] = bool) -> Iterator[None]:
    """`temporary` says whether the request was signed with a session token."""
    try:
        yield
    except exceptions.ClientError as error:
        if error_code(error) in _EXPIRED or (temporary() and error_code(error) in _UNKNOWN):
            raise _expired(url, error) from error
        raise _refusal(url, key, error) from error
    except _NOT_RENEWED as error:
        raise _expired(url, error) from error
    except RuntimeError as error:  # botocore has no class for credentials that come back expired
        if "still expired" not in str(error):
            raise
        raise _expired(url, error) from error
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        raise BadInput(
            f"{url} needs AWS credentials, and none were found.\n"
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        ) from error
    except (
        exceptions.ParamValidationError,
        exceptions.ProfileNotFound,
        exceptions.ConfigParseError,
        ValueError,
    ) as error:
        raise BadInput(f"{url} cannot be used: {error}") from error
    except (exceptions.BotoCoreError, HTTPError) as error:
        advice = f"\n{clock_advice()}" if _WRONG_TIME.search(str(error)) else ""
        raise StoreUnavailable(f"{url} cannot be reached: {error}{advice}") from error


def _expired(url: str, error: Exception) -> CredentialsExpired:
    # An unreachable provider or a wrong clock may recover with no new login.
    if isinstance(error, RuntimeError):
        return CredentialsExpired(f"The AWS credentials for {url} have expired: {error}\n{clock_advice()}")
    kind = CredentialsExpired if isinstance(error, exceptions.CredentialRetrievalError) else LoginExpired
    return kind(
        f"The AWS credentials for {url} have expired, or cannot be renewed: {error}\n"
        "Get new ones, as with:  aws sso login"
    )


def _refusal(url: str, key: str, error: Any) -> FarmError | FileNotFoundError:
    code, status = error_code(error), error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
    if code in ABSENT:
        return FileNotFoundError(f"{url}/{key}")
    if code == "NoSuchBucket":
        return BadInput(f'The bucket "{url.split("/")[2]}" does not exist. Create it first.')
    if _WRONG_TIME.search(str(error)):
        return StoreUnavailable(f"{url} refused the time of the request: {error}\n{clock_advice()}")
    if status >= 500 or status in (408, 429) or code in ("RequestTimeout", "BadDigest"):
        return StoreUnavailable(f"{url} failed: {error}")
    way_out = "Check the credentials and their rights:  farm doctor"
    if code.startswith("KMS.") or "kms:" in str(error):
        way_out = "On the bucket's KMS key, reading takes kms:Decrypt, and writing kms:GenerateDataKey too."
    return BadInput(f"{url}/{key} was refused: {error}\n{way_out}")
