"""Finding the engines that were built before, and recording new ones."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from farm.errors import IntegrityError
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import BuildRecord, EngineArtifact, Entry
from farm.store import layout
from farm.store.signing import Keys
from farm.store.store import Store


@dataclass(frozen=True)
class Found:
    """An engine, and the recipe that gave it, which may cover more GPUs than were asked for."""

    engine: EngineArtifact
    recipe: Recipe


def _recipes(build: Build) -> Iterator[Recipe]:
    assert build.recipe is not None
    yield build.recipe
    yield from build.wider_recipes()


class BuildCache:
    def __init__(self, store: Store, keys: Keys) -> None:
        self._store, self._keys = store, keys

    def find(self, builds: Iterable[Build], published: Sequence[Entry]) -> dict[Build, Found]:
        """The manifest answers first, so that a submit with nothing to do reads no record."""
        known = [build for build in builds if build.key]
        found = self._present(self._in_manifest(known, published))
        return found | self._present(self._in_records([build for build in known if build not in found]))

    def _present(self, candidates: Iterable[tuple[Build, Found]]) -> dict[Build, Found]:
        pairs = list(candidates)
        gone = self._store.missing(found.engine for _, found in pairs)
        return {build: found for build, found in reversed(pairs) if found.engine.sha256 not in gone}

    def _in_manifest(self, builds: list[Build], published: Sequence[Entry]) -> Iterator[tuple[Build, Found]]:
        by_key = {entry.key: entry for entry in published}
        own = {(entry.model, entry.key): entry for entry in published}
        graphs = {entry.source.sha256 for entry in published if entry.source}
        for build in builds:
            for recipe in _recipes(build) if build.model.source.sha256 in graphs else ():
                key = recipe.key(build.requirements.version)
                if entry := own.get((build.model.config.name, key)) or by_key.get(key):
                    yield (
                        build,
                        Found(
                            EngineArtifact(
                                **{name: getattr(entry, name) for name in EngineArtifact.model_fields}
                            ),
                            recipe,
                        ),
                    )
                    break

    def _in_records(self, builds: list[Build]) -> Iterator[tuple[Build, Found]]:
        places = [
            (build, recipe, _place(recipe, build.requirements.version))
            for build in builds
            for recipe in _recipes(build)
        ]
        there = self._store.sizes(layout.BUILDS, (place for _, _, place in places))
        places = [item for item in places if item[2] in there]
        with ThreadPoolExecutor(16) as pool:
            engines = list(pool.map(lambda item: self._read(item[1], item[0].requirements.version), places))
        for (build, recipe, _), engine in zip(places, engines, strict=True):
            if engine:
                yield build, Found(engine, recipe)

    def _read(self, recipe: Recipe, version: str) -> EngineArtifact | None:
        """A record that is damaged, out of its place or not believed is as good as none."""
        try:
            record = self._store.get_record(BuildRecord, _place(recipe, version))
        except IntegrityError:
            return None
        return (
            record.engine
            if record and record.key == recipe.key(version) and self._keys.is_trusted(record)
            else None
        )

    def record(self, recipe: Recipe, engine: EngineArtifact, *, replace: bool) -> EngineArtifact:
        """The first writer wins, and later ones take its engine, so that a key names one engine."""
        version = engine.built_for.version
        place = _place(recipe, version)
        data = self._keys.sign(BuildRecord(key=recipe.key(version), engine=engine)).encode()
        if not replace:
            if self._store.swap(place, data, None):
                return engine
            first = self._read(recipe, version)
            if first and not self._store.missing([first]):
                return first
        self._store.backend.write(place, data)
        return engine


def _place(recipe: Recipe, version: str) -> str:
    return layout.build_key(recipe.digest, recipe.toolchain(version))
