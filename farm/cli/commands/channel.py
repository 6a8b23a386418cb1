"""`farm ls` and `logs`."""

import shlex
import sys
from contextlib import redirect_stdout

from farm.api.channel import LogsResult, LsResult, logs, ls
from farm.checks.narrowing import what_is_left
from farm.cli.command import runs
from farm.cli.display import print_table, say, warn
from farm.compat.versions import runtime_title
from farm.deploy.check_summary import describe_checks, describe_precision, describe_scores
from farm.records import Entry
from farm.releases.objections import weights_unknown
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.references import absent_channel
from farm.store.step_notes import StepNote, describe_labels
from farm.store.store import open_store
from farm.util.text import format_size


@runs(ls)
def ls_command(listing: LsResult, channel: str, store: str | None) -> None:
    """Show the engines of a channel."""
    if listing.manifest is None:
        where = f" --store {shlex.quote(store)}" if store else ""
        where += "" if channel == DEFAULT_CHANNEL else f" --channel {channel}"
        say(f"{absent_channel(open_store(store), channel)}\nTo make it:  farm submit --models all{where}")
        return
    step = (
        "Manifest" if listing.sequence is None else f'Channel "{channel}", step {listing.sequence}, manifest'
    )
    say(f"{step} {listing.manifest}")
    if note := StepNote(labels=listing.labels, message=listing.message).describe():
        say(f"Last release: {note}")
    if listing.policy:
        say(f"Policy: {listing.policy.options()}")
    if not listing.engines:
        say("It has no engines.")
        return
    headings = ("model", "precision", "target", "toolchain", "cc", "size", "checked", "notes")
    print_table(headings, map(_row, listing.engines))
    say(f"\n{listing.checks.sentences()}")
    if rollout := listing.rollout:
        say(f"\nSince step {rollout.since}, it rolls manifest {rollout.manifest} out to {rollout.share}.")
    if listing.rollout_engines:
        print_table(headings, map(_row, listing.rollout_engines))


def _row(entry: Entry) -> tuple[str, ...]:
    place = entry.built_for
    notes = {
        f"stale ({'perhaps older' if weights_unknown(entry) else 'other'} weights)": entry.stale,
        "imported": entry.imported,
        entry.variant: bool(entry.variant),
    }
    if entry.narrowed_from:
        notes[f"a failed check left it only {what_is_left(entry)}"] = True
    notes[describe_scores(entry.scores)] = bool(entry.scores)
    notes[describe_labels(entry.labels)] = bool(entry.labels)
    return (
        entry.model,
        describe_precision(entry),
        entry.target,
        f"{runtime_title(place.runtime)} {place.version}",
        " ".join(place.cc),
        format_size(entry.size),
        describe_checks(entry),
        ", ".join(note for note, applies in notes.items() if applies),
    )


@runs(logs)
def logs_command(found: LogsResult) -> None:
    """Print the full log of a build or a check: for a model, its newest failure or else build."""
    # Only the log goes to stdout, so that it can be piped.
    kind, status = "Check" if found.engine else "Build", found.status.removeprefix("check ")
    warn(f"{kind} {found.key[:12]} of {found.model}: {status}, {found.time[:19]}Z")
    for line in found.text.replace("\r\n", "\n").rstrip("\n").split("\n"):
        say(line)
    if found.others:
        warn("\nOther logs (farm logs KEY):")
        rows = ((log.key[:12], log.model, log.status, f"{log.time[:19]}Z") for log in found.others)
        with redirect_stdout(sys.stderr):
            print_table(("key", "model", "status", "time"), rows)
