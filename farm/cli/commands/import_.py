"""farm import"""

from pathlib import Path
from typing import Annotated

import typer

from farm.api.import_engine import import_engine
from farm.cli import common, notes, selection
from farm.cli.common import Outcome, say
from farm.cli.display import showing_progress
from farm.deploy.explain import describe_entry
from farm.store.channels import DEFAULT_CHANNEL


def command(
    file: Annotated[Path, typer.Argument(help="The engine.")],
    model: Annotated[str, typer.Option(help="The name to pull it by.")],
    precision: Annotated[str, typer.Option(help="The precision that it was built in.")],
    device: selection.DeviceFile = None,
    runtime: Annotated[
        str | None, typer.Option(metavar="NAME[=VERSION]", help="What built it: tensorrt or tensorrt-rtx.")
    ] = None,
    gpu: selection.Gpu = 0,
    target: Annotated[str | None, typer.Option(help="Its target. Default: named from the device.")] = None,
    variant: Annotated[str | None, typer.Option(help="The variant of the model that it is.")] = None,
    onnx: Annotated[str | None, typer.Option(help="The graph that it was built from, to record.")] = None,
    forward: Annotated[
        bool, typer.Option("--trt-forward-compatible", help="It was built version-compatible.")
    ] = False,
    same_cc: Annotated[
        bool, typer.Option("--trt-same-cc-compatible", help="It was built for any GPU of the same CC.")
    ] = False,
    ampere_plus: Annotated[
        bool, typer.Option("--ampere-plus", help="It was built for CC 8.0 and up.")
    ] = False,
    store: common.Store = None,
    channel: common.Channel = DEFAULT_CHANNEL,
    allow: notes.Allow = None,
    labels: notes.Labels = None,
    message: notes.Message = None,
    sign_key: common.SignKey = None,
    trust: common.Trust = None,
    single_writer: common.SingleWriter = False,
) -> Outcome:
    """Adopt an engine that was built elsewhere, as by trtexec or on a Jetson."""
    with showing_progress() as progress:
        entry = import_engine(
            file,
            model=model,
            precision=precision,
            device=device,
            runtime=runtime,
            gpu=gpu,
            target=target,
            variant=variant,
            onnx=onnx,
            forward_compatible=forward,
            same_cc_compatible=same_cc,
            ampere_plus=ampere_plus,
            store=store,
            channel=channel,
            allow=allow,
            labels=labels,
            message=message,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )
    line = f'Channel "{channel}" has "{entry.model}" in {describe_entry(entry)}, imported.'
    return Outcome(entry.to_json(), lambda: say(line))
