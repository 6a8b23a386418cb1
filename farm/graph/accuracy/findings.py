"""What an analysis ends in: a result, or an error."""

from dataclasses import dataclass, field

from farm.errors import FarmError
from farm.records import Deviation, InputKind, Score


@dataclass(frozen=True)
class GraphAnalysis:
    """What running a graph on a CPU showed.

    `errors` has each output's largest error under 16-bit rounding, over `judged_on` inputs, and is empty if
    nothing was rounded. `scores` are those of the user's own measures.
    `kept_fp32` has the nodes that measurement keeps out of fp16, in the graph's order. `note` says what
    was left out or is amiss, and with `warns` a submit repeats it. Unless it `ran`, nothing is known.
    """

    inputs: InputKind = "synthetic"
    errors: dict[str, Deviation] = field(default_factory=dict)
    kept_fp32: tuple[str, ...] = ()
    note: str = ""
    ran: bool = True
    warns: bool = False
    judged_on: int = 0
    scores: tuple[Score, ...] = ()
    fp32_share: float | None = None
    rules_lifted: bool = False


class UnsoundGraph(FarmError):
    """A verdict against a graph: no engine built from it as asked could be right.

    With `on_samples` it overflows on the user's samples, which no tolerance allows.
    """

    def __init__(self, message: str, *, on_samples: bool = False) -> None:
        super().__init__(message)
        self.on_samples = on_samples


class UnsoundWeights(UnsoundGraph):
    """A verdict against every engine of a graph, whatever its precision and shapes."""


class BelowLimit(UnsoundGraph):
    """A verdict by the user's own measure, which says nothing of an engine that was not asked to meet it."""


class GraphTooLarge(FarmError):
    """A graph that this machine lacks the memory to run. A larger machine may do."""
