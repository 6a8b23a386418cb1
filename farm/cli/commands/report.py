"""farm report"""

from pathlib import Path
from typing import Annotated

import typer

from farm.api.report import DEFAULT_PAGE, report
from farm.cli.common import Channel, Jobs, Outcome, Store, Trust, say
from farm.cli.display import showing_progress
from farm.store.channels import DEFAULT_CHANNEL


def command(
    out: Annotated[Path, typer.Option("--out", "-o", help="The page to write.")] = Path(DEFAULT_PAGE),
    store: Store = None,
    channel: Channel = DEFAULT_CHANNEL,
    manifest: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Show this manifest instead of a channel.")
    ] = None,
    jobs: Jobs = None,
    trust: Trust = None,
) -> Outcome:
    """Write one HTML page: models against targets, gaps in coverage, and failed builds."""
    with showing_progress() as progress:
        result = report(
            out, store=store, channel=channel, manifest=manifest, jobs=jobs, trust=trust, progress=progress
        )
    counts = f"engines: {result.engines}, gaps: {len(result.gaps)}, failed builds: {len(result.failed)}"
    return Outcome(result.to_json(), lambda: say(f"Wrote {result.path} ({counts})"))
