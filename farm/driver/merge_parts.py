"""Keeping a model of several parts whole while a submit's engines are merged into a manifest."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from farm.checks.narrowing import PartPlace, lost_parts, places_of, without_ccs
from farm.driver.results import FAILURES, FINISHED, BuildOutcome
from farm.planner.plan import ResolvedModel
from farm.records import Entry, Manifest, SideFile, Slot
from farm.store.metadata import METADATA_FILE
from farm.store.whole_models import missing_parts


def regrouped(
    kept: list[Entry], model: ResolvedModel, arriving: list[Entry], before: Manifest
) -> list[Entry]:
    """What becomes of a model's other entries when it has parts, or had them.

    Beside a new engine, one whose graph the job file still has joins the new release and takes its side
    files. The others stay only as whole sets, which are stale if any of their graphs has changed.
    """
    whole = model.whole

    def is_own(entry: Entry) -> bool:
        return entry.whole_name == model.whole_name or bool(whole and entry.model in whole.graphs)

    retrained = any(
        is_own(old) and not old.stale and whole and whole.has_graph_of(old) is False for old in before.engines
    )

    def is_current(entry: Entry) -> bool:
        same = whole.has_graph_of(entry) if whole else not entry.whole
        return not retrained if same is None else same

    places = {entry.part_set[1:] for entry in arriving if is_own(entry)}
    outdated = {entry.part_set for entry in kept if entry.whole and is_own(entry) and not is_current(entry)}
    left = []
    for entry in kept:
        beside = entry.part_set[1:] in places
        if not is_own(entry) or not (whole or entry.whole):
            left.append(entry)
        elif whole and beside and is_current(entry):
            own = (file for file in entry.files if file.plugin or file.name == METADATA_FILE)
            files = tuple(sorted((*whole.files[entry.model], *own), key=_shipping_order))
            left.append(entry.model_copy(update={"whole": whole.record, "files": files, "stale": False}))
        elif not beside or (whole and entry.whole):
            stale = entry.part_set in outdated if entry.whole else not is_current(entry)
            left.append(entry.model_copy(update={"stale": stale}))
    return left


def _shipping_order(file: SideFile) -> int:
    """That of a new entry, so that an engine is listed alike whether it was built or only kept."""
    return 0 if file.plugin else 2 if file.name == METADATA_FILE else 1


def whole_only(outcomes: Sequence[BuildOutcome], held: Collection[str], new: Manifest) -> list[BuildOutcome]:
    """Withhold a part wherever another part failed in its precision, or `new` would have it without one.

    Unless another build of the model says why, that is a failure of its own.
    """
    failed = {place for outcome in outcomes for place in _failed_places(outcome)}
    served = {place for outcome in outcomes for place in _served_places(outcome)}
    lacking = dict(zip(((e.slot, e.sha256) for e in new.engines), missing_parts(new.engines), strict=True))
    explained = {each.build.model.whole_name for each in outcomes if each.status not in FINISHED}

    def released(outcome: BuildOutcome) -> BuildOutcome:
        model, left, wanted = outcome.build.model, list[Entry](), set[str]()
        for entry in outcome.released if model.whole and model.name not in held else ():
            missing, lost = lacking.get((entry.slot, entry.sha256), ()), lost_parts(entry, failed, served)
            wanted.update(missing, lost.values())
            if not missing and (rest := without_ccs(entry, lost)):
                left.append(rest)
        if not wanted:
            return outcome
        names = ", ".join(sorted(wanted))
        text = f"{outcome.build.name} is not published where it would be without {names}."
        outcome = replace(outcome, released=tuple(left), withheld=text)
        advice = "Every part needs an engine for each target, all from one version of TensorRT."
        return outcome if model.whole_name in explained else outcome.failed(f"{text}\n{advice}")

    return list(map(released, outcomes))


def _served_places(outcome: BuildOutcome) -> set[PartPlace]:
    return {place for entry in outcome.released for place in places_of(entry).values()}


def _failed_places(outcome: BuildOutcome) -> set[PartPlace]:
    model = outcome.build.model
    if model.whole is None or outcome.status not in FAILURES:
        return set()
    wanted = {
        PartPlace(
            model.whole.record.digest,
            Slot(model.name, model.precision, model.variant, target.config.name, target.written),
            None if target.config.ampere_plus else target.cc,
        )
        for target in outcome.build.targets
    }
    return wanted - _served_places(outcome)
