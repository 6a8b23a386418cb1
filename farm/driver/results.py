"""What became of each build, and what the caller is told."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from farm.driver.build_cache import Found
from farm.planner.plan import Build
from farm.records import Entry, SourceRef

Status = Literal["to-build", "built", "cached", "failed", "unschedulable", "external", "skipped"]
FINISHED = ("built", "cached")
FAILURES = ("failed", "unschedulable")


@dataclass(frozen=True)
class BuildReport:
    """`reason` says why a build is not cached, or why it is skipped. `log` is for `farm logs`."""

    model: str
    precision: str
    variant: str
    targets: tuple[str, ...]
    key: str | None
    status: Status
    command: tuple[str, ...] | None
    error: str | None
    reason: str | None
    runtime: str
    version: str
    cc: tuple[str, ...]
    size: int | None
    seconds: float | None
    checked: dict[str, str]
    log: str | None


@dataclass(frozen=True)
class SubmitResult:
    """`held` are the models that stay as they were, because one of their builds failed.

    `exempt` lists by target the submit's defaults that it cannot follow. `job` names a detached submit.
    """

    manifest: str | None = None
    sequence: int | None = None
    builds: tuple[BuildReport, ...] = ()
    channel: str = ""
    moved: bool = False
    held: tuple[str, ...] = ()
    exempt: dict[str, tuple[str, ...]] = field(default_factory=dict)
    job: str | None = None

    @property
    def ok(self) -> bool:
        return all(build.status not in FAILURES for build in self.builds)

    def to_json(self) -> dict[str, Any]:
        return _listed(asdict(self))  # type: ignore[no-any-return]


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, tuple) else value


@dataclass(eq=False)
class BuildState:
    """A build on its way through a submit. `entries` are the slots that its engine would fill."""

    build: Build
    status: Status
    reason: str | None = None
    error: str | None = None
    seconds: float | None = None
    logged: bool = False
    entries: tuple[Entry, ...] = ()

    @property
    def name(self) -> str:
        job, targets = self.build.model, self.build.target_names
        variant = f" {job.variant}" if job.variant else ""
        version = f" {self.build.targets[0].written}" if len(self.build.targets[0].config.version) > 1 else ""
        split = any(len(want.config.cc) > len(self.ccs) for want in self.build.targets)
        ccs = f" (CC {', '.join(self.ccs)})" if split else ""
        return f"{job.config.name} {job.precision}{variant} for {', '.join(targets)}{version}{ccs}"

    @property
    def ccs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(want.cc for want in self.build.targets if want.cc))

    def fail(self, error: str, status: Status = "failed") -> None:
        self.status, self.error = status, error

    def fill(self, found: Found, status: Status) -> None:
        self.status, self.entries = status, tuple(self._entries(found))

    def _entries(self, found: Found) -> Iterator[Entry]:
        job, version = self.build.model, self.build.requirements.version
        for target, written in dict.fromkeys((want.config.name, want.written) for want in self.build.targets):
            yield Entry(
                **{**dict(found.engine), "command": found.recipe.command()},
                model=job.config.name,
                precision=job.precision,
                variant=job.variant,
                target=target,
                target_version=written,
                rank=job.rank,
                key=found.recipe.key(version),
                source=SourceRef(
                    address=job.source.address, revision=job.source.revision, sha256=job.source.sha256
                ),
                request={name: digest[:12] for name, digest in found.recipe.parts.items()},
                files=job.files,
                verify=job.verify,
                unchecked=tuple(
                    want.cc for want in self.build.targets if want.cc and want.config.name == target
                ),
            )

    def report(self) -> BuildReport:
        build, entry = self.build, self.entries[0] if self.entries else None
        key = entry.key if entry else build.key
        return BuildReport(
            model=build.model.config.name,
            precision=build.model.precision,
            variant=build.model.variant,
            targets=build.target_names,
            key=key,
            status=self.status,
            command=entry.command if entry else build.recipe.command() if build.recipe else None,
            error=self.error,
            reason=self.reason,
            runtime=build.requirements.runtime,
            version=build.requirements.version,
            cc=self.ccs,
            size=entry.size if entry else None,
            seconds=self.seconds,
            checked={check.cc: check.level for check in entry.checks} if entry else {},
            log=key[:12] if key and self.logged else None,
        )
