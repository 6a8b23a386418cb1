"""Finding ranges that a graph runs at, by trying guesses on the CPU."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from farm.config.formulas import Sizes
from farm.config.models import ModelConfig, ShapeOptions
from farm.errors import BadInput
from farm.graph.accuracy.cpu import CannotRun
from farm.graph.info import Source
from farm.graph.trial import GraphTrial
from farm.planner.profiles import resolve_profiles
from farm.planner.shape_guesses import Found, Guess, guesses, kinds_in, reads_an_encoder
from farm.planner.stated_sizes import PartConfigs, latent_side, small_batch, stated_ranges
from farm.util.text import format_size

_LARGEST_GRAPH = 2 << 30
_MOST_GUESSES = 100
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_?rate", re.IGNORECASE)


def find_shapes(
    sources: Mapping[str, Source], configs: Mapping[str, PartConfigs], fetch: Callable[[Source], Path]
) -> dict[str, Found]:
    """Ranges for each part of a model. All get one batch, and a decoder takes what its encoder gives.

    `fetch` gives a graph's path.
    """
    latent, stated, batch = latent_side(configs.values()), {}, None
    for part, source in sources.items():
        kinds = kinds_in(source.info)
        stated[part] = stated_ranges(configs[part], source.info, kinds, latent)
        batch = batch or small_batch(configs[part], source.info, stated[part], kinds)
    shared = {"batch": [batch, (1, 1, 1)]} if batch else {}
    found = {}
    # Encoders come first. Of several, the last feeds the rest, as text_encoder_2 does.
    for part in sorted(sources, key=lambda part: (reads_an_encoder(sources[part].info), part == "encoder")):
        found[part] = _search(sources[part], shared, stated[part], fetch)
        if "encoder" in part and (length := found[part].length):
            shared["encoded"] = [length]
    return found


def _search(
    source: Source,
    shared: dict[str, list[Sizes]],
    stated: dict[str, list[Sizes]],
    fetch: Callable[[Source], Path],
) -> Found:
    """The first guess that runs at its min, opt and max; else the first of all, and why none ran."""
    likely = guesses(source.info, shared | stated)[:_MOST_GUESSES]
    usual = [pair for pair in guesses(source.info, {})[:_MOST_GUESSES] if pair not in likely]
    first = likely[0][0]
    if not any(first.job_keys().values()):
        return Found(first, None, _declared_length(source, first))
    try:
        if source.size > _LARGEST_GRAPH:
            raise CannotRun(f"the graph is larger than {format_size(_LARGEST_GRAPH)}")
        trial = GraphTrial(fetch(source), source)
    except CannotRun as reason:
        doubt = f"These shapes could not be tried on the CPU: {reason}."
        return Found(first, doubt, _declared_length(source, first))
    failures = []
    for guess, quick in likely + usual:
        try:
            length = _try(trial, source, quick)
        except (CannotRun, BadInput) as reason:
            failures.append(str(reason).splitlines()[0].rstrip("."))
            continue
        if len(failures) < len(likely):
            return Found(guess, None, length)
        return Found(
            guess, f"These shapes are not those of the configs, which fail with: {failures[0]}.", length
        )
    return Found(first, f"No guess at the shapes ran on the CPU. These fail with: {failures[0]}.")


def _declared_length(source: Source, guess: Guess) -> Sizes | None:
    size = next((t.shape[1] for t in source.info.outputs if t.shape and len(t.shape) == 3), None)
    sizes = (size, size, size) if isinstance(size, int) else guess.dims.get(str(size))
    return None if isinstance(sizes, str) else sizes


def _try(trial: GraphTrial, source: Source, guess: Guess) -> Sizes | None:
    """The length of the first output that is [batch, length, width], at min, opt and max."""
    config = ModelConfig.model_validate({"name": "guess", "onnx": source.address, **guess.job_keys()})
    (profile,) = resolve_profiles(config, source.info.inputs, ShapeOptions()).profiles
    points = [
        {name: getattr(sizes, bound) for name, sizes in profile.items()} for bound in ("min", "opt", "max")
    ]
    lengths: list[int] = []
    for index, shapes in enumerate(points):
        if index and shapes == points[index - 1]:
            lengths += lengths[-1:]
            continue
        inputs = trial.inputs(shapes)
        # A speech model chooses its window by this input.
        rates = {
            name: np.full_like(a, 16000)
            for name, a in inputs.items()
            if _SAMPLE_RATE.fullmatch(name) and a.itemsize > 2
        }
        lengths += [array.shape[1] for array in trial.run(inputs | rates).values() if array.ndim == 3][:1]
    return (lengths[0], lengths[1], lengths[2]) if len(lengths) == 3 else None
