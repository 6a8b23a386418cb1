"""What a promotion has to pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from farm.compat.versions import numbers
from farm.errors import BadInput
from farm.records import Entry, Level, Manifest


def check_level(text: str) -> Level:
    levels: tuple[Level, ...] = get_args(Level)
    for level in levels:
        if text.strip().lower() == level:
            return level
    raise BadInput(f'--require-check "{text}" is not a level. Give "loaded" or "compared".')


def entry_name(entry: Entry) -> str:
    return " ".join(filter(None, (entry.model, entry.precision, entry.variant, "for", entry.target)))


def require_checked(entries: Sequence[Entry], level: Level) -> None:
    lines = []
    for entry in entries:
        if not entry.reaches(level):
            wanted = {*entry.built_for.cc, *entry.unchecked, *(check.cc for check in entry.checks)}
            short = sorted((cc for cc in wanted if not entry.reaches(level, cc)), key=numbers)
            lines.append(f"  {entry_name(entry)}: not {level} on CC {', '.join(short)}\n")
    if lines:
        raise BadInput(
            f"Nothing was promoted, as these engines are not checked far enough:\n{''.join(lines)}"
            "Check them where such a GPU is:  farm verify"
        )


def require_safe(
    incoming: Sequence[Entry], failed: Sequence[Entry], old: Manifest, new: Manifest, channel: str
) -> None:
    """Refuse stale slots, engines that `failed` a check, and a release that leaves devices with nothing."""
    stale = [f"{entry_name(e)} is stale: it was built from other weights" for e in incoming if e.stale]
    wrong = [f"{entry_name(entry)} has failed a check on a GPU" for entry in failed]
    if lines := [*stale, *wrong, *_abandoned(old, new)]:
        listed = "".join(f"  {line}\n" for line in lines)
        raise BadInput(
            f'Nothing was promoted to "{channel}":\n{listed}'
            "Submit what is missing, promote only some --models or, if this is meant, add:  --force"
        )


def _abandoned(old: Manifest, new: Manifest) -> Iterator[str]:
    served: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
    offered: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in old.engines:
        served[entry.model, entry.variant, entry.target].append(entry)
    for entry in new.engines:
        offered[entry.model, entry.variant].append(entry)
    for (model, variant, target), before in served.items():
        name, others = f"{model} {variant}".strip(), offered[model, variant]
        # A target that was only renamed is still served.
        if all(any(other.built_for == entry.built_for for other in others) for entry in before):
            continue
        versions = {entry.target_version for entry in others if entry.target == target}
        had = {entry.target_version for entry in before}
        lost = {cc for entry in before for cc in entry.built_for.cc if not _covered(entry, cc, others)}
        if not versions:
            yield f"{name} would have no engine for {target}"
        elif lost:
            yield f"{name} would have no engine for CC {', '.join(sorted(lost, key=numbers))} of {target}"
        elif len(versions) < len(had):
            yield f"{name} would have no engine for version {', '.join(sorted(had - versions))} of {target}"


def _covered(entry: Entry, cc: str, others: Sequence[Entry]) -> bool:
    places = (other.built_for for other in others if other.built_for.runtime == entry.built_for.runtime)
    return any(cc in place.cc or (place.ampere_plus and numbers(cc) >= (8, 0)) for place in places)
