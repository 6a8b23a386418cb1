"""A bound on the CPU work of one analysis or reference, so that a huge graph does not hold up its build.

Work is counted in multiplications and never in seconds, so every machine leaves out the same runs.
"""

import math
from collections.abc import Mapping

from farm.graph.accuracy.arrays import Arrays

MULTIPLICATIONS = 2e13


class WorkBudget:
    """The runs made so far, from which the cost of others is estimated, and the names of those left out."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._left = MULTIPLICATIONS
        self._measured: list[tuple[dict[str, int], int]] = []

    def record(self, inputs: Arrays, multiplications: int) -> None:
        self._measured.append((_sizes(inputs), multiplications))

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
        grown = [
            (max((size / known[name] for name, size in sizes.items() if known[name]), default=1), work)
            for known, work in self._measured
        ]
        times, work = min(grown, key=lambda each: abs(math.log(each[0] or 1)), default=(0, 0))
        return times * work


def _sizes(inputs: Arrays) -> dict[str, int]:
    return {name: array.size for name, array in inputs.items()}
