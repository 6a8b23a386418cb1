"""Moving the channel to a manifest with this submit's engines."""

from functools import partial

from farm.driver.merge import merged
from farm.driver.results import FAILURES
from farm.driver.run import SubmitRun
from farm.driver.stages.check import judge, require_level
from farm.records import Manifest
from farm.store.channels import Release, move_channel


def publish(run: SubmitRun) -> None:
    assert run.lease is not None
    run.after = move_channel(
        run.lease,
        run.options.channel,
        partial(_change, run),
        action="submit",
        keys=run.keys,
        known=run.before,
    )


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
    manifest = current.manifest if current else Manifest()
    entries = (entry for state in run.states for entry in state.entries)
    return merged(run.checks.without_failures(manifest, entries), moving, prune=run.options.prune)
