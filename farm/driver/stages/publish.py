"""Moving the channel to a manifest with this submit's engines."""

from functools import partial

from farm.driver.merge import merged
from farm.driver.results import FAILURES
from farm.driver.run import SubmitRun
from farm.driver.stages.check import judge, require_level
from farm.records import Manifest
from farm.store.channels import Release, move_channel
from farm.store.failed_checks import stands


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
    failures, manifest = judge(run), current.manifest if current else Manifest()
    require_level(run)
    if not run.options.allow_partial:
        run.held = {state.build.model.name for state in run.states if state.status in FAILURES}
    moving = [state for state in run.states if state.build.model.name not in run.held]
    wrong = [old for old in manifest.engines if old.sha256 in failures and stands(failures[old.sha256], old)]
    return merged(manifest, moving, withdrawn=wrong, prune=run.options.prune)
