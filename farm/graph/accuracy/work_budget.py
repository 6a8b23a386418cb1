"""A bound on the CPU work of one analysis or reference, so that a huge graph does not hold up its build.

Work is counted in multiplications and never in seconds, so every machine leaves out the same runs.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farm.graph.accuracy.arrays import Arrays
from farm.graph.accuracy.memory import CASE_VALUES

MULTIPLICATIONS = 2e13


class _Measured(NamedTuple):
    """One run: the number of values in each input and in all outputs, and its work."""

    inputs: dict[str, int]
    outputs: int
    multiplications: int


class WorkBudget:
    """The runs made so far, from which the cost of others is estimated, and the names of those left out."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._left = MULTIPLICATIONS
        self._measured: list[_Measured] = []

    def record(self, inputs: Arrays, outputs: Arrays, multiplications: int) -> None:
        self._measured.append(_Measured(_sizes(inputs), sum(_sizes(outputs).values()), multiplications))

    def holds(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether a reference has room for inputs of these shapes and their outputs. The first always fit."""
        sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        times, nearest = self._nearest(sizes)
        return not self._measured or sum(sizes.values()) + times * nearest.outputs <= CASE_VALUES

    def allows(self, name: str, inputs: Arrays, runs: int, *, regardless: bool = False) -> bool:
        """Set aside that many runs, if they fit. Until one has been made, nothing is refused."""
        cost = runs * self.estimate(_sizes(inputs))
        if cost and cost > self._left and not regardless:
            self.left_out.append(name)
            return False
        self._left -= cost
        return True

    def most_runs(self, inputs: Arrays, wanted: int, least: int) -> int:
        """How many of `wanted` runs a whole budget would hold, and at least `least`."""
        return max(least, min(wanted, int(MULTIPLICATIONS / max(self.estimate(_sizes(inputs)), 1))))

    @property
    def note(self) -> str:
        names = ", ".join(dict.fromkeys(self.left_out))
        return f"Too costly to run on a CPU, and left out: {names}." if names else ""

    def estimate(self, sizes: Mapping[str, int]) -> float:
        """The work for inputs of so many values: that of the nearest run, times the most that one grows."""
        times, nearest = self._nearest(sizes)
        return times * nearest.multiplications

    def _nearest(self, sizes: Mapping[str, int]) -> tuple[float, _Measured]:
        grown = [
            (
                max((size / run.inputs[name] for name, size in sizes.items() if run.inputs[name]), default=1),
                run,
            )
            for run in self._measured
        ]
        return min(grown, key=lambda each: abs(math.log(each[0] or 1)), default=(0, _Measured({}, 0, 0)))


def _sizes(inputs: Arrays) -> dict[str, int]:
    return {name: array.size for name, array in inputs.items()}
