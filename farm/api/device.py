"""Describing devices, and seeing which engine each would get."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from farm.compat.device import Device, DeviceLike
from farm.config.devices import read_device
from farm.deploy.choose import Rejection, choose_parts
from farm.deploy.explain import describe_device, explain
from farm.deploy.offers import named_models
from farm.deploy.options import Gpu, Runtime, Selecting, find_device
from farm.errors import BadInput
from farm.records import Entry
from farm.util.options import Argument, Option, takes
from farm.util.progress import Progress, silent
from farm.util.text import split_list


@dataclass(frozen=True)
class DeviceCoverage:
    """What one device gets of one model. With no engine, `problem` says why."""

    device: str
    model: str
    engine: Entry | None
    rejected: tuple[Rejection, ...]
    problem: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "model": self.model,
            "engine": self.engine.to_json() if self.engine else None,
            "rejected": [rejection.to_json() for rejection in self.rejected],
            "problem": self.problem,
        }


@dataclass(frozen=True)
class CoverageResult:
    """Which engine of one release each device gets: a row for each device and model."""

    manifest: str
    sequence: int | None
    coverage: tuple[DeviceCoverage, ...]

    @property
    def complete(self) -> bool:
        return all(row.engine for row in self.coverage)

    def to_json(self) -> dict[str, Any]:
        rows = [row.to_json() for row in self.coverage]
        return {
            "manifest": self.manifest,
            "sequence": self.sequence,
            "complete": self.complete,
            "coverage": rows,
        }


def device(gpu: Gpu = 0, *, runtime: Runtime = None, progress: Progress = silent) -> Device:
    """This machine's GPU number `gpu`, in CUDA's order, with the TensorRT that this Python would load."""
    return find_device(None, runtime, gpu, progress)


@dataclass(frozen=True)
class CoverageOptions(Selecting):
    """The options of `coverage`."""

    devices: Annotated[
        DeviceLike | Iterable[DeviceLike],
        Argument("Files from farm device --json.", metavar="DEVICE", many=True),
    ]
    _: KW_ONLY
    models: Annotated[str | Iterable[str] | None, Option("Names or globs. Default: all.", many=True)] = None


@takes(CoverageOptions)
def coverage(options: CoverageOptions) -> CoverageResult:
    """The engine that a pull would give each device, for each model. No engine is downloaded."""
    devices = options.devices
    given = [devices] if isinstance(devices, Device | Mapping | str | os.PathLike) else list(devices)
    if not given:
        raise BadInput("Give at least one device. On each kind of machine, run:  farm device --json")
    described = [(each, read_device(each)) for each in given]
    query, source = options.query(), options.source()
    snapshot = source.snapshot(None if source.pinned else source.step())
    names, rows = named_models(snapshot, split_list(options.models) or ("all",)), []
    for origin, found in described:
        label = os.fspath(origin) if isinstance(origin, str | os.PathLike) else describe_device(found)
        here = replace(query, device=found)
        for choice in (
            each for name in names for each in choose_parts(snapshot.manifest.engines, name, here)
        ):
            best = choice.ranked[0] if choice.ranked else None
            rows.append(
                DeviceCoverage(
                    label, choice.model, best, choice.rejected, None if best else explain(choice, here)
                )
            )
    return CoverageResult(snapshot.digest, snapshot.sequence, tuple(rows))
