"""The options of plan, submit and build."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import ParamSpec, TypeVar

from farm.compat.precisions import clean_precision
from farm.config.models import ShapeOptions
from farm.config.registry import JobPaths
from farm.config.shapes import Assignments, shape_options
from farm.store.signing import KeyPath
from farm.util.progress import Progress, silent
from farm.util.text import split_list
from farm.worker.options import RunOptions

Names = str | Iterable[str] | None
PathLike = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class SubmitOptions(RunOptions):
    """All that a caller can ask of a submit: `RunOptions`, and what is read on the caller's machine.

    Each field is the command-line option of its name; `settings` is `--set` and `dims` is `--dim`.
    """

    models: Names | os.PathLike[str] = "all"
    _: KW_ONLY
    jobs: JobPaths = None
    targets: Names = None
    precision: Names = None
    store: PathLike | None = None
    address: str | None = None
    detach: bool = False
    api_key: str | None = field(default=None, repr=False)
    onnx_dir: PathLike | None = None
    env_file_path: PathLike | None = None

    batch_size: int | None = None
    static_batch: bool | None = None
    static_shape: bool | None = None
    settings: Assignments = None
    dims: Assignments = None
    variant: str | None = None

    sign_key: KeyPath | None = None
    trust: KeyPath | Iterable[KeyPath] | None = None
    progress: Progress = silent

    @functools.cached_property
    def precisions(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(clean_precision, split_list(self.precision))))

    @functools.cached_property
    def shape_options(self) -> ShapeOptions:
        return shape_options(self.batch_size, self.static_batch, self.static_shape, self.settings, self.dims)


def takes(options: Callable[P, SubmitOptions]) -> Callable[[Callable[[SubmitOptions], R]], Callable[P, R]]:
    """Give a function of one `SubmitOptions` that class's signature, for callers, editors and mypy."""

    def decorate(function: Callable[[SubmitOptions], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def public(*args: P.args, **keywords: P.kwargs) -> R:
            return function(options(*args, **keywords))

        returned = function.__annotations__["return"]
        signature = inspect.signature(options).replace(return_annotation=returned)
        public.__signature__ = signature  # type: ignore[attr-defined]
        public.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
        public.__annotations__["return"] = returned
        return public

    return decorate
