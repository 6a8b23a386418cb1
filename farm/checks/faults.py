"""The faults that a run has found, and which published engines they bear on."""

from collections.abc import Iterable
from dataclasses import dataclass

from farm.checks.keys import CURRENT, distance, is_by_earlier_rule, is_of_forward_twin
from farm.checks.narrowing import claims, narrowed, withdrawn_whole
from farm.checks.verdicts import Verdicts
from farm.planner.plan import Build
from farm.records import AnalysisRecord, CheckRecord, Entry, Manifest
from farm.store import layout
from farm.store.history import withdrawal
from farm.store.signing import Keys
from farm.store.store import Store
from farm.store.task_cache import TaskCache
from farm.util.hashing import hash_value


@dataclass(frozen=True)
class Refusal:
    """An analysis that refused the graph of a build. `engine` is the build's own, if it was cached."""

    record: AnalysisRecord
    build: Build
    engine: str | None

    def bears_on(self, entry: Entry) -> bool:
        """The fault is in the build's own engine, and in the model's others from the same graph, rewrites
        and shapes. A fault of the weights is in all from that graph."""
        model, recipe = self.build.model, self.build.recipe
        assert recipe is not None
        if entry.sha256 == self.engine:
            return True
        if entry.model != model.name or entry.source is None or entry.source.sha256 != model.source.sha256:
            return False
        alike = all(entry.request.get(part) == recipe.parts[part][:12] for part in ("rewrites", "shapes"))
        return self.record.in_weights or (alike and not model.calibration and not self.record.in_scores)

    def is_proof(self, entry: Entry) -> bool:
        """Whether the analysis failed on the entry's own samples, and no GPU has compared and passed it."""
        ours, theirs = (verify and verify.samples[0] for verify in (self.build.model.verify, entry.verify))
        compared = any(check.level == "compared" for check in entry.checks)
        return self.record.on_samples and ours == theirs and not compared


class Faults:
    """The failures that stand for the entries that a run has `judged`, and the graphs that it refused."""

    def __init__(self, verdicts: Verdicts, judged: Iterable[Entry], refusals: Iterable[Refusal] = ()) -> None:
        self._verdicts, self._refusals = verdicts, list(refusals)
        self._failed = {(r.engine, r.check.key) for entry in judged for r in verdicts.failures(entry)}

    def __bool__(self) -> bool:
        return bool(self._failed or self._refusals)

    def bear_on(self, entry: Entry) -> bool:
        """A failure under other settings counts even where the entry has passed, but not a false claim to
        be forward-compatible."""
        others = (each for each in self._verdicts.of(entry) if not is_of_forward_twin(each.check, entry))
        failures = self._found([*self._verdicts.failures(entry), *others])
        return any(claims(entry, each.check) for each in failures) or bool(self._refusing(entry))

    def taken_from(self, manifest: Manifest, *, only_proved: bool = False) -> Manifest:
        """The manifest without the faulty engines, or without the devices on which they fail.
        The other parts of a model go with them.

        A fault is proved if an engine is wrong on its entry's own samples and tolerances. Made-up inputs
        may lie where no real ones do, and an engine that passed by an earlier rule has only met a new one.
        """
        if not self:
            return manifest
        return manifest.with_engines(withdrawn_whole(manifest.engines, self._sound(manifest, only_proved)))

    def step_fields(self, manifest: Manifest, *, only_proved: bool = False) -> dict[str, object]:
        """What the step has to say of the faulty engines. The parts that only go with them are not named."""
        return withdrawal(manifest.engines, self._sound(manifest, only_proved)) if self else {}

    def _sound(self, manifest: Manifest, only_proved: bool) -> list[Entry]:
        def left(entry: Entry) -> Entry | None:
            if any(not only_proved or each.is_proof(entry) for each in self._refusing(entry)):
                return None
            failures = self._found(self._verdicts.failures(entry))
            return narrowed(entry, (r.check for r in failures if not only_proved or _is_proof(r, entry)))

        return list(filter(None, map(left, manifest.engines)))

    def note_refused(self, cache: TaskCache, entries: Iterable[Entry]) -> None:
        """An entry does not name the analysis that refuses it, so store a copy for `faulty_entries`."""
        for entry in entries:
            for refusal in self._refusing(entry)[:1]:
                key = _refusal_key(entry)
                record = refusal.record.model_copy(update={"key": key, "signatures": ()})
                cache.put(layout.analysis_key(key), record, replace=True)

    def _found(self, records: Iterable[CheckRecord]) -> list[CheckRecord]:
        return [record for record in records if (record.engine, record.check.key) in self._failed]

    def _refusing(self, entry: Entry) -> list[Refusal]:
        return [refusal for refusal in self._refusals if refusal.bears_on(entry)]


def _refusal_key(entry: Entry) -> str:
    """An engine that passes a later analysis, as with mended samples, is no longer refused."""
    return hash_value(["refused", entry.sha256, entry.analysis and entry.analysis.key])


def faulty_entries(store: Store, entries: Iterable[Entry], keys: Keys) -> list[tuple[Entry, str]]:
    """The entries that an analysis refused, or that are offered where a failure stands, and which it is.

    A fault counts whoever found it, as a run with no key may have. Only a trusted pass clears one.
    """
    entries, cache = list(entries), TaskCache(store, Keys())
    verdicts = Verdicts(cache, ())
    for records in verdicts.fetch({entry.sha256 for entry in entries}).values():
        verdicts.learn(record for record in records if record.failure or keys.is_trusted(record))
    places = [layout.analysis_key(_refusal_key(entry)) for entry in entries]
    refused, found = store.sizes(layout.ANALYSES, places), []
    for entry, place in zip(entries, places, strict=True):
        if any(claims(entry, record.check) for record in verdicts.failures(entry)):
            found.append((entry, "has failed a check on a GPU"))
        elif place in refused:
            found.append((entry, "was refused by the analysis"))
    return found


def _is_proof(failure: CheckRecord, entry: Entry) -> bool:
    passed = (check for check in entry.checks if check.level == "compared" and check.cc == failure.check.cc)
    return (
        failure.on_samples
        and distance(failure.check, entry) == CURRENT
        and not any(is_by_earlier_rule(check, entry) for check in passed)
    )
