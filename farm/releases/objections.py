"""The objections to moving a channel from one manifest to another. They read no store."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farm.compat.versions import numbers
from farm.deploy.check_summary import by_earlier_rule, inputs_of
from farm.records import Entry, Level, Manifest, Policy
from farm.releases.diff import latencies
from farm.releases.imported import present_graphs
from farm.releases.interface import (
    Predecessors,
    has_interface,
    interface_changes,
    narrowed_inputs,
    tensor_names,
)
from farm.store.channel_memory import ChannelMemory
from farm.store.step_notes import Cause
from farm.util.hashing import hash_value

_NO_REWRITES = hash_value(None)[:12]


@dataclass(frozen=True)
class Objection:
    """One thing amiss with a move. `cause` names its gate. With none, it only warns."""

    cause: Cause | None
    text: str


def offer(entry: Entry) -> tuple[object, ...]:
    """An engine with the devices that get it, which a failed check may have narrowed."""
    return entry.sha256, entry.built_for.cc, entry.built_for.forward_compatible


def weights_unknown(entry: Entry) -> bool:
    """Whether it is an import with no graph, whose weights the farm cannot tell."""
    return entry.imported and entry.source is None


def stale(entry: Entry) -> str:
    if weights_unknown(entry):
        return f"{entry.title} is stale: it was imported with no --onnx before the model's weights changed"
    return f"{entry.title} is stale: it was built from other weights than the model's other engines"


def unmeasured(entry: Entry) -> Iterator[Objection]:
    """An engine in types that the farm chose, whose outputs nothing has held against the graph's."""
    analysed = entry.analysis and entry.analysis.ran and entry.analysis.errors
    if analysed or any(check.level == "compared" for check in entry.checks):
        return
    text = "neither the analysis nor a check has compared its outputs with the graph's"
    if entry.converted:
        yield Objection("unmeasured", f"{entry.title} was converted, and {text}")
    elif entry.converted is None and entry.precision != "fp32":
        by_flag = f"--{entry.precision}" in (entry.command or ())
        if by_flag or entry.request.get("rewrites", _NO_REWRITES) != _NO_REWRITES:
            yield Objection(None, f"{entry.title} is from before trt-farm 0.3, and {text}")


def other_graph(entry: Entry, manifest: Manifest) -> Iterator[Objection]:
    """An import from a graph that is new to the channel may be ahead of the other engines, or behind."""
    graphs = present_graphs(entry, (other for other in manifest.engines if other is not entry))
    if entry.source and not entry.stale and graphs and entry.source.sha256 not in graphs:
        yield Objection(
            "stale",
            f"{entry.title} comes from another graph ({entry.source.sha256[:12]}) than the model's "
            "other engines, so devices may differ in their results. Check --onnx, or build the others again",
        )


def unchecked(entry: Entry, level: Level, checked_on: str = "all") -> Iterator[Objection]:
    wanted = {*entry.built_for.cc, *entry.unchecked, *(check.cc for check in entry.checks)}
    short = sorted((cc for cc in wanted if not entry.reaches(level, cc)), key=numbers)
    if short and (checked_on != "any" or len(short) == len(wanted)):
        yield Objection("unchecked", f"{entry.title}: not {level} on CC {', '.join(short)}")
    if level == "compared" and (earlier := by_earlier_rule(entry)):
        yield Objection(None, f"{entry.title}: compared on CC {', '.join(earlier)} only by an earlier rule")


def short_of(policy: Policy, entry: Entry) -> Iterator[Objection]:
    """Where an engine's checks fall short of a policy."""
    if policy.require_check:
        yield from unchecked(entry, policy.require_check, policy.checked_on)
    if policy.require_evaluated and not entry.scores:
        yield Objection("unevaluated", f"{entry.title}: has no score of your own measure")
    if policy.require_samples:
        compared = [check for check in entry.checks if check.level == "compared"]
        real = {check.cc for check in compared if inputs_of(check, entry) == "samples"}
        synthetic = sorted({check.cc for check in compared} - real, key=numbers)
        if not real or (synthetic and policy.checked_on != "any"):
            where = f" on CC {', '.join(synthetic)}" if synthetic else ""
            yield Objection("synthetic", f"{entry.title}: not compared on your samples{where}")


def against_predecessor(policy: Policy, entry: Entry, predecessors: Predecessors) -> Iterator[Objection]:
    """How a new engine differs from the one that its devices have."""
    name = f"{entry.model} {entry.variant}".strip()
    if (before := predecessors.of(entry)) is None:
        # A device with `--variant NAME,default` moves to a new variant, whose shapes differ on purpose.
        default = predecessors.of(entry.model_copy(update={"variant": ""}))
        if default and tensor_names(default) != tensor_names(entry):
            yield from (
                Objection("interface", f"{name}: {line}") for line in interface_changes(default, entry)
            )
        return
    for line in (*interface_changes(before, entry), *narrowed_inputs(before, entry)):
        yield Objection("interface", f"{name}: {line}")
    if before.sha256 == entry.sha256:
        return
    known = [has_interface(before), has_interface(entry)]
    if not all(known) and (any(known) or policy.same_interface):
        yield Objection(
            None,
            f"{entry.title}: an import with no --onnx has no known inputs or outputs, so none were compared",
        )
    if policy.max_slowdown and predecessors.is_replaced(before):
        yield from _slower(before, entry, policy.max_slowdown)


def _slower(before: Entry, after: Entry, limit: str) -> Iterator[Objection]:
    old, new, name = latencies(before), latencies(after), after.title
    shapes = [
        [span.opt for first in entry.profiles[:1] for span in first.values()] for entry in (before, after)
    ]
    for gpu in sorted(old.keys() & new.keys()):
        if round(new[gpu] - old[gpu] * (1 + float(limit.removesuffix("%")) / 100), 9) > 0:
            text = f"{name} is more than {limit} slower on {gpu}: {old[gpu]:.3g} -> {new[gpu]:.3g} ms"
            yield Objection("slower", text + ("" if shapes[0] == shapes[1] else ", at another shape"))
    if not old or old.keys() - new.keys():
        where = ", ".join(sorted(old.keys() - new.keys())) or "any GPU"
        yield Objection(
            None,
            f"{name} may be slower: it and the engine before it were not both timed on {where}",
        )


def returning(memory: ChannelMemory, arriving: Sequence[Entry]) -> Iterator[Objection]:
    """Engines and weights that were rolled back, and weights that the channel has moved on from."""
    undone = [(entry, step) for entry in arriving if (step := memory.rolled_back_at(entry))]
    for entry, step in undone:
        yield Objection("rolled-back", f"{entry.title} was rolled back at step {step}, and would return")
    told = {entry.model for entry, _ in undone}
    for entry in arriving:
        if (step := memory.moved_on_at(entry)) and not entry.stale and entry.model not in told:
            assert entry.source is not None
            yield Objection(
                None,
                f"{entry.model} goes back to older weights ({entry.source.sha256[:12]}), which the channel "
                f"moved on from at step {step}. Is this an old checkout? farm rollback undoes it",
            )


def lost_targets(old: Manifest, new: Manifest) -> Iterator[Objection]:
    """Each target on which a model would leave devices with no engine."""
    served: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
    offered: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in old.engines:
        served[entry.model, entry.variant, entry.target].append(entry)
    for entry in new.engines:
        offered[entry.model, entry.variant].append(entry)
    for (model, variant, target), before in served.items():
        if lost := _lost(target, before, offered[model, variant]):
            yield Objection("lost-target", f"{f'{model} {variant}'.strip()} would have no engine for {lost}")


def _lost(target: str, before: Sequence[Entry], others: Sequence[Entry]) -> str | None:
    # A target that was only renamed is still served.
    if all(any(other.built_for == entry.built_for for other in others) for entry in before):
        return None
    versions = {entry.target_version for entry in others if entry.target == target}
    had = {entry.target_version for entry in before}
    if not versions:
        return target
    if ccs := _unserved(before, others):
        return f"CC {', '.join(sorted(ccs, key=numbers))} of {target}"
    if len(versions) < len(had):
        return f"version {', '.join(sorted(had - versions))} of {target}"
    forward = ([entry for entry in side if entry.built_for.forward_compatible] for side in (before, others))
    return f"{target} that later versions of TensorRT load" if _unserved(*forward) else None


def _unserved(before: Sequence[Entry], others: Sequence[Entry]) -> set[str]:
    return {cc for entry in before for cc in entry.built_for.cc if not _covered(entry, cc, others)}


def _covered(entry: Entry, cc: str, others: Sequence[Entry]) -> bool:
    places = (other.built_for for other in others if other.built_for.runtime == entry.built_for.runtime)
    return any(cc in place.cc or (place.ampere_plus and numbers(cc) >= (8, 0)) for place in places)
