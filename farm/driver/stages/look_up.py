"""Finding the engines that were built before, and what GPUs have found out about them."""

from collections.abc import Iterator

from farm.compat.failures import as_built
from farm.driver.cache_miss import CacheMisses
from farm.driver.results import BuildState
from farm.driver.run import SubmitRun
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import BuildRecord, EngineArtifact
from farm.worker.build import build_place


def look_up(run: SubmitRun) -> None:
    """The manifest answers first, so that a submit with nothing to do reads no record."""
    rebuild = run.options.rebuild
    new = _new_states(run)
    known = [state for state in new if state.build.key and not (rebuild and run.is_ours(state.build))]
    _from_manifest(run, known)
    _from_records(run, [state for state in known if not state.entries])
    misses = CacheMisses(run.published)
    for state in new:
        if state.build.recipe and not state.entries:
            state.status = "to-build" if run.is_ours(state.build) else "external"
            state.reason = "--rebuild" if rebuild else misses.why_not_cached(state.build)
    if run.lease:
        _leave_to_other_devices(run)
    run.checks.load({entry.sha256 for state in new for entry in state.entries}, run.published)


def _new_states(run: SubmitRun) -> list[BuildState]:
    """Give a state to each build that has been planned since the last look."""

    def identity(build: Build) -> object:
        return (
            id(build.model),
            build.requirements,
            tuple((t.config.name, t.written, t.cc) for t in build.targets),
        )

    before = {identity(state.build): state for state in run.states}
    known = set(run.states)
    run.states = [
        before.pop(identity(build), BuildState(build, "skipped", build.skipped))
        for build in run.builds
        if build.requirements not in run.awaited or not run.is_ours(build)
    ]
    # These have become part of a build for more targets.
    for state in before.values():
        state.status = "skipped"
    return [state for state in run.states if state not in known]


def _leave_to_other_devices(run: SubmitRun) -> None:
    """A device builds the external versions that it has, and the others wait for theirs."""
    external = [state for state in run.states if state.build.external and run.is_ours(state.build)]
    if any(state.status == "to-build" for state in external):
        nodes = run.pools.pool.nodes()
        foreign = [state for state in external if not any(map(state.build.requirements.met_by, nodes))]
        for state in foreign if len(foreign) < len(external) else ():
            if state.status == "to-build":
                state.status = "external"


def _recipes(build: Build) -> Iterator[Recipe]:
    """The build's own recipe, then those that cover more GPUs than it asks for."""
    assert build.recipe is not None
    yield build.recipe
    yield from build.wider_recipes()


def _from_manifest(run: SubmitRun, states: list[BuildState]) -> None:
    by_key = {entry.key: entry for entry in run.published}
    own = {(entry.model, entry.key): entry for entry in run.published}
    graphs = {entry.source.sha256 for entry in run.published if entry.source}
    hits = []
    for state in states:
        build = state.build
        for recipe in _recipes(build) if build.model.source.sha256 in graphs else ():
            key = recipe.key(build.requirements.version)
            if entry := own.get((build.model.name, key)) or by_key.get(key):
                hits.append((state, as_built(entry), recipe))
                break
    gone = run.store.missing(entry for _, entry, _ in hits)
    for state, entry, recipe in hits:
        if entry.sha256 not in gone:
            engine = EngineArtifact(**{name: getattr(entry, name) for name in EngineArtifact.model_fields})
            state.fill(engine, recipe, "cached")


def _from_records(run: SubmitRun, states: list[BuildState]) -> None:
    places = [
        (state, recipe, build_place(recipe, state.build.requirements.version))
        for state in states
        for recipe in _recipes(state.build)
    ]
    records = run.cache.find(BuildRecord, (place for _, _, place in places))
    for state, recipe, place in places:
        if place in records and not state.entries:
            state.fill(records[place].engine, recipe, "cached")
