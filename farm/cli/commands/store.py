"""`farm fsck`, `gc`, `pin` and `mirror`."""

from collections import defaultdict

from farm.api.maintenance import FsckResult, GcResult, PinResult, fsck, gc, mirror, pin
from farm.cli.command import runs
from farm.cli.display import print_table, say
from farm.errors import IntegrityError
from farm.store.maintenance.mirror import MirrorResult
from farm.util.text import format_size

_USERS_SHOWN = 5
_BEYOND_REPAIR = {
    "entry": "Replace a wrong entry:  farm submit --rebuild",
    "signature": "Add --trust for its key, or sign it again:  farm promote DIGEST CHANNEL --sign-key PATH",
}


@runs(fsck, exit_code=lambda result: 0 if result.ok else IntegrityError.exit_code)
def fsck_command(result: FsckResult, repair: bool) -> None:
    """Check every record and blob of a store."""
    for problem in result.problems:
        say(f"{problem.key} {problem.cause}{f': {problem.repair}' if problem.repair else ''}")
        for user in problem.used_by[:_USERS_SHOWN]:
            say(f"  used by {user}")
        if len(problem.used_by) > _USERS_SHOWN:
            say(f"  and {len(problem.used_by) - _USERS_SHOWN} more")
    for note in result.notes:
        say(f"Note: {note}")
    verdict = f"{len(result.problems)} damaged" if result.problems else "no damage"
    say(
        f"Checked {result.records} records and {result.blobs} blobs ({format_size(result.bytes)}): {verdict}."
    )
    kinds = {problem.kind for problem in result.problems}
    if kinds - _BEYOND_REPAIR.keys():
        first = "" if repair else "farm fsck --repair, then "
        say(f"To rebuild what is lost:  {first}farm submit, then farm promote for other channels")
    for kind in sorted(kinds & _BEYOND_REPAIR.keys()):
        say(_BEYOND_REPAIR[kind])


@runs(gc)
def gc_command(result: GcResult) -> None:
    """Show, and with --yes delete, what no recent release, pin or new object reaches."""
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


@runs(pin)
def pin_command(result: PinResult, remove: bool) -> None:
    """Keep a manifest and its engines from farm gc."""
    if result.manifest:
        say(f"{'Unpinned' if remove else 'Pinned'} manifest {result.manifest}")
    elif result.pins:
        rows = ((found.manifest, found.time[:19].replace("T", " "), found.note) for found in result.pins)
        print_table(("manifest", "pinned (utc)", "note"), rows)
    else:
        say("Nothing is pinned. To pin what a channel holds now:  farm pin CHANNEL")


@runs(mirror)
def mirror_command(result: MirrorResult, channel: str, destination: str) -> None:
    """Copy a channel, with its history and signatures, to another store."""
    steps = f"{result.steps} step{'s' * (result.steps != 1)}"
    files = f"{result.copied_blobs} file{'s' * (result.copied_blobs != 1)}"
    copied = f"{steps} and {files} ({format_size(result.copied_bytes)})"
    if result.reused_bytes:
        copied += f", of which {format_size(result.reused_bytes)} came from engines that were there"
    say(f'Copied {copied}. Channel "{channel}" in {destination} is at step {result.sequence}.')
