"""Engines that a run has found wrong, in the channels that it was not asked to move."""

import os
import shlex
from collections.abc import Iterable, Iterator
from functools import partial

from farm.checks.faults import Faults
from farm.driver.results import FaultyEngine
from farm.driver.run import Run
from farm.errors import FarmError
from farm.records import Entry, Manifest
from farm.store.channels import Move, Release, channel_names, move_channel, read_channel
from farm.store.rollouts import staged_or_lost
from farm.store.signing import Keys
from farm.store.step_notes import StepNote
from farm.store.store import store_url
from farm.util.progress import Event

_UNPROVED = "it was not shown wrong on its entry's own samples and tolerances"


def withdraw_everywhere(run: Run, faults: Faults) -> tuple[FaultyEngine, ...]:
    """Take out of every channel what is proved wrong, and tell of each faulty engine that stays."""
    found: list[FaultyEngine] = []
    for channel in channel_names(run.store) if faults else ():
        try:
            release = read_channel(run.store, channel, run.before)
        except FarmError as error:
            run.progress(Event("warning", f'Channel "{channel}" may serve what was found wrong: {error}'))
            continue
        found += _withdraw(run, channel, release, faults) if release else ()
    return tuple(found)


def _withdraw(run: Run, channel: str, release: Release, faults: Faults) -> Iterator[FaultyEngine]:
    assert run.lease is not None
    after, reason, signed = release, _UNPROVED, bool(release.step.signatures)

    def change(current: Release | None) -> Manifest:
        return faults.taken_from(current.manifest if current else Manifest(), only_proved=True)

    def served(each: Release) -> list[Entry]:
        both = (*each.manifest.engines, *staged_or_lost(run.store, each.step).engines)
        return list({(entry.slot, entry.sha256): entry for entry in both}.values())

    faults.note_refused(run.cache, before := served(release))
    if any(
        faults.taken_from(each, only_proved=True) != each
        for each in (release.manifest, staged_or_lost(run.store, release.step))
    ):
        note = StepNote(message="Withdrew what gives wrong results for its own samples.")
        try:
            keys = run.keys if signed else Keys()
            fields = partial(faults.step_fields, Manifest(engines=tuple(before)), only_proved=True)
            move = Move(channel, "verify", change, details=fields, note=note)
            after = move_channel(run.lease, move, keys) or release
        except FarmError as error:
            reason = f"the channel could not be moved ({str(error).splitlines()[0].rstrip('.')})"
    staying = {(entry.slot, entry.sha256) for entry in served(after) if faults.bear_on(entry)}
    for entry in filter(faults.bear_on, before):
        about = (channel, entry.model, entry.precision, entry.target, entry.sha256)
        if (entry.slot, entry.sha256) in staying:
            yield FaultyEngine(*about, False, reason, _command(run, after, entry, signed))
        else:
            yield FaultyEngine(*about, True)


def _command(run: Run, release: Release, entry: Entry, signed: bool) -> str:
    words = (
        ["rm", entry.model, "--engine", entry.sha256[:12]]
        if entry in release.manifest.engines
        else ["rollback"]
    )
    words = ["farm", *words, "--channel", release.step.channel]
    is_default = run.store.url in (store_url(None), os.path.abspath(store_url(None)))
    words += [] if is_default else ["--store", run.store.url]
    return shlex.join([*words, *(["--sign-key", "KEY"] if signed else [])])


def describe_faulty(engines: Iterable[FaultyEngine]) -> Iterator[str]:
    for engine in engines:
        name = f"{engine.model} {engine.precision} for {engine.target}"
        if engine.withdrawn:
            yield f'Withdrawn from channel "{engine.channel}" too, as it fails on its own samples: {name}.'
        else:
            yield (
                f'Channel "{engine.channel}" still serves {name}, as {engine.reason}.\n'
                f"To withdraw it:  {engine.command}"
            )
