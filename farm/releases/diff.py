"""What differs between two manifests."""

from collections import defaultdict
from typing import Literal

from farm.records import Entry, Manifest, Score, Slot, Value
from farm.releases.interface import Predecessors, interface_changes, narrowed_inputs

# Fields of an entry under the words that a reader knows them by; the rest count as "details".
_ASPECTS = {
    "sha256": "engine",
    "profiles": "shapes",
    "built_for": "built for",
    "files": "files",
    "checks": "checks",
    "stale": "stale",
    "rank": "rank",
    "labels": "labels",
}


class EngineSummary(Value):
    """An engine on one side of a change. `latency_ms` is the median on each GPU that timed it."""

    sha256: str
    size: int
    version: str
    latency_ms: dict[str, float]
    labels: dict[str, str] = {}
    scores: dict[str, tuple[Score, ...]] = {}


class Change(Value):
    """What two releases hold differently in one slot.

    `narrowed` has a line for each input that no longer takes all the shapes that it did, and `interface`
    for each input and output with another name, type or shape. An added engine is compared with the one
    that its devices had.
    """

    model: str
    precision: str
    variant: str
    target: str
    change: Literal["added", "removed", "changed"]
    what: tuple[str, ...]
    before: EngineSummary | None
    after: EngineSummary | None
    narrowed: tuple[str, ...] = ()
    interface: tuple[str, ...] = ()


def changes_between(old: Manifest, new: Manifest) -> tuple[Change, ...]:
    slots: dict[Slot, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for side, manifest in enumerate((old, new)):
        for entry in manifest.engines:
            slots[entry.slot][side].append(entry)
    changes, predecessors = [], Predecessors(old, new)
    for _, (before, after) in sorted(slots.items()):
        # A slot holds several engines where no single one serves all its compute capabilities.
        gone, come = [e for e in before if e not in after], [e for e in after if e not in before]
        changes += [_change(first, first, second, first) for first, second in zip(gone, come, strict=False)]
        changes += [_change(entry, entry, None, None) for entry in gone[len(come) :]]
        changes += [_change(entry, None, entry, predecessors.of(entry)) for entry in come[len(gone) :]]
    return tuple(changes)


def _change(slot: Entry, before: Entry | None, after: Entry | None, predecessor: Entry | None) -> Change:
    return Change(
        model=slot.model,
        precision=slot.precision,
        variant=slot.variant,
        target=slot.target,
        change="changed" if before and after else "added" if after else "removed",
        what=_aspects(before, after) if before and after else (),
        before=_side(before) if before else None,
        after=_side(after) if after else None,
        narrowed=tuple(narrowed_inputs(predecessor, after)) if predecessor and after else (),
        interface=interface_changes(predecessor, after) if predecessor and after else (),
    )


def _aspects(before: Entry, after: Entry) -> tuple[str, ...]:
    found = [word for name, word in _ASPECTS.items() if getattr(before, name) != getattr(after, name)]
    found += ["scores"] if before.scores != after.scores else []
    if interface_changes(before, after):
        found.insert(0, "interface")
    if before.source and after.source and before.source.sha256 != after.source.sha256:
        found.insert(0, "weights")
    return tuple(found or ["details"])


def latencies(entry: Entry) -> dict[str, float]:
    """The median in milliseconds on each GPU that timed the engine."""
    return {check.gpu: check.latency_ms.median for check in entry.checks if check.latency_ms}


def _side(entry: Entry) -> EngineSummary:
    return EngineSummary(
        sha256=entry.sha256,
        size=entry.size,
        version=entry.built_for.version,
        latency_ms=latencies(entry),
        labels=entry.labels,
        scores=entry.scores,
    )
