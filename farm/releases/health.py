"""How a release has fared on each kind of GPU, by the reports of the devices that tried it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache

from farm.compat.versions import runtime_title
from farm.deploy.choose import matching_models
from farm.deploy.reports import DeviceReport, open_reports
from farm.errors import FarmError
from farm.records import Manifest, Policy, Rollout, Value
from farm.releases.fleet_reports import DatedReport, FleetReports, read_reports
from farm.releases.objections import Objection
from farm.store.channel_memory import release_id
from farm.store.rollouts import Stage, offers
from farm.store.store import Store
from farm.util.text import one_line, parse_percent

SILENT = "fell silent"
_SHOWN_REASONS = 3


class KindHealth(Value):
    """A release on one kind of GPU in one channel. Of the devices that `tried` it, some `failed`.

    It is `untried` while it changes a model of this kind's devices, and none of them has been offered it.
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


def max_failures_of(text: str | None) -> float:
    return parse_percent("--max-failures", text or "5%")


def kind_of(report: DeviceReport) -> str:
    """Each GPU model and TensorRT may have an engine of its own."""
    if report.cc is None:
        return one_line(f"target {report.target}")
    runtimes = (f"{runtime_title(name)} {version}" for name, version in sorted(report.runtimes.items()))
    return one_line(", ".join((report.gpu or f"CC {report.cc}", *runtimes)))


def describe_reasons(reasons: dict[str, int]) -> str:
    commonest = Counter(reasons).most_common(_SHOWN_REASONS)
    more = [f"{len(reasons) - _SHOWN_REASONS} other reasons"] if len(reasons) > _SHOWN_REASONS else []
    return "; ".join([*(f"{reason} ({count})" for reason, count in commonest), *more])


@dataclass(frozen=True)
class Candidate:
    """A `release` that is to replace `stable` in a channel, perhaps by a `rollout` that is running.

    `digest` names it in the channel that it comes from.
    """

    channel: str
    stable: Manifest
    release: Manifest
    rollout: Rollout | None = None
    digest: str | None = None


def judge_fleet(
    candidate: Candidate, reports: FleetReports, channels: Collection[str], max_failures: float
) -> list[KindHealth]:
    """Only devices that got other engines count, so that those of other models hide no failure."""
    before, after, rollout = candidate.stable.engines, candidate.release.engines, candidate.rollout
    new = set(map(release_id, after)) - set(map(release_id, before))
    changed = {slot.model for slot, *_ in offers(candidate.stable) ^ offers(candidate.release)}
    touched = [entry for entry in (*before, *after) if entry.model in changed]
    concerns = cache(lambda models: any(matching_models(pattern, touched) for pattern in models))

    def was_offered(report: DeviceReport) -> bool:
        if rollout and report.channel == candidate.channel:
            return report.rollout == rollout.since
        return report.manifest is not None and report.manifest == candidate.digest

    def took(report: DeviceReport) -> bool:
        return any(engine.release in new for engine in report.engines)

    def failure(each: DatedReport) -> str | None:
        report = each.report
        refused = {engine.release for engine in report.refused}
        if report.status == "held_back" and (
            refused & new if refused else was_offered(report) and concerns(report.models)
        ):
            return one_line(report.reason) or "held back"
        return SILENT if took(report) and each.is_silent(reports.time) else None

    def kinds(channel: str) -> Iterator[KindHealth]:
        tried, waiting, seen = Counter[str](), set[str](), set[str]()
        reasons: dict[str, Counter[str]] = defaultdict(Counter)
        for device, dated in reports.channels.get(channel, {}).items():
            kind = kind_of(max(dated, key=lambda each: each.time).report)
            if reason := next(filter(None, map(failure, dated)), None):
                reasons[kind][reason] += 1
            live = [each.report for each in dated if each.report.cc and not each.is_silent(reports.time)]
            waiting.update(kind for report in live if concerns(report.models))
            # A success counts only from a device that can have had the release.
            if channel != candidate.channel or rollout is None or rollout.includes(device):
                seen.update(
                    kind for r in live if was_offered(r) and r.status == "taken" and concerns(r.models)
                )
                tried[kind] += bool(reason or any(took(each.report) for each in dated))
            else:
                tried[kind] += bool(reason)
        for kind in sorted({*+tried, *waiting}):
            failed = reasons[kind].total()
            unhealthy = failed * 100 > max_failures * tried[kind]
            yield KindHealth(
                channel=channel,
                kind=kind,
                tried=tried[kind],
                failed=failed,
                reasons=dict(reasons[kind].most_common()),
                unhealthy=unhealthy,
                untried=not tried[kind] and kind not in seen,
                halts=unhealthy and (failed > 1 or failed == tried[kind]),
            )

    return [health for channel in sorted(channels) for health in kinds(channel)]


def unhealthy(
    candidate: Candidate, policy: Policy, store: Store, stage: Stage | None, source: str | None
) -> Iterator[Objection]:
    """The gate on a promotion from the channel `source`. A digest has none, so any may have tried it."""
    rollout = candidate.rollout
    narrows = rollout and stage and stage.percent <= rollout.percent
    if not policy.reports or narrows or offers(candidate.stable) == offers(candidate.release):
        return
    try:
        reports = read_reports(open_reports(policy.reports, store))
    except FarmError as error:
        yield Objection(
            "unhealthy", f"the reports of the devices cannot be read: {str(error).splitlines()[0]}"
        )
        return
    channels = {candidate.channel, *([source] if source else reports.channels)}
    kinds = judge_fleet(candidate, reports, channels, max_failures_of(policy.max_failures))
    yield from (Objection("unhealthy", each.describe()) for each in kinds if each.unhealthy)
    if reports.unreadable:
        yield Objection(None, f"{len(reports.unreadable)} of the reports in {reports.url} cannot be read")
    if rollout and not stage:
        own = [each for each in kinds if each.channel == candidate.channel]
        wider = f"Wait, or widen the rollout from {rollout.percent:g}%"
        yield from (
            Objection("unhealthy", f"no {each.kind} has tried it yet. {wider}")
            for each in own
            if each.untried
        )
        if not reports.channels.get(candidate.channel):
            yield Objection("unhealthy", f"no device of {candidate.channel} has reported to {reports.url}")
    elif not rollout:
        canaries = (each for each in kinds if each.channel == source)
        yield from (
            Objection(None, f"no {each.kind} in {source} has tried it yet")
            for each in canaries
            if each.untried
        )
