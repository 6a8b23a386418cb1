"""farm ls"""

import shlex
from typing import Annotated

import typer

from farm.api.channel import LsResult, ls
from farm.checks.narrowing import what_is_left
from farm.cli.common import Channel, Outcome, Store, Trust, print_table, say
from farm.cli.display import showing_progress
from farm.compat.versions import runtime_title
from farm.deploy.check_summary import describe_checks
from farm.records import Entry
from farm.releases.objections import weights_unknown
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.references import absent_channel
from farm.store.step_notes import StepNote, describe_labels
from farm.store.store import open_store
from farm.util.text import format_size, precision_title


def command(
    store: Store = None,
    channel: Channel = DEFAULT_CHANNEL,
    manifest: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Show this manifest instead of a channel.")
    ] = None,
    trust: Trust = None,
) -> Outcome:
    """Show the engines of a channel."""
    with showing_progress() as progress:
        listing = ls(store=store, channel=channel, manifest=manifest, trust=trust, progress=progress)
    return Outcome(listing.to_json(), lambda: _show(listing, channel, store))


def _show(listing: LsResult, channel: str, store: str | None) -> None:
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


def _row(entry: Entry) -> tuple[str, ...]:
    place = entry.built_for
    notes = {
        f"stale ({'perhaps older' if weights_unknown(entry) else 'other'} weights)": entry.stale,
        "imported": entry.imported,
        entry.variant: bool(entry.variant),
    }
    if entry.narrowed_from:
        notes[f"a failed check left it only {what_is_left(entry)}"] = True
    notes[describe_labels(entry.labels)] = bool(entry.labels)
    return (
        entry.model,
        precision_title(entry.precision, entry.weights),
        entry.target,
        f"{runtime_title(place.runtime)} {place.version}",
        " ".join(place.cc),
        format_size(entry.size),
        describe_checks(entry),
        ", ".join(note for note, applies in notes.items() if applies),
    )
