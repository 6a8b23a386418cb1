"""Where the devices of a channel stand: current, behind, held back or silent."""

from collections import Counter, defaultdict
from datetime import datetime, timezone
from typing import Literal, get_args

from farm.deploy.reports import DeviceReport, ReportedEngine
from farm.records import Manifest, Rollout, Step, Value
from farm.releases.fleet_reports import DatedReport, FleetReports
from farm.releases.health import SILENT, Candidate, KindHealth, judge_fleet, kind_of, release_ids
from farm.store.channel_memory import release_id

# The worst last.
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
        return ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in self.counts.items()) + "."


def survey(
    step: Step, stable: Manifest, staged: Manifest | None, reports: FleetReports, max_failures: float
) -> FleetResult:
    channel = _Channel(step, stable, staged, reports.time)
    devices = [channel.device(*each) for each in sorted(reports.channels.get(step.channel, {}).items())]
    grouped = defaultdict(list)
    for device in devices:
        grouped[device.kind, device.release].append(device)
    candidate = staged and Candidate(step.channel, stable, staged, step.rollout)
    return FleetResult(
        channel=step.channel,
        sequence=step.sequence,
        reports=reports.url,
        rollout=step.rollout,
        counts=_counts(devices) | {"unreadable": len(reports.unreadable)},
        groups=tuple(
            FleetGroup(
                kind=kind, gpu=group[0].gpu, release=release, reasons=_reasons(group), **_counts(group)
            )
            for (kind, release), group in sorted(grouped.items())
        ),
        health=tuple(judge_fleet(candidate, reports, step.channel, max_failures)) if candidate else (),
        unreadable=tuple(reports.unreadable),
        devices=tuple(devices),
    )


class _Channel:
    """What a channel offers at the time `now`, to hold the reports of its devices against."""

    def __init__(self, step: Step, stable: Manifest, staged: Manifest | None, now: float) -> None:
        self._step, self._now = step, now
        self._stable = set(map(release_id, stable.engines))
        self._staged = set(map(release_id, staged.engines if staged else ()))

    def device(self, name: str, dated: list[DatedReport]) -> FleetDevice:
        """A device is as the worst of its pulls."""
        newest = max(each.report.sequence or 0 for each in dated)
        # A watcher that was killed and replaced leaves its report behind, which the next step outdates.
        pulls = (
            self._pull(name, each)
            for each in dated
            if not each.is_silent(self._now)
            or (each.report.sequence or 0) == newest
            or self._is_of_rollout(each.report)
        )
        return max(pulls, key=lambda each: STATES.index(each.state))

    def _pull(self, name: str, dated: DatedReport) -> FleetDevice:
        report = dated.report
        state, reason = ("silent", SILENT) if dated.is_silent(self._now) else self._state(name, report)
        return FleetDevice(
            id=name,
            kind=kind_of(report),
            gpu=report.gpu,
            state=state,
            release=self._release(release_ids(report.engines)),
            sequence=report.sequence,
            reason=reason,
            time=datetime.fromtimestamp(dated.time, timezone.utc).isoformat(timespec="seconds"),
            engines=report.engines,
        )

    def _state(self, name: str, report: DeviceReport) -> tuple[State, str]:
        rollout, has = self._step.rollout, release_ids(report.engines)
        in_rollout = rollout and report.cc and rollout.includes(name)
        wanted = self._staged if in_rollout else self._stable
        was_offered = self._is_of_rollout(report) if in_rollout else report.manifest == self._step.manifest
        if report.status == "held_back" and (was_offered or release_ids(report.refused) & wanted):
            return "held_back", report.reason
        # The two releases may share a device's engines, so only the device can tell that it needs no more.
        if has and has <= wanted and (report.status == "taken" if was_offered else not in_rollout):
            return "current", ""
        if report.status == "behind" and (report.reason or report.trying):
            return "behind", report.reason or "is trying the release"
        return "behind", "has not pulled since the channel moved"

    def _is_of_rollout(self, report: DeviceReport) -> bool:
        return self._step.rollout is not None and report.rollout == self._step.rollout.since

    def _release(self, has: set[str]) -> str:
        if not has:
            return "none"
        return "stable" if has <= self._stable else "rollout" if has <= self._staged else "earlier"


def _counts(devices: list[FleetDevice]) -> dict[str, int]:
    found = Counter(device.state for device in devices)
    return {state: found[state] for state in STATES}


def _reasons(devices: list[FleetDevice]) -> dict[str, int]:
    return dict(Counter(device.reason for device in devices if device.reason).most_common())
