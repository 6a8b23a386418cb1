"""`farm init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from farm.api.jobs import init
from farm.cli.common import ApiKey, Outcome, say
from farm.cli.display import showing_progress
from farm.config.registry import DEFAULT_JOBS


def command(
    onnx: Annotated[str | None, typer.Argument(help="A graph's path or address. Default: MiniLM.")] = None,
    jobs: Annotated[Path, typer.Option(help="The folder to write into.")] = DEFAULT_JOBS,
    name: Annotated[str | None, typer.Option(help="The model's name. Default: from its path.")] = None,
    api_key: ApiKey = None,
) -> Outcome:
    """Write a starter job file."""
    with showing_progress() as progress:
        path = init(onnx, jobs=jobs, name=name, api_key=api_key, progress=progress)
    where = [] if jobs == DEFAULT_JOBS else ["--jobs", str(jobs)]
    then = shlex.join(["farm", "submit", *where, "--models", "all"])
    return Outcome({"path": str(path)}, lambda: say(f"Wrote {path}. Look it over, then:  {then}"))
