"""Shapes inside a profile that keep the relations between its dimensions, like total = past + new."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations_with_replacement

from farm.records import Profile

Sizes = tuple[int, int, int]


def consistent_shapes(profile: Profile, pick: Callable[[int, int, int], int]) -> dict[str, tuple[int, ...]]:
    """A shape for each input. `pick(min, opt, max)` chooses the size of each independent dimension.

    The relations are read from the ranges, so a published entry is enough. Equal ranges get one size.
    A range that is a sum, a product or a multiple of smaller ones at min, opt and max follows them.
    """
    axes = {name: list(zip(r.min, r.opt, r.max, strict=True)) for name, r in profile.items()}
    dynamic = {sizes for ranges in axes.values() for sizes in ranges if sizes[0] != sizes[2]}
    chosen: dict[Sizes, int] = {}
    for sizes in sorted(dynamic, key=lambda sizes: sizes[::-1]):
        size = next(_implied(sizes, chosen), None)
        chosen[sizes] = min(max(pick(*sizes) if size is None else size, sizes[0]), sizes[2])
    return {name: tuple(chosen.get(sizes, sizes[0]) for sizes in ranges) for name, ranges in axes.items()}


def _implied(sizes: Sizes, chosen: Mapping[Sizes, int]) -> Iterator[int]:
    """The size that each fitting relation gives. Sums come first, as they rarely fit by chance."""
    terms: list[tuple[tuple[int, ...], int]] = []
    for a, b in combinations_with_replacement(chosen, 2):
        terms.append((tuple(x + y for x, y in zip(a, b, strict=True)), chosen[a] + chosen[b]))
    terms += chosen.items()
    for a, b in combinations_with_replacement(chosen, 2):
        terms.append((tuple(x * y for x, y in zip(a, b, strict=True)), chosen[a] * chosen[b]))
    for with_offset in (False, True):
        for term, size in terms:
            factor = (sizes[2] - sizes[0]) // max(term[2] - term[0], 1)
            offset = sizes[0] - factor * term[0]
            if bool(offset) == with_offset and tuple(factor * each + offset for each in term) == sizes:
                yield factor * size + offset
