"""What became of each build, and what the caller is told."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from farm.deploy.check_summary import CheckSummary, inputs_of
from farm.driver.entries import entries_for, request_of
from farm.graph.info import Rewrites
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import Analysis, AnalysisRecord, EngineArtifact, Entry, InputKind, Tuning, Value
from farm.worker.tasks import Failed, Unschedulable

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
class SubmitResult:
    """What a plan or a submit gives: its builds, and where the channel stands.

    `held` are the models that stay as they were, because one of their builds failed.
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

    @property
    def ok(self) -> bool:
        return all(build.status not in FAILURES for build in self.builds)

    def to_json(self) -> dict[str, Any]:
        return _listed(asdict(self))  # type: ignore[no-any-return]


def _listed(value: Any) -> Any:
    if isinstance(value, Value):
        return value.to_json()
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    return [_listed(item) for item in value] if isinstance(value, tuple) else value


@dataclass(eq=False)
class BuildState:
    """A build on its way through a submit. `entries` are the slots that its engine would fill.

    `released` is what the checks leave of them. `awaited_analysis` is the key of one that it still lacks,
    and `unsound` is the one that found the graph at fault. While it `awaits_tuning`, it is not
    checked, as another engine may take its place.
    """

    build: Build
    status: Status
    reason: str | None = None
    error: str | None = None
    seconds: float | None = None
    log: str | None = None
    entries: tuple[Entry, ...] = ()
    released: tuple[Entry, ...] = ()
    analysis: Analysis | None = None
    awaited_analysis: str | None = None
    unsound: AnalysisRecord | None = None
    awaits_tuning: bool = False
    untuned: str | None = None

    @property
    def name(self) -> str:
        model, targets = self.build.model, self.build.target_names
        variant = f" {model.variant}" if model.variant else ""
        version = f" {self.build.targets[0].written}" if len(self.build.targets[0].config.version) > 1 else ""
        split = any(len(target.config.cc) > len(self.ccs) for target in self.build.targets)
        ccs = f" (CC {', '.join(self.ccs)})" if split else ""
        candidate = f" [{self.build.candidate}]" if self.build.candidate else ""
        return f"{model.name} {model.precision}{variant} for {', '.join(targets)}{version}{ccs}{candidate}"

    @property
    def ccs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(target.cc for target in self.build.targets if target.cc))

    @property
    def kept_fp32(self) -> tuple[str, ...]:
        return self.analysis.kept_fp32 if self.analysis else ()

    @property
    def tuning(self) -> Tuning | None:
        return self.entries[0].tuning if self.entries else None

    def set_tuning(self, tuning: Tuning | None) -> None:
        """A tuned entry has the plain build's `request`, which is what the next job file is held against."""
        assert self.build.recipe is not None
        changes = {"tuning": tuning, "request": request_of(self.build.recipe)} if tuning else {"tuning": None}
        self.entries = tuple(entry.model_copy(update=changes) for entry in self.entries)

    def take(self, candidate: "BuildState", tuning: Tuning | None) -> None:
        """Go on with a candidate's engine, or with its failure."""
        self.status, self.error, self.log = candidate.status, candidate.error, candidate.log
        self.entries, self.analysis, self.seconds = candidate.entries, candidate.analysis, candidate.seconds
        self.set_tuning(tuning)

    def set_analysis(self, analysis: Analysis | None) -> None:
        self.analysis = analysis
        self.entries = tuple(entry.model_copy(update={"analysis": analysis}) for entry in self.entries)

    def fail(self, error: str) -> None:
        self.status, self.error, self.released = "failed", error, ()

    def refuse(self, result: Failed | Unschedulable) -> None:
        """Take the result of a task that gave no record."""
        self.status, self.error = "failed" if isinstance(result, Failed) else "unschedulable", result.error

    def fill(self, engine: EngineArtifact, recipe: Recipe, status: Status) -> None:
        """Take an engine and the recipe that gave it, which may cover more GPUs than were asked for."""
        self.status, self.entries = status, entries_for(self.build, engine, recipe)
        # Where the analysis chose the types, the engine's own is the true one.
        self.set_analysis(engine.analysis if recipe.analysis else self.analysis or engine.analysis)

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
            cc=self.ccs,
            size=entry.size if entry else None,
            seconds=self.seconds,
            checked={check.cc: check.level for check in entry.checks} if entry else {},
            log=self.log,
            check_inputs={check.cc: inputs_of(check, entry) for check in entry.checks} if entry else {},
            analysis=self.analysis,
            tuning=self.tuning,
            untuned="a submit will time its candidates"
            if self.awaits_tuning and not self.error
            else self.untuned,
            weights=build.model.source.info.weights,
            repairs=(*(["open_batch"] if rewrites.open_batch else ()), *rewrites.repairs),
        )
