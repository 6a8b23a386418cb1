"""The options of models, analyze, plan, submit and build. Each class adds to the one before."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Annotated

from farm.compat.precisions import clean_precision
from farm.config.models import ShapeOptions
from farm.config.options import ApiKey, Jobs
from farm.config.shapes import Assignments, shape_options
from farm.store.options import Writing
from farm.util.options import Option
from farm.util.text import split_list
from farm.worker.options import RunOptions

Names = str | Iterable[str] | None
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class ModelOptions:
    """Which models, in which precisions and shapes."""

    models: Annotated[
        Names | os.PathLike[str],
        Option("all, names, globs, or an .onnx file or address.", ("--models", "-m"), many=True),
    ] = "all"
    _: KW_ONLY
    jobs: Jobs = None
    precision: Annotated[Names, Option("Only these precisions, like fp16,fp8.", many=True)] = None
    batch_size: Annotated[int | None, Option("The batch size to optimise for.")] = None
    static_batch: Annotated[
        bool | None, Option("Fix the batch size, or not.", ("--static-batch/--dynamic-batch",))
    ] = None
    static_shape: Annotated[
        bool | None, Option("Fix the other sizes, or not.", ("--static-shape/--dynamic-shape",))
    ] = None
    settings: Annotated[
        Assignments, Option("A setting of a Python job file.", ("--set",), "NAME=VALUE", many=True)
    ] = None
    dims: Annotated[
        Assignments, Option("The range of a named dimension.", ("--dim",), "NAME=MIN,OPT,MAX", many=True)
    ] = None

    @cached_property
    def precisions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(clean_precision, split_list(self.precision))))

    @cached_property
    def shape_options(self) -> ShapeOptions:
        return shape_options(self.batch_size, self.static_batch, self.static_shape, self.settings, self.dims)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(ModelOptions, Writing):
    """For which targets, and where the graphs are."""

    targets: Annotated[Names, Option("Only these targets.", ("--targets", "-t"), many=True)] = None
    variant: Annotated[str | None, Option("A name for these shapes. Default: one made from the options.")] = (
        None
    )
    api_key: ApiKey = field(default=None, repr=False)
    onnx_dir: Annotated[
        PathLike | None, Option("A folder that already holds the hub's or S3's graphs.", metavar="DIR")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SubmitOptions(BuildOptions, RunOptions):
    """All that a caller can ask of a submit."""

    address: Annotated[str | None, Option("A running Ray cluster: HEAD:6379, http://HEAD:8265, or auto.")] = (
        None
    )
    detach: Annotated[bool, Option("Let the cluster run the submit; --address is its dashboard.")] = False
    env_file_path: Annotated[
        PathLike | None, Option("A file of NAME=VALUE lines for the builder.", metavar="PATH")
    ] = None
