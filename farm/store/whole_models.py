"""Models of several parts in a manifest: no move of a channel leaves one with a part missing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from farm.errors import BadInput
from farm.records import Entry, Manifest


def with_other_parts(models: Iterable[str], entries: Iterable[Entry]) -> set[str]:
    """These names and all that move with them: a model's own, and those that its parts have in `entries`."""
    wholes = {name: whole.name for e in entries if (whole := e.whole) for name in (whole.name, *whole.models)}
    chosen = {wholes.get(name, name) for name in models}
    return chosen | {name for name, whole in wholes.items() if whole in chosen}


def missing_parts(entries: Sequence[Entry]) -> list[tuple[str, ...]]:
    """For each entry, the parts for want of which no device can use it."""
    offered: dict[tuple[object, ...], list[Entry]] = defaultdict(list)
    for entry in (entry for entry in entries if entry.whole):
        offered[entry.model, entry.part_set].append(entry)

    def lacking(entry: Entry, models: Collection[str], cc: str) -> tuple[str, ...]:
        places = {model: [each.built_for for each in offered[model, entry.part_set]] for model in models}
        return tuple(m for m in models if not any(p.ampere_plus or cc in p.cc for p in places[m]))

    return [
        min((lacking(entry, entry.whole.models, cc) for cc in entry.built_for.cc), key=len)
        if entry.whole
        else ()
        for entry in entries
    ]


def complete(entries: Sequence[Entry], *, beside: Sequence[Entry]) -> list[Entry]:
    """The entries without those that have lost another part of their model since `beside`."""
    lost = _newly_incomplete(beside, entries)
    return [entry for entry in entries if (entry.slot, entry.sha256, entry.part_set) not in lost]


def _newly_incomplete(old: Sequence[Entry], new: Sequence[Entry]) -> dict[tuple[object, ...], str]:
    """A line for each entry that lacks a part now and did not before. trt-farm 0.2 can leave one so."""

    def incomplete(entries: Sequence[Entry]) -> dict[tuple[object, ...], str]:
        return {
            (entry.slot, entry.sha256, entry.part_set): f"{entry.title} without {', '.join(missing)}"
            for entry, missing in zip(entries, missing_parts(entries), strict=True)
            if missing
        }

    before = incomplete(old)
    return {key: line for key, line in incomplete(new).items() if key not in before}


def require_complete(old: Manifest, new: Manifest, channel: str) -> None:
    if lines := "".join(f"  {line}\n" for line in _newly_incomplete(old.engines, new.engines).values()):
        raise BadInput(
            f'Channel "{channel}" did not move, as it would have:\n{lines}'
            "Submit the whole model again, so that its parts are of one release."
        )


def require_no_part(names: Iterable[str], entries: Iterable[Entry], channel: str) -> None:
    """A graph that comes alone must not take the place of a part."""
    wholes = {model: entry.whole_name for entry in entries if entry.whole for model in entry.whole.models}
    for name in wholes.keys() & set(names):
        raise BadInput(
            f'"{name}" is a part of "{wholes[name]}" in channel "{channel}", and cannot be replaced alone.\n'
            "List it under the parts of that model, or give it another name. Or first:  "
            f"farm rm {wholes[name]} --channel {channel}"
        )
