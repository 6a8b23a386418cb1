"""The models and targets of all job files. Reading them downloads nothing."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from farm.config.addresses import file_address, graph_address, local_path
from farm.config.fields import clean_name
from farm.config.models import ModelConfig, NamedConfig, PartConfig, TargetConfig
from farm.config.yaml_jobs import explain, read_yaml_jobs
from farm.errors import BadInput, errors_at
from farm.util.text import suggest

JobPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
Graphs = TypeVar("Graphs", bound=PartConfig)
DEFAULT_JOBS = Path("jobs")
_SUFFIXES = (".yaml", ".yml", ".py")


@dataclass
class Registry:
    """The declared models and targets, by name.

    A model of several parts stands in `wholes`, under its own name and those of its parts. `models` has
    each part as a model of one graph.
    """

    models: dict[str, ModelConfig] = field(default_factory=dict)
    targets: dict[str, TargetConfig] = field(default_factory=dict)
    wholes: dict[str, ModelConfig] = field(default_factory=dict)

    def add(self, item: ModelConfig | TargetConfig, folder: Path) -> None:
        """Take a config whose relative paths start at `folder`."""
        if isinstance(item, TargetConfig):
            _require_new(item, self.targets.get(item.name))
            self.targets[item.name] = item
            return
        with errors_at(item.subject):
            model = _anchored(item, folder)
        parts = [_part(model, name) for name in model.parts]
        for each in (model, *parts):
            _require_new(each, self.find(each.name))
        self.models |= {each.name: each for each in parts or [model]}
        self.wholes |= {each.name: model for each in (model, *parts) if parts}

    def find(self, name: str) -> ModelConfig | None:
        return self.models.get(name) or self.wholes.get(name)

    def matching(self, pattern: str) -> list[ModelConfig]:
        """The models and parts that a name, a glob or `all` names; never none."""
        if pattern in self.models:
            return [self.models[pattern]]
        found = [
            model
            for name, model in self.models.items()
            if pattern == "all"
            or any(fnmatchcase(each.name, pattern) for each in (model, self.wholes.get(name, model)))
        ]
        if not found and os.path.isfile(pattern):
            raise BadInput(f'No model is called "{pattern}". For the file of that name, write ./{pattern}')
        if not self.models:
            raise BadInput("The job files declare no model. To start one:  farm init")
        if not found:
            raise BadInput(
                f'No model is called "{pattern}". {suggest(pattern, {*self.models, *self.wholes})}'
            )
        return found


def _require_new(item: NamedConfig, first: NamedConfig | None) -> None:
    if first is not None:
        raise BadInput(f"{item.subject} is already declared at {first.place}. Keep one.")


def _part(model: ModelConfig, name: str) -> ModelConfig:
    with errors_at(f'{model.parts[name].place or model.place}: model "{model.name}.{name}"'):
        try:
            return model.part(clean_name(name))
        except ValidationError as error:
            raise BadInput(explain(error.errors()[0])) from None


# What a program registered outside any job file, and the registry that job files are being read into.
_program = Registry()
_reading: ContextVar[Registry | None] = ContextVar("reading", default=None)


def register(*configs: ModelConfig | TargetConfig) -> None:
    """Declare models and targets, from a Python job file or from a program that goes on to submit."""
    caller = sys._getframe(1)
    file = Path(caller.f_code.co_filename)
    for config in configs:
        if not isinstance(config, ModelConfig | TargetConfig) or not config.name:
            raise BadInput(
                f"{file}:{caller.f_lineno}: register takes a ModelConfig or TargetConfig with a name."
            )
        # Made anew, since `model_copy` checks nothing of what it changes.
        keys = {key: getattr(config, key) for key in config.model_fields_set}
        placed = type(config)(**keys | {"place": f"{file}:{caller.f_lineno}"})
        reading = _reading.get()
        (reading or _program).add(placed, file.parent if reading else Path())


def being_read() -> Registry | None:
    return _reading.get()


def load_registry(jobs: JobPaths = None) -> Registry:
    paths = [Path(jobs)] if isinstance(jobs, str | os.PathLike) else [Path(path) for path in jobs or ()]
    registry = Registry(dict(_program.models), dict(_program.targets), dict(_program.wholes))
    if not paths and not DEFAULT_JOBS.exists():
        if registry.models:
            return registry
        raise BadInput("There is no ./jobs folder. Start one with  farm init  or give  --jobs PATH.")
    token = _reading.set(registry)
    try:
        for file in {os.path.realpath(file): file for file in _files(paths or [DEFAULT_JOBS])}.values():
            if file.suffix.lower() == ".py":
                _run(file)
            else:
                for item in read_yaml_jobs(file):
                    registry.add(item, file.parent)
    finally:
        _reading.reset(token)
    return registry


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in (path.expanduser() for path in paths):
        if path.is_dir():
            # Editors and archivers leave hidden files with these endings.
            names = (file for file in path.iterdir() if not file.name.startswith("."))
            yield from sorted(
                file for file in names if file.suffix.lower() in _SUFFIXES and not file.is_dir()
            )
        elif path.exists():
            yield path
        else:
            raise BadInput(f"{path}: there is no such job file or folder.")


def _run(file: Path) -> None:
    try:
        runpy.run_path(str(file), run_name="farm_job")
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(describe_failure(error, str(file))) from error


def describe_failure(error: BaseException, file: str) -> str:
    """An exception from a Python job file, at the last line of that file that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f"{file}:{lines[-1] if lines else getattr(error, 'lineno', 1)}"
    if isinstance(error, ValidationError):
        section = {"ModelConfig": "models", "PartConfig": "models", "TargetConfig": "targets"}.get(
            error.title
        )
        problem = error.errors()[0]
        if section:
            problem["loc"] = (section, "", *problem["loc"])
            return f"{place}: {explain(problem).split(': ', 1)[1]}"
        return f"{place}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    return f"{place}: {type(error).__name__}: {error}"


def _anchored(model: Graphs, folder: Path) -> Graphs:
    def paths(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(local_path(text, folder) for text in texts)

    onnx = (
        {precision: graph_address(text, folder) for precision, text in model.onnx.items()}
        if isinstance(model.onnx, dict)
        else model.onnx and graph_address(model.onnx, folder)
    )
    listed = model.builder.plugins
    plugins = (
        {name: paths(each) for name, each in listed.items()} if isinstance(listed, dict) else paths(listed)
    )
    samples = {
        key: local_path(text, folder) for key in ("inputs", "outputs") if (text := getattr(model.verify, key))
    }
    if evaluate := model.evaluate:
        code, _, name = (evaluate.function or "").rpartition(":")
        function = f"{local_path(code, folder)}:{name}" if name else None
        evaluate = evaluate.model_copy(
            update={"data": local_path(evaluate.data, folder), "function": function}
        )
    anchored = {
        "onnx": onnx,
        "evaluate": evaluate,
        "files": tuple(file_address(text, folder) for text in model.files),
        "calibration": model.calibration and local_path(model.calibration, folder),
        "builder": model.builder.model_copy(update={"plugins": plugins}),
        "verify": model.verify.model_copy(update=samples),
        "parts": {name: _anchored(part, folder) for name, part in getattr(model, "parts", {}).items()},
    }
    # A key that a part leaves unset has to stay so, for its model's to apply.
    return model.model_copy(update={key: anchored[key] for key in model.model_fields_set & anchored.keys()})
