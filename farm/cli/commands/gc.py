"""farm gc"""

from collections import defaultdict
from typing import Annotated

import typer

from farm.api.maintenance import DEFAULT_GRACE, DEFAULT_KEEP, GcResult, gc
from farm.cli.common import Outcome, SingleWriter, Store, print_table, say
from farm.cli.display import showing_progress
from farm.util.text import format_size


def command(
    store: Store = None,
    keep: Annotated[int, typer.Option(help="Keep this many steps of every channel.")] = DEFAULT_KEEP,
    grace: Annotated[str, typer.Option(help="Keep all that is newer, and what it names.")] = DEFAULT_GRACE,
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without it, only show.")] = False,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Show, and with --yes delete, what no recent step, pin or new object reaches."""
    with showing_progress() as progress:
        result = gc(
            store=store, keep=keep, grace=grace, yes=yes, single_writer=single_writer, progress=progress
        )
    return Outcome(result.to_json(), lambda: _show(result))


def _show(result: GcResult) -> None:
    kept = f"{format_size(result.kept_bytes)} of blobs stay"
    if result.swept:
        say(f"Removed {result.swept} abandoned uploads.")
    if not result.garbage:
        say(f"Nothing to delete; {kept}.")
        return
    sizes = defaultdict(list)
    for item in result.garbage:
        sizes[item.key.partition("/")[0]].append(item.size)
    rows = ((kind, len(found), format_size(sum(found))) for kind, found in sorted(sizes.items()))
    print_table(("kind", "objects", "size"), rows)
    amount = f"{len(result.garbage)} objects, {format_size(result.bytes)}; {kept}."
    say(f"Deleted {amount}" if result.deleted else f"Would delete {amount} To do so, add:  --yes")
    if result.versioned:
        say(
            "The bucket keeps old versions, so deleting frees no space and erases no data.\n"
            "For that, give it a lifecycle rule with NoncurrentVersionExpiration."
        )
