"""The options of coverage, load and pull. Each class adds to the one before."""

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated

from farm.compat.device import Device, DeviceLike, Runtimes
from farm.compat.precisions import clean_precision
from farm.config.devices import read_device, read_runtimes
from farm.deploy import upgrade
from farm.deploy.assignment import Assignment
from farm.deploy.choose import DEFAULT_VARIANT, EngineQuery
from farm.deploy.destination import Destination
from farm.deploy.device_id import clean_device_id
from farm.deploy.hooks import Hooks
from farm.deploy.names import as_typed
from farm.deploy.record import DestinationRecord, cache_record, named
from farm.deploy.release_source import ReleaseSource, address
from farm.deploy.reporter import Reporter
from farm.errors import BadInput
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.options import ManifestDigest, Reading, RequiringCheck
from farm.store.signing import trusting
from farm.util.options import Argument, Option
from farm.util.progress import Progress
from farm.util.text import parse_duration, split_list

DEFAULT_INTERVAL = "60s"
FolderPath = str | os.PathLike[str]
DeviceFile = Annotated[
    DeviceLike | None, Option("A file from `farm device --json`. Default: this machine.", metavar="PATH")
]
Gpu = Annotated[int, Option("Which GPU of this machine, in CUDA's order.", metavar="INDEX")]
Runtime = Annotated[
    Runtimes | None,
    Option("The TensorRT that will load the engine, if not the one here.", (), "NAME=VERSION", many=True),
]


def seconds(option: str, duration: str | float) -> float:
    try:
        parsed = parse_duration(duration)
    except BadInput as error:
        raise BadInput(f"{option}: {error}") from None
    if parsed <= 0:
        raise BadInput(f"{option} is {duration}. Give a time above 0, like 30s.")
    return min(parsed, threading.TIMEOUT_MAX / 2)


def find_device(device: DeviceLike | None, runtime: Runtimes | None, gpu: int, progress: Progress) -> Device:
    """The device that was described, else this machine. `runtime` takes the place of its runtimes."""
    runtimes = read_runtimes(runtime)
    if device is None:
        from farm.system.probe import probe_device

        return probe_device(gpu, runtimes, progress)
    described = read_device(device)
    return described.model_copy(update={"runtimes": runtimes}) if runtimes else described


@dataclass(frozen=True, kw_only=True)
class Selecting(RequiringCheck, Reading):
    """Which release, and which of a model's engines."""

    channel: Annotated[
        str | None,
        Option(f"The channel to use. Default: the one that the folder follows, else {DEFAULT_CHANNEL}."),
    ] = None
    manifest: ManifestDigest = None
    precision: Annotated[
        str | Iterable[str] | None,
        Option("Precisions, the preferred first. Default: the job file's order.", many=True),
    ] = None
    variant: Annotated[
        str | None, Option('Variants, the preferred first; "default" is the job file\'s shapes.')
    ] = None
    batch_size: Annotated[int | None, Option("Accept only engines that take this batch size.")] = None
    allow_host_code: Annotated[bool, Option("Accept engines that carry native code.")] = False
    fastest: Annotated[bool, Option("Take the lowest measured latency among the allowed precisions.")] = False

    def source(self) -> ReleaseSource:
        return ReleaseSource(self.store, self.channel or DEFAULT_CHANNEL, self.manifest, self.keys)

    def query(self) -> EngineQuery:
        """All that is wanted of an engine, whatever the device."""
        if self.batch_size is not None and self.batch_size < 1:
            raise BadInput(f"--batch-size is {self.batch_size}. Give 1 or more.")
        return EngineQuery(
            precisions=tuple(dict.fromkeys(map(clean_precision, split_list(self.precision)))),
            variants=_variants(self.variant),
            batch_size=self.batch_size,
            allow_host_code=self.allow_host_code,
            require_check=self.check_level,
            fastest=self.fastest,
        )


@dataclass(frozen=True, kw_only=True)
class Fetching(Selecting):
    """For which device, and what to do when the store does not answer."""

    device: DeviceFile = None
    target: Annotated[str | None, Option("Take this target's engines; needs no GPU.")] = None
    runtime: Runtime = None
    gpu: Gpu = 0
    offline: Annotated[bool, Option("Use the cache; never ask the store.")] = False
    allow_stale: Annotated[
        bool, Option("Serve the last good pull if offline or held back.", ("--stale/--no-stale",))
    ] = True
    recheck: Annotated[bool, Option("Hash cached files again, and retry a bad release.")] = False
    forget: Annotated[bool, Option("Forget the key and the newest step that earlier pulls have noted.")] = (
        False
    )
    deadline: Annotated[
        str | float,
        Option("Serve the last good pull after so long with too little progress.", metavar="TIME"),
    ] = "10s"
    report: Annotated[
        FolderPath | None, Option("Tell how it went to this folder or s3://bucket/prefix.", metavar="URL")
    ] = None
    device_id: Annotated[
        str | None,
        Option("This device's name in reports and rollouts. Default: from its hardware.", metavar="ID"),
    ] = None

    def assignment(
        self, patterns: Sequence[str], destination: Destination, hooks: Hooks, pause: float
    ) -> Assignment:
        """A pull for `device`, else for `target`, else for this machine."""
        if self.offline and not self.allow_stale and self.manifest is None:
            raise BadInput(
                "--offline cannot tell whether a pull is up to date. Drop --no-stale, or add --manifest."
            )
        patterns = list(map(as_typed, patterns))
        query = replace(self.query(), target=self.target, format=destination.format)
        if self.target is not None and self.device is None:
            query = replace(query, runtimes=read_runtimes(self.runtime))
        else:
            query = replace(query, device=find_device(self.device, self.runtime, self.gpu, self.progress))
        device_id = clean_device_id(self.device_id)
        source = self._followed(patterns, destination, query, device_id if self.target is None else None)
        return Assignment(
            source,
            query,
            patterns,
            destination,
            _scope(source.url, None if source.pinned else source.channel, query),
            hooks,
            offline=self.offline,
            may_fall_back=self.allow_stale,
            recheck=self.recheck,
            forget=self.forget,
            progress=self.progress,
            deadline=seconds("--deadline", self.deadline),
            pause=pause,
            reporter=Reporter(None if self.offline else self.report, source.url, device_id, self.progress),
        )

    def _followed(
        self, patterns: Sequence[str], destination: Destination, query: EngineQuery, device_id: str | None
    ) -> ReleaseSource:
        """The store, channel and keys that were given, else those that the destination remembers."""
        record = destination.record.read() if destination.record else DestinationRecord()
        # A folder may have each of its models from another channel.
        origins = (model.origin for model in named(record.placed, patterns))
        followed = sorted({(each.store, each.channel) for each in origins if each.channel})
        if len({channel for _, channel in followed}) > 1 and self.channel is self.manifest is None:
            channels = " and ".join(f'"{channel}"' for _, channel in followed)
            raise BadInput(f"These models in {destination.label} follow {channels}. Add:  --channel NAME")
        known_store, known_channel = followed[0] if followed else (record.store, record.channel)
        store = self.store or os.environ.get("FARM_STORE") or known_store
        channel = known_channel if self.channel is None else self.channel
        if channel is None and record.placed:
            channel = upgrade.followed_channel(
                lambda each: [_scope(address(store), each, query), destination.label]
            )
        channel, keys = DEFAULT_CHANNEL if channel is None else channel, self.keys
        if destination.kind != "folder":
            record = cache_record(address(store), channel).read()
        if record.trust and not keys.trusted and not self.forget:
            keys = trusting(record.trust)
        return ReleaseSource(store, channel, self.manifest, keys, device_id)

    def require_watchable(self) -> None:
        if self.manifest is not None or self.offline:
            raise BadInput("--watch follows a channel, so it cannot go with --manifest or --offline.")


@dataclass(frozen=True)
class PullOptions(Fetching):
    """Which models, where to put them, and what to run around the swap."""

    models: Annotated[str | Iterable[str], Argument("Names or globs.", metavar="MODEL", many=True)]
    _: KW_ONLY
    out: Annotated[FolderPath | None, Option("Copy each model to DIR/<model>/.", metavar="DIR")] = None
    format: Annotated[
        str | None,
        Option("With --out: plain, ultralytics or onnxruntime. Default: as pulled before.", metavar="NAME"),
    ] = None
    triton: Annotated[FolderPath | None, Option("Write a Triton repository.", metavar="DIR")] = None
    health_check: Annotated[
        str | None, Option("Must pass on new files ($FARM_ENGINE) before the swap.", metavar="CMD")
    ] = None
    on_change: Annotated[str | None, Option("Runs after a swap.", metavar="CMD")] = None
    hook_timeout: Annotated[str | float, Option("How long either command may take.", metavar="TIME")] = "5m"


def _scope(store: str, channel: str | None, query: EngineQuery) -> list[object]:
    """What tells one kind of pull from another. A new driver or TensorRT keeps it."""
    wanted = [query.target, query.precisions, query.variants, query.batch_size, query.fastest]
    allowed: list[object] = [query.require_check, query.allow_host_code, query.format.name == "triton"]
    allowed += [] if query.format.name in ("plain", "triton") else [query.format.name]
    device = query.device and [query.device.gpu, query.device.cc]
    runtimes = sorted(query.device.runtimes if query.device else query.runtimes)
    return [store, channel, device, runtimes, *wanted, *allowed]


def _variants(typed: str | None) -> tuple[str, ...]:
    """`default` stands for the job file's shapes, and also for a variant with that name."""
    names = [(name, "") if name == DEFAULT_VARIANT else (name,) for name in split_list(typed)]
    return tuple(name for each in names for name in each) or ("",)
