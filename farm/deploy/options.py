"""The options of a pull, as the caller typed them, and the puller that they describe."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from farm.compat.device import Device, DeviceLike, Runtimes, read_runtimes
from farm.compat.precisions import clean_precision
from farm.config.devices import read_device
from farm.deploy.choose import DEFAULT_VARIANT, EngineQuery
from farm.deploy.puller import Puller
from farm.deploy.release_source import ReleaseSource
from farm.errors import BadInput
from farm.records import Level
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import Trusted, load_keys
from farm.store.store import StoreLike
from farm.util.progress import Progress, silent
from farm.util.text import parse_duration, split_list

DEFAULT_DEADLINE, DEFAULT_INTERVAL, DEFAULT_HOOK_TIMEOUT = "10s", "60s", "5m"
_LEVELS: dict[str, Level] = {"loaded": "loaded", "compared": "compared"}


def seconds(option: str, duration: str | float) -> float:
    try:
        parsed = parse_duration(duration)
    except BadInput as error:
        raise BadInput(f"{option}: {error}") from None
    if parsed <= 0:
        raise BadInput(f"{option} is {duration}. Give a time above 0, like 30s.")
    return parsed


def find_device(device: DeviceLike | None, runtime: Runtimes | None, gpu: int, progress: Progress) -> Device:
    """The device that was described, else this machine. `runtime` takes the place of its runtimes."""
    runtimes = read_runtimes(runtime)
    if device is None:
        from farm.system.probe import probe_device

        return probe_device(gpu, runtimes, progress)
    described = read_device(device)
    return described.model_copy(update={"runtimes": runtimes}) if runtimes else described


@dataclass(frozen=True)
class PullOptions:
    """The options that `pull`, `load` and `coverage` share: which release, which engine, which device."""

    store: StoreLike = None
    channel: str = DEFAULT_CHANNEL
    manifest: str | None = None
    trust: Trusted = None

    precision: str | Iterable[str] | None = None
    variant: str | None = None
    batch_size: int | None = None
    allow_host_code: bool = False
    require_check: str | None = None
    fastest: bool = False

    device: DeviceLike | None = None
    target: str | None = None
    runtime: Runtimes | None = None
    gpu: int = 0

    offline: bool = False
    allow_stale: bool = True
    recheck: bool = False
    deadline: str | float = DEFAULT_DEADLINE
    progress: Progress = silent

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "PullOptions":
        """The options among a function's arguments. Iterators are read now, so that they last."""
        given: dict[str, Any] = {
            name: tuple(value) if isinstance(value, Iterator) else value
            for name, value in arguments.items()
            if name in {field.name for field in fields(cls)}
        }
        return cls(**given)

    def source(self) -> ReleaseSource:
        if self.offline and not self.allow_stale and self.manifest is None:
            raise BadInput(
                "--offline cannot tell whether a pull is up to date. Drop --no-stale, or add --manifest."
            )
        return ReleaseSource(self.store, self.channel, self.manifest, load_keys(trust=self.trust))

    def query(self) -> EngineQuery:
        """All that is wanted of an engine, whatever the device."""
        if self.batch_size is not None and self.batch_size < 1:
            raise BadInput(f"--batch-size is {self.batch_size}. Give 1 or more.")
        level = _LEVELS.get((self.require_check or "").strip().lower())
        if self.require_check and level is None:
            raise BadInput(f'--require-check is "{self.require_check}". Give loaded or compared.')
        return EngineQuery(
            target=self.target,
            precisions=tuple(dict.fromkeys(map(clean_precision, split_list(self.precision)))),
            variants=_variants(self.variant),
            batch_size=self.batch_size,
            allow_host_code=self.allow_host_code,
            require_check=level,
            fastest=self.fastest,
        )

    def puller(self, *, classic_only: bool = False, stop: threading.Event | None = None) -> Puller:
        """A puller for `device`, else for `target`, else for this machine."""
        source, query = self.source(), replace(self.query(), classic_only=classic_only)
        if self.target is not None and self.device is None:
            query = replace(query, runtimes=read_runtimes(self.runtime))
        else:
            query = replace(query, device=find_device(self.device, self.runtime, self.gpu, self.progress))
        deadline = seconds("--deadline", self.deadline)
        return Puller(
            source, query, self.offline, self.allow_stale, self.recheck, self.progress, deadline, stop
        )

    def require_watchable(self) -> None:
        if self.manifest is not None or self.offline:
            raise BadInput("--watch follows a channel, so it cannot go with --manifest or --offline.")


def _variants(typed: str | None) -> tuple[str, ...]:
    """`default` stands for the job file's shapes, and also for a variant with that name."""
    names = [(name, "") if name == DEFAULT_VARIANT else (name,) for name in split_list(typed)]
    return tuple(name for each in names for name in each) or ("",)
