"""A bound on the CPU work of one analysis or reference, so that a huge graph does not hold up its build.

Work is counted in multiplications and never in seconds, so every machine leaves out the same runs.
"""

from farm.graph.accuracy.sample_files import Arrays

MULTIPLICATIONS = 2e13


class WorkBudget:
    """The runs made so far, from which the cost of others is estimated, and the names of those left out."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._left = MULTIPLICATIONS
        self._measured: list[tuple[dict[str, int], int]] = []

    def record(self, inputs: Arrays, multiplications: int) -> None:
        self._measured.append(({name: array.size for name, array in inputs.items()}, multiplications))

    def allows(self, name: str, inputs: Arrays, runs: int, *, regardless: bool = False) -> bool:
        """Set aside that many runs, if they fit. Until one has been made, nothing is refused."""
        cost = runs * self._estimate(inputs)
        if cost and cost > self._left and not regardless:
            self.left_out.append(name)
            return False
        self._left -= cost
        return True

    def most_runs(self, inputs: Arrays, wanted: int, least: int) -> int:
        """How many of `wanted` runs a whole budget would hold, and at least `least`."""
        return max(least, min(wanted, int(MULTIPLICATIONS / max(self._estimate(inputs), 1))))

    @property
    def note(self) -> str:
        names = ", ".join(dict.fromkeys(self.left_out))
        return f"Too costly to run on a CPU, and left out: {names}." if names else ""

    def _estimate(self, inputs: Arrays) -> float:
        """Work grows at most as the input that grows most, near enough."""
        return min(
            (
                work * max((inputs[name].size / size for name, size in sizes.items() if size), default=1)
                for sizes, work in self._measured
            ),
            default=0,
        )
