"""What became of each build, and what the caller is told."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from farm.deploy.check_summary import CheckSummary, inputs_of
from farm.driver.entries import entries_for, request_of
from farm.graph.info import Rewrites
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import (
    Analysis,
    AnalysisRecord,
    CheckRecord,
    EngineArtifact,
    Entry,
    InputKind,
    Tuning,
    Value,
)
from farm.worker.tasks import Failed, Result, Unschedulable

Status = Literal["to-build", "built", "cached", "failed", "unschedulable", "external", "skipped"]
FINISHED = ("built", "cached")
FAILURES = ("failed", "unschedulable")


@dataclass(frozen=True)
class BuildReport:
    """What became of one build. `reason` says why it is not cached, or skipped. `log` is for `farm logs`.

    `repairs` are the passes that let TensorRT take the graph. `weights` and `tuning` are those of its
    entries. `untuned` says why a build that was to be tuned is not, or not yet.
    """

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
    check_inputs: dict[str, InputKind] = field(default_factory=dict)
    analysis: Analysis | None = None
    weights: str | None = None
    repairs: tuple[str, ...] = ()
    tuning: Tuning | None = None
    untuned: str | None = None


@dataclass(frozen=True)
class FaultyEngine:
    """A published engine that was found wrong, in a channel that the run's own step did not take it from.

    Unless it was `withdrawn`, the channel still serves it: `reason` says why, and `command` takes it out.
    """

    channel: str
    model: str
    precision: str
    target: str
    sha256: str
    withdrawn: bool
    reason: str | None = None
    command: str | None = None


@dataclass(frozen=True)
class SubmitResult:
    """What a plan or a submit gives: its builds, and where the channel stands.

    `held` are the models that stay as they were, with their parts, because one of their builds failed.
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
    checks: CheckSummary = field(default_factory=CheckSummary)
    faulty: tuple[FaultyEngine, ...] = ()

    @property
    def ok(self) -> bool:
        built = all(build.status not in FAILURES for build in self.builds)
        return built and all(engine.withdrawn for engine in self.faulty)

    def to_json(self) -> dict[str, Any]:
        return _listed(asdict(self))  # type: ignore[no-any-return]


def _listed(value: Any) -> Any:
    if isinstance(value, Value):
        return value.to_json()
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, tuple) else value


@dataclass(frozen=True, eq=False)
class BuildOutcome:
    """What has become of a build so far. Each step of a submit takes one and gives the next.

    `entries` are the slots that its engine would fill, and `released` is what the `checks` leave of them.
    `refusal` is the analysis that found its graph at fault. `passed_over` has the engines that tuning tried.
    `withheld` says for want of which other part some of a part's engines are not released.
    """

    build: Build
    status: Status
    reason: str | None = None
    error: str | None = None
    seconds: float | None = None
    log: str | None = None
    entries: tuple[Entry, ...] = ()
    analysis: Analysis | None = None
    refusal: AnalysisRecord | None = None
    untuned: str | None = None
    passed_over: tuple[Entry, ...] = ()
    checks: tuple[Result[CheckRecord], ...] = ()
    released: tuple[Entry, ...] = ()
    withheld: str | None = None

    @property
    def tuning(self) -> Tuning | None:
        return self.entries[0].tuning if self.entries else None

    def with_engine(self, engine: EngineArtifact, recipe: Recipe) -> "BuildOutcome":
        """Where the analysis chose the engine's types, the engine's own is the true one."""
        analysis = engine.analysis if recipe.analysis else self.analysis or engine.analysis
        return replace(self, entries=entries_for(self.build, engine, recipe)).with_analysis(analysis)

    def with_engine_of(self, candidate: "BuildOutcome") -> "BuildOutcome":
        """Go on with a candidate's engine, or with its failure."""
        return replace(candidate, build=self.build, reason=self.reason, untuned=self.untuned)

    def with_analysis(self, analysis: Analysis | None) -> "BuildOutcome":
        return replace(self, analysis=analysis, entries=self._entries_with(analysis=analysis))

    def with_tuning(self, tuning: Tuning | None) -> "BuildOutcome":
        """A tuned entry has the plain build's `request`, which is what the next job file is held against."""
        assert self.build.recipe is not None
        entries = self._entries_with(tuning=tuning, request=request_of(self.build.recipe))
        return replace(self, entries=entries) if tuning else self

    def failed(self, error: str) -> "BuildOutcome":
        return replace(self, status="failed", error=error)

    def ended_by(self, result: Failed | Unschedulable) -> "BuildOutcome":
        """Take the result of a task that gave no record."""
        status: Status = "failed" if isinstance(result, Failed) else "unschedulable"
        return replace(self, status=status, error=result.error)

    def _entries_with(self, **changes: object) -> tuple[Entry, ...]:
        return tuple(entry.model_copy(update=changes) for entry in self.entries)

    def report(self) -> BuildReport:
        build, entry = self.build, next(iter(self.released or self.entries), None)
        key = entry.key if entry else build.key
        rewrites = build.recipe.rewrites if build.recipe else Rewrites()
        return BuildReport(
            model=build.model.name,
            precision=build.model.precision,
            variant=build.model.variant,
            targets=build.target_names,
            key=key,
            status=self.status,
            command=entry.command if entry else build.recipe.command() if build.recipe else None,
            error=self.error,
            reason=self.reason,
            runtime=build.targets[0].runtime,
            version=build.requirements.version,
            cc=build.ccs,
            size=entry.size if entry else None,
            seconds=self.seconds,
            checked={check.cc: check.level for check in entry.checks} if entry else {},
            log=self.log,
            check_inputs={check.cc: inputs_of(check, entry) for check in entry.checks} if entry else {},
            analysis=self.analysis,
            tuning=self.tuning,
            untuned=self.untuned,
            weights=build.model.source.info.weights,
            repairs=(*(["open_batch"] if rewrites.open_batch else ()), *rewrites.repairs),
        )
