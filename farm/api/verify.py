"""Checking published engines on this machine's GPUs or a cluster's, with no job file."""

import re
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from farm.compat.failures import as_built, claims, narrowed, what_is_left
from farm.compat.gpus import gpu_model
from farm.config.addresses import graph_address
from farm.config.registry import DEFAULT_JOBS, JobPaths, Registry, load_registry
from farm.deploy.check_summary import inputs_of
from farm.deploy.choose import matching_models
from farm.driver.check_results import CheckResults, fitting, with_checks
from farm.driver.options import Names, PathLike
from farm.driver.pools import Pools, settings_for
from farm.driver.references import References
from farm.driver.runner import TaskRunner
from farm.errors import BadInput, FarmError, NoEngineFits
from farm.graph.info import Source
from farm.graph.sources.resolve import resolve
from farm.planner.requirements import Requirements
from farm.records import Entry, InputKind, Manifest
from farm.scheduler.scheduler import Scheduler
from farm.store.channels import DEFAULT_CHANNEL, Move, Release, move_channel, read_channel, require_writable
from farm.store.leases import writing
from farm.store.signing import KeyPath, load_keys
from farm.store.store import open_store
from farm.store.task_cache import TaskCache
from farm.util.extras import require
from farm.util.progress import Event, Progress, silent
from farm.util.text import split_list, suggest
from farm.worker.options import RunOptions

_REPOSITORY = r"^(hf://[^/]+/[^/@]+)(@(refs/(pr|convert|heads|tags)/)?[^/]+)?"


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found of one entry. `checked` has the level that each compute capability has reached."""

    model: str
    precision: str
    variant: str
    target: str
    checked: dict[str, str]
    error: str | None
    withdrawn: bool
    check_inputs: dict[str, InputKind] = field(default_factory=dict)


@dataclass(frozen=True)
class VerifyResult:
    """What `verify` gives: the entries that it ran, and where the channel stands."""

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
    address: str | None = None,
    wait: str | float = "15m",
    progress: Progress = silent,
) -> VerifyResult:
    """Add this machine's checks to the engines that fit it, and take away what turns out wrong.

    With an `address` the checks are a cluster's, which wakes a node for an engine that fits none.
    """
    require("build", "onnx", "onnxruntime", "psutil")
    direct, keys = open_store(store), load_keys(sign_key, trust)
    options = RunOptions(single_writer=single_writer, wait=wait, rebuild=recheck)
    settings = settings_for(direct, options, address, api_key)
    with (
        settings.driving(direct) as opened,
        writing(opened, progress) as lease,
        closing(Pools(settings, address, progress, on_device=True)) as pools,
    ):
        pools.require_shared_store(lease.key)
        pool = pools.pool
        release = read_channel(opened, channel)
        if release is None:
            raise BadInput(f'Channel "{channel}" of {opened.url} has no release.')
        require_writable(release, channel, keys)
        named, cache = _named(models, release.manifest), TaskCache(opened, keys)
        checks = CheckResults(cache, again=recheck, insist=True)
        runner = TaskRunner(
            lambda: Scheduler(pool, wait=options.wait_seconds, most=None, progress=progress), cache
        )
        references, graphs = References(cache, runner, progress), _SourceFinder(onnx, jobs, api_key, progress)
        found: dict[object, Entry] = {}

        def queue_checks(_: object = None) -> None:
            nodes = pool.nodes()
            fit = [entry for entry in named if any(fitting(as_built(entry), nodes))]
            new = [entry for entry in fit if _identity(entry) not in found]
            checks.load({e.sha256 for e in new} - {e.sha256 for e in found.values()}, named)
            found.update((_identity(entry), entry) for entry in new)
            for entry in fit:
                for task in checks.tasks(as_built(entry), source := graphs.of(entry), nodes):
                    if source:
                        pools.share(source, opened)
                    checks.queue(task, runner, references, progress)

        pool.await_probes(gpus_only=True)
        queue_checks()
        absent = {_node_like(entry) for entry in named if _identity(entry) not in found}
        runner.when_nodes_come(absent if address else (), queue_checks)
        runner.run()
        entries = [entry for entry in named if _identity(entry) in found]
        if not entries:
            has = "; ".join(dict.fromkeys(node.describe() for node in pool.nodes())) or "no node"
            raise NoEngineFits(f"No selected engine runs on {pool.title}, which has {has}.")
        results = {_identity(entry): _verified(entry, checks) for entry in entries}

        def change(current: Release | None) -> Manifest:
            return _updated(current.manifest if current else Manifest(), results, checks)

        moved = move_channel(lease, Move(channel, "verify", change, known=release), keys, progress)
        release = moved or release
    return VerifyResult(release.step.manifest, release.step.sequence, tuple(results.values()))


def _node_like(entry: Entry) -> Requirements:
    """A node of the kind that the engine was built for."""
    place = as_built(entry).built_for
    gpu = None if place.same_cc_compatible or place.ampere_plus or not place.gpu else gpu_model(place.gpu)
    return Requirements(place.runtime, place.version, place.cuda, place.cc, gpu, arch=place.arch)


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


def _verified(entry: Entry, checks: CheckResults) -> VerifyReport:
    """Only a failure on a device that the entry still served is news."""
    failures = checks.failures(entry)
    left = narrowed(checks.applied(as_built(entry)), (record.check for record in failures))
    new = next((record for record in failures if claims(entry, record.check)), None)
    error = checks.explain(entry, new) if new else checks.unfinished(entry)
    if new and left:
        error = f"{error}\nIt stays published only for {what_is_left(left)}."
    if new and (log := checks.log_of(new)):
        error = f"{error}\nFull log:  farm logs {log}"
    failed = {(record.check.cc, record.check.version) for record in failures}
    passed = [check for check in checks.applied(entry).checks if (check.cc, check.version) not in failed]
    return VerifyReport(
        model=entry.model,
        precision=entry.precision,
        variant=entry.variant,
        target=entry.target,
        checked={check.cc: check.level for check in passed},
        error=error,
        withdrawn=left is None,
        check_inputs={check.cc: inputs_of(check, entry) for check in passed},
    )


def _updated(manifest: Manifest, judged: Collection[object], checks: CheckResults) -> Manifest:
    """An engine's failures also count in the slots that were not selected."""

    def checked(entry: Entry) -> Entry | None:
        # An older engine that stays for the devices on which its successor failed must not get more.
        alone = sum(other.slot == entry.slot for other in manifest.engines) == 1
        whole = as_built(entry) if alone else entry
        whole = with_checks(whole, (*whole.checks, *checks.applied(whole).checks))
        return narrowed(whole, (record.check for record in checks.failures(entry)))

    own = [entry for entry in manifest.engines if _identity(entry) in judged]
    others = manifest.with_engines(entry for entry in manifest.engines if _identity(entry) not in judged)
    return manifest.with_engines(
        [*checks.without_failures(others, own).engines, *filter(None, map(checked, own))]
    )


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
        if entry.source.revision:
            # A branch may have moved on since the build.
            address = re.sub(_REPOSITORY, rf"\1@{entry.source.revision}", address)
        graphs = model.onnx if model else {}
        declared = graphs.get(entry.precision) if isinstance(graphs, dict) else graphs
        for candidate in filter(None, (declared, address)):
            with suppress(FarmError):
                source = resolve(candidate, token=self._token, progress=self._progress)
                if source.sha256 == entry.source.sha256:
                    return source
        return None
