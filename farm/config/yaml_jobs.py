"""Reading a YAML job file into configs, with messages that name the line."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from farm.config import models
from farm.config.fields import clean_name
from farm.config.yaml_reader import Location, read_document
from farm.errors import BadInput, errors_at
from farm.util.text import suggest

Named = TypeVar("Named", bound=models.NamedConfig)
_SHOWN_ERRORS = 10
_NOT_FOR_YAML = {"name", "place", "compute", "settings"}
_SECTIONS: dict[str, type[models.Config]] = {
    "builder": models.BuilderConfig,
    "verify": models.VerifyConfig,
    "evaluate": models.EvaluateConfig,
    "profiles": models.ProfileConfig,
    "parts": models.PartConfig,
}


def read_yaml_jobs(path: Path) -> Iterator[models.ModelConfig | models.TargetConfig]:
    root = read_document(path)
    data = root.data() or {}
    if not isinstance(data, dict):
        raise BadInput(f'{path}:{root.line}: a job file has the keys "models" and "targets" at its top.')
    try:
        jobs = models.JobFile.model_validate({k: v for k, v in data.items() if not k.startswith("x-")})
    except ValidationError as error:
        # A misspelt key also shows as a missing one, which would only confuse.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        misspelt = {problem["loc"][:-1] for problem in problems if problem["type"] == "extra_forbidden"}
        lines = dict.fromkeys(
            f"{path}:{root.line_of(problem['loc'])}: {explain(problem)}"
            for problem in problems
            if problem["type"] != "missing" or problem["loc"][:-1] not in misspelt
        )
        raise BadInput("\n".join(list(lines)[:_SHOWN_ERRORS])) from None

    def placed(item: Named, location: Location) -> Named:
        place = f"{path}:{root.line_of(location)}"
        for key in item.model_fields_set & _NOT_FOR_YAML:
            raise BadInput(
                f'{place}: "{location[-1]}" has the key "{key}", which only Python job files take.'
            )
        with errors_at(place):
            return item.model_copy(update={"name": clean_name(location[-1]), "place": place})

    for section, items in (("models", jobs.models), ("targets", jobs.targets)):
        for name, item in items.items():
            named = placed(item, (section, name))
            if isinstance(named, models.ModelConfig) and named.parts:
                parts = [placed(part, (section, name, "parts", key)) for key, part in named.parts.items()]
                named = named.model_copy(update={"parts": {part.name: part for part in parts}})
            yield named


def explain(problem: ErrorDetails) -> str:
    location = tuple(step for step in problem["loc"] if step not in ("str", "dict[str,str]"))
    named = len(location) > 1 and location[0] in ("models", "targets")
    subject = f'{str(location[0])[:-1]} "{location[1]}"' if named else ""
    keys = [str(step) for step in location[2 if named else 0 :]]
    if keys[::2] == ["parts", "targets"] and problem["type"] == "extra_forbidden":
        cause = "a model is built whole for each target. Give targets to the model."
    elif problem["type"] == "extra_forbidden":
        cause = f'unknown key "{keys[-1]}". {suggest(keys.pop(), _keys_at(location[:-1]))}'
    elif problem["type"] == "missing":
        cause = f'the key "{keys.pop()}" is missing.'
    elif problem["type"] == "value_error":
        cause = problem["msg"].removeprefix("Value error, ")
    elif "onnx" in keys[2 if "parts" in keys[:1] else 0 :][:1]:
        cause = "expected the address of a graph, or one for each precision."
    elif problem["type"] in ("model_type", "dict_type"):
        cause = "expected keys and values here, like {key: value}."
    else:
        # Only one value is quoted, as a mapping may hold those of `builder.env`.
        found = (
            "" if isinstance(problem["input"], dict | list | tuple) else f"; found {problem['input']!r:.60}"
        )
        cause = f"{problem['msg'].replace('Input should be', 'expected')}{found}."
    return ": ".join(part for part in (subject, ".".join(keys), cause) if part)


def _keys_at(location: Location) -> set[str]:
    kind: type[models.Config] = models.JobFile
    if len(location) > 2:
        kind = _SECTIONS[str(location[4 if location[2] == "parts" and len(location) > 4 else 2])]
    elif location:
        kind = models.ModelConfig if location[0] == "models" else models.TargetConfig
    return kind.model_fields.keys() - _NOT_FOR_YAML
