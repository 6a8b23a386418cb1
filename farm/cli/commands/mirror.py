"""farm mirror"""

from typing import Annotated

import typer

from farm.api.maintenance import mirror
from farm.cli.common import Channel, Outcome, SingleWriter, Trust, say
from farm.cli.display import showing_progress
from farm.store.channels import DEFAULT_CHANNEL
from farm.util.text import format_size


def command(
    source: Annotated[str, typer.Argument(help="The store to read: a folder, s3:// or https://.")],
    destination: Annotated[str, typer.Argument(help="The store to write: a folder or s3://.")],
    channel: Channel = DEFAULT_CHANNEL,
    keep: Annotated[int | None, typer.Option(help="Copy only this many steps. Default: all.")] = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Copy a channel, with its history and signatures, to another store."""
    with showing_progress() as progress:
        result = mirror(
            source,
            destination,
            channel=channel,
            keep=keep,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )
    copied = f"{result.steps} steps and {result.copied_blobs} files ({format_size(result.copied_bytes)})"
    if result.reused_bytes:
        copied += f", of which {format_size(result.reused_bytes)} came from engines that were there"
    summary = f'Copied {copied}. Channel "{channel}" in {destination} is at step {result.sequence}.'
    return Outcome(result.to_json(), lambda: say(summary))
