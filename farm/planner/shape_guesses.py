"""Ranges to propose for a graph's dynamic dimensions, from their names and places. Likelier ones first."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from farm.config.formulas import Sizes
from farm.errors import BadInput
from farm.graph.info import GraphInfo, GraphTensor
from farm.planner.dependent_dims import graph_formulas, ranges_in
from farm.planner.profiles import is_named

_LENGTH = "seq|len|token"
_ENCODED = re.compile(r"encoder|cross")
# A recurrent state has its batch second: [layers, batch, width].
_STATE = re.compile(r"state(?!s)|^(h|c|hidden|cell)(_?(\d|n|x|in))?$")


def fixed(*sizes: int | None) -> list[Sizes]:
    return [(size, size, size) for size in sizes if size]


# All dimensions of one kind get the same range, which keeps the number of guesses small.
_RANGES: dict[str, list[Sizes]] = {
    "batch": [(1, 8, 32), *fixed(1)],
    "channels": fixed(3, 1, 4),
    "past": [(0, 128, 256), (1, 128, 256), (0, 16, 32)],
    "length": [(1, 128, 256), (16, 128, 256), (1, 32, 64), *fixed(1)],
    "samples": [(4000, 16000, 48000), *fixed(576, 512, 256), (32, 224, 640)],
    "side": [(32, 224, 640), (128, 256, 640), *fixed(224, 256, 384, 512, 640, 1024)],
}
_VALUES = (1, 64, 256)


@dataclass(frozen=True)
class Guess:
    """What a job file could say under `dims`, `shapes` and `values`, with a range for each axis."""

    dims: dict[str, Sizes | str]
    shapes: dict[str, list[Sizes]]
    values: dict[str, list[Sizes]]

    def job_keys(self) -> dict[str, dict[str, object]]:
        def spans(ranges: dict[str, list[Sizes]]) -> dict[str, object]:
            return {
                name: {bound: [sizes[i] for sizes in axes] for i, bound in enumerate(("min", "opt", "max"))}
                for name, axes in ranges.items()
            }

        dims = {name: each if isinstance(each, str) else list(each) for name, each in self.dims.items()}
        return {"dims": dict(dims), "shapes": spans(self.shapes), "values": spans(self.values)}


@dataclass(frozen=True)
class Found:
    """A graph's ranges, and why they are in doubt. `length` is the range of a sequence that it gives out."""

    guess: Guess
    doubt: str | None = None
    length: Sizes | None = None


def _kind(tensor: GraphTensor, axis: int, name: str) -> str:
    """`name` is empty for an unnamed axis."""
    shape, text, owner = tensor.shape or (None,), name.lower(), tensor.name.lower()
    if "channel" in text:
        return "channels"
    if "batch" in text:
        return "batch"
    if re.search("past|cache", text) and not re.search("encoder|cross|total", text):
        return "past"
    is_state = axis == 1 and len(shape) == 3 and isinstance(shape[0], int) and _STATE.search(owner)
    if not re.search(_LENGTH, text) and (axis == 0 or is_state):
        return "batch"
    if (
        re.search("past|cache", owner)
        and "mask" not in owner
        and not re.search("encoder|cross", text + owner)
    ):
        return "past"
    if len(shape) == 4 and axis == 1 and not name and not isinstance(shape[3], int):
        return "channels"
    if re.search("height|width", text):
        return "side"
    if tensor.dtype.startswith(("int", "bool")) or "mask" in owner:
        return "length"
    if (len(shape) == 2 and axis == 1) or shape[1:-1] == (1,):
        return "samples"
    return "length" if re.search(_LENGTH, text) or len(shape) < 4 else "side"


def _stated_kind(tensor: GraphTensor, axis: int, name: str, stated: Collection[str]) -> str:
    """As `_kind`, and the kinds that only a config or another part has sizes for."""
    kind, owner = _kind(tensor, axis, name), tensor.name.lower()
    is_last = axis == len(_shape(tensor)) - 1
    fitting = {
        "encoded": _ENCODED.search(owner),
        "features": owner == "input_features" and "frames" in stated and not is_last,
        "frames": owner == "input_features" and is_last,
        "width": kind == "side" and ("width" in name.lower() or (is_last and "height" not in name.lower())),
    }
    return next((each for each, fits in fitting.items() if fits and each in stated and kind != "batch"), kind)


def reads_an_encoder(info: GraphInfo) -> bool:
    return any(_ENCODED.search(tensor.name.lower()) for tensor in info.inputs)


def kinds_in(info: GraphInfo) -> list[str]:
    """The kinds of a graph's dynamic dimensions."""
    return _Guesser(info, ["encoded"]).kinds


class _Guesser:
    def __init__(self, info: GraphInfo, stated: Collection[str]) -> None:
        self.data = [tensor for tensor in info.inputs if not tensor.shape_tensor]
        self.values = {t.name: [_VALUES] * _count(t) for t in info.inputs if t.shape_tensor}
        axes = [(t, axis, size) for t in self.data for axis, size in enumerate(_shape(t))]
        # Optimum calls Whisper's encoded length "encoder_sequence_length / 2". It gets a range of its own.
        encoded = {size for t, axis, size in axes if _stated_kind(t, axis, str(size), stated) == "encoded"}
        self.formulas = graph_formulas({str(size) for _, _, size in axes if is_named(size)} - encoded)
        self.named: dict[str, str] = {}
        self.unnamed: dict[tuple[str, int], str] = {}
        for tensor, axis, size in sorted(axes, key=lambda each: each[2] in self.formulas):
            if is_named(size):
                for name in self.formulas[str(size)].names if size in self.formulas else [str(size)]:
                    self.named.setdefault(name, _stated_kind(tensor, axis, name, stated))
            elif not isinstance(size, int):
                self.unnamed[tensor.name, axis] = _stated_kind(tensor, axis, "", stated)
        found = {*self.named.values(), *self.unnamed.values()}
        self.kinds = [kind for kind in dict.fromkeys((*_RANGES, *stated)) if kind in found]
        # A decoder's mask covers the cached tokens and the new ones.
        masks = [
            t for t in self.data if "mask" in t.name.lower() and "encoder" not in t.name.lower() and t.shape
        ]
        elsewhere = {size for t, _, size in axes if t not in masks}
        ends = [(t.name, len(_shape(t)) - 1, _shape(t)[-1]) for t in masks] if "past" in self.kinds else []
        self.totals = [str(size) for _, _, size in ends if is_named(size) and size not in elsewhere]
        self.unnamed_totals = [(name, axis) for name, axis, _ in ends if (name, axis) in self.unnamed]

    def guess(self, ranges: dict[str, Sizes], summed: bool) -> Guess:
        dims: dict[str, Sizes | str] = {name: ranges[kind] for name, kind in self.named.items()}
        unnamed = {place: ranges[kind] for place, kind in self.unnamed.items()}
        if summed:
            new = [kind for place, kind in self.unnamed.items() if place not in self.unnamed_totals]
            named = {kind: name for name, kind in reversed(self.named.items()) if name not in self.totals}
            added = ranges["length"] if "length" in (*named, *new) else (1, 1, 1)
            least, best, most = (a + b for a, b in zip(ranges["past"], added, strict=True))
            text = f"{named.get('length', '?' if 'length' in new else 1)} + {named.get('past', '?')}"
            is_formula = text in graph_formulas([text])
            dims |= dict.fromkeys(self.totals, text if is_formula else (least, best, most))
            unnamed |= dict.fromkeys(self.unnamed_totals, (least, best, most))
        known = ranges_in(dims)
        formulas = self.formulas | {n: graph_formulas([t])[t] for n, t in dims.items() if isinstance(t, str)}

        def sizes_of(tensor: GraphTensor, axis: int, size: object) -> Sizes:
            if isinstance(size, int):
                return size, size, size
            if size in formulas:
                return formulas[str(size)].sizes(known)
            return unnamed.get((tensor.name, axis)) or known[str(size)]

        shaped = [t for t in self.data if any(name == t.name for name, _ in unnamed)]
        shapes = {t.name: [sizes_of(t, *each) for each in enumerate(_shape(t))] for t in shaped}
        given = {size for tensor in shaped for size in _shape(tensor)}
        dims = {name: each for name, each in dims.items() if name not in given or isinstance(each, str)}
        # A name that is its own formula needs no line.
        dims = {name: each for name, each in dims.items() if {*name.split()} != {*str(each).split()}}
        return Guess(
            dict(sorted(dims.items(), key=lambda item: isinstance(item[1], str))), shapes, self.values
        )


def _shape(tensor: GraphTensor) -> tuple[int | str | None, ...]:
    return (None,) if tensor.shape is None else tensor.shape


def _count(tensor: GraphTensor) -> int:
    return int(tensor.shape[0] or 1) if tensor.shape else 1


def guesses(info: GraphInfo, stated: Mapping[str, list[Sizes]]) -> list[tuple[Guess, Guess]]:
    """Pairs of a guess and the same guess with a smaller batch, which is quicker to try.

    `stated` has ranges for some kinds of dimension, in place of the usual ones.
    """
    guesser = _Guesser(info, stated)
    sums = [True, False] if guesser.totals or guesser.unnamed_totals else [False]
    choices = product(*(enumerate(stated.get(kind) or _RANGES[kind]) for kind in guesser.kinds))
    found = []
    # A fixed batch is the last resort.
    for choice in sorted(choices, key=lambda c: ("batch" in guesser.kinds and c[0][0], sum(i for i, _ in c))):
        ranges = {kind: sizes for kind, (_, sizes) in zip(guesser.kinds, choice, strict=True)}
        quick = ranges | (
            {"batch": (1, 1, min(most // 2, 3))} if (most := ranges.get("batch", (1,) * 3)[2]) > 1 else {}
        )
        for summed in sums:
            with suppress(BadInput):  # a formula has no size for it
                found.append((guesser.guess(ranges, summed), guesser.guess(quick, summed)))
    return found or [(Guess({}, {}, {}),) * 2]
