"""The inputs on which an engine is checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.errors import BadInput
from farm.graph.accuracy.input_ranges import input_domains
from farm.graph.accuracy.sample_files import Arrays, Samples, read_samples
from farm.graph.accuracy.synthetic import InputMaker
from farm.graph.info import GraphInfo
from farm.records import Profile


@dataclass(frozen=True)
class Case:
    """One run of an engine under the profile of that index, and what to hold its outputs against.

    Outputs that `expected` lacks need only be finite. `sensitivity` tells how far noise moves each row
    of an expected output. If the graph itself gives NaN, the case is not `judged` at all.
    """

    name: str
    profile: int
    inputs: Arrays
    expected: Arrays | None
    sensitivity: Arrays | None = None
    judged: bool = True
    is_edge: bool = False


def check_samples(info: GraphInfo, profiles: Sequence[Profile], inputs: Path, outputs: Path | None) -> None:
    """Refuse sample files that no check could use, before anything is built."""
    read_samples(info, profiles, inputs, outputs)


def user_samples(
    info: GraphInfo, profiles: Sequence[Profile], inputs: Path | None, outputs: Path | None
) -> Samples | None:
    if inputs is None and outputs is not None:
        raise BadInput(f"{outputs}: expected outputs need their inputs.\nAdd:  verify: {{inputs: FILE.npz}}")
    return read_samples(info, profiles, inputs, outputs) if inputs else None


def make_cases(
    graph: Path,
    info: GraphInfo,
    profiles: Sequence[Profile],
    *,
    inputs: Path | None = None,
    outputs: Path | None = None,
    seed: int = 0,
) -> list[Case]:
    """The user's samples, if any, then each profile's min, opt and max. Every profile has an "opt"."""
    samples = user_samples(info, profiles, inputs, outputs)
    cases = [Case("samples", samples.profile, samples.inputs, samples.expected)] if samples else []
    maker = InputMaker(info, input_domains(graph), samples.inputs if samples else None)
    return cases + [
        Case(name, index, maker.ordinary(sizes, seed), None) for name, index, sizes in points(profiles)
    ]


def points(profiles: Sequence[Profile]) -> Iterator[tuple[str, int, dict[str, tuple[int, ...]]]]:
    """The name, profile and sizes of each min, opt and max; a min or max that is the opt is left out."""
    for index, profile in enumerate(profiles):
        optimum = {name: allowed.opt for name, allowed in profile.items()}
        for point in ("min", "opt", "max"):
            sizes = {name: getattr(allowed, point) for name, allowed in profile.items()}
            if point == "opt" or sizes != optimum:
                yield point, index, sizes
