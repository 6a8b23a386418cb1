"""`farm fleet`."""

from farm.api.fleet import fleet
from farm.cli.command import runs
from farm.cli.display import print_table, say
from farm.releases.fleet import STATES, FleetResult
from farm.releases.health import describe_reasons


@runs(fleet)
def fleet_command(result: FleetResult) -> None:
    """Show what a channel's devices report, by kind of GPU and release; or halt a rollout that fails."""
    rolling = (
        f", rolls {result.rollout.manifest[:12]} out to {result.rollout.share}" if result.rollout else ""
    )
    say(f'Channel "{result.channel}", step {result.sequence}{rolling}')
    if result.groups:
        rows = (
            (
                each.kind,
                each.release,
                *(getattr(each, state) for state in STATES),
                describe_reasons(each.reasons),
            )
            for each in result.groups
        )
        print_table(("gpu", "release", *(state.replace("_", " ") for state in STATES), "reasons"), rows)
    else:
        say(f"None of its devices has reported to {result.reports}. Have them pull with:  --report URL")
    if result.devices:
        say()
        listed = (
            (
                each.id,
                each.kind,
                each.state.replace("_", " "),
                each.release,
                each.time[:19].replace("T", " "),
                each.reason,
            )
            for each in result.devices
        )
        print_table(("device", "gpu", "state", "release", "reported (utc)", "reason"), listed)
    say(f"\n{result.summary()}")
    if result.unreadable:
        say(f"Unreadable: {', '.join(result.unreadable[:3])}{', ...' if result.unreadable[3:] else ''}")
    for kind in result.health:
        say(kind.verdict())
    if result.halted:
        say(f"Halted the rollout at step {result.halted}. Its devices go back to the stable release.")
