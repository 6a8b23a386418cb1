"""`farm models`."""

from typing import Any

from farm.api.jobs import ModelInfo, models
from farm.cli.building import WHAT, with_options
from farm.cli.common import Outcome, print_table


def _ranges(listed: ModelInfo) -> str:
    ranges = {name: list(map(str, sizes)) for name, sizes in listed.dims.items()}
    for name, bounds in (listed.shapes | listed.values).items():
        ranges[name] = ["x".join(map(str, sizes)) or "scalar" for sizes in bounds.values()]
    words = [
        f"{name}={sizes[0] if len(set(sizes)) == 1 else '/'.join(sizes)}" for name, sizes in ranges.items()
    ]
    return " ".join(words) + (f" (1 of {listed.profiles} profiles)" if listed.profiles > 1 else "")


@with_options(WHAT)
def command(**options: Any) -> Outcome:
    """List the models of the job files."""
    listed = models(**options)
    rows = ([each.model, each.precision or "as the graph", each.onnx, _ranges(each)] for each in listed)
    return Outcome(
        {"models": [each.to_json() for each in listed]},
        lambda: print_table(["model", "precision", "onnx", "min/opt/max"], rows),
    )
