"""Interpreters for `FARM_TOOLCHAINS`: a second real TensorRT-RTX, and the stand-in for classic TensorRT."""

import re
import shlex
import sys
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STANDIN = Path(__file__).parent / "standin"
OLD_RTX = "1.6.1.120"


@cache
def rtx_version():
    """`tensorrt-rtx` itself is an empty package, which an installation may lack."""
    return next(each.version for each in distributions() if re.fullmatch(r"tensorrt.rtx.cu\d+", each.name))


def tool(name):
    """A folder of packages that `make test` installs apart from the rest."""
    folder = Path(sys.prefix) / "tools" / name
    if not folder.is_dir():
        pytest.skip(f"needs {name}, which make test installs")
    return folder


def interpreter(path, *folders, **variables):
    settings = {"PYTHONPATH": ":".join(map(str, folders)), **variables}
    words = ["env", *(f"{name}={value}" for name, value in settings.items()), sys.executable]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    path.chmod(0o755)
    return str(path)


def standin_python(folder, version="10.16.1.11", parts=("classic", "lean"), **variables):
    """An interpreter with the stand-in driver and those `parts` of the stand-in TensorRT."""
    path = folder / "-".join(["python", version, *parts])
    folders = [STANDIN / part for part in ("gpu", *parts)]
    return interpreter(path, *folders, STANDIN_TENSORRT=version, **variables)


def standin_machine(folder, gpus, versions=("10.16.1.11",)):
    """The environment of a machine with stand-in GPUs (NAME:CC,...) and stand-in classic toolchains."""
    pythons = [standin_python(folder, version) for version in versions]
    return {"STANDIN_GPUS": gpus, "PYTHONPATH": str(STANDIN / "gpu"), "FARM_TOOLCHAINS": ":".join(pythons)}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
