"""Commands, flags, signatures and JSON fields, which may only grow. interface.txt has a line for each.

Before a release, add what is new:  FARM_GROW_INTERFACE=1 pytest tests/promises/test_interface.py
"""

import dataclasses
import inspect
import os
import shutil
import typing
from pathlib import Path

import pydantic
import typer.main

import farm
from farm import records
from farm.cli.main import make_app
from tests.support.cli import farm_cli
from tests.support.toolchains import ROOT

SNAPSHOT = Path(__file__).with_name("interface.txt")
RUNS = (
    "models --jobs job.yaml",
    "inspect model.onnx",
    "plan --jobs job.yaml",
    "ls",
    "logs tiny",
    "history --channel prod",
    "diff prod latest",
    "coverage device.json --models tiny",
    "pull tiny --channel prod --device device.json --out out",
    "cache",
    "report --out report.html",
    "fsck",
    "pin",
    "mirror store copy --channel prod",
    "keygen key",
    "init model.onnx",
    "promote latest staging",
    "rm adopted --channel staging",
    "rollback --channel staging",
    "import out/tiny/model.engine --model other --precision fp16 --device device.json --channel staging",
    "gc --keep 1 --grace 0",
    "doctor",
)
# The keys of these mappings are the user's own names.
BY_NAME = {"checked", "dims", "errors", "files", "profiles", "request", "runtimes", "shapes", "values"}


def shown(default):
    plain = isinstance(default, str | int | float | list | tuple | None)
    return repr(default) if plain else "..."


def commands():
    for name, command in typer.main.get_command(make_app()).commands.items():
        yield f"command {name}"
        positional = [each for each in command.params if each.param_type_name == "argument"]
        for index, each in enumerate(positional):
            yield f"command {name} argument {index} takes {each.nargs}{' required' * each.required}"
        for each in command.params:
            for flag in (*each.opts, *each.secondary_opts) if each not in positional else ():
                kind = "flag" if each.is_flag else "values" if each.multiple else "value"
                yield f"command {name} {flag} {kind} {'required' if each.required else shown(each.default)}"


def signature(name, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_POSITIONAL:
            yield f"{name} takes any number of arguments"
        elif each.name != "self" and each.kind is not each.VAR_KEYWORD:
            yield f"{name} keyword {each.name}"
            if each.kind is not each.KEYWORD_ONLY:
                yield f"{name} argument {index} {each.name}"
            if each.default is not each.empty:
                yield f"{name} default {each.name} {shown(each.default)}"


def attributes(name, kind, seen=()):
    """The fields, properties and methods of a type, and of the types that it holds."""
    for inner in typing.get_args(kind):
        yield from attributes(name, inner, seen)
    if not isinstance(kind, type) or not kind.__module__.startswith("farm.") or kind in seen:
        return
    if issubclass(kind, pydantic.BaseModel):
        hints = {field: info.annotation for field, info in kind.model_fields.items()}
    else:
        hints = {f.name: f.type for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for field, hint in hints.items():
        yield f"{name}.{field}"
        # An entry is listed once, under its own name.
        yield from attributes(f"{name}.{field}", hint, (*seen, kind, records.Entry))
    bases = () if name.startswith("stored") else kind.__mro__
    own = [base for base in bases if base.__module__.startswith("farm.")]
    for member, value in ((member, value) for base in own for member, value in vars(base).items()):
        if not member.startswith(("_", "model_")) or member in ("__call__", "__enter__"):
            yield f"{name}.{member}"
            if inspect.isfunction(value):
                yield from signature(f"{name}.{member}", value)


def exports():
    for name in farm.__all__:
        value, title = getattr(farm, name), f"farm.{name}"
        yield title
        if inspect.isfunction(value):
            yield from signature(title, value)
            returned = inspect.signature(value).return_annotation
            yield from attributes(f"{title}()", returned, (records.Entry,))
        elif isinstance(value, type) and issubclass(value, Exception):
            yield f"{title} exits with {value.exit_code}"
            yield from (f"{title} is a {base.__name__}" for base in value.__mro__[1:-2])
        elif isinstance(value, type):
            yield from attributes(title, value)
            if not issubclass(value, pydantic.BaseModel | dict):
                yield from signature(title, value)


def stored():
    for kind in (records.Manifest, records.Step, records.BuildRecord, records.CheckRecord, records.LogRecord):
        yield from attributes(f"stored {kind.__name__}", kind)


def json_fields(path, document):
    if isinstance(document, list):
        for item in document:
            yield from json_fields(path, item)
    elif isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}"
            if key not in BY_NAME:
                yield from json_fields(f"{path}.{key}", value)


def documents():
    for line in RUNS:
        yield from json_fields(f"json {line.split()[0]} ", farm_cli(*line.split(), "--json").json)


def test_nothing_is_taken_away(monkeypatch):
    shutil.copytree(ROOT / "tests" / "stores" / "format-1", ".", dirs_exist_ok=True)
    monkeypatch.setenv("FARM_STORE", "store")
    now = {*commands(), *exports(), *stored(), *documents()}
    promised = set(SNAPSHOT.read_text().splitlines())
    if os.environ.get("FARM_GROW_INTERFACE"):
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised | now)))
    assert sorted(promised - now) == []
