"""Listing the registry, and looking into a graph."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from farm.compat.precisions import clean_precision
from farm.compat.versions import clean_runtime, clean_version
from farm.config.addresses import graph_address
from farm.config.models import JobFile, ModelConfig, ProfileConfig, ShapeOptions
from farm.config.options import ApiKey
from farm.config.registry import JobPaths, being_read, load_registry
from farm.config.shapes import asked_profiles, require_known_settings
from farm.driver.options import ModelOptions, PathLike
from farm.driver.selection import precisions_of, select_models
from farm.errors import BadInput
from farm.graph.info import GraphTensor, Source, names_batch
from farm.graph.obstacles import obstacles_for
from farm.graph.sources.resolve import resolve
from farm.planner.dependent_dims import DependentDims
from farm.planner.profiles import resolve_profiles, under_options
from farm.records import CLASSIC, RTX
from farm.util.options import Argument, Option, takes
from farm.util.progress import Progress, silent
from farm.util.text import suggest


@dataclass(frozen=True)
class ModelInfo:
    """A model at one precision, as far as its job file tells. `precision` is None if the graph decides.

    `shapes`, `dims` and `values` are those of its first profile.
    """

    model: str
    precision: str | None
    onnx: str
    shapes: dict[str, dict[str, list[int]]]
    dims: dict[str, list[int]]
    values: dict[str, dict[str, list[int]]]
    profiles: int
    targets: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@takes(ModelOptions)
def models(options: ModelOptions) -> list[ModelInfo]:
    """The models of the job files, with no download."""
    registry, configs, _ = select_models(options)
    asked, shape_options = options.precisions, options.shape_options
    require_known_settings(configs, shape_options)
    listed = []
    for model in configs:
        profiles = asked_profiles(model, shape_options)
        bounds = ("min", "opt", "max")
        values = {
            n: dict(zip(bounds, map(list, span), strict=True)) for n, span in profiles[0].values.items()
        }
        try:
            dims = _dims(profiles[0], shape_options)
        except BadInput as error:
            raise BadInput(f"{model.subject} {error}") from None
        shapes = _shapes(model, shape_options)
        targets = list(model.targets or registry.targets)
        for precision in precisions_of(model, asked):
            graph = model.graph(precision)
            listed.append(
                ModelInfo(model.name, precision, graph, shapes, dims, values, len(profiles), targets)
            )
    return listed


def _dims(profile: ProfileConfig, options: ShapeOptions) -> dict[str, list[int]]:
    """Only the graph tells which is the batch if no name does, and then the options for it are left out."""
    asked = {name: options.dims.get(name, sizes) for name, sizes in profile.dims.items()}
    dependent = DependentDims((), asked)
    dependent.reconcile({name: sizes for name, sizes in profile.dims.items() if not isinstance(sizes, str)})
    dims = {name: sizes for name, sizes in asked.items() if not isinstance(sizes, str)}
    if any(map(names_batch, dims)):
        dims = {name: under_options(sizes, options, batch=names_batch(name)) for name, sizes in dims.items()}
    dims |= dependent.derive(dims)
    return {name: list(sizes) for name, sizes in dims.items()}


def _shapes(model: ModelConfig, options: ShapeOptions) -> dict[str, dict[str, list[int]]]:
    """The shapes given by input name, under the options, as if the graph fixed none of their sizes."""
    given = asked_profiles(model, options)[0].shapes
    if not given:
        return {}
    alone = ModelConfig(name=model.name, place=model.place, onnx=model.onnx, shapes=given)
    inputs = [GraphTensor(name, "float32", None) for name in given]
    profile = resolve_profiles(alone, inputs, ShapeOptions() if model.compute else options).profiles[0]
    return {name: sizes.to_json() for name, sizes in profile.items()}


def get_config(model: str, precision: str | None = None, *, jobs: JobPaths = None) -> ModelConfig:
    """A model's config; with `precision`, narrowed to that one and its graph."""
    registry = (None if jobs else being_read()) or load_registry(jobs)
    if (config := registry.find(model)) is None:
        raise BadInput(
            f'No model is called "{model}". {suggest(model, {*registry.models, *registry.wholes})}'
        )
    if precision is None:
        return config
    if config.parts:
        raise BadInput(
            f"{config.subject} has parts, each with its own precisions. Name one, or no precision."
        )
    precision = clean_precision(precision)
    if config.precisions and precision not in config.precisions:
        raise BadInput(
            f"{config.subject} has no precision {precision}. It has: {', '.join(config.precisions)}."
        )
    return config.model_copy(update={"precision": (precision,), "onnx": config.graph(precision)})


def inspect(
    onnx: Annotated[PathLike, Argument("A path, hf://org/repo/path or s3://bucket/key.")],
    *,
    runtime: Annotated[
        str | None, Option("List only what this runtime refuses.", metavar="NAME[=VERSION]")
    ] = None,
    api_key: ApiKey = None,
    progress: Progress = silent,
) -> Source:
    """A graph's inputs, outputs, precision, metadata, files and hash. Its weights are not loaded.

    `info.obstacles` has what `runtime` refuses, or else what either runtime does. `runtime` may have a
    version, like "tensorrt=10.3".
    """
    name, _, version = (runtime or "").partition("=")
    runtimes, version = (
        [clean_runtime(name)] if runtime else [CLASSIC, RTX],
        version and clean_version(version),
    )
    source = resolve(graph_address(os.fspath(onnx), Path()), token=api_key, progress=progress)
    found = dict.fromkeys(each for name in runtimes for each in obstacles_for(source.info, name, version))
    return replace(source, info=replace(source.info, obstacles=tuple(found)))


def schema() -> dict[str, Any]:
    """A JSON Schema of YAML job files, for editors."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **JobFile.model_json_schema()}
