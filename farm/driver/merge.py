"""Merging a submit's engines into a manifest. It runs again whenever another writer wins."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from farm.checks.keys import check_basis
from farm.checks.narrowing import claims, only_for, with_checks
from farm.driver.merge_parts import regrouped
from farm.driver.results import FAILURES, FINISHED, BuildOutcome
from farm.planner.plan import ResolvedModel
from farm.records import Entry, Manifest, Slot


def merged(
    manifest: Manifest, outcomes: Sequence[BuildOutcome], *, prune: bool, labels: Mapping[str, str]
) -> Manifest:
    """`outcomes` are those of the models that move, and `labels` go on their engines.

    Parts that lose their fellows are still in the result, for the caller to see and to drop.
    """
    failed = {each.build.model.whole_name for each in outcomes if each.status in FAILURES}
    fresh: dict[Slot, list[Entry]] = defaultdict(list)
    incomplete: set[Slot] = set()
    models: dict[str, list[ResolvedModel]] = defaultdict(list)
    for outcome in outcomes:
        model = outcome.build.model
        models[model.name].append(model)
        for entry in outcome.released:
            fresh[entry.slot].append(entry.model_copy(update={"labels": dict(labels)}))
        if outcome.status not in (*FINISHED, "skipped") or (model.whole and model.whole_name in failed):
            name = model.name
            incomplete.update(
                Slot(name, model.precision, model.variant, w.config.name, w.written)
                for w in outcome.build.targets
            )
    # When a target's version is written another way, its old slot would repeat the new one.
    filled = {(*entry.slot[:4], entry.built_for.version) for entries in fresh.values() for entry in entries}
    kept, weights = [], defaultdict[str, list[Entry]](list)
    for old in (old for old in manifest.engines if old.source and not old.stale):
        weights[old.model].append(old)
    for old in manifest.engines:
        new = fresh.get(old.slot, [])
        new[:] = [_continued(old, entry) for entry in new]
        if new:
            # Devices that the new engines do not serve, because one of them failed, keep the old one.
            served = {cc for entry in new for cc in entry.built_for.cc}
            rest = tuple(cc for cc in old.built_for.cc if cc not in served)
            replaced = not rest or old.slot not in incomplete or any(e.sha256 == old.sha256 for e in new)
            old = only_for(old, old.built_for.model_copy(update={"cc": rest}))
        else:
            replaced = (*old.slot[:4], old.built_for.version) in filled and not old.imported
        if replaced:
            continue
        if old.model not in models:
            kept.append(old)
        elif not prune or old.imported or _is_asked(old, models[old.model]):
            kept.append(_left_behind(old, models[old.model], weights[old.model]))
    arriving = [entry for entries in fresh.values() for entry in entries]
    had_parts = {old.whole_name for old in manifest.engines if old.whole}
    for name, model in {each.build.model.whole_name: each.build.model for each in outcomes}.items():
        if model.whole or name in had_parts:
            kept = regrouped(kept, model, arriving, manifest)
    return manifest.with_engines([*kept, *arriving])


def _continued(old: Entry, new: Entry) -> Entry:
    """The same engine keeps its origin, labels, fields from later releases, and checks that others added."""
    if (old.sha256, old.key) != (new.sha256, new.key):
        return new
    new = new.model_copy(
        update={**(old.model_extra or {}), "source": old.source, "labels": old.labels | new.labels}
    )
    if not old.checks or check_basis(old) != check_basis(new):
        return new
    return with_checks(new, (*(check for check in old.checks if claims(new, check)), *new.checks))


def _is_asked(entry: Entry, models: list[ResolvedModel]) -> bool:
    config = models[0].config
    precisions = {
        *(config.precisions or (models[0].source.info.precision,)),
        *(model.precision for model in models),
    }
    # Each machine stores the target "local" under its own description, which no job file holds.
    local = entry.target.endswith(f"-{entry.built_for.runtime}-{entry.built_for.version}")
    return entry.precision in precisions and (
        local
        or any(
            (target.config.name, target.written) == (entry.target, entry.target_version)
            and entry.precision in (target.config.precision or precisions)
            for target in models[0].targets
        )
    )


def _left_behind(entry: Entry, models: list[ResolvedModel], current: list[Entry]) -> Entry:
    """An entry that this submit did not replace. `current` are the model's entries that were not stale."""
    config = models[0].config

    def shares_graph(precision: str) -> bool:
        return isinstance(config.onnx, str) or precision == entry.precision

    graphs = {model.source.sha256 for model in models if shares_graph(model.precision)}
    earlier = {other.source.sha256 for other in current if other.source and shares_graph(other.precision)}
    changes: dict[str, object] = {}
    if entry.source and graphs:
        changes["stale"] = entry.source.sha256 not in graphs
    elif graphs and earlier and graphs.isdisjoint(earlier):
        changes["stale"] = True  # An import with no graph, which is older than these weights.
    if config.precisions:
        ranked = [*config.precisions, entry.precision]
        changes["rank"] = ranked.index(entry.precision)
    return entry.model_copy(update=changes)
