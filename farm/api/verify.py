"""Checking published engines on this machine's GPUs, with no Ray and no job file."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from farm.config.addresses import graph_address
from farm.config.registry import DEFAULT_JOBS, JobPaths, Registry, load_registry
from farm.deploy.choose import matching_models
from farm.driver.check_cache import CheckCache, fitting, with_checks
from farm.driver.options import Names, PathLike
from farm.errors import BadInput, FarmError, NoEngineFits
from farm.graph.info import Source
from farm.graph.sources.resolve import resolve
from farm.records import Entry, Manifest
from farm.scheduler.pool import LocalPool
from farm.scheduler.scheduler import Scheduler
from farm.store.channels import DEFAULT_CHANNEL, Release, move_channel, read_channel, require_writable
from farm.store.failed_checks import stands
from farm.store.leases import writing
from farm.store.signing import KeyPath, load_keys
from farm.store.store import open_store
from farm.util.extras import require
from farm.util.progress import Event, Progress, silent
from farm.util.text import split_list, suggest
from farm.worker.tasks import CheckTask, Result, RunSettings, Task


@dataclass(frozen=True)
class VerifyReport:
    """`checked` has the level that each compute capability has reached."""

    model: str
    precision: str
    variant: str
    target: str
    checked: dict[str, str]
    error: str | None
    withdrawn: bool


@dataclass(frozen=True)
class VerifyResult:
    manifest: str
    sequence: int
    engines: tuple[VerifyReport, ...]

    @property
    def ok(self) -> bool:
        return not any(engine.error for engine in self.engines)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "engines": [asdict(engine) for engine in self.engines]}


def verify(
    models: Names = "all",
    *,
    store: PathLike | None = None,
    channel: str = DEFAULT_CHANNEL,
    onnx: PathLike | None = None,
    jobs: JobPaths = None,
    api_key: str | None = None,
    recheck: bool = False,
    single_writer: bool = False,
    sign_key: KeyPath | None = None,
    trust: KeyPath | Iterable[KeyPath] | None = None,
    progress: Progress = silent,
) -> VerifyResult:
    """Add this machine's checks to the engines that fit it, and withdraw those that turn out wrong."""
    require("build", "onnx", "onnxruntime", "psutil")
    opened, keys = open_store(store, single_writer=single_writer), load_keys(sign_key, trust)
    with (
        writing(opened, progress) as lease,
        closing(LocalPool(RunSettings(opened.url, token=api_key))) as pool,
    ):
        release = read_channel(opened, channel)
        if release is None:
            raise BadInput(f'Channel "{channel}" of {opened.url} has no release.')
        require_writable(release, channel, keys)
        entries = [entry for entry in _named(models, release.manifest) if any(fitting(entry, pool.nodes()))]
        if not entries:
            raise NoEngineFits(
                f"No selected engine runs on this machine, which has {pool.nodes()[0].describe()}."
            )
        check_cache = CheckCache(opened, keys, again=recheck, insist=True)
        check_cache.load({entry.sha256 for entry in entries}, entries)

        def finished(task: Task, result: Result) -> None:
            assert isinstance(task, CheckTask)
            check_cache.record(task, result)
            progress(Event("check", task.name, finished=True, detail=result.summary))

        scheduler = Scheduler(pool, finished, wait=0, most=None, progress=progress)
        graphs = _SourceFinder(onnx, jobs, api_key, progress)
        for entry in entries:
            for ticket in check_cache.tickets(entry, graphs.of(entry), pool.nodes()):
                scheduler.add(ticket)
        scheduler.run()
        results = {_identity(entry): _verified(entry, check_cache) for entry in entries}

        def change(current: Release | None) -> Manifest:
            manifest = current.manifest if current else Manifest()
            return manifest.with_engines(_updated(manifest, results, check_cache))

        release = move_channel(lease, channel, change, action="verify", keys=keys, known=release) or release
    return VerifyResult(release.step.manifest, release.step.sequence, tuple(results.values()))


def _identity(entry: Entry) -> object:
    return entry.slot, entry.sha256


def _named(models: Names, manifest: Manifest) -> list[Entry]:
    names: set[str] = set()
    for pattern in split_list(models) or ("all",):
        found = matching_models("*" if pattern == "all" else pattern, manifest.engines)
        if not found:
            known = {entry.model for entry in manifest.engines}
            raise BadInput(f'The channel has no model "{pattern}". {suggest(pattern, known)}')
        names.update(found)
    return [entry for entry in manifest.engines if entry.model in names]


def _verified(entry: Entry, check_cache: CheckCache) -> VerifyReport:
    failure = check_cache.failure(entry)
    checks = [
        check for check in check_cache.applied(entry).checks if not failure or check.cc != failure.check.cc
    ]
    error = check_cache.explain(entry, failure) if failure else check_cache.unfinished(entry)
    checked: dict[str, str] = {check.cc: check.level for check in checks}
    return VerifyReport(
        entry.model, entry.precision, entry.variant, entry.target, checked, error, bool(failure)
    )


def _updated(
    manifest: Manifest, results: dict[object, VerifyReport], check_cache: CheckCache
) -> Iterator[Entry]:
    """An engine that failed also leaves the slots that were not selected."""
    failed = {
        e.sha256: check_cache.failure(e)
        for e in manifest.engines
        if _identity(e) in results and results[_identity(e)].withdrawn
    }
    for entry in manifest.engines:
        result, failure = results.get(_identity(entry)), failed.get(entry.sha256)
        if result is None:
            if not (failure and stands(failure.check, entry)):
                yield entry
        elif not result.withdrawn:
            yield with_checks(entry, (*entry.checks, *check_cache.applied(entry).checks))


class _SourceFinder:
    """An entry's graph is whichever has its hash: `--onnx`, the job file's, or the one at its address."""

    def __init__(self, onnx: PathLike | None, jobs: JobPaths, token: str | None, progress: Progress) -> None:
        self._token, self._progress = token, progress
        self._registry = load_registry(jobs) if jobs or DEFAULT_JOBS.is_dir() else Registry()
        self._given = (
            resolve(graph_address(str(onnx), Path()), token=token, progress=progress) if onnx else None
        )
        self._found: dict[str, Source | None] = {self._given.sha256: self._given} if self._given else {}

    def of(self, entry: Entry) -> Source | None:
        if entry.source is None:
            return None
        if entry.source.sha256 not in self._found:
            self._found[entry.source.sha256] = found = self._search(entry)
            if found is None:
                advice = "--onnx is another graph" if self._given else "give it with --onnx"
                self._progress(
                    Event("warning", f"{entry.model} cannot be compared without its graph; {advice}.")
                )
        return self._found[entry.source.sha256]

    def _search(self, entry: Entry) -> Source | None:
        assert entry.source is not None
        model, address = self._registry.models.get(entry.model), entry.source.address
        if entry.source.revision and "@" not in address:
            *repository, path = address.split("/", 4)
            address = f"{'/'.join(repository)}@{entry.source.revision}/{path}"
        graphs = model.onnx if model else {}
        declared = graphs.get(entry.precision) if isinstance(graphs, dict) else graphs
        for candidate in filter(None, (declared, address)):
            with suppress(FarmError):
                source = resolve(candidate, token=self._token, progress=self._progress)
                if source.sha256 == entry.source.sha256:
                    return source
        return None
