"""Finding the engines that were built before, and what GPUs have found out about them."""

from collections import defaultdict
from collections.abc import Iterator

from farm.compat.failures import as_built
from farm.driver.cache_miss import CacheMisses
from farm.driver.results import BuildState
from farm.driver.run import SubmitRun
from farm.planner.candidates import candidates, timed_shapes
from farm.planner.plan import Build
from farm.planner.recipe import Recipe
from farm.records import BuildRecord, EngineArtifact, Tuning
from farm.worker.build import build_place


def look_up(run: SubmitRun) -> None:
    new = _new_states(run)
    if not run.options.rebuild:
        _from_tunings(run, new)
    find_engines(run, new)
    for state in new:
        state.awaits_tuning = state.status in ("to-build", "cached") and _needs_tuning(run, state)


def find_engines(run: SubmitRun, states: list[BuildState]) -> None:
    """The manifest answers first, so that a submit with nothing to do reads no record."""
    rebuild = run.options.rebuild
    known = [state for state in states if state.build.key and not (rebuild and run.is_ours(state.build))]
    _from_manifest(run, [(state, state.build) for state in known if not state.entries])
    _from_records(run, [state for state in known if not state.entries])
    misses = CacheMisses(run.published)
    for state in states:
        if state.build.recipe and not state.entries:
            state.status = "to-build" if run.is_ours(state.build) else "external"
            state.reason = "--rebuild" if rebuild else misses.why_not_cached(state.build)
    if run.lease:
        _leave_to_other_devices(run)
    run.checks.load({entry.sha256 for state in states for entry in state.entries}, run.published)


def _from_tunings(run: SubmitRun, states: list[BuildState]) -> None:
    """A published engine that was tuned stands for the build of which it is a candidate."""
    tunings: dict[tuple[str, str], dict[str | None, Tuning]] = defaultdict(dict)
    for entry in run.published:
        if entry.tuning:
            tunings[entry.model, entry.precision][entry.key] = entry.tuning
    wanted = []
    for state in (state for state in states if state.build.key and run.tunes(state.build) is not False):
        if own := tunings.get((state.build.model.name, state.build.model.precision)):
            version = state.build.requirements.version
            for build in candidates(state.build).values():
                wanted += [(state, build) for recipe in _recipes(build) if recipe.key(version) in own][:1]
    _from_manifest(run, wanted)
    for state in (state for state in states if state.entries):
        entry = state.entries[0]
        state.set_tuning(tunings[entry.model, entry.precision].get(entry.key))


def _needs_tuning(run: SubmitRun, state: BuildState) -> bool:
    build, tuning = state.build, state.tuning
    if not (run.tunes(build) and run.is_ours(build)):
        return False
    names = list(candidates(build))
    if len(names) == 1:
        state.untuned = "its shapes are exact, and there is nothing else to try"
        return False
    tried = tuning and ([trial.name for trial in tuning.candidates], tuning.shapes)
    return tried != (names, timed_shapes(build))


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


def _from_manifest(run: SubmitRun, wanted: list[tuple[BuildState, Build]]) -> None:
    by_key = {entry.key: entry for entry in run.published}
    own = {(entry.model, entry.key): entry for entry in run.published}
    graphs = {entry.source.sha256 for entry in run.published if entry.source}
    hits = []
    for state, build in wanted:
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
