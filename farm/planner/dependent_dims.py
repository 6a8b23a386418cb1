"""Dimensions that follow others: by a formula in the job file, or by a name like "past + 1" in the graph."""

import re
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from farm.config.formulas import Formula, Sizes, parse_formula
from farm.errors import BadInput
from farm.graph.info import GraphTensor
from farm.util.text import suggest

_HYPHENATED = re.compile(r"\w+(-\w+)+")


def _names_in(inputs: Sequence[GraphTensor]) -> list[str]:
    return list(dict.fromkeys(size for t in inputs for size in t.shape or () if isinstance(size, str)))


def ranges_in(dims: Mapping[str, Sizes | str]) -> dict[str, Sizes]:
    """The dimensions that are given as a range and not as a formula."""
    return {name: sizes for name, sizes in dims.items() if not isinstance(sizes, str)}


def graph_formulas(names: Collection[str]) -> dict[str, Formula]:
    """The names that are formulas. "seq-len" is a word, unless "seq" and "len" are dimensions too."""
    return {
        name: formula
        for name in names
        if (formula := parse_formula(name))
        and formula.names != (name.strip(),)
        and (not _HYPHENATED.fullmatch(name) or set(formula.names) <= set(names))
    }


def dimension_names(inputs: Sequence[GraphTensor], dims: Mapping[str, Sizes | str]) -> set[str]:
    """Every name that may be given a range: the inputs' dimensions, and the names in their formulas."""
    dependent = DependentDims(inputs, dims)
    names = set(_names_in(inputs))
    while more := {operand for name in names for operand in dependent.operands(name)} - names:
        names |= more
    return names


class DependentDims:
    """The formulas of one profile. The caller puts the model's name before the text of an error."""

    def __init__(self, inputs: Sequence[GraphTensor], dims: Mapping[str, Sizes | str]) -> None:
        self._names = _names_in(inputs)
        texts = {name: text for name, text in dims.items() if isinstance(text, str)}
        self._declared = {name: formula for name, text in texts.items() if (formula := parse_formula(text))}
        # With no graph at hand, the names of the ranges stand for its dimensions.
        self._formulas = graph_formulas(self._names or dims) | self._declared
        self._known = {*self._names, *dims}

    def operands(self, name: str) -> tuple[str, ...]:
        return self._formulas[name].names if name in self._formulas else ()

    def first_missing(self, name: str, ranges: Collection[str]) -> str:
        """The dimension that must get a range before `name` has one. It may be `name` itself."""
        for operand in self.operands(name):
            if (missing := self.first_missing(operand, ranges)) not in {*ranges, *self._formulas}:
                return missing
        return name

    def detach(self, names: Collection[str]) -> None:
        """Drop the formulas of these dimensions, so that they keep their own ranges."""
        self._formulas = {name: formula for name, formula in self._formulas.items() if name not in names}

    def ranged_alone(self, ranges: Collection[str]) -> list[str]:
        """The graph's own formulas that have a range, while one of their operands has none."""
        return [n for n in ranges if n not in self._declared and self.first_missing(n, ranges) != n]

    def derive(self, ranges: Mapping[str, Sizes]) -> dict[str, Sizes]:
        """The range of each dependent dimension whose operands have one.

        A name like "seq/2" does not say how it rounds. If it gives no size, its stated range is used.
        """
        for name, formula in self._declared.items() if self._names else ():
            for operand in sorted(set(formula.names) - self._known - ranges.keys()):
                advice = suggest(operand, self._known - {name})
                raise BadInput(f'has "{name}: {formula.text}", but no dimension "{operand}". {advice}')
        try:
            order = list(TopologicalSorter({n: f.names for n, f in self._formulas.items()}).static_order())
        except CycleError as error:
            circle = " -> ".join(error.args[1])
            raise BadInput(f"has formulas that go in a circle: {circle}.\nGive one a range.") from None
        derived: dict[str, Sizes] = {}
        for name in (name for name in order if name in self._formulas):
            formula, known = self._formulas[name], {**ranges, **derived}
            if set(formula.names) <= known.keys():
                try:
                    derived[name] = formula.sizes(known)
                except BadInput as error:
                    if name in self._declared or name not in ranges:
                        advice = "" if name in self._declared else "\nGive it sizes of its own."
                        raise BadInput(f'has no size for dimension "{name}": {error}{advice}') from None
        return derived

    def reconcile(self, stated: Mapping[str, Sizes]) -> None:
        """Check the ranges that a job file states for dependent dimensions against their operands'.

        Optimum calls a decoder's mask "past + 1" even where several tokens are new. If its stated range
        is the sum of the past and another dimension, that sum becomes its formula.
        """
        for name in self._formulas.keys() & stated.keys() - self._declared.keys():
            if (plus_one := re.fullmatch(r"(\w+) *\+ *1", name)) and plus_one[1] in stated:
                texts = [name, *(f"{plus_one[1]} + {other}" for other in stated if other.isidentifier())]
                formulas = filter(None, map(parse_formula, texts))
                fitting = (f for f in formulas if f.sizes(stated) == stated[name])
                self._formulas[name] = next(fitting, self._formulas[name])
        self.require_agreement(stated, stated)

    def require_agreement(self, stated: Mapping[str, Sizes], ranges: Mapping[str, Sizes]) -> None:
        for name, sizes in self.derive(ranges).items():
            if stated.get(name, sizes) != sizes:
                formula = self._formulas[name]
                follows = "" if formula.text == name else f" is {formula.text}, which"
                raise BadInput(
                    f'gives dimension "{name}" the range {list(stated[name])}, but it{follows} follows '
                    f"{' and '.join(formula.names)} to {list(sizes)}.\n"
                    "Leave that range out. If the relation is another, give it as a formula under dims."
                )
