"""`farm inspect`."""

from dataclasses import asdict
from typing import Annotated

import typer

from farm.api.jobs import inspect
from farm.cli.common import ApiKey, Outcome, print_table, say
from farm.cli.display import showing_progress
from farm.planner.profiles import shape_text
from farm.util.text import format_size


def command(
    onnx: Annotated[str, typer.Argument(help="A path, hf://org/repo/path or s3://bucket/key.")],
    api_key: ApiKey = None,
) -> Outcome:
    """Show a graph's inputs, outputs, precision and size."""
    with showing_progress() as progress:
        source = inspect(onnx, api_key=api_key, progress=progress)
    info = source.info

    def show() -> None:
        files = f" in {len(source.files)} files" if info.data_files else ""
        say(f"{source.address}\n{info.precision}, opset {info.opset}, {format_size(source.size)}{files}\n")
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

    document = asdict(source)
    return Outcome(
        {**document.pop("info"), **document, "precision": info.precision, "size": source.size}, show
    )
