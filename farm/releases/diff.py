"""What differs between two manifests."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from farm.records import Entry, Manifest, Slot, Value

# Fields of an entry under the words that a reader knows them by; the rest count as "details".
_ASPECTS = {
    "sha256": "engine",
    "profiles": "shapes",
    "built_for": "built for",
    "files": "files",
    "checks": "checks",
    "stale": "stale",
    "rank": "rank",
}


class EngineSummary(Value):
    """An engine on one side of a change. `latency_ms` is the median on each GPU that timed it."""

    sha256: str
    size: int
    version: str
    latency_ms: dict[str, float]


class Change(Value):
    """What two releases hold differently in one slot.

    `narrowed` has a line for each input that no longer takes all the shapes that it did.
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


def changes_between(old: Manifest, new: Manifest) -> tuple[Change, ...]:
    slots: dict[Slot, tuple[list[Entry], list[Entry]]] = defaultdict(lambda: ([], []))
    for side, manifest in enumerate((old, new)):
        for entry in manifest.engines:
            slots[entry.slot][side].append(entry)
    changes = []
    for _, (before, after) in sorted(slots.items()):
        # A slot holds several engines where no single one serves all its compute capabilities.
        gone, come = [e for e in before if e not in after], [e for e in after if e not in before]
        changes += [_change(first, first, second) for first, second in zip(gone, come, strict=False)]
        changes += [_change(entry, entry, None) for entry in gone[len(come) :]]
        changes += [_change(entry, None, entry) for entry in come[len(gone) :]]
    return tuple(changes)


def _change(slot: Entry, before: Entry | None, after: Entry | None) -> Change:
    return Change(
        model=slot.model,
        precision=slot.precision,
        variant=slot.variant,
        target=slot.target,
        change="changed" if before and after else "added" if after else "removed",
        what=_aspects(before, after) if before and after else (),
        before=_side(before) if before else None,
        after=_side(after) if after else None,
        narrowed=tuple(_narrowed(before, after)) if before and after else (),
    )


def _aspects(before: Entry, after: Entry) -> tuple[str, ...]:
    found = [word for name, word in _ASPECTS.items() if getattr(before, name) != getattr(after, name)]
    if before.source and after.source and before.source.sha256 != after.source.sha256:
        found.insert(0, "weights")
    return tuple(found or ["details"])


def _narrowed(before: Entry, after: Entry) -> Iterator[str]:
    for name in dict.fromkeys(name for profile in before.profiles for name in profile):
        old, new = ([each[name] for each in entry.profiles if name in each] for entry in (before, after))
        if new and not all(any(now.holds(was.min) and now.holds(was.max) for now in new) for was in old):
            spans = (" or ".join(f"{list(r.min)} to {list(r.max)}" for r in side) for side in (old, new))
            yield '"{}" took {}, and now takes {}'.format(name, *spans)


def _side(entry: Entry) -> EngineSummary:
    latency = {check.gpu: check.latency_ms.median for check in entry.checks if check.latency_ms}
    return EngineSummary(
        sha256=entry.sha256, size=entry.size, version=entry.built_for.version, latency_ms=latency
    )
