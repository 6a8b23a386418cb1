"""farm fsck"""

from typing import Annotated

import typer

from farm.api.maintenance import FsckResult, fsck
from farm.cli.common import Outcome, SignKey, SingleWriter, Store, Trust, say
from farm.cli.display import showing_progress
from farm.errors import IntegrityError
from farm.util.text import format_size

_USERS_SHOWN = 5
_BEYOND_REPAIR = {
    "entry": "Replace a wrong entry:  farm submit --rebuild",
    "signature": "Add --trust for its key, or vouch anew:  farm promote DIGEST CHANNEL --sign-key PATH",
}


def command(
    store: Store = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Set the damaged aside, for the next submit to rebuild.")
    ] = False,
    sign_key: SignKey = None,
    trust: Trust = None,
    single_writer: SingleWriter = False,
) -> Outcome:
    """Check every record and blob of a store."""
    with showing_progress() as progress:
        result = fsck(
            store=store,
            repair=repair,
            sign_key=sign_key,
            trust=trust,
            single_writer=single_writer,
            progress=progress,
        )
    return Outcome(
        result.to_json(), lambda: _show(result, repair), 0 if result.ok else IntegrityError.exit_code
    )


def _show(result: FsckResult, repair: bool) -> None:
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
