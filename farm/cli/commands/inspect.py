"""`farm inspect`."""

from dataclasses import asdict
from typing import Annotated

import typer

from farm.api.jobs import inspect
from farm.cli.common import ApiKey, Outcome, print_table, say
from farm.cli.display import showing_progress
from farm.graph.obstacles import describe_obstacle
from farm.planner.profiles import shape_text
from farm.util.text import format_size, precision_title


def _shortened(text: str) -> str:
    return " ".join(text[:80].split()) + "..." * (len(text) > 80)


def command(
    onnx: Annotated[str, typer.Argument(help="A path, hf://org/repo/path or s3://bucket/key.")],
    runtime: Annotated[
        str | None,
        typer.Option(metavar="NAME[=VERSION]", help="List only what this runtime refuses."),
    ] = None,
    api_key: ApiKey = None,
) -> Outcome:
    """Show a graph's inputs, outputs, precision and size, and what TensorRT would refuse in it."""
    with showing_progress() as progress:
        source = inspect(onnx, runtime=runtime, api_key=api_key, progress=progress)
    info = source.info

    def show() -> None:
        files = f" in {len(source.files)} files" if info.data_files else ""
        precision = precision_title(info.precision, info.weights)
        say(f"{source.address}\n{precision}, opset {info.opset}, {format_size(source.size)}{files}\n")
        print_table(
            ["kind", "name", "dtype", "shape"],
            (
                [
                    "shape input" if tensor.shape_tensor else kind,
                    tensor.name,
                    tensor.dtype,
                    shape_text(tensor),
                ]
                for kind, tensors in (("input", info.inputs), ("output", info.outputs))
                for tensor in tensors
            ),
        )
        if info.metadata:
            say("")
            rows = ([key, _shortened(value)] for key, value in info.metadata.items())
            print_table(["metadata", "value"], rows)
        if info.obstacles:
            say("\nObstacles:\n" + "\n".join(map(describe_obstacle, info.obstacles)))
        elif runtime:
            say(f"\nNo obstacle is known for {runtime}. Only a build can tell for sure.")

    document = asdict(source)
    return Outcome(
        {**document.pop("info"), **document, "precision": info.precision, "size": source.size}, show
    )
