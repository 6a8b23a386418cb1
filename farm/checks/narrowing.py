"""What checks add to an entry and take from it, in fields that every released device reads."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from farm.records import BuiltFor, Check, Entry, Slot
from farm.store.whole_models import complete


class PartPlace(NamedTuple):
    """Where one part of a release is served. `cc` is None for every GPU from Ampere on."""

    digest: str
    slot: Slot
    cc: str | None

    def but(self, **slot: str) -> "PartPlace":
        return self._replace(slot=self.slot._replace(**slot))


def claims(entry: Entry, check: Check) -> bool:
    """Whether the entry says that its engine runs where the check was made."""
    built = entry.built_for
    later = check.version != built.version
    return (built.ampere_plus or check.cc in built.cc) and (built.forward_compatible or not later)


def narrowed(entry: Entry, failures: Iterable[Check]) -> Entry | None:
    """The entry without the CCs and later TensorRTs on which it failed; None if it must be withdrawn.

    No field says "every GPU from Ampere on but this one", so such an engine goes altogether.
    """
    built = entry.built_for
    for failure in (failure for failure in failures if claims(entry, failure)):
        if failure.version != built.version:
            built = built.model_copy(update={"forward_compatible": False})
        elif built.ampere_plus:
            return None
        else:
            built = built.model_copy(update={"cc": tuple(cc for cc in built.cc if cc != failure.cc)})
    lost = set(entry.built_for.cc) - set(built.cc)
    return (
        None if not built.cc or lost >= set(entry.target_cc or entry.built_for.cc) else only_for(entry, built)
    )


def only_for(entry: Entry, built: BuiltFor) -> Entry:
    """The entry for fewer devices, with the checks that bear on those."""
    if built == entry.built_for:
        return entry
    entry = entry.model_copy(
        update={"built_for": built, "narrowed_from": entry.narrowed_from or entry.built_for}
    )
    checks = tuple(check for check in entry.checks if claims(entry, check))
    unchecked = tuple(cc for cc in entry.unchecked if built.ampere_plus or cc in built.cc)
    return entry.model_copy(update={"checks": checks, "unchecked": unchecked})


def places_of(entry: Entry) -> dict[str, PartPlace]:
    """By CC. A model of one graph has none."""
    if entry.whole is None:
        return {}
    built, digest = entry.built_for, entry.whole.digest
    return {cc: PartPlace(digest, entry.slot, None if built.ampere_plus else cc) for cc in built.cc}


def lost_parts(entry: Entry, lost: Collection[PartPlace], left: Collection[PartPlace]) -> dict[str, str]:
    """By CC, the part that an entry has to go with, as that is `lost` in the entry's precision.

    The entry stays if that part is `left` in a precision that its own lacks. So a text encoder that has
    only bf16 outlasts the bf16 transformer, and still serves the fp8 one.
    """

    def precisions(place: PartPlace) -> set[str]:
        return {each.slot.precision for each in left if each.but(precision=entry.precision) == place}

    return {
        cc: other.slot.model
        for cc, own in places_of(entry).items()
        for other in lost
        if other.but(model=entry.model) == own
        and precisions(other) <= precisions(own).union(entry.part_precisions)
    }


def without_ccs(entry: Entry, gone: Collection[str]) -> Entry | None:
    """None if that leaves it none of its target's."""
    built = entry.built_for
    if set(gone).issuperset(entry.target_cc or built.cc) or set(gone).issuperset(built.cc):
        return None
    return only_for(entry, built.model_copy(update={"cc": tuple(cc for cc in built.cc if cc not in gone)}))


def withdrawn_whole(before: Sequence[Entry], after: Sequence[Entry]) -> list[Entry]:
    """`after` without the other parts of a model, for each target and precision in which one part went."""
    had, has = ({place for entry in side for place in places_of(entry).values()} for side in (before, after))
    if not (lost := had - has):
        return list(after)
    left = (without_ccs(e, gone) if (gone := lost_parts(e, lost, has)) else e for e in after)
    return complete(list(filter(None, left)), beside=before)


def as_built(entry: Entry) -> Entry:
    """The entry before any failure narrowed it, so that a later pass can give that back."""
    if entry.narrowed_from is None:
        return entry
    return entry.model_copy(update={"built_for": entry.narrowed_from, "narrowed_from": None})


def what_is_left(entry: Entry) -> str:
    """For a narrowed entry, the devices that still get it."""
    built = entry.built_for
    ended = entry.narrowed_from and entry.narrowed_from.forward_compatible != built.forward_compatible
    return f"CC {', '.join(built.cc)}{f' with TensorRT {built.version}' if ended else ''}"


def with_checks(entry: Entry, checks: Iterable[Check]) -> Entry:
    """Of two checks on one CC and version, the later stays."""
    by_place = {(check.cc, check.version): check for check in checks}
    ordered = tuple(by_place[place] for place in sorted(by_place))
    meant = dict.fromkeys((*entry.built_for.cc, *entry.unchecked))
    unchecked = tuple(cc for cc in meant if all(check.cc != cc for check in ordered))
    return entry.model_copy(update={"checks": ordered, "unchecked": unchecked})
