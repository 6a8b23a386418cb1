"""The report as HTML. Every string is escaped unless it is `_Html`, and the page runs no script."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files

from farm.checks.narrowing import what_is_left
from farm.compat.versions import runtime_title
from farm.deploy.check_summary import describe_analysis, describe_precision, inputs_of, summarize
from farm.deploy.tuning_summary import describe_shapes, describe_trial, describe_tuning
from farm.records import Check, Entry, LayerTime, Policy, Step, Value
from farm.releases.fleet import STATES, FleetResult
from farm.releases.health import describe_reasons
from farm.store.logs import BuildLog
from farm.store.step_notes import StepNote, describe_labels
from farm.util.text import format_size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_DEVICES = 1000
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Gap(Value):
    """A target, or some of its GPUs, with no engine of a model."""

    model: str
    target: str
    reason: str


@dataclass(frozen=True)
class FailedBuild:
    """A build that failed, as the page lists it."""

    build: BuildLog
    text: str


@dataclass(frozen=True)
class Overview:
    """What the page shows. `failed` counts all failed builds, and `failures` holds the newest."""

    title: str
    step: Step | None
    manifest: str | None
    note: StepNote
    policy: Policy | None
    models: Sequence[str]
    targets: Sequence[str]
    engines: Sequence[Entry]
    gaps: Sequence[Gap]
    failures: Sequence[FailedBuild]
    failed: int
    fleet: FleetResult | None = None


class _Html(str):
    """Markup that this module made."""


def _join(children: Iterable[str]) -> _Html:
    return _Html("".join(c if isinstance(c, _Html) else escape(_CONTROL.sub("", c)) for c in children))


def _tag(selector: str, *children: str, **attributes: str) -> _Html:
    """`_tag("p.note", "text")` is `<p class="note">text</p>`."""
    name, *classes = selector.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    written = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
    return _Html(f"<{name}{written}>{_join(children)}</{name}>")


def render(overview: Overview) -> str:
    style = files("farm.releases").joinpath("report.css").read_text(encoding="utf-8")
    body = _tag(
        "main",
        _header(overview),
        _totals(overview),
        _fleet(overview.fleet),
        _matrix(overview),
        _gaps(overview),
        _logs(overview),
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{_tag('title', f'{overview.title} · trt-farm')}<style>{style}</style></head>\n"
        f"<body>{body}</body></html>\n"
    )


def _time(text: str) -> str:
    return f"{text[:16].replace('T', ' ')} UTC"


def _header(overview: Overview) -> _Html:
    facts = []
    if step := overview.step:
        signers = ", ".join(signature.key[:12] for signature in step.signatures)
        signed = f"signature of key {signers}" if signers else "not signed"
        facts.append(_tag("p", f"Step {step.sequence} · {step.action} · {_time(step.time)} · {signed}"))
    if overview.manifest:
        facts.append(_tag("p", "Manifest: ", _tag("code", overview.manifest)))
    else:
        facts.append(_tag("p", "Nothing is released yet."))
    if step and (rollout := step.rollout):
        facts.append(_tag("p", "Rollout: ", _tag("code", rollout.manifest), f", to {rollout.share}"))
    if step and step.allowed:
        facts.append(_tag("p", f"Gates waived: {', '.join(step.allowed)}"))
    if note := overview.note.describe():
        facts.append(_tag("p", f"Last release: {note}"))
    if overview.policy:
        facts.append(_tag("p", "Policy: ", _tag("code", overview.policy.options())))
    return _tag("header", _tag("p.brand", "trt-farm release report"), _tag("h1", overview.title), *facts)


def _totals(overview: Overview) -> _Html:
    engines = {entry.sha256 for entry in overview.engines}
    wholes = {entry.model: entry.whole.name for entry in overview.engines if entry.whole}
    run = {entry.sha256 for entry in overview.engines if entry.checks}
    stale = sum(entry.stale for entry in overview.engines)
    totals = (
        ("Models", len({wholes.get(model, model) for model in overview.models}), False),
        ("Targets", len(overview.targets), False),
        ("Engines", len(engines), False),
        ("Never run", len(engines - run), True),
        ("Stale", stale, True),
        ("Gaps", len(overview.gaps), True),
        ("Failed builds", overview.failed, True),
    )
    tiles = (
        _tag("div.alarm" if bad and count else "div", _tag("dt", label), _tag("dd", str(count)))
        for label, count, bad in totals
    )
    return _tag("dl.totals", *tiles)


def _fleet(fleet: FleetResult | None) -> str:
    if fleet is None:
        return ""
    groups = _table(
        ("GPU", "Release", "Current", "Behind", "Held back", "Silent", "Reasons"),
        (
            (g.kind, g.release, *(str(getattr(g, s)) for s in STATES), describe_reasons(g.reasons))
            for g in fleet.groups
        ),
    )
    worst = sorted(fleet.devices, key=lambda device: -STATES.index(device.state))[:_MOST_DEVICES]
    devices = _table(
        ("Device", "GPU", "State", "Release", "Reported", "Reason"),
        ((d.id, d.kind, d.state.replace("_", " "), d.release, _time(d.time), d.reason) for d in worst),
    )
    listed = _tag(
        "details", _tag("summary", f"{len(worst)} of {len(fleet.devices)} devices, the worst first"), devices
    )
    verdicts = (_tag("p.gap" if each.unhealthy else "p", each.verdict()) for each in fleet.health)
    tables = (_tag("div.matrix", groups, tabindex="0"), listed) if fleet.groups else ()
    return _tag("section.fleet", _tag("h2", "Fleet"), _tag("p", fleet.summary()), *verdicts, *tables)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> _Html:
    head = _tag("tr", *(_tag("th", heading, scope="col") for heading in headings))
    body = (
        _tag("tr", _tag("th", first, scope="row"), *(_tag("td", cell) for cell in rest))
        for first, *rest in rows
    )
    return _tag("table", _tag("thead", head), _tag("tbody", *body))


def _matrix(overview: Overview) -> str:
    if not overview.targets:
        return ""
    cells: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in sorted(overview.engines, key=lambda entry: entry.rank):
        cells[entry.model, entry.target].append(_engine(entry))
    for gap in overview.gaps:
        cells[gap.model, gap.target].append(_tag("div.gap", gap.reason))
    heads = (_target(name, overview.engines) for name in overview.targets)
    rows = (
        _tag(
            "tr",
            _tag("th", *(_tag("span", piece) for piece in re.split(r"(?<=\.)", model)), scope="row"),
            *(
                _tag("td", *cells[model, name] or [_tag("span.quiet", "not asked for")])
                for name in overview.targets
            ),
        )
        for model in overview.models
    )
    table = _tag(
        "table", _tag("thead", _tag("tr", _tag("th", "Model", scope="col"), *heads)), _tag("tbody", *rows)
    )
    legend = (
        "Compared: ran on a GPU, and its outputs matched the reference. Loaded: ran, with no comparison. "
        "Never run: only built, so it may not load or answer correctly. "
        "Stale: built from other weights than the model's other engines, or imported before those changed."
    )
    summary = summarize(overview.engines)
    checked = _tag("p.risk" if summary.never_run or summary.partly else "p", summary.sentences())
    title = "Engines of the stable release " if overview.step and overview.step.rollout else "Engines "
    size = format_size(sum({entry.sha256: entry.size for entry in overview.engines}.values()))
    return _tag(
        "section",
        _tag("h2", title, _tag("small", size)),
        checked,
        _tag("div.matrix", table, tabindex="0"),
        _tag("p.quiet", legend),
    )


def _target(name: str, engines: Sequence[Entry]) -> _Html:
    places = [entry.built_for for entry in engines if entry.target == name]
    runtimes = dict.fromkeys(f"{runtime_title(place.runtime)} {place.version}" for place in places)
    gpus = dict.fromkeys(place.gpu for place in places if place.gpu)
    return _tag("th", name, _tag("small", ", ".join([*gpus, *runtimes])), scope="col")


def _badges(entry: Entry) -> Iterable[_Html]:
    if any(check.level == "compared" for check in entry.checks):
        yield _tag("span.status.compared", "compared")
    elif entry.checks:
        yield _tag("span.status.loaded", "loaded")
    else:
        yield _tag("span.status.risk", "never run")
    if entry.stale:
        yield _tag("span.status.stale", "stale")


def _engine(entry: Entry) -> _Html:
    place = entry.built_for
    title = _tag(
        "div.title",
        _tag("strong", f"{describe_precision(entry)} {entry.variant}".strip()),
        *_badges(entry),
        _tag("span.size", format_size(entry.size)),
    )
    facts = [f"CC {', '.join(place.cc)}{' and all from 8.0' if place.ampere_plus else ''}"]
    facts += [f"TensorRT {place.version}"] if entry.target_version else []
    facts += ["imported"] if entry.imported else []
    ccs = dict.fromkeys((*place.cc, *entry.unchecked))
    facts += [f"a failed check left it only {what_is_left(entry)}"] if entry.narrowed_from else []
    lines = [_tag("div.quiet", " · ".join(facts))]
    if entry.checks and (not_run := [cc for cc in ccs if not entry.reaches("loaded", cc)]):
        lines.append(_tag("div", _tag("span.status.risk", f"not run on {', '.join(not_run)}")))
    if entry.labels:
        lines.append(_tag("div.check", describe_labels(entry.labels)))
    if entry.analysis:
        lines.append(_tag("div.check", _tag("span.quiet", "CPU: "), describe_analysis(entry.analysis)))
    lines += (_check(check, entry) for check in entry.checks)
    if tuning := entry.tuning:
        summary = _tag("summary", _tag("span.quiet", "Tuned: "), describe_tuning(tuning))
        trials = (_tag("div", describe_trial(trial, tuning)) for trial in tuning.candidates)
        lines.append(_tag("div.check", _tag("details", summary, *trials)))
    return _tag("div.engine", title, *lines, title=f"sha256 {entry.sha256}")


def _check(check: Check, entry: Entry) -> _Html:
    facts = []
    if check.latency_ms:
        facts.append(f"{check.latency_ms.median:.3g} ms (p99 {check.latency_ms.p99:.3g})")
    facts += (f"{hot.median:.3g} ms at {describe_shapes(hot.shapes)}" for hot in check.hot_latency_ms)
    if check.errors:
        absolute = max(error.max_abs for error in check.errors.values())
        relative = max(error.max_rel for error in check.errors.values())
        facts.append(f"largest error {absolute:.2g} ({relative * 100:.2g}%)")
    if check.level == "compared":
        facts.append("real inputs" if inputs_of(check, entry) == "samples" else "synthetic inputs")
    facts += ["by an earlier rule"] if check.is_by_earlier_rule else []
    facts += (score.describe() for score in check.scores)
    facts += [check.note] if check.note else []
    summary = _tag("span.quiet", f"{check.gpu}: "), " · ".join(facts) or check.level
    return _tag("div.check", *summary, _layers(check.slowest_layers))


def _layers(layers: Sequence[LayerTime]) -> str:
    lines = (
        _tag(
            "div",
            f"{layer.share:.0%} ",
            _tag("code", layer.name),
            f" and {layer.count - 1} like it" if layer.count > 1 else "",
        )
        for layer in layers
    )
    return _tag("details", _tag("summary", "Slowest layers"), *lines) if layers else ""


def _gaps(overview: Overview) -> str:
    if not overview.gaps:
        return ""
    lacking: dict[tuple[str, str], list[str]] = defaultdict(list)
    for gap in overview.gaps:
        lacking[gap.model, gap.reason].append(gap.target)
    items = (
        _tag("li", _tag("strong", model), f" on {', '.join(targets)}: {reason}")
        for (model, reason), targets in lacking.items()
    )
    return _tag("section", _tag("h2", "Gaps in coverage"), _tag("ul", *items))


def _logs(overview: Overview) -> str:
    if not overview.failures:
        return ""
    parts = [_log(failure, index == 0) for index, failure in enumerate(overview.failures)]
    if more := overview.failed - len(overview.failures):
        parts.append(_tag("p.quiet", f"And {more} older ones: see farm logs MODEL."))
    return _tag("section", _tag("h2", "Failed builds"), *parts)


def _log(failure: FailedBuild, opened: bool) -> _Html:
    build = failure.build
    what = f" {build.precision} for {', '.join(build.targets)}" if build.targets else ""
    where = _tag("span.quiet", f" · {_time(build.time)} · ", _tag("code", f"farm logs {build.key[:12]}"))
    summary = _tag("summary", _tag("strong", build.model), what, where)
    text = _tag("div.log", _tag("pre", failure.text.rstrip()), tabindex="0")
    return _tag("details", summary, text, **({"open": ""} if opened else {}))
