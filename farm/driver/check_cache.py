"""What GPUs have found out about engines, and which checks are still to be made."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from farm.compat.device import Device
from farm.compat.gpus import gpu_model
from farm.compat.rules import incompatibility
from farm.errors import IntegrityError
from farm.graph.info import Source
from farm.planner.requirements import Node, Requirements
from farm.records import Check, CheckRecord, Entry, Verification
from farm.scheduler.queue import Ticket
from farm.store import layout
from farm.store.backends.base import ObjectInfo
from farm.store.backends.retry import patiently
from farm.store.signing import Keys
from farm.store.store import Store
from farm.util.hashing import hash_value
from farm.worker.tasks import CheckTask, Result, Task, check_key

_FEW_ENGINES = 16
_MEMORY_FACTOR = 4
_OUTDATED = "Not compared: the samples or tolerances have changed since this check."


def _basis(entry: Entry, with_graph: bool = True) -> str:
    """All that a verdict depends on, but for the engine, the GPU and the runtime."""
    from farm.graph.accuracy.compare import COMPARE_VERSION

    verify = entry.verify or Verification()
    samples = [blob and blob.sha256 for blob in (verify.inputs, verify.outputs)]
    graph = entry.source.sha256 if entry.source and with_graph else None
    return hash_value([graph, entry.precision, samples, verify.atol, verify.rtol, COMPARE_VERSION])


def _rests_on(check: Check, basis: str) -> bool:
    return check.key == check_key(basis, check.gpu, check.version)


class CheckCache:
    """With `again`, every check that a GPU at hand can make is made once more.

    With `insist`, so is one that found no reference before, as for want of memory.
    """

    def __init__(self, store: Store, keys: Keys, *, again: bool = False, insist: bool = False) -> None:
        self._store, self._keys, self._again, self._insist = store, keys, again, insist
        self._records: dict[str, dict[str, CheckRecord]] = defaultdict(dict)
        self._asked: set[tuple[str, str, str, str]] = set()
        self._unfinished: dict[tuple[str, str], str] = {}

    def load(self, engines: Collection[str], published: Iterable[Entry]) -> None:
        """Learn what the store knows of these engines. What a manifest holds is not read again."""
        for entry in published:
            for check in entry.checks if entry.sha256 in engines else ():
                known = self._records[entry.sha256].get(check.key)
                if known is None or known.check.note == _OUTDATED:
                    self._records[entry.sha256][check.key] = CheckRecord(engine=entry.sha256, check=check)
        few = len(engines) <= _FEW_ENGINES
        prefixes = [f"{layout.CHECKS}{engine}/" for engine in engines] if few else [layout.CHECKS]
        with ThreadPoolExecutor(16) as pool:
            listed = (info.key for infos in pool.map(self._list, prefixes) for info in infos)
            places = [tuple(key.removesuffix(".json").split("/")[1:]) for key in listed]
            wanted = [p for p in places if len(p) == 2 and p[0] in engines and not self._is_known(*p)]
            found = filter(None, pool.map(lambda place: self._read(*place), wanted))
            for record in sorted(found, key=lambda each: bool(each.failure)):
                self._records[record.engine][record.check.key] = record
        self._forget_lost_kernels(engines)

    def exist(self, engine: str, published: Iterable[Entry]) -> bool:
        """Whether `load` could find anything. This changes nothing, so any thread may ask."""
        in_manifest = any(entry.checks for entry in published if entry.sha256 == engine)
        return in_manifest or bool(self._list(f"{layout.CHECKS}{engine}/"))

    def _list(self, prefix: str) -> list[ObjectInfo]:
        return list(self._store.backend.list(prefix))

    def _is_known(self, engine: str, key: str) -> bool:
        """A copy that lost its level must not hide the record, which holds if the settings go back."""
        return key in self._records[engine] and self._records[engine][key].check.note != _OUTDATED

    def _read(self, engine: str, name: str) -> CheckRecord | None:
        key = name.removesuffix(layout.FAILED)
        try:
            record = self._store.get_record(CheckRecord, layout.check_key(engine, key, failed=key != name))
        except IntegrityError:
            return None
        in_place = record is not None and (record.engine, record.check.key) == (engine, key)
        return record if record and in_place and self._keys.is_trusted(record) else None

    def _forget_lost_kernels(self, engines: Collection[str]) -> None:
        records = [record for engine in engines for record in self._records[engine].values()]
        gone = self._store.missing(filter(None, (record.check.kernel_cache for record in records)))
        for record in records:
            if record.check.kernel_cache and record.check.kernel_cache.sha256 in gone:
                check = record.check.model_copy(update={"kernel_cache": None})
                self._records[record.engine][check.key] = record.model_copy(update={"check": check})

    def tickets(
        self, entry: Entry, source: Source | None, nodes: Sequence[Node], only: Collection[str] | None = None
    ) -> Iterator[Ticket[Task]]:
        """A check for each compute capability and runtime version at hand that has no verdict yet."""
        for requirements in fitting(entry, nodes):
            cc, basis = requirements.ccs[0], _basis(entry, source is not None)
            asked = (entry.sha256, basis, cc, requirements.version)
            known = not self._again and any(
                (record.check.cc, record.check.version) == (cc, requirements.version)
                and (_rests_on(record.check, basis) or _rests_on(record.check, _basis(entry)))
                and not (source and self._is_shallow(entry, record))
                for record in self._records[entry.sha256].values()
            )
            if (only is None or cc in only) and not known and asked not in self._asked:
                self._asked.add(asked)
                name = f"{entry.model} {entry.precision} on {requirements.gpu}"
                task = CheckTask(hash_value(asked), name, entry, source, basis)
                size = source.size if source else entry.size
                # Checks are short, so they go after any build that wants the same GPU.
                yield Ticket(task, requirements, 0, _MEMORY_FACTOR * size, source.sha256 if source else "")

    def _is_shallow(self, entry: Entry, record: CheckRecord) -> bool:
        """A pass that compared nothing, where only a comparison will do."""
        return (
            record.check.level == "loaded"
            and not record.failure
            and bool(self._insist or self.failure(entry))
        )

    def record(self, task: CheckTask, result: Result) -> None:
        if result.check is None:
            if not result.unschedulable:
                self._unfinished[task.entry.sha256, task.basis] = f"Its check did not finish. {result.error}"
            return
        record = self._keys.sign(
            CheckRecord(engine=task.entry.sha256, check=result.check, failure=result.error)
        )
        engine, key = record.engine, record.check.key
        before = self._records[engine].get(key)
        # A pass that compared nothing adds nothing to an earlier one, and never undoes a comparison.
        shallow = not record.failure and record.check.level == "loaded"
        if shallow and before and (before.check.level == "compared" or not self._again):
            return
        # A pass clears a failure by taking its place, as builders may not delete.
        for failed in sorted({bool(record.failure), bool(record.failure or (before and before.failure))}):
            place = layout.check_key(engine, key, failed=failed)
            patiently(partial(self._store.backend.write, place, record.encode()))
        self._records[record.engine][record.check.key] = record

    def unfinished(self, entry: Entry) -> str | None:
        """Why a check that was begun gave no verdict."""
        bases = (_basis(entry), _basis(entry, False)) if self._unfinished else ()
        return next(filter(None, (self._unfinished.get((entry.sha256, basis)) for basis in bases)), None)

    def failure(self, entry: Entry) -> CheckRecord | None:
        """A failure stands, whatever the settings, until the engine passes as far on that CC with today's."""
        records = self._records[entry.sha256].values()
        failures = [record for record in records if record.failure]
        if not failures:
            return None
        basis = _basis(entry)
        passes = [record.check for record in records if not record.failure and _rests_on(record.check, basis)]

        def cleared(failed: Check) -> bool:
            enough = (check for check in passes if check.level in ("compared", failed.level))
            return not _rests_on(failed, basis) and any(check.cc == failed.cc for check in enough)

        return next((record for record in failures if not cleared(record.check)), None)

    def explain(self, entry: Entry, failure: CheckRecord) -> str:
        if _rests_on(failure.check, _basis(entry)) or _rests_on(failure.check, _basis(entry, False)):
            return str(failure.failure)
        return (
            f"{failure.failure}\nThat was under other settings; it takes a GPU of CC "
            f"{failure.check.cc} to check again."
        )

    def is_open(self, entry: Entry) -> bool:
        """Whether some GPU might have more to say, so that it is worth looking for one."""
        records = self._records[entry.sha256].values()
        basis = _basis(entry) if records else ""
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
        basis = _basis(entry) if passes else ""
        for check in sorted(passes, key=lambda each: (not _rests_on(each, basis), each.level != "compared")):
            if check.level == "compared" and not _rests_on(check, basis):
                check = check.model_copy(update={"level": "loaded", "errors": {}, "note": _OUTDATED})
            best.setdefault((check.cc, check.version), check)
        return with_checks(entry, best.values())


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
