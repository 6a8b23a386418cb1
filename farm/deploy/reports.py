"""What a device tells of its pulls: a small file in a folder or a bucket, beside the store."""

import os
from collections.abc import Iterable
from typing import Annotated, Literal
from urllib.parse import quote

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints

from farm.deploy.record import ChosenModel
from farm.errors import BadInput
from farm.records import Digest, Record, Value
from farm.store.backends.base import Backend
from farm.store.channel_memory import release_id
from farm.store.store import Store, open_backend
from farm.util.hashing import hash_value
from farm.util.text import one_line, require_two_slashes

MOST_REPORT_BYTES = 256 << 10
LONGEST_REASON = 500
LONGEST_HEARTBEAT = 86400.0

Name = Annotated[str, StringConstraints(max_length=255), AfterValidator(one_line)]
Number = Annotated[int, Field(ge=0, lt=2**63)]


class ReportedEngine(Value):
    """An engine by the start of its hash. `release` is its `release_id`, which covers the side files too."""

    model_config = ConfigDict(extra="ignore")

    model: Name
    precision: Name
    sha256: Name
    release: Name


def reported_engines(models: Iterable[ChosenModel]) -> tuple[ReportedEngine, ...]:
    return tuple(
        ReportedEngine(model=e.model, precision=e.precision, sha256=e.sha256[:12], release=release_id(e))
        for model in models
        for e in model.entries
    )


class DeviceReport(Record):
    """How a device's last pull of `models` went. Anyone may have written it.

    `manifest` is the release that step `sequence` offered it, and `rollout` the `since` of the rollout if
    that was the one. `engines` are in place, and `refused` were tried and held back. It is `behind` if it
    could not try the release, or is `trying` those engines now. A watcher writes again every `heartbeat`
    seconds.

    The device's id is in the file's name, which the bucket's rights can bind to the writer, and the time
    is the file's own, which does not depend on the device's clock.
    """

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    gpu: Name | None = None
    cc: Name | None = None
    runtimes: Annotated[dict[Name, Name], Field(max_length=4)] = {}
    target: Name | None = None
    channel: Name
    models: Annotated[tuple[Name, ...], Field(max_length=1000)]
    precisions: tuple[Name, ...] = ()
    variants: tuple[Name, ...] = ()
    sequence: Number | None = None
    manifest: Digest | None = None
    rollout: Number | None = None
    status: Literal["taken", "held_back", "behind"]
    reason: Annotated[str, StringConstraints(max_length=LONGEST_REASON), AfterValidator(one_line)] = ""
    engines: tuple[ReportedEngine, ...] = ()
    refused: tuple[ReportedEngine, ...] = ()
    trying: tuple[ReportedEngine, ...] = ()
    heartbeat: Annotated[float, Field(gt=0, le=LONGEST_HEARTBEAT)] | None = None


def report_key(device_id: str, report: DeviceReport) -> str:
    """A device has a file for each of its pulls, so that none hides another's failure."""
    pull = [
        report.channel,
        sorted(report.models),
        report.precisions,
        report.variants,
        report.gpu,
        report.target,
    ]
    return f"{quote(device_id, safe='')}@{hash_value(pull)[:8]}.json"


def open_reports(url: str | os.PathLike[str], store: Store | str) -> Backend:
    address = os.fspath(url).strip()
    require_two_slashes(address)
    if not address or ("://" in address and not address.startswith("s3://")):
        raise BadInput(f'"{address}" is no place for reports. Give a folder or s3://bucket/prefix.')
    backend = open_backend(address)
    ours, theirs = (
        f"{each.rstrip('/') if '://' in each else os.path.realpath(each)}/"
        for each in (backend.url, store if isinstance(store, str) else store.url)
    )
    if ours.startswith(theirs) or theirs.startswith(ours):
        raise BadInput(
            f"{backend.url} overlaps the store, which devices must not write to. "
            "Give reports a folder or a prefix of their own."
        )
    return backend
