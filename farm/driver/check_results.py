"""What GPUs have found out about engines, and which checks are still to be made."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from farm.compat.device import Device
from farm.compat.failures import narrowed
from farm.compat.gpus import gpu_model
from farm.compat.rules import incompatibility
from farm.driver.references import References
from farm.driver.runner import TaskRunner
from farm.graph.info import Source
from farm.planner.requirements import Node, Requirements
from farm.records import Blob, Check, CheckRecord, Entry, Manifest
from farm.store import layout
from farm.store.failed_checks import stands
from farm.store.logs import note_log
from farm.store.task_cache import TaskCache
from farm.util.hashing import hash_value
from farm.util.progress import Event, Progress
from farm.worker.check import CheckTask, check_basis, check_key
from farm.worker.tasks import Completed, Estimate, Failed, Result

_MEMORY_FACTOR = 4
_OUTDATED = "Not compared: the samples or tolerances have changed since this check."


def _rests_on(check: Check, basis: str) -> bool:
    return check.key == check_key(basis, check.gpu, check.version)


def _is_current(check: Check, entry: Entry) -> bool:
    """Whether it was made with the entry's settings and today's rule, with the graph or without."""
    return any(_rests_on(check, check_basis(entry, with_graph)) for with_graph in (True, False))


def _by_first_rule(check: Check, entry: Entry) -> bool:
    """Whether it was made with the entry's settings by the first rule. It counts until it is repeated."""
    return _rests_on(check, check_basis(entry, rule=1))


class CheckResults:
    """The records of checks, held against the entries that they bear on.

    With `again`, every check that a GPU at hand can make is made once more. With `insist`, so is one
    that found no reference before, as for want of memory.
    """

    def __init__(self, cache: TaskCache, *, again: bool = False, insist: bool = False) -> None:
        self._cache, self._again, self._insist = cache, again, insist
        self._records: dict[str, dict[str, CheckRecord]] = defaultdict(dict)
        self._asked: set[tuple[str, str, str, str]] = set()
        self._made: set[tuple[str, str]] = set()
        self._logged: set[tuple[str, str]] = set()
        self._unfinished: dict[tuple[str, str], str] = {}

    def load(self, engines: Collection[str], published: Iterable[Entry]) -> None:
        self.learn(self.fetch(engines, published))

    def fetch(self, engines: Collection[str], published: Iterable[Entry]) -> list[CheckRecord]:
        """What is known of these engines, the weightiest last. Any thread may ask.

        What a manifest holds is not read again, unless it lost its level there: the record holds if
        the settings go back.
        """
        store = self._cache.store
        copies = [
            CheckRecord(engine=entry.sha256, check=check)
            for entry in published
            if entry.sha256 in engines
            for check in entry.checks
        ]
        known = {layout.check_key(r.engine, r.check.key) for r in copies if r.check.note != _OUTDATED}
        places = sorted({info.key for info in store.records_in(layout.CHECKS, engines)} - known)
        records = [*copies, *self._cache.read(CheckRecord, places).values()]
        gone = store.missing(filter(None, (record.check.kernel_cache for record in records)))
        return [
            _without_kernels(record)
            if record.check.kernel_cache and record.check.kernel_cache.sha256 in gone
            else record
            for record in sorted(records, key=lambda each: (bool(each.failure), each.check.note != _OUTDATED))
        ]

    def learn(self, records: Iterable[CheckRecord]) -> None:
        """Take in what `fetch` gave. A check that this run made stays, unless another found a failure."""
        for record in records:
            if record.failure or (record.engine, record.check.key) not in self._made:
                self._records[record.engine][record.check.key] = record

    def tasks(
        self, entry: Entry, source: Source | None, nodes: Sequence[Node], only: Collection[str] | None = None
    ) -> Iterator[CheckTask]:
        """A check for each compute capability and runtime version at hand that has no verdict yet."""
        for requirements in fitting(entry, nodes):
            cc, basis = requirements.ccs[0], check_basis(entry, source is not None)
            asked = (entry.sha256, basis, cc, requirements.version)
            known = not self._again and any(
                (record.check.cc, record.check.version) == (cc, requirements.version)
                and (_rests_on(record.check, basis) or _rests_on(record.check, check_basis(entry)))
                and not (source and self._is_shallow(entry, record))
                for record in self._records[entry.sha256].values()
            )
            if (only is None or cc in only) and not known and asked not in self._asked:
                self._asked.add(asked)
                name = f"{entry.model} {entry.precision} on {requirements.gpu}"
                # Checks are short, so they go after any build that wants the same GPU.
                memory = _MEMORY_FACTOR * (source.size if source else entry.size)
                estimate = Estimate(0, memory, source.sha256 if source else "")
                yield CheckTask(hash_value(asked), name, requirements, estimate, entry, source, basis)

    def _is_shallow(self, entry: Entry, record: CheckRecord) -> bool:
        """A pass that compared nothing, where only a comparison will do."""
        return (
            record.check.level == "loaded"
            and not record.failure
            and bool(self._insist or self.failures(entry))
        )

    def queue(self, task: CheckTask, runner: TaskRunner, references: References, progress: Progress) -> None:
        """The check starts when its reference is there."""

        def start(reference: Blob | None) -> None:
            runner.add(replace(task, reference=reference), ended, keep=False)

        def ended(result: Result[CheckRecord]) -> None:
            if isinstance(result, Completed):
                self._record(task, result.record)
                self._keep_log(task, result.record, result.log)
                detail: str = "failed" if result.record.failure else result.record.check.level
            elif isinstance(result, Failed):
                self._unfinished[task.entry.sha256, task.basis] = f"Its check did not finish. {result.error}"
                self._keep_log(task, None, result.log)
                detail = "failed"
            else:
                detail = f"not made. {result.error}"
            progress(Event("check", task.name, finished=True, detail=detail))

        if task.source and task.entry.profiles:
            entry = task.entry
            references.request(entry.model, task.source, entry.profiles, entry.verify, start, entry.ranges)
        else:
            start(None)

    def _keep_log(self, task: CheckTask, record: CheckRecord | None, log: Blob | None) -> None:
        """`record` is None for a check that did not finish."""
        if log is None:
            return
        entry, needs = task.entry, task.requirements
        key = record.check.key if record else check_key(task.basis, str(needs.gpu), needs.version)
        status = "check passed" if record and not record.failure else "check failed"
        name = _log_name(entry.sha256, key)
        note_log(
            self._cache.store, entry.model, name, status, log, entry.precision, (entry.target,), entry.sha256
        )
        self._logged.add((entry.sha256, key))

    def _record(self, task: CheckTask, record: CheckRecord) -> None:
        engine, key = record.engine, record.check.key
        before = self._records[engine].get(key)
        # A pass that compared nothing adds nothing to an earlier one, and never undoes a comparison.
        shallow = not record.failure and record.check.level == "loaded"
        if shallow and before and (before.check.level == "compared" or not self._again):
            return
        self._cache.put(task.place(record), record, replace=True)
        # A pass clears a failure by taking its place, as builders may not delete.
        if before and before.failure and not record.failure:
            self._cache.put(layout.check_key(engine, key, failed=True), record, replace=True)
        self._records[engine][key] = record
        self._made.add((engine, key))

    def unfinished(self, entry: Entry) -> str | None:
        """Why a check that was begun gave no verdict."""
        bases = (check_basis(entry), check_basis(entry, False)) if self._unfinished else ()
        return next(filter(None, (self._unfinished.get((entry.sha256, basis)) for basis in bases)), None)

    def failures(self, entry: Entry) -> list[CheckRecord]:
        """A failure stands, whatever the settings, until the engine passes as far there with today's."""
        records = self._records[entry.sha256].values()
        failures = [record for record in records if record.failure]
        if not failures:
            return []
        basis = check_basis(entry)
        passes = [record.check for record in records if not record.failure]

        def cleared(failed: Check) -> bool:
            other_settings = not (_is_current(failed, entry) or _by_first_rule(failed, entry))
            return not _rests_on(failed, basis) and any(
                (check.cc, check.version) == (failed.cc, failed.version)
                and check.level in ("compared", failed.level)
                and (_rests_on(check, basis) or (other_settings and _by_first_rule(check, entry)))
                for check in passes
            )

        return [record for record in failures if not cleared(record.check)]

    def without_failures(self, manifest: Manifest, judged: Iterable[Entry]) -> Manifest:
        """What the failures of the `judged` entries leave of their engines, in any slot of the manifest."""
        failed = {entry.sha256: records for entry in judged if (records := self.failures(entry))}
        left = (
            narrowed(
                entry, filter(partial(_condemns, entry), (r.check for r in failed.get(entry.sha256, ())))
            )
            for entry in manifest.engines
        )
        return manifest.with_engines(filter(None, left)) if failed else manifest

    def log_of(self, record: CheckRecord) -> str | None:
        """What `farm logs` takes to show the log of a check that this run made."""
        return (
            _log_name(record.engine, record.check.key)[:12]
            if (record.engine, record.check.key) in self._logged
            else None
        )

    def explain(self, entry: Entry, failure: CheckRecord) -> str:
        if _is_current(failure.check, entry):
            return str(failure.failure)
        under = "an earlier rule" if _by_first_rule(failure.check, entry) else "other settings"
        return (
            f"{failure.failure}\nThat was under {under}; it takes a GPU of CC "
            f"{failure.check.cc} to check again."
        )

    def is_open(self, entry: Entry) -> bool:
        """Whether some GPU might have more to say, so that it is worth looking for one."""
        records = self._records[entry.sha256].values()
        basis = check_basis(entry) if records else ""
        judged = {
            record.check.cc
            for record in records
            if _rests_on(record.check, basis) and not self._is_shallow(entry, record)
        }
        return entry.built_for.forward_compatible or not judged >= {*entry.built_for.cc, *entry.unchecked}

    def applied(self, entry: Entry) -> Entry:
        """The entry with one check for each CC and version, and the CCs that have none."""
        best: dict[tuple[str, str], Check] = {}
        passes = [record.check for record in self._records[entry.sha256].values() if not record.failure]
        basis = check_basis(entry) if passes else ""

        def compares(check: Check) -> bool:
            return check.level == "compared" and (_rests_on(check, basis) or _by_first_rule(check, entry))

        for check in sorted(
            passes,
            key=lambda each: (not compares(each), not _rests_on(each, basis), each.level != "compared"),
        ):
            if check.level == "compared" and not compares(check):
                check = check.model_copy(update={"level": "loaded", "errors": {}, "note": _OUTDATED})
            best.setdefault((check.cc, check.version), check)
        return with_checks(entry, best.values())


def _condemns(entry: Entry, failure: Check) -> bool:
    """A pass by the first rule does not outweigh a failure with the same settings."""
    return _rests_on(failure, check_basis(entry)) or stands(failure, entry)


def _log_name(engine: str, check: str) -> str:
    return hash_value([engine, check])


def _without_kernels(record: CheckRecord) -> CheckRecord:
    return record.model_copy(update={"check": record.check.model_copy(update={"kernel_cache": None})})


def with_checks(entry: Entry, checks: Iterable[Check]) -> Entry:
    """Of two checks on one CC and version, the later stays."""
    ordered = tuple(
        check for _, check in sorted({(check.cc, check.version): check for check in checks}.items())
    )
    meant = dict.fromkeys((*entry.built_for.cc, *entry.unchecked))
    unchecked = tuple(cc for cc in meant if all(check.cc != cc for check in ordered))
    return entry.model_copy(update={"checks": ordered, "unchecked": unchecked})


def fitting(entry: Entry, nodes: Sequence[Node]) -> Iterator[Requirements]:
    """Each kind of GPU and toolchain among the nodes that can load the engine."""
    kinds = {(gpu.name, gpu.cc, n.os, n.arch, n.l4t, n.toolchains): None for n in nodes for gpu in n.gpus}
    for name, cc, system, arch, l4t, toolchains in kinds:
        for each in toolchains:
            runtimes = {each.runtime: each.version}
            device = Device(gpu=name, cc=cc, os=system, arch=arch, l4t=l4t, cuda=each.cuda, runtimes=runtimes)
            if incompatibility(entry, device) is None:
                yield Requirements(
                    each.runtime,
                    each.version,
                    each.cuda,
                    (cc,),
                    gpu_model(name),
                    system,
                    arch,
                    l4t,
                    each.image,
                )
