"""How a release has fared on each kind of GPU, by the reports of the devices that tried it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from farm.compat.versions import runtime_title
from farm.deploy.choose import matching_models
from farm.deploy.reports import DeviceReport, ReportedEngine, open_reports
from farm.errors import FarmError
from farm.records import Manifest, Policy, Rollout, Value
from farm.releases.fleet_reports import DatedReport, FleetReports, read_reports
from farm.releases.objections import Objection
from farm.store.references import ResolvedManifest
from farm.store.rollouts import Stage, changed_models, offered_engines
from farm.store.store import Store
from farm.util.text import parse_percent

SILENT = "fell silent"
_SHOWN_REASONS = 3


class KindHealth(Value):
    """A release on one kind of GPU in one channel. Of the devices that `tried` it, some `failed`.

    It is `untried` while it changes a model of this kind's devices, and none of them has come to it.
    `halts` says that the failures are too many, and more than one device's bad luck.
    """

    channel: str
    kind: str
    tried: int
    failed: int
    reasons: dict[str, int]
    unhealthy: bool
    untried: bool
    halts: bool

    def describe(self) -> str:
        failed = f"{self.failed} of {self.tried} failed on {self.kind} in {self.channel}"
        return f"{failed}: {describe_reasons(self.reasons)}"

    def verdict(self) -> str:
        if self.unhealthy:
            return f"Unhealthy: {self.describe()}"
        if self.untried:
            return f"Not tried yet on {self.kind}."
        if not self.tried:
            return f"No new engine for {self.kind}."
        return f"Healthy on {self.kind}: {self.failed} of {self.tried} failed."


def max_failures_of(text: str | None) -> float:
    return parse_percent("--max-failures", "5%" if text is None else text)


def kind_of(report: DeviceReport) -> str:
    """Each GPU model and TensorRT may have an engine of its own."""
    if report.cc is None:
        return f"target {report.target}"
    runtimes = (f"{runtime_title(name)} {version}" for name, version in sorted(report.runtimes.items()))
    return ", ".join((report.gpu or f"CC {report.cc}", *runtimes))


def describe_reasons(reasons: dict[str, int]) -> str:
    commonest = Counter(reasons).most_common(_SHOWN_REASONS)
    more = [f"{len(reasons) - _SHOWN_REASONS} other reasons"] if len(reasons) > _SHOWN_REASONS else []
    return "; ".join([*(f"{reason} ({count})" for reason, count in commonest), *more])


def release_ids(engines: Iterable[ReportedEngine]) -> set[str]:
    return {engine.release for engine in engines}


class Candidate:
    """A `release` that is to replace `stable` in a channel, perhaps by a `rollout` that is running.

    `source` is where a promotion takes it from.
    """

    def __init__(
        self,
        channel: str,
        stable: Manifest,
        release: Manifest,
        rollout: Rollout | None,
        source: ResolvedManifest | None = None,
    ) -> None:
        self.channel, self.rollout, self.source = channel, rollout, source
        self.changed_models = changed_models(stable, release)
        before, after = offered_engines(stable), offered_engines(release)
        self._stable, self._new = ({each.release for each in side} for side in (before, after - before))
        self._takes_away = bool({(e.slot, e.cc) for e in before} - {(e.slot, e.cc) for e in after})
        self._changed = [e for e in (*stable.engines, *release.engines) if e.model in self.changed_models]
        self._concerns: dict[tuple[str, ...], bool] = {}

    def concerns(self, report: DeviceReport) -> bool:
        """Whether the report is of a model that the release changes."""
        if report.models not in self._concerns:
            self._concerns[report.models] = any(matching_models(m, self._changed) for m in report.models)
        return self._concerns[report.models]

    def was_offered(self, report: DeviceReport) -> bool:
        if self.rollout and report.channel == self.channel:
            return report.rollout == self.rollout.since
        return self.source is not None and report.manifest == self.source.digest

    def was_taken(self, report: DeviceReport) -> bool:
        return bool(release_ids(report.engines) & self._new)

    def failure(self, report: DeviceReport, is_silent: bool) -> str | None:
        """Why a device counts against the release, if it does."""
        has = release_ids(report.engines)
        # A release that takes an engine away may leave a device with none, or with an old one that fails.
        is_left_out = self._takes_away and has and has <= self._stable and self.was_offered(report)
        if report.status == "held_back" and (release_ids(report.refused) & self._new or is_left_out):
            return report.reason or "held back"
        return SILENT if is_silent and (has | release_ids(report.trying)) & self._new else None


def judge_fleet(
    candidate: Candidate, reports: FleetReports, channel: str, max_failures: float
) -> list[KindHealth]:
    """Only devices of the models that change count, so that the others hide no failure."""
    kinds: dict[str, dict[str, list[DatedReport]]] = defaultdict(lambda: defaultdict(list))
    for device, dated in reports.channels.get(channel, {}).items():
        for each in dated:
            if candidate.concerns(each.report):
                kinds[kind_of(each.report)][device].append(each)
    rollout = candidate.rollout if channel == candidate.channel else None

    def judge(kind: str, devices: dict[str, list[DatedReport]]) -> KindHealth:
        reasons, took, answered = Counter[str](), 0, False
        for device, dated in devices.items():
            # A report from before a rollout may be of an earlier try of the same engines.
            own = [each for each in dated if rollout is None or candidate.was_offered(each.report)]
            failures = (candidate.failure(each.report, each.is_silent(reports.time)) for each in own)
            if reason := next(filter(None, failures), None):
                reasons[reason] += 1
            elif rollout is None or rollout.includes(device):  # any other cannot have had the release
                took += any(candidate.was_taken(each.report) for each in own)
                answered |= any(
                    candidate.was_offered(each.report) and each.report.status != "behind" for each in own
                )
        failed, tried = reasons.total(), reasons.total() + took
        unhealthy = failed * 100 > max_failures * tried
        return KindHealth(
            channel=channel,
            kind=kind,
            tried=tried,
            failed=failed,
            reasons=dict(reasons.most_common()),
            unhealthy=unhealthy,
            untried=not (tried or answered),
            halts=unhealthy and (failed > 1 or failed == tried),
        )

    def takes_part(devices: dict[str, list[DatedReport]]) -> bool:
        """A rollout never reaches a pull by --target."""
        return rollout is None or any(each.report.cc for dated in devices.values() for each in dated)

    return [judge(kind, devices) for kind, devices in sorted(kinds.items()) if takes_part(devices)]


def unhealthy(
    candidate: Candidate, store: Store, stage: Stage | None, policy: Policy, *, own_channel_only: bool
) -> Iterator[Objection]:
    """The gate on a promotion. Its engines may have been tried in any channel, such as a canary."""
    rollout, channel = candidate.rollout, candidate.channel
    narrows = rollout and stage and stage.percent <= rollout.percent
    if not policy.reports or narrows or not candidate.changed_models:
        return
    try:
        reports = read_reports(open_reports(policy.reports, store))
    except FarmError as error:
        cause = str(error).splitlines()[0]
        yield Objection("unhealthy", f"the reports of the devices cannot be read: {cause}")
        return
    if reports.unreadable:
        # If none can be read, the right to read them may be lacking, which must not open the gate.
        text = f"{len(reports.unreadable)} of the reports in {reports.url} cannot be read"
        yield Objection(None if reports.channels else "unhealthy", text)
    limit = max_failures_of(policy.max_failures)
    channels = [channel] if own_channel_only else sorted(reports.channels)
    kinds = [kind for name in channels for kind in judge_fleet(candidate, reports, name, limit)]
    yield from (Objection("unhealthy", each.describe()) for each in kinds if each.unhealthy)
    finishes = rollout and not stage
    if not reports.channels.get(channel):
        text = f"no device of {channel} has reported to {reports.url}"
        yield Objection("unhealthy" if finishes else None, text)
    source = candidate.source and candidate.source.step
    for each in (each for each in kinds if each.untried):
        if rollout and finishes and each.channel == channel:
            wider = rollout.percent < 100
            way_out = (
                f"widen it from {rollout.percent:g}%" if wider else "delete their reports if they are retired"
            )
            yield Objection("unhealthy", f"no {each.kind} has tried it yet. Wait, or {way_out}")
        elif not rollout and source and each.channel == source.channel:
            yield Objection(None, f"no {each.kind} in {each.channel} has tried it yet")
