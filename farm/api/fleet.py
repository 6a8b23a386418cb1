"""What the devices of a channel report, and halting a rollout that fails on them."""

from dataclasses import dataclass
from typing import Annotated

from farm.deploy.reports import open_reports
from farm.errors import BadInput
from farm.records import Manifest, Policy
from farm.releases.fleet import FleetResult, survey
from farm.releases.fleet_reports import read_reports
from farm.releases.health import max_failures_of
from farm.releases.rollback import named_channel, stable_step
from farm.store.channels import (
    Move,
    Release,
    move_channel,
    read_channel,
    read_policy,
    require_trusted,
    require_writable,
)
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
    if options.halt:  # a cron job has to learn that it lacks the key before the day on which it needs it
        require_writable(release, channel, options.keys)
    if (result := read_fleet(opened, release, options.reports, options.max_failures)) is None:
        raise BadInput(f'The policy of "{channel}" names no reports. Add:  --reports URL')
    failing = [each.describe() for each in result.health if each.halts]
    halted = _halt(options, release, failing) if options.halt and failing else None
    return result.model_copy(update={"devices": result.devices if options.devices else (), "halted": halted})


def _halt(options: FleetOptions, judged: Release, failing: list[str]) -> int:
    """Roll back the rollout that was judged, and no other. Gives the new step's number."""
    channel, details = judged.step.channel, dict[str, object]()

    def stable(current: Release | None) -> Manifest:
        now, then = current and current.step.rollout, judged.step.rollout
        if not (current and now and then and now.since == then.since):
            raise BadInput(f'The rollout of "{channel}" has ended meanwhile, so nothing was halted.')
        details["restores"] = stable_step(options.opened, current).sequence
        return current.manifest

    note = StepNote(message=f"Halted: {'. '.join(failing)}"[:LONGEST_MESSAGE])
    move = Move(channel, "rollback", stable, details=details.copy, note=note)
    with writing(options.opened, options.progress) as lease:
        ended = move_channel(lease, move, options.keys, options.progress)
    assert ended is not None
    return ended.step.sequence


def read_fleet(
    store: Store, release: Release, reports: Reports, max_failures: MaxFailures
) -> FleetResult | None:
    """None if neither the caller nor the policy says where the reports are."""
    policy = read_policy(store, release) or Policy()
    limit = max_failures_of(policy.max_failures if max_failures is None else max_failures)
    if (url := policy.reports if reports is None else reports) is None:
        return None
    staged = staged_manifest(store, release.step)
    return survey(release.step, release.manifest, staged, read_reports(open_reports(url, store)), limit)
