"""Moving the channel to a manifest with this submit's engines."""

from functools import partial

from farm.driver.merge import merged
from farm.driver.results import FAILURES, BuildState
from farm.driver.run import SubmitRun
from farm.driver.stages.check import judge, require_level
from farm.records import Entry, Manifest
from farm.releases.gates import GateRefusal, Gates
from farm.store.channel_memory import ChannelMemory
from farm.store.channels import Move, Release, move_channel


def publish(run: SubmitRun) -> None:
    assert run.lease is not None
    gates = Gates(run.store, run.keys, run.options.channel, "submit", run.options.allowed)
    move = partial(Move, run.options.channel, "submit", known=run.before)

    for state in (state for state in run.states if state.unsound):
        if slots := [
            f"{e.model} {e.precision} for {e.target}" for e in run.published if _disproves(state, e)
        ]:
            withdrawn = ", ".join(dict.fromkeys(slots))
            state.error = f'{state.error}\nWithdrawn from channel "{run.options.channel}": {withdrawn}.'

    def admit(memory: ChannelMemory, old: Manifest, new: Manifest) -> None:
        gates.admit(memory, _without_failures(run, old), new)

    try:
        change = move(partial(_change, run), details=gates.step_fields, note=run.options.note, admit=admit)
        run.after = move_channel(run.lease, change, run.keys, run.progress)
    except GateRefusal as refusal:
        # No policy keeps an engine in the channel that this submit has found wrong.
        change = move(lambda current: _without_failures(run, current.manifest if current else Manifest()))
        move_channel(run.lease, change, run.keys)
        failures = (f"{state.name}: {state.status}: {state.error}" for state in run.states if state.error)
        raise GateRefusal("\n".join((*failures, str(refusal), "The finished builds are cached."))) from None
    gates.warn(run.progress)


def _without_failures(run: SubmitRun, manifest: Manifest) -> Manifest:
    if unsound := [state for state in run.states if state.unsound]:
        sound = (entry for entry in manifest.engines if not any(_disproves(s, entry) for s in unsound))
        manifest = manifest.with_engines(sound)
    return run.checks.without_failures(manifest, (entry for state in run.states for entry in state.entries))


def _disproves(state: BuildState, entry: Entry) -> bool:
    """Whether the fault that a build's analysis found is in a published engine too.

    It is in the build's own engine, and in the model's others from the same graph, rewrites and shapes.
    A fault of the weights is in all from that graph. An engine that was asked for otherwise may be right.
    """
    model, recipe = state.build.model, state.build.recipe
    assert state.unsound is not None and recipe is not None
    if any(entry.sha256 == own.sha256 for own in state.entries):
        return True
    if entry.model != model.name or entry.source is None or entry.source.sha256 != model.source.sha256:
        return False
    alike = all(entry.request.get(part) == recipe.parts[part][:12] for part in ("rewrites", "shapes"))
    return state.unsound.in_weights or (alike and not model.calibration)


def _change(run: SubmitRun, current: Release | None) -> Manifest:
    """It runs again whenever another writer wins. A model's slots move together."""
    if current and current.digest != (run.before and run.before.digest):
        # Whoever moved the channel may have found one of these engines wrong.
        run.checks.load({entry.sha256 for state in run.states for entry in state.entries}, run.published)
    judge(run)
    require_level(run)
    if not run.options.allow_partial:
        failed = (state for state in run.states if state.status in FAILURES and not state.released)
        run.held = {state.build.model.name for state in failed}
    moving = [state for state in run.states if state.build.model.name not in run.held]
    manifest = _without_failures(run, current.manifest if current else Manifest())
    return merged(manifest, moving, prune=run.options.prune, labels=run.options.note.labels)
