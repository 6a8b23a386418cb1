"""What the channel holds already, as seen from the builds of a submit."""

from collections import defaultdict
from collections.abc import Sequence

from farm.checks.narrowing import as_built
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import EngineArtifact, Entry, Tuning


class Published:
    """The channel's entries. They answer before the task cache, so that an idle submit reads no record."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self._graphs = {entry.source.sha256 for entry in entries if entry.source}
        self._by_key = {(model, entry.key): entry for entry in entries for model in (entry.model, None)}
        self._by_slot: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        self._tunings: dict[tuple[str, str], dict[str | None, Tuning]] = defaultdict(dict)
        for entry in entries:
            self._by_slot[entry.slot[:4]].append(entry)
            if entry.tuning:
                self._tunings[entry.model, entry.precision][entry.key] = entry.tuning

    def engine_of(self, build: Build) -> tuple[EngineArtifact, Recipe] | None:
        """An engine that serves the build, under the model's name or another, and its recipe."""
        for recipe in build.recipes() if build.model.source.sha256 in self._graphs else ():
            key = recipe.key(build.requirements.version)
            if entry := self._by_key.get((build.model.name, key)) or self._by_key.get((None, key)):
                fields = {name: getattr(as_built(entry), name) for name in EngineArtifact.model_fields}
                return EngineArtifact(**fields), recipe
        return None

    def tunings_of(self, build: Build) -> dict[str | None, Tuning]:
        """Those of the model in this precision, by the key of the engine that won."""
        return self._tunings[build.model.name, build.model.precision]

    def in_slots_of(self, build: Build) -> list[Entry]:
        model = build.model
        slots = ((model.name, model.precision, model.variant, target) for target in build.target_names)
        return [entry for slot in slots for entry in self._by_slot[slot]]

    def why_not_cached(self, build: Build) -> str:
        """Which inputs differ from those of the nearest engine that the channel has in its slots."""
        changes = [_changes(build, entry) for entry in self.in_slots_of(build) if entry.request]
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
