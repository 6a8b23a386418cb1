"""Analysing graphs on this machine's CPU, as a submit does before it builds."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from farm.driver.engine import analyse
from farm.driver.options import BuildOptions, PathLike, SubmitOptions
from farm.driver.pools import Pools
from farm.driver.resolve import resolve_submit, upload_files
from farm.driver.results import BuildOutcome
from farm.driver.run import running
from farm.errors import BadInput, FarmError
from farm.graph.sources.resolve import materialise
from farm.records import Analysis, Value, ranges_of
from farm.store.store import Store
from farm.util.extras import require
from farm.util.files import replacing
from farm.util.options import Option, takes, values_of
from farm.util.progress import Event
from farm.worker.settings import RunSettings


class AnalysisReport(Value):
    """One model at one precision. `reason` says why it was skipped, and `path` is its graph under `out`.

    It is "unmeasured" if the CPU could not run it. The analysis's `note` then says why.
    """

    model: str
    precision: str
    variant: str
    status: Literal["passed", "unmeasured", "failed", "skipped"]
    analysis: Analysis | None = None
    error: str | None = None
    reason: str | None = None
    path: Path | None = None


class AnalyzeResult(Value):
    """What `analyze` found."""

    analyses: tuple[AnalysisReport, ...]

    @property
    def ok(self) -> bool:
        return all(report.status != "failed" for report in self.analyses)


@dataclass(frozen=True, kw_only=True)
class AnalyzeOptions(BuildOptions):
    """The options of `analyze`."""

    out: Annotated[
        PathLike | None,
        Option("Write each graph, as TensorRT gets it, to DIR/<model>/<precision>/.", metavar="DIR"),
    ] = None
    rebuild: Annotated[bool, Option("Analyse even what is cached.")] = False


@takes(AnalyzeOptions)
def analyze(asked: AnalyzeOptions) -> AnalyzeResult:
    """Measure each selected graph in each precision, with no Ray, TensorRT or GPU.

    The results are cached in the store, where a submit finds them. With `out`, the graph that TensorRT
    is given is written to `out/<model>/<precision>/model.onnx`.
    """
    options = SubmitOptions(**values_of(asked, BuildOptions), rebuild=asked.rebuild)
    require("build", "onnx", "onnxruntime", "psutil")
    direct, keys, progress, out = options.opened, options.keys, options.progress, asked.out
    resolved = resolve_submit(options, progress, publishes=False)
    # Where a model's targets differ, the converted graph is the one to measure.
    ranked = sorted(
        resolved.builds, key=lambda b: (bool(b.recipe), bool(b.recipe and b.recipe.rewrites.precision))
    )
    chosen = set({(build.model.name, build.model.precision): build for build in ranked}.values())
    wanted = [BuildOutcome(b, "to-build" if b.recipe else "skipped") for b in resolved.builds if b in chosen]
    pools = Pools(
        RunSettings(direct.url, resolved.options, token=options.api_key), None, progress, on_device=True
    )
    with running(pools, direct, keys, progress) as run:
        upload_files(resolved, run.store)
        outcomes = run.complete(run.gather(analyse(run, outcome) for outcome in wanted))
    reports = []
    for outcome in outcomes:
        if not outcome.error and (outcome.analysis or out is not None):
            outcome = _confirm_rewrites(outcome, options)
        report = _report(outcome)
        if out is not None and outcome.build.recipe and not report.error:
            path = Path(out).expanduser().absolute() / report.model / report.precision / "model.onnx"
            _write_graph(outcome, path, options, direct)
            report = report.model_copy(update={"path": path})
        reports.append(report)
    return AnalyzeResult(analyses=tuple(reports))


def _confirm_rewrites(outcome: BuildOutcome, options: SubmitOptions) -> BuildOutcome:
    """What a build does first. It depends on the whole profile, and so is no part of the shared analysis."""
    source, recipe = outcome.build.model.source, outcome.build.recipe
    if recipe is None or not (recipe.rewrites.open_batch or recipe.rewrites.repairs):
        return outcome
    from farm.graph.equivalence import confirm_rewrites

    graph = materialise(source, token=options.api_key, progress=options.progress)
    try:
        if doubt := confirm_rewrites(graph, source, recipe.rewrites, recipe.profiles[0]):
            options.progress(Event("warning", f"{outcome.build.model.name}: {doubt}"))
    except FarmError as error:
        return outcome.failed(str(error))
    return outcome


def _report(outcome: BuildOutcome) -> AnalysisReport:
    model = outcome.build.model
    skipped = outcome.build.skipped or (None if model.config.analyze else "its job file has analyze: false")
    unfinished = None if skipped or outcome.analysis else "Its analysis did not finish."
    error = outcome.error or unfinished
    unmeasured = outcome.analysis and not outcome.analysis.ran
    return AnalysisReport(
        model=model.name,
        precision=model.precision,
        variant=model.variant,
        status="failed" if error else "skipped" if skipped else "unmeasured" if unmeasured else "passed",
        analysis=outcome.analysis,
        error=error,
        reason=skipped,
    )


def _write_graph(outcome: BuildOutcome, path: Path, options: SubmitOptions, store: Store) -> None:
    from farm.graph.inspect import read_summary
    from farm.graph.rewrite_cache import as_analysed

    source, recipe = outcome.build.model.source, outcome.build.recipe
    assert recipe is not None
    original = materialise(source, token=options.api_key, progress=options.progress)
    if path.exists() and path.samefile(original):
        raise BadInput(f"--out would overwrite the graph {original} itself. Choose another folder.")
    with tempfile.TemporaryDirectory() as folder:
        ranges = None
        if blob := ranges_of(outcome.analysis):
            store.get_file(blob.sha256, ranges := Path(folder, "ranges.json"))
        graph = as_analysed(original, source.sha256, recipe.rewrites, outcome.analysis, ranges)
    data = read_summary(graph, str(graph)).info.data_files
    try:
        for origin, copy in [*((graph.parent / name, path.parent / name) for name in data), (graph, path)]:
            with replacing(copy) as temporary:
                shutil.copyfile(origin, temporary)
    except OSError as error:
        raise FarmError(f"{path.parent} cannot be written: {error.strerror or error}.") from error
