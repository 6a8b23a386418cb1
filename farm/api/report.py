"""A release on one page: models against targets, the gaps, and the builds that failed."""

import os
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from farm.api.fleet import read_fleet
from farm.compat.versions import numbers
from farm.config.models import LOCAL
from farm.config.options import Jobs
from farm.config.registry import DEFAULT_JOBS, JobPaths, Registry, load_registry
from farm.errors import BadInput, FarmError, IntegrityError
from farm.records import Entry, Value
from farm.releases.report_html import FailedBuild, Gap, Overview, render
from farm.store.channels import DEFAULT_CHANNEL, read_channel, read_policy
from farm.store.history import release_note
from farm.store.logs import BuildLog, find_logs, log_text
from farm.store.options import (
    Channel,
    ManifestDigest,
    Reading,
    Reports,
)
from farm.store.references import ResolvedManifest, manifest_at, resolve
from farm.store.step_notes import StepNote
from farm.store.store import Store
from farm.util.files import write_atomic
from farm.util.options import Option, takes
from farm.util.progress import Event, Progress

_MOST_LOGS = 50
_LOG_TAIL = 50_000


class ReportResult(Value):
    """The page that was written, and what it found amiss."""

    path: str
    manifest: str | None
    engines: int
    gaps: tuple[Gap, ...]
    failed: tuple[BuildLog, ...]


@dataclass(frozen=True)
class ReportOptions(Reading):
    """The options of `report`."""

    out: Annotated[str | os.PathLike[str], Option("The page to write.", ("--out", "-o"))] = "farm-report.html"
    _: KW_ONLY
    channel: Channel = DEFAULT_CHANNEL
    manifest: ManifestDigest = None
    jobs: Jobs = None
    reports: Reports = None


@takes(ReportOptions)
def report(options: ReportOptions) -> ReportResult:
    """Write one self-contained HTML page. Job files, if there are any, say which engines there should be."""
    opened, path, keys = options.opened, Path(options.out).expanduser(), options.keys
    channel, manifest = options.channel, options.manifest
    found: ResolvedManifest | None = None
    note, policy, fleet = StepNote(), None, None
    if manifest is not None:
        found = manifest_at(opened, manifest)
    elif head := read_channel(opened, channel):
        found = resolve(opened, channel, keys)
        note, policy = release_note(opened, head), read_policy(opened, head)
        try:
            fleet = read_fleet(opened, head, options.reports, None)
        except FarmError as error:
            if options.reports:
                raise
            options.progress(Event("warning", f"The report leaves the fleet out: {error}"))
    engines = found.manifest.engines if found else ()
    registry, failed = _registry(options.jobs, options.progress), _failed_builds(opened, options.progress)
    # A first submit that failed leaves logs to show, and no release.
    if not (found or failed):
        raise BadInput(f'Channel "{channel}" of {opened.url} has no release. Build one:  farm submit')
    models = sorted({*(entry.model for entry in engines), *registry.models, *(log.model for log in failed)})
    targets = sorted({*(entry.target for entry in engines), *(registry.targets.keys() - {LOCAL})})
    overview = Overview(
        title=channel if manifest is None else "Manifest",
        step=found.step if found else None,
        manifest=found.digest if found else None,
        note=note,
        policy=policy,
        models=models,
        targets=targets,
        engines=engines,
        gaps=_gaps(models, targets, engines, registry, failed),
        failures=[FailedBuild(log, _tail(opened, log)) for log in failed[:_MOST_LOGS]],
        failed=len(failed),
        fleet=fleet,
    )
    try:
        write_atomic(path, render(overview).encode(errors="replace"))
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}. Name a file with --out.") from error
    return ReportResult(
        path=str(path),
        manifest=overview.manifest,
        engines=len(engines),
        gaps=tuple(overview.gaps),
        failed=tuple(failed),
    )


def _registry(jobs: JobPaths, progress: Progress) -> Registry:
    try:
        return load_registry(jobs) if jobs or DEFAULT_JOBS.exists() else Registry()
    except BadInput as error:
        if jobs:
            raise
        progress(Event("warning", f"The report leaves the job files out: {error}"))
        return Registry()


def _failed_builds(store: Store, progress: Progress) -> list[BuildLog]:
    """Newest first, without those whose slots have been built since."""
    try:
        logs = [log for log in find_logs(store) if not log.engine]
    except (BadInput, IntegrityError) as error:  # a web server, or a device's rights
        progress(Event("warning", f"The report leaves the logs out: {error}"))
        return []
    built: dict[tuple[str, str, str], str] = defaultdict(str)
    for log in (log for log in reversed(logs) if log.status != "failed"):
        built.update({(log.model, log.precision, target): log.time for target in log.targets})

    def mended(log: BuildLog) -> bool:
        return bool(log.targets) and all(built[log.model, log.precision, t] > log.time for t in log.targets)

    return [log for log in logs if log.status == "failed" and not mended(log)]


def _tail(store: Store, log: BuildLog) -> str:
    try:
        text = log_text(store, log)
    except IntegrityError as error:
        return str(error)
    return text if len(text) <= _LOG_TAIL else f"[The start is left out.]\n{text[-_LOG_TAIL:]}"


def _gaps(
    models: list[str],
    targets: list[str],
    engines: tuple[Entry, ...],
    registry: Registry,
    failed: list[BuildLog],
) -> list[Gap]:
    cells: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in engines:
        cells[entry.model, entry.target].append(entry)
    broken = {(log.model, target) for log in failed for target in log.targets}
    gaps = []
    for model in models:
        config = registry.models.get(model)
        for target in targets:
            declared, present = registry.targets.get(target), cells[model, target]
            # With job files, an empty cell is a gap only if they ask for it.
            asked = declared is not None and config is not None and target in (config.targets or (target,))
            if not present and (asked or config is None):
                reason = "its build failed" if (model, target) in broken else "no engine"
                gaps.append(Gap(model=model, target=target, reason=reason))
            elif present and declared and not any(entry.built_for.ampere_plus for entry in present):
                lacking = set(declared.cc) - {cc for entry in present for cc in entry.built_for.cc}
                if lacking:
                    ccs = ", ".join(sorted(lacking, key=numbers))
                    gaps.append(Gap(model=model, target=target, reason=f"no engine for CC {ccs}"))
    return gaps
