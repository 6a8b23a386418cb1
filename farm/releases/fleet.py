"""Where the devices of a channel stand: current, behind, held back or silent."""

from collections import Counter, defaultdict
from datetime import datetime, timezone
from typing import Literal, get_args

from farm.deploy.reports import ReportedEngine
from farm.records import Manifest, Rollout, Step, Value
from farm.releases.fleet_reports import DatedReport, FleetReports
from farm.releases.health import SILENT, Candidate, KindHealth, judge_fleet, kind_of
from farm.store.channel_memory import release_id
from farm.util.text import one_line

# The worst last: a device with several pulls is as its worst.
State = Literal["current", "behind", "held_back", "silent"]
STATES: tuple[State, ...] = get_args(State)


class FleetDevice(Value):
    """One device. `release` is that of its engines: `stable`, `rollout`, `earlier` or `none`.

    `sequence` is the last step that it saw, and `time` that of its last report.
    """

    id: str
    kind: str
    gpu: str | None
    state: State
    release: str
    sequence: int | None
    reason: str
    time: str
    engines: tuple[ReportedEngine, ...]


class FleetGroup(Value):
    """How many devices of one kind of GPU and on one release are in each state, and why."""

    kind: str
    gpu: str | None
    release: str
    current: int
    behind: int
    held_back: int
    silent: int
    reasons: dict[str, int]


class FleetResult(Value):
    """A channel's fleet. `health` is that of its `rollout`, and `halted` the step that has ended that."""

    channel: str
    sequence: int
    reports: str
    rollout: Rollout | None
    counts: dict[str, int]
    groups: tuple[FleetGroup, ...]
    health: tuple[KindHealth, ...]
    unreadable: tuple[str, ...]
    devices: tuple[FleetDevice, ...]
    halted: int | None = None

    @property
    def ok(self) -> bool:
        return self.halted is None

    def summary(self) -> str:
        return f"{', '.join(f'{count} {state}' for state, count in self.counts.items())}.".replace("_", " ")

    def verdicts(self) -> list[str]:
        """A line on the rollout for each kind of GPU that it bears on."""
        return [
            f"Unhealthy: {each.describe()}"
            if each.unhealthy
            else f"Not tried yet on {each.kind}."
            if each.untried
            else f"Healthy on {each.kind}: {each.failed} of {each.tried} failed."
            for each in self.health
        ]


def survey(
    step: Step, stable: Manifest, staged: Manifest | None, reports: FleetReports, max_failures: float
) -> FleetResult:
    rollout = step.rollout
    releases = {"stable": set(map(release_id, stable.engines))}
    releases |= {"rollout": set(map(release_id, staged.engines))} if staged else {}

    def standing(device: str, each: DatedReport) -> FleetDevice:
        report = each.report
        in_rollout = bool(rollout and report.cc and rollout.includes(device))
        wanted = "rollout" if in_rollout else "stable"
        has, refused = ({engine.release for engine in side} for side in (report.engines, report.refused))
        offered = (
            report.rollout == rollout.since if rollout and in_rollout else report.manifest == step.manifest
        )
        state: State = "behind"
        if each.is_silent(reports.time):
            state = "silent"
        elif report.status == "held_back" and (offered or refused & releases[wanted]):
            state = "held_back"
        elif has and has <= releases[wanted] and (offered or not in_rollout):
            state = "current"
        reason = {"current": "", "silent": SILENT}.get(
            state, report.reason if offered or state == "held_back" else ""
        )
        if state == "behind" and not reason:
            reason = report.reason if report.status == "behind" else "has not pulled since the channel moved"
        return FleetDevice(
            id=one_line(device),
            kind=kind_of(report),
            gpu=report.gpu and one_line(report.gpu),
            state=state,
            release=next((name for name, ids in releases.items() if has <= ids), "earlier")
            if has
            else "none",
            sequence=report.sequence,
            reason=one_line(reason),
            time=datetime.fromtimestamp(each.time, timezone.utc).isoformat(timespec="seconds"),
            engines=report.engines,
        )

    def of_device(device: str, dated: list[DatedReport]) -> FleetDevice:
        """A pull that the device no longer makes leaves a report behind, which the next step outdates."""
        newest = max(each.report.sequence or 0 for each in dated)
        live = (
            each
            for each in dated
            if (each.report.sequence or 0) == newest or not each.is_silent(reports.time)
        )
        return max((standing(device, each) for each in live), key=lambda each: STATES.index(each.state))

    devices = [of_device(*each) for each in sorted(reports.channels.get(step.channel, {}).items())]
    grouped = defaultdict(list)
    for device in devices:
        grouped[device.kind, device.release].append(device)
    candidate = staged and Candidate(step.channel, stable, staged, rollout)
    return FleetResult(
        channel=step.channel,
        sequence=step.sequence,
        reports=reports.url,
        rollout=rollout,
        counts=_counts(devices) | {"unreadable": len(reports.unreadable)},
        groups=tuple(
            FleetGroup(
                kind=kind, gpu=group[0].gpu, release=release, reasons=_reasons(group), **_counts(group)
            )
            for (kind, release), group in sorted(grouped.items())
        ),
        health=tuple(judge_fleet(candidate, reports, [step.channel], max_failures)) if candidate else (),
        unreadable=tuple(map(one_line, reports.unreadable)),
        devices=tuple(devices),
    )


def _counts(devices: list[FleetDevice]) -> dict[str, int]:
    found = Counter(device.state for device in devices)
    return {state: found[state] for state in STATES}


def _reasons(devices: list[FleetDevice]) -> dict[str, int]:
    return dict(Counter(device.reason for device in devices if device.reason).most_common())
