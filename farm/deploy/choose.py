"""Which engine to take. Pure: the same entries, in any order, give the same choice."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from farm.compat.device import Device
from farm.compat.gpus import same_gpu
from farm.compat.profiles import opt_shapes
from farm.compat.rules import incompatibility, runtime_incompatibility
from farm.compat.versions import is_exact, numbers, starts_with, version_in
from farm.deploy.formats.base import Format
from farm.errors import BadInput
from farm.records import RTX, Blob, Check, Entry, Level, Tensor
from farm.util.hashing import canonical
from farm.util.text import one_line, suggest

# What --variant calls the job file's own shapes.
DEFAULT_VARIANT = "default"
# Between precisions that no job file put in order, as with imports.
_USUAL_ORDER = {name: place for place, name in enumerate(("fp16", "bf16", "fp32", "fp8", "int8", "fp4"))}

TimedShapes = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class EngineQuery:
    """What the caller can use. With no device, `target` and perhaps `runtimes` stand for one."""

    device: Device | None = None
    target: str | None = None
    runtimes: Mapping[str, str] = field(default_factory=dict)
    precisions: tuple[str, ...] = ()
    variants: tuple[str, ...] = ("",)
    batch_size: int | None = None
    allow_host_code: bool = False
    require_check: Level | None = None
    format: Format = field(default_factory=Format)
    fastest: bool = False


@dataclass(frozen=True)
class Rejection:
    """An engine that was passed over, and the first reason against it."""

    engine: Entry
    reason: str

    @property
    def model(self) -> str:
        return self.engine.model

    @property
    def target(self) -> str:
        return self.engine.target

    def to_json(self) -> dict[str, str]:
        slot = self.engine.model_dump(include={"model", "precision", "variant", "target"})
        return {**slot, "reason": self.reason}


@dataclass(frozen=True)
class Choice:
    """The engines that fit, best first, and the others with their reasons."""

    model: str
    ranked: tuple[Entry, ...]
    rejected: tuple[Rejection, ...]


def matching_models(pattern: str, entries: Iterable[Entry]) -> list[str]:
    """The models that a name, a `glob*` or `all` stands for. Parts count only where their model does not."""
    wholes = {entry.model: entry.whole_name for entry in entries}
    if pattern in (*wholes, *wholes.values()):
        return [pattern]

    def matches(name: str) -> bool:
        return pattern == "all" or fnmatchcase(name, pattern)

    found = (whole if matches(whole) else part for part, whole in wholes.items())
    return sorted(set(filter(matches, found)))


def select_models(patterns: Iterable[str], entries: Sequence[Entry], where: str) -> set[str]:
    """The `model` of each entry that a pattern names. Every pattern has to; `where` names the release."""
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := matching_models(pattern, entries)):
            known = {name for entry in entries for name in (entry.model, entry.whole_name)}
            raise BadInput(f'{where} has no model "{pattern}". {suggest(pattern, known)}')
        chosen.update(found)
    return {entry.model for entry in entries if entry.model in chosen or entry.whole_name in chosen}


def choose_parts(entries: Sequence[Entry], name: str, query: EngineQuery) -> tuple[Choice, ...]:
    """A choice for each part of a model, all from one `part_set`. One graph, or a named part, gets one.

    If no set fits whole, no choice has an engine.
    """
    own = [entry for entry in entries if entry.whole and entry.whole_name == name]
    # A model may be one graph on some targets, and have parts on others.
    single = choose(entries, name, query)
    if not own:
        return (single,)
    parts = {m: choose(own, m, _for_part(query, m, own)) for m in sorted({entry.model for entry in own})}
    fitting = []
    for part_set, whole in {entry.part_set: entry.whole for entry in own if entry.whole}.items():
        choices = [parts.get(model) or Choice(model, (), ()) for model in whole.models]
        kept = [
            replace(each, ranked=tuple(e for e in each.ranked if e.part_set == part_set)) for each in choices
        ]
        if all(each.ranked for each in kept):
            places = [parts[each.model].ranked.index(each.ranked[0]) for each in kept]
            fitting.append((any(each.ranked[0].stale for each in kept), sum(places), part_set, tuple(kept)))
    best = min(fitting, key=lambda each: each[:3], default=None)
    if single.ranked and (best is None or best[0] > single.ranked[0].stale):
        return (single,)
    if best:
        return best[3]
    alone = "fits, but the model's other parts do not"
    return tuple(
        Choice(model, (), (*each.rejected, *(Rejection(entry, alone) for entry in each.ranked)))
        for model, each in parts.items()
    )


def _for_part(query: EngineQuery, model: str, entries: Sequence[Entry]) -> EngineQuery:
    """A precision or a variant that only other parts have does not rule this one out."""

    def only_others(having: Iterable[Entry]) -> bool:
        models = {entry.model for entry in having}
        return bool(models) and model not in models

    # A part that lists a precision and has lost it does not fall back on another.
    if only_others(e for e in entries if {e.precision, *e.part_precisions} & {*query.precisions}):
        query = replace(query, precisions=())
    if only_others(entry for entry in entries if entry.variant in query.variants):
        query = replace(query, variants=tuple(dict.fromkeys((*query.variants, ""))))
    return query


def choose(entries: Iterable[Entry], model: str, query: EngineQuery) -> Choice:
    own = sorted((entry for entry in entries if entry.model == model), key=_identity)
    judged = [(entry, _objection(entry, query)) for entry in own]
    fitting = [entry for entry, reason in judged if reason is None]
    order = query.precisions or _precision_order(fitting)
    timed = {
        variant: latencies((e for e in fitting if e.variant == variant), query.device, query.batch_size)
        for variant in (query.variants if query.fastest else ())
    }

    def preference(entry: Entry) -> tuple[object, ...]:
        """Older weights give other answers, which no variant, time or precision makes up for."""
        time = timed.get(entry.variant, {}).get(entry.sha256, math.inf)
        return (
            entry.stale,
            query.variants.index(entry.variant),
            time,
            order.index(entry.precision),
            _merit(entry, query),
        )

    fitting.sort(key=preference)
    if query.device is None and fitting:
        _require_one_kind(fitting, query)
    return Choice(model, tuple(fitting), tuple(Rejection(entry, why) for entry, why in judged if why))


def latencies(
    entries: Iterable[Entry], device: Device | None, batch_size: int | None = None
) -> dict[str, float]:
    """Median milliseconds by engine hash, all from one GPU model at the same shapes, as no others compare.

    That is the device's own model, else the one of its compute capability that timed the most engines.
    The shapes are those at which most were timed, and of such, one with `batch_size`, else an opt.
    Stale engines are left out.
    """
    timings: dict[tuple[str, TimedShapes], dict[str, float]] = {}
    merits: dict[TimedShapes, tuple[bool, bool]] = {}
    for entry in (entry for entry in entries if not entry.stale):
        version = version_in(device.runtimes, entry.built_for.runtime) if device else None
        first = _batched_input(entry)
        # A time with the device's own TensorRT comes last, and so counts.
        for check in sorted(entry.checks, key=lambda each: each.version == version):
            for index, (shapes, median) in enumerate(check_times(entry, check)):
                if device is None or check.cc == device.cc:
                    timings.setdefault((check.gpu, shapes), {})[entry.sha256] = median
                    batch = dict(shapes).get(first.name, ())[:1] if first else ()
                    merits.setdefault(shapes, (batch == (batch_size,), index == 0))

    def nearness(place: tuple[str, TimedShapes]) -> tuple[bool, int, tuple[bool, bool], str]:
        gpu, shapes = place
        return (
            bool(device and device.gpu and same_gpu(device.gpu, gpu)),
            len(timings[place]),
            merits[shapes],
            gpu,
        )

    return timings[max(timings, key=nearness)] if timings else {}


def check_times(entry: Entry, check: Check) -> list[tuple[TimedShapes, float]]:
    """Each of a check's median times with its shapes: the first profile's opt, then the exact profiles."""
    opt = opt_shapes(entry.profiles[0]) if entry.profiles else {}
    times = [(opt, check.latency_ms), *((hot.shapes, hot) for hot in check.hot_latency_ms)]
    return [(tuple(sorted(shapes.items())), latency.median) for shapes, latency in times if latency]


def _batched_input(entry: Entry) -> Tensor | None:
    """The batch is the first axis of the first input that has one."""
    return next((tensor for tensor in entry.inputs if tensor.shape and not tensor.shape_tensor), None)


def kernel_cache(entry: Entry, device: Device | None) -> Blob | None:
    """The kernels compiled for the device. With no device, those of the only GPU that has any."""
    checks = [check for check in entry.checks if check.kernel_cache]
    if device is None:
        return checks[0].kernel_cache if len({check.cc for check in checks}) == 1 else None
    here = (device.cc, version_in(device.runtimes, entry.built_for.runtime))
    return next((check.kernel_cache for check in checks if (check.cc, check.version) == here), None)


def _identity(entry: Entry) -> tuple[object, ...]:
    return (entry.slot, entry.built_for.cc, entry.sha256, entry.rank, canonical(entry.built_for.to_json()))


def _runs_host_code(entry: Entry) -> bool:
    return entry.built_for.host_code or any(file.plugin for file in entry.files)


def _objection(entry: Entry, query: EngineQuery) -> str | None:
    """The first reason against an entry. Those that an option would lift come last."""
    if query.target is not None and entry.target != query.target:
        return f'is not for target "{query.target}"'
    if (
        reason := incompatibility(entry, query.device)
        if query.device
        else _runtime_incompatibility(entry, query.runtimes)
    ):
        return reason
    if reason := query.format.objection(entry):
        return one_line(reason)
    if query.precisions and entry.precision not in query.precisions:
        return f"is not {' or '.join(query.precisions)}"
    if entry.variant not in query.variants:
        asked = ",".join(query.variants)
        if entry.variant:
            return f"needs --variant {entry.variant}"
        return f"has the job file's shapes: needs --variant {asked},{DEFAULT_VARIANT}"
    if query.batch_size is not None and (
        reason := _batch_incompatibility(entry, query.batch_size, query.format)
    ):
        return reason
    if query.require_check and (reason := _check_incompatibility(entry, query.require_check, query.device)):
        return reason
    if _runs_host_code(entry) and not query.allow_host_code:
        return "carries native code: needs --allow-host-code"
    return None


def _runtime_incompatibility(entry: Entry, runtimes: Mapping[str, str]) -> str | None:
    """With a target, part of a version is enough to say which of its versions is meant."""
    present = runtimes.get(entry.built_for.runtime)
    if not runtimes or (present and starts_with(entry.built_for.version, present)):
        return None
    return runtime_incompatibility(entry.built_for, runtimes)


def _batch_incompatibility(entry: Entry, size: int, format: Format) -> str | None:
    first = _batched_input(entry)
    if first is None:
        return "has no recorded batch size"
    ranges = [profile[first.name] for profile in format.profiles(entry) if first.name in profile]
    spans = sorted({(r.min[0], r.max[0]) for r in ranges if r.min and r.max}) or [(first.shape[0],) * 2]
    if any(low <= size <= high for low, high in spans):
        return None
    taken = " or ".join(str(low) if low == high else f"{low} to {high}" for low, high in spans)
    return f"takes batch size {taken}, not {size}"


def _check_incompatibility(entry: Entry, level: Level, device: Device | None) -> str | None:
    if device is None:
        return None if entry.reaches(level) else f'has not reached "{level}" on every GPU of its target'
    if not entry.reaches(level, device.cc):
        return f'has not reached "{level}" on CC {device.cc}'
    version = version_in(device.runtimes, entry.built_for.runtime)
    same = tuple(check for check in entry.checks if check.version == version)
    if not entry.model_copy(update={"checks": same}).reaches(level, device.cc):
        return f'has not reached "{level}" on CC {device.cc} with version {version}'
    return None


def _precision_order(entries: Sequence[Entry]) -> tuple[str, ...]:
    ranked = sorted((e.rank, _USUAL_ORDER.get(e.precision, len(_USUAL_ORDER)), e.precision) for e in entries)
    return tuple(dict.fromkeys(precision for *_, precision in ranked))


def _merit(entry: Entry, query: EngineQuery) -> tuple[object, ...]:
    """The order within a precision; lower is better."""
    built, device = entry.built_for, query.device
    present = version_in(device.runtimes if device else query.runtimes, built.runtime) or built.version
    return (
        2 if built.ampere_plus else 1 if built.same_cc_compatible or built.runtime == RTX else 0,
        not starts_with(built.version, present),
        built.runtime == RTX,
        [-number for number in numbers(built.version)],
        bool(device and device.cuda and built.cuda and device.cuda != built.cuda),
        not (device and device.gpu and built.gpu and same_gpu(device.gpu, built.gpu)),
        not (device and device.cc in built.cc),
        _runs_host_code(entry),
        not entry.reaches("compared", device.cc if device else None),
        entry.imported,
    )


def _require_one_kind(ranked: Sequence[Entry], query: EngineQuery) -> None:
    """With no device to decide, refuse a target whose engines are for different machines."""
    best = ranked[0]
    ranked = [entry for entry in ranked if entry.variant == best.variant]
    about = f'Target "{query.target}" has engines of "{best.model}"'
    present = version_in(query.runtimes, best.built_for.runtime)
    if not (present and is_exact(present)):
        rivals = [e for e in ranked if present is None or starts_with(e.built_for.version, present)]
        versions = sorted({f"{e.built_for.runtime}={e.built_for.version}" for e in rivals})
        if len(versions) > 1:
            options = " or ".join(f"--runtime {version}" for version in versions)
            raise BadInput(f"{about} for several versions.\nSay which will load it:  {options}")
    rivals = [entry for entry in ranked if not query.precisions or entry.precision == best.precision]
    if not best.built_for.ampere_plus and any({*e.built_for.cc} - {*best.built_for.cc} for e in rivals):
        kinds = dict.fromkeys(f"{e.precision} for CC {', '.join(e.built_for.cc)}" for e in rivals)
        way = "--device FILE" + (" or --precision" if len({e.precision for e in rivals}) > 1 else "")
        raise BadInput(f"{about} for different GPUs: {'; '.join(kinds)}.\nSay which with {way}.")
