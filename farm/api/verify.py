"""Checking published engines on this machine's GPUs or a cluster's, with no job file."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from farm.checks.due import gpus_for
from farm.checks.faults import Faults
from farm.checks.narrowing import as_built, claims, narrowed, what_is_left, with_checks
from farm.checks.verdicts import Verdicts, explain
from farm.compat.gpus import gpu_model
from farm.config.addresses import HUB_REPOSITORY, graph_address
from farm.config.options import ApiKey, Jobs
from farm.config.registry import DEFAULT_JOBS, JobPaths, Registry, load_registry
from farm.deploy.check_summary import inputs_of
from farm.deploy.choose import select_models
from farm.driver.check import Checks, check_at_hand, log_of, unfinished
from farm.driver.options import Names, PathLike
from farm.driver.pools import Pools
from farm.driver.results import FaultyEngine
from farm.driver.run import Run, running
from farm.driver.withdraw import withdraw_everywhere
from farm.errors import BadInput, FarmError, NoEngineFits
from farm.graph.info import Source
from farm.graph.sources.resolve import resolve
from farm.planner.requirements import Requirements
from farm.records import Entry, InputKind, Manifest
from farm.store.channels import DEFAULT_CHANNEL, Move, Release, move_channel
from farm.store.options import Channel, Writing
from farm.util.extras import require
from farm.util.hashing import hash_file
from farm.util.options import Option, takes
from farm.util.progress import Event, Progress
from farm.util.text import split_list
from farm.worker.options import DEFAULT_WAIT, RunOptions, Wait
from farm.worker.settings import RunSettings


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
    faulty: tuple[FaultyEngine, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(each.error for each in self.engines) and all(each.withdrawn for each in self.faulty)

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            **{name: [*map(asdict, getattr(self, name))] for name in ("engines", "faulty")},
        }


@dataclass(frozen=True)
class VerifyOptions(Writing):
    """The options of `verify`."""

    models: Names = "all"
    _: KW_ONLY
    channel: Channel = DEFAULT_CHANNEL
    onnx: Annotated[PathLike | None, Option("The graph, if it is not where the entry says.")] = None
    jobs: Jobs = None
    api_key: ApiKey = field(default=None, repr=False)
    recheck: Annotated[bool, Option("Check even what has a verdict.")] = False
    address: Annotated[str | None, Option("Check on the GPUs of this Ray cluster instead.")] = None
    wait: Wait = DEFAULT_WAIT


@takes(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyResult:
    """Add this machine's checks to the engines that fit it, and take away what turns out wrong.

    With an `address` the checks are a cluster's, which wakes a node for an engine that fits none.
    """
    require("build", "onnx", "onnxruntime", "psutil")
    opened, keys = options.opened, options.keys
    for_nodes = RunOptions(
        channel=options.channel,
        single_writer=options.single_writer,
        wait=options.wait,
        rebuild=options.recheck,
        require_check="compared",
    )
    pools = Pools(
        RunSettings(opened.url, for_nodes, token=options.api_key),
        options.address,
        options.progress,
        on_device=True,
    )
    with running(pools, opened, keys, options.progress) as run:
        if run.before is None:
            raise BadInput(f'Channel "{options.channel}" of {opened.url} has no release.')
        engines = run.before.manifest.engines
        names = select_models(split_list(options.models) or ("all",), engines, "The channel")
        named = [entry for entry in engines if entry.model in names]
        graphs = _SourceFinder(
            options.onnx, options.jobs, options.api_key, options.progress, is_signed=bool(keys.trusted)
        )
        pools.pool.await_probes(gpus_only=True)
        checks = run.complete(run.gather(_check(run, entry, graphs) for entry in named))
        checked = [(entry, made) for entry, made in zip(named, checks, strict=True) if made is not None]
        if not checked:
            has = "; ".join(dict.fromkeys(node.describe() for node in pools.pool.nodes())) or "no node"
            raise NoEngineFits(f"No selected engine runs on {pools.pool.title}, which has {has}.")
        entries = [entry for entry, _ in checked]

        def change(current: Release | None) -> Manifest:
            return _updated(current.manifest if current else Manifest(), entries, run.verdicts)

        assert run.lease is not None
        fields = Faults(run.verdicts, entries).step_fields(run.before.manifest)
        move = Move(options.channel, "verify", change, details=fields.copy, known=run.before)
        moved = move_channel(run.lease, move, keys, options.progress)
        step = (moved or run.before).step
        reports = tuple(_verified(entry, made, run.verdicts) for entry, made in checked)
        faulty = withdraw_everywhere(run, Faults(run.verdicts, entries))
    return VerifyResult(step.manifest, step.sequence, reports, faulty)


async def _check(run: Run, entry: Entry, graphs: "_SourceFinder") -> Checks | None:
    """Check an entry on the nodes at hand, and on those that join later. None if it runs on no node."""
    whole = as_built(entry)

    def fits() -> bool:
        return any(gpus_for(whole, run.pools.pool.nodes()))

    async def at_hand() -> Checks:
        if not fits():
            return ()
        await run.load_verdicts(entry.sha256)
        return await check_at_hand(run, [whole], graphs.of(entry), anywhere=True)

    if run.pools.is_remote and not fits():
        await run.node_for(_node_like(entry))
    fitted, checks = fits(), await at_hand()
    await run.late_gpus()
    checks += await at_hand()
    return checks if fitted or fits() else None


def _node_like(entry: Entry) -> Requirements:
    """A node of the kind that the engine was built for."""
    place = as_built(entry).built_for
    gpu = None if place.same_cc_compatible or place.ampere_plus or not place.gpu else gpu_model(place.gpu)
    return Requirements(place.runtime, place.version, place.cuda, place.cc, gpu, arch=place.arch)


def _verified(entry: Entry, checks: Checks, verdicts: Verdicts) -> VerifyReport:
    """Only a failure on a device that the entry still served is news."""
    failures = verdicts.failures(entry)
    left = narrowed(as_built(entry), (record.check for record in failures))
    new = next((record for record in failures if claims(entry, record.check)), None)
    error = explain(new, entry) if new else unfinished(checks)
    if new and left:
        error = f"{error}\nIt stays published only for {what_is_left(left)}."
    if new and entry.whole:
        error = f'{error}\nThe other parts of "{entry.whole_name}" go with it.'
    if new and (log := log_of(new, checks)):
        error = f"{error}\nFull log:  farm logs {log}"
    failed = {(record.check.cc, record.check.version) for record in failures}
    passed = [check for check in verdicts.applied(entry).checks if (check.cc, check.version) not in failed]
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


def _updated(manifest: Manifest, checked: Sequence[Entry], verdicts: Verdicts) -> Manifest:
    """An engine's failures also count in the slots that were not selected."""
    own, slots = {(entry.slot, entry.sha256) for entry in checked}, Counter(e.slot for e in manifest.engines)

    def with_passes(entry: Entry) -> Entry:
        if (entry.slot, entry.sha256) not in own:
            return entry
        # An older engine that stays for the devices on which its successor failed must not get more.
        # Nor must a part that was narrowed with another part, unless that is checked too.
        with_others = not entry.whole or {each.model for each in checked}.issuperset(entry.whole.models)
        widest = as_built(entry) if slots[entry.slot] == 1 and with_others else entry
        return with_checks(widest, (*widest.checks, *verdicts.applied(widest).checks))

    return Faults(verdicts, checked).taken_from(manifest.with_engines(map(with_passes, manifest.engines)))


class _SourceFinder:
    """An entry's graph is whichever has its hash: `--onnx`, the job file's, or the one at its address."""

    def __init__(
        self, onnx: PathLike | None, jobs: JobPaths, token: str | None, progress: Progress, *, is_signed: bool
    ) -> None:
        self._token, self._progress, self._is_signed = token, progress, is_signed
        self._registry = load_registry(jobs) if jobs or DEFAULT_JOBS.is_dir() else Registry()
        self._given = (
            resolve(graph_address(str(onnx), Path()), token=token, progress=progress) if onnx else None
        )
        self._found: dict[str, Source | None] = {self._given.sha256: self._given} if self._given else {}

    def of(self, entry: Entry) -> Source | None:
        if entry.source is None or not self._may_evaluate(entry):
            return None
        if entry.source.sha256 not in self._found:
            self._found[entry.source.sha256] = found = self._search(entry)
            if found is None:
                advice = "--onnx is another graph" if self._given else "give it with --onnx"
                self._progress(
                    Event("warning", f"{entry.model} cannot be compared without its graph; {advice}.")
                )
        return self._found[entry.source.sha256]

    def _may_evaluate(self, entry: Entry) -> bool:
        """Whoever can write to a store must not get to run a function here."""
        model, code = (
            self._registry.models.get(entry.model),
            entry.evaluation and entry.evaluation.private_code,
        )
        if not code or self._is_signed:
            return True
        own = Path(((model and model.evaluate and model.evaluate.function) or "").rpartition(":")[0])
        if not (is_own := own.is_file() and hash_file(own) == code.sha256):
            advice = "give its job file with --jobs, or --trust the key of its channel"
            self._progress(
                Event("warning", f"{entry.model} is not compared, as its function is not run; {advice}.")
            )
        return is_own

    def _search(self, entry: Entry) -> Source | None:
        assert entry.source is not None
        model, address = self._registry.models.get(entry.model), entry.source.address
        if entry.source.revision:
            # A branch may have moved on since the build.
            address = HUB_REPOSITORY.sub(rf"hf://\g<repo>@{entry.source.revision}", address)
        graphs = model.onnx if model else {}
        declared = graphs.get(entry.precision) if isinstance(graphs, dict) else graphs
        for candidate in filter(None, (declared, address)):
            with suppress(FarmError):
                source = resolve(candidate, token=self._token, progress=self._progress)
                if source.sha256 == entry.source.sha256:
                    return source
        return None
