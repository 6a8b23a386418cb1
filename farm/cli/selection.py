"""The options that say which engine is wanted, shared by the deploy commands."""

from pathlib import Path
from typing import Annotated

import typer

DeviceFile = Annotated[
    Path | None,
    typer.Option("--device", help="A file from `farm device --json`. Default: this machine."),
]
Gpu = Annotated[int, typer.Option(metavar="INDEX", help="Which GPU of this machine, in CUDA's order.")]
Runtime = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VERSION", help="The TensorRT that will load the engine, if not the one here."),
]
Precision = Annotated[
    list[str] | None, typer.Option(help="Precisions, the preferred first. Default: the job file's order.")
]
Variant = Annotated[
    str | None, typer.Option(help='Variants, the preferred first; "default" is the job file\'s shapes.')
]
BatchSize = Annotated[int | None, typer.Option(help="Accept only engines that take this batch size.")]
Fastest = Annotated[
    bool, typer.Option("--fastest", help="Take the lowest measured latency among the allowed precisions.")
]
Manifest = Annotated[
    str | None, typer.Option(metavar="DIGEST", help="Use this release, wherever the channel is.")
]
AllowHostCode = Annotated[
    bool, typer.Option("--allow-host-code", help="Accept engines that carry native code.")
]
