"""`farm init`, `inspect`, `models` and `schema`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from farm.api.init import init
from farm.api.jobs import ModelInfo, inspect, models, schema
from farm.cli.command import runs
from farm.cli.display import print_table, say
from farm.config.registry import DEFAULT_JOBS
from farm.graph.info import Source
from farm.graph.obstacles import describe_obstacle
from farm.planner.profiles import shape_text
from farm.util.text import format_size, precision_title


@runs(init, document=lambda path: {"path": str(path)})
def init_command(path: Path, jobs: str) -> None:
    """Write a starter job file."""
    where = [] if Path(jobs) == DEFAULT_JOBS else ["--jobs", jobs]
    say(f"Wrote {path}. Look it over, then:  {shlex.join(['farm', 'submit', *where, '--models', 'all'])}")


def _flattened(source: Source) -> dict[str, Any]:
    fields = asdict(source)
    return {**fields.pop("info"), **fields, "precision": source.info.precision, "size": source.size}


@runs(inspect, document=_flattened)
def inspect_command(source: Source, runtime: str | None) -> None:
    """Show a graph's inputs, outputs, precision and size, and what TensorRT would refuse in it."""
    info = source.info
    files = f" in {len(source.files)} files" if info.data_files else ""
    precision = precision_title(info.precision, info.weights)
    say(f"{source.address}\n{precision}, opset {info.opset}, {format_size(source.size)}{files}\n")
    rows = (
        ["shape input" if tensor.shape_tensor else kind, tensor.name, tensor.dtype, shape_text(tensor)]
        for kind, tensors in (("input", info.inputs), ("output", info.outputs))
        for tensor in tensors
    )
    print_table(["kind", "name", "dtype", "shape"], rows)
    if info.metadata:
        say()
        print_table(["metadata", "value"], ([key, _shortened(text)] for key, text in info.metadata.items()))
    if info.obstacles:
        say("\nObstacles:\n" + "\n".join(map(describe_obstacle, info.obstacles)))
    elif runtime:
        say(f"\nNo obstacle is known for {runtime}. Only a build can tell for sure.")


def _shortened(text: str) -> str:
    return " ".join(text[:80].split()) + "..." * (len(text) > 80)


@runs(models, document=lambda listed: {"models": [each.to_json() for each in listed]})
def models_command(listed: list[ModelInfo]) -> None:
    """List the models of the job files."""
    rows = ([each.model, each.precision or "as the graph", each.onnx, _ranges(each)] for each in listed)
    print_table(["model", "precision", "onnx", "min/opt/max"], rows)


def _ranges(listed: ModelInfo) -> str:
    ranges = {name: list(map(str, sizes)) for name, sizes in listed.dims.items()}
    for name, bounds in (listed.shapes | listed.values).items():
        ranges[name] = ["x".join(map(str, sizes)) or "scalar" for sizes in bounds.values()]
    words = [
        f"{name}={sizes[0] if len(set(sizes)) == 1 else '/'.join(sizes)}" for name, sizes in ranges.items()
    ]
    return " ".join(words) + (f" (1 of {listed.profiles} profiles)" if listed.profiles > 1 else "")


@runs(schema, document=dict)
def schema_command(document: dict[str, Any]) -> None:
    """Print a JSON Schema of job files, for editors."""
    say(json.dumps(document, indent=2))
