"""Finding ranges that a graph runs at, by trying guesses on the CPU."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from farm.config.models import ModelConfig, ShapeOptions
from farm.errors import BadInput
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.info import Source
from farm.graph.trial import GraphTrial
from farm.planner.profiles import resolve_profiles
from farm.planner.shape_guesses import Guess, guesses
from farm.util.text import format_size

_LARGEST_GRAPH = 2 << 30
_MOST_GUESSES = 100
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)


def find_shapes(source: Source, fetch: Callable[[], Path]) -> tuple[Guess, str | None]:
    """The first guess that runs at its min, opt and max; else the first of all, and why none ran.

    `fetch` gives the graph's path.
    """
    candidates = guesses(source.info)[:_MOST_GUESSES]
    first = candidates[0][0]
    if not any(first.job_keys().values()):
        return first, None
    try:
        if source.size > _LARGEST_GRAPH:
            raise CannotRun(f"the graph is larger than {format_size(_LARGEST_GRAPH)}")
        trial = GraphTrial(fetch(), source)
    except CannotRun as reason:
        return first, f"These shapes could not be tried on the CPU: {reason}."
    failures = []
    for guess, quick in candidates:
        try:
            _try(trial, source, quick)
            return guess, None
        except (CannotRun, BadInput) as reason:
            failures.append(str(reason).splitlines()[0].rstrip("."))
    return first, f"No guess at the shapes ran on the CPU. These fail with: {failures[0]}."


def _try(trial: GraphTrial, source: Source, guess: Guess) -> None:
    config = ModelConfig.model_validate({"name": "guess", "onnx": source.address, **guess.job_keys()})
    (profile,) = resolve_profiles(config, source.info.inputs, ShapeOptions()).profiles
    points = [
        {name: getattr(sizes, bound) for name, sizes in profile.items()} for bound in ("min", "opt", "max")
    ]
    for shapes in (shapes for index, shapes in enumerate(points) if shapes not in points[:index]):
        inputs = trial.inputs(shapes)
        # A speech model chooses its window by this input.
        rates = {
            name: np.full_like(a, 16000)
            for name, a in inputs.items()
            if _SAMPLE_RATE.fullmatch(name) and a.itemsize > 2
        }
        trial.run(inputs | rates)
