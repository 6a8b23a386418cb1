"""What GPUs have found out about engines, and what that means for an entry."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from farm.checks.keys import (
    CURRENT,
    OTHER_SETTINGS,
    WITHOUT_GRAPH,
    distance,
    has_unproved_flag,
    is_by_earlier_rule,
)
from farm.checks.narrowing import with_checks
from farm.records import Check, CheckRecord, Entry
from farm.store import layout
from farm.store.task_cache import TaskCache

_OUTDATED = "Not compared: the samples or tolerances have changed since this check."


def stands(failure: Check, entry: Entry, passes: Iterable[Check]) -> bool:
    """The one rule: a failure stands until the engine passes as far on that CC and TensorRT, in a check
    with the graph that is nearer to the entry's settings and today's rule."""
    return not any(
        (each.cc, each.version) == (failure.cc, failure.version)
        and each.level in ("compared", failure.level)
        and WITHOUT_GRAPH != distance(each, entry) < distance(failure, entry)
        for each in passes
    )


class Verdicts:
    """The records of the checks of some engines. The `published` entries hold copies of many."""

    def __init__(self, cache: TaskCache, published: Collection[Entry]) -> None:
        self._cache, self._published = cache, published
        self._records: dict[str, dict[str, CheckRecord]] = defaultdict(dict)
        self._made: set[tuple[str, str]] = set()

    def fetch(self, engines: Collection[str]) -> dict[str, list[CheckRecord]]:
        """What the store has on each engine, in the order in which to `learn` it. Any thread may ask.

        A copy in the manifest saves reading its record, unless it has lost its level there: the record
        holds again if the settings go back.
        """
        store, wanted = self._cache.store, set(engines)
        copies = [
            CheckRecord(engine=entry.sha256, check=check)
            for entry in self._published
            if entry.sha256 in wanted
            for check in entry.checks
        ]
        known = {layout.check_key(r.engine, r.check.key) for r in copies if r.check.note != _OUTDATED}
        places = sorted({info.key for info in store.records_in(layout.CHECKS, wanted)} - known)
        records = [*copies, *self._cache.read(CheckRecord, places).values()]
        gone = store.missing(filter(None, (record.check.kernel_cache for record in records)))
        found = defaultdict(list)
        for record in sorted(records, key=lambda each: (bool(each.failure), each.check.note != _OUTDATED)):
            if (kernels := record.check.kernel_cache) and kernels.sha256 in gone:
                check = record.check.model_copy(update={"kernel_cache": None})
                record = record.model_copy(update={"check": check})
            found[record.engine].append(record)
        return found

    def learn(self, records: Iterable[CheckRecord]) -> None:
        """A check that this run made stays, unless another run found a failure."""
        for record in records:
            if record.failure or (record.engine, record.check.key) not in self._made:
                self._records[record.engine][record.check.key] = record

    def load(self, engines: Collection[str]) -> None:
        for records in self.fetch(engines).values():
            self.learn(records)

    def add(self, record: CheckRecord) -> None:
        """Take in a check that this run made."""
        self._records[record.engine][record.check.key] = record
        self._made.add((record.engine, record.check.key))

    def of(self, entry: Entry) -> Collection[CheckRecord]:
        return self._records[entry.sha256].values()

    def failures(self, entry: Entry) -> list[CheckRecord]:
        """The failures of its engine that stand for an entry."""
        passes = [*entry.checks, *(record.check for record in self.of(entry) if not record.failure)]
        return [record for record in self.of(entry) if record.failure and stands(record.check, entry, passes)]

    def applied(self, entry: Entry) -> Entry:
        """The entry with its best pass for each CC and version, and the CCs that have none."""
        best: dict[tuple[str, str], Check] = {}
        passes = [(distance(r.check, entry), r.check) for r in self.of(entry) if not r.failure]

        def compares(far: int, check: Check) -> bool:
            return check.level == "compared" and far < OTHER_SETTINGS

        for far, check in sorted(
            passes, key=lambda each: (not compares(*each), each[0] != CURRENT, each[1].level != "compared")
        ):
            if far == OTHER_SETTINGS and has_unproved_flag(entry):
                continue
            if check.level == "compared" and not compares(far, check):
                check = check.model_copy(
                    update={"level": "loaded", "errors": {}, "scores": (), "note": _OUTDATED}
                )
            best.setdefault((check.cc, check.version), check)
        return with_checks(entry, best.values())


def explain(failure: CheckRecord, entry: Entry) -> str:
    if distance(failure.check, entry) <= WITHOUT_GRAPH:
        return str(failure.failure)
    under = "an earlier rule" if is_by_earlier_rule(failure.check, entry) else "other settings"
    again = f"it takes a GPU of CC {failure.check.cc} to check again"
    return f"{failure.failure}\nThat was under {under}; {again}."
