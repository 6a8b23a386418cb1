"""The errors that users see. A message names the place, the cause and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager


class FarmError(Exception):
    """Some work failed."""

    exit_code = 1


class BadInput(FarmError):
    """A job file, graph, option or installation that the user has to correct."""

    exit_code = 2


class NoEngineFits(FarmError):
    """The release holds no engine that the device can load."""

    exit_code = 3


class IntegrityError(FarmError):
    """A checksum or a signature is wrong."""

    exit_code = 4


class GpuError(FarmError):
    """CUDA or TensorRT could not do what was asked."""


class EngineFault(FarmError):
    """TensorRT would not load or run an engine, on a GPU and driver that work."""


class Transient(FarmError):
    """A fault that may pass, so that the same work is worth another try."""


class StoreUnavailable(Transient):
    """The store could not be reached, or could not take a write."""


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put `place` before the message of any `BadInput` from the block."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None
