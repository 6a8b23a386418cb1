"""What the devices of a channel report, and halting a rollout that fails on them."""

from dataclasses import dataclass
from typing import Annotated

from farm.deploy.reports import open_reports
from farm.errors import BadInput
from farm.records import Manifest, Policy
from farm.releases.fleet import FleetResult, survey
from farm.releases.fleet_reports import read_reports
from farm.releases.health import max_failures_of
from farm.releases.rollback import named_channel
from farm.store.channels import Move, Release, move_channel, read_channel, read_policy, require_trusted
from farm.store.leases import writing
from farm.store.options import MaxFailures, Reports, Writing
from farm.store.references import no_such_channel
from farm.store.rollouts import staged_manifest
from farm.store.step_notes import LONGEST_MESSAGE, StepNote
from farm.store.store import Store
from farm.util.options import Option, takes


@dataclass(frozen=True, kw_only=True)
class FleetOptions(Writing):
    """The options of `fleet`."""

    channel: Annotated[str | None, Option("The channel. Needed unless the store has none but latest.")] = None
    reports: Reports = None
    max_failures: MaxFailures = None
    devices: Annotated[bool, Option("List every device.")] = False
    halt: Annotated[bool, Option("End the rollout if it is unhealthy, and then exit with 1.")] = False


@takes(FleetOptions)
def fleet(options: FleetOptions) -> FleetResult:
    """How many of a channel's devices are current, behind, held back or silent, and how its rollout fares.

    `reports` and `max_failures` default to those of the channel's policy.
    """
    opened, channel = options.opened, named_channel(options.opened, options.channel, "fleet")
    if (release := read_channel(opened, channel)) is None:
        raise no_such_channel(opened, channel)
    require_trusted(release.step, channel, options.keys)
    if (result := read_fleet(opened, release, options.reports, options.max_failures)) is None:
        raise BadInput(f'The policy of "{channel}" names no reports. Add:  --reports URL')
    if not options.devices:
        result = result.model_copy(update={"devices": ()})
    failing = [each.describe() for each in result.health if each.halts]
    if not (options.halt and failing and (rollout := result.rollout)):
        return result

    def stable(current: Release | None) -> Manifest:
        if not (current and current.step.rollout and current.step.rollout.since == rollout.since):
            raise BadInput(f'The rollout of "{channel}" has ended meanwhile, so nothing was halted.')
        return current.manifest

    note = StepNote(message=f"Halted: {'. '.join(failing)}"[:LONGEST_MESSAGE])
    move = Move(channel, "rollback", stable, details=lambda: {"restores": rollout.since - 1}, note=note)
    with writing(opened, options.progress) as lease:
        ended = move_channel(lease, move, options.keys, options.progress)
    return result.model_copy(update={"halted": ended and ended.step.sequence})


def read_fleet(
    store: Store, release: Release, reports: Reports, max_failures: MaxFailures
) -> FleetResult | None:
    """None if neither the caller nor the policy says where the reports are."""
    policy = read_policy(store, release) or Policy()
    limit = max_failures_of(max_failures or policy.max_failures)
    if (url := policy.reports if reports is None else reports) is None:
        return None
    staged = staged_manifest(store, release.step)
    return survey(release.step, release.manifest, staged, read_reports(open_reports(url, store)), limit)
