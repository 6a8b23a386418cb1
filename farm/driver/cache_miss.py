"""Why a build is not cached."""

from collections import defaultdict
from collections.abc import Iterable

from farm.planner.plan import Build
from farm.records import Entry


class CacheMisses:
    """The published entries, held against builds that were not found among them."""

    def __init__(self, published: Iterable[Entry]) -> None:
        self._entries: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry in published:
            if entry.request:
                self._entries[entry.slot[:4]].append(entry)

    def why_not_cached(self, build: Build) -> str:
        """Which inputs differ from those of the nearest engine that the channel has in its slots."""
        model = build.model
        slots = [(model.name, model.precision, model.variant, target) for target in build.target_names]
        changes = [_changes(build, entry) for slot in slots for entry in self._entries.get(slot, ())]
        if not changes:
            return "new"
        if fewest := min(changes, key=len):
            return f"changed: {', '.join(fewest)}"
        return "its engine is gone from the store" if build.key else "its TensorRT version is not settled"


def _changes(build: Build, entry: Entry) -> list[str]:
    assert build.recipe is not None
    parts = build.recipe.parts
    names = dict.fromkeys((*parts, *entry.request))
    changed = [name for name in names if not parts.get(name, "").startswith(entry.request.get(name, "none"))]
    before, now = entry.built_for.version, build.requirements.version
    if before != now and (build.key or not f"{before}.".startswith(f"{now}." if now else "")):
        changed.append(f"TensorRT version ({before} to {now})")
    return changed
