"""The end of a submit: holding each build to its checks, and moving the channel to their engines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from farm.checks.due import short_of
from farm.checks.faults import Faults, Refusal
from farm.checks.narrowing import narrowed, what_is_left
from farm.checks.verdicts import explain
from farm.deploy.check_summary import summarize
from farm.driver.cautions import cautions
from farm.driver.check import log_of, unfinished
from farm.driver.merge import merged
from farm.driver.merge_parts import whole_only
from farm.driver.results import FAILURES, BuildOutcome, SubmitResult
from farm.driver.run import Run
from farm.driver.withdraw import describe_faulty, withdraw_everywhere
from farm.records import Manifest
from farm.releases.gates import GateRefusal, Gates
from farm.store.channel_memory import ChannelMemory
from farm.store.channels import Move, Release, move_channel
from farm.store.whole_models import complete
from farm.util.progress import Event


def publish(run: Run, made: Sequence[BuildOutcome]) -> SubmitResult:
    assert run.lease is not None
    options = run.options
    gates = Gates(run.store, run.keys, options.channel, "submit", options.allowed)
    move = partial(Move, options.channel, "submit", known=run.before)

    withdrawn: dict[str, object] = {}

    def sound(manifest: Manifest) -> Manifest:
        nonlocal withdrawn
        faults = _faults(run, made)
        withdrawn = faults.step_fields(manifest)
        return faults.taken_from(manifest)

    merge = partial(merged, prune=options.prune, labels=options.note.labels)
    outcomes: list[BuildOutcome] = []

    def change(current: Release | None) -> Manifest:
        """It runs again whenever another writer wins, who may have found one of these engines wrong."""
        if current and current.digest != (run.before and run.before.digest):
            run.verdicts.load({entry.sha256 for outcome in made for entry in outcome.entries})
        judged = [judge(run, outcome) for outcome in made]
        manifest = sound(current.manifest if current else Manifest())
        while True:  # A part that is withheld may hold its model, or leave another part alone.
            held = _held(run, judged)
            new = merge(manifest, [each for each in judged if each.build.model.name not in held])
            outcomes[:] = whole_only(judged, held, new)
            if outcomes == judged:
                return new.with_engines(complete(new.engines, beside=manifest.engines))
            judged = list(outcomes)

    def admit(memory: ChannelMemory, old: Manifest, new: Manifest) -> None:
        gates.admit(memory, sound(old), new)

    _faults(run, made).note_refused(run.cache, run.published.entries)
    try:
        gated = move(change, admit, lambda: gates.step_fields() | withdrawn, options.note)
        after = move_channel(run.lease, gated, run.keys, run.progress)
    except GateRefusal as refusal:
        # No policy keeps an engine in a channel once this submit has found it wrong.
        only_sound = move(lambda now: sound(now.manifest if now else Manifest()), details=lambda: withdrawn)
        move_channel(run.lease, only_sound, run.keys)
        failed = (outcome for outcome in outcomes if outcome.error)
        lines = [f"{outcome.build.name}: {outcome.status}: {outcome.error}" for outcome in failed]
        lines += describe_faulty(withdraw_everywhere(run, _faults(run, made)))
        raise GateRefusal("\n".join((*lines, str(refusal), "The finished builds are cached."))) from None
    gates.warn(run.progress)
    result = result_of(run, outcomes, after)
    for caution in cautions(outcomes, result.held):
        run.progress(Event("warning", caution))
    return replace(result, faulty=withdraw_everywhere(run, _faults(run, made)))


def judge(run: Run, outcome: BuildOutcome) -> BuildOutcome:
    """Put the checks into the entries. A failure takes from an engine only the devices that it bears on."""
    outcome = replace(outcome, entries=tuple(map(run.verdicts.applied, outcome.entries)))
    if (refusal := _refusal(outcome)) and run.lease:
        slots = ", ".join(
            dict.fromkeys(each.title for each in run.published.entries if refusal.bears_on(each))
        )
        withdrawn = f'\nWithdrawn from channel "{run.options.channel}": {slots}.' if slots else ""
        return outcome.failed(f"{outcome.error}{withdrawn}")
    if refusal or not outcome.entries:
        return outcome
    entry, ccs = outcome.entries[0], outcome.build.ccs
    failures = run.verdicts.failures(entry)
    left = tuple(filter(None, (narrowed(each, (r.check for r in failures)) for each in outcome.entries)))
    # An engine for more GPUs than its targets have may have failed on one of the others.
    own = next((record for record in failures if record.check.cc in ccs or not left), None)
    if cause := unfinished(outcome.checks):
        return outcome.failed(explain(own, entry) if own else cause)
    if own:
        kept = f"\nIt is published only for {what_is_left(left[0])}." if left else ""
        outcome = replace(outcome, log=log_of(own, outcome.checks) or outcome.log)
        outcome = outcome.failed(explain(own, entry) + kept)
    level = run.options.check_level if run.lease and left else None
    if short := short_of(level, entry, ccs, run.verdicts):
        notes = (check.note for check in entry.checks if check.cc in short and check.note)
        cause = next(notes, "No such GPU with this TensorRT was at hand.")
        if any(check.is_by_earlier_rule for check in entry.checks if check.cc in short):
            cause = "It passed only by an earlier rule, and no such GPU was at hand to check it again."
        return outcome.failed(f"--require-check {level} is not met on CC {', '.join(short)}. {cause}")
    return replace(outcome, released=left)


def result_of(run: Run, outcomes: Sequence[BuildOutcome], after: Release | None) -> SubmitResult:
    targets = (target for outcome in outcomes for target in outcome.build.targets)
    return SubmitResult(
        manifest=after.step.manifest if after else None,
        sequence=after.step.sequence if after else None,
        builds=tuple(outcome.report() for outcome in outcomes),
        channel=run.options.channel,
        moved=(after and after.digest) != (run.before and run.before.digest),
        checks=summarize(entry for outcome in outcomes for entry in outcome.released),
        held=tuple(sorted(_held(run, outcomes))),
        exempt={target.config.name: target.exempt for target in targets if target.exempt},
    )


def _held(run: Run, outcomes: Sequence[BuildOutcome]) -> set[str]:
    """A model's slots and parts move together, so one failure holds them all."""
    failed = {
        each.build.model.whole_name for each in outcomes if each.status in FAILURES and not each.released
    }
    held = failed if run.lease and not run.options.allow_partial else set()
    return held | {each.build.model.name for each in outcomes if each.build.model.whole_name in held}


def _faults(run: Run, made: Sequence[BuildOutcome]) -> Faults:
    judged = (entry for outcome in made for entry in (*outcome.entries, *outcome.passed_over))
    return Faults(run.verdicts, judged, filter(None, map(_refusal, made)))


def _refusal(outcome: BuildOutcome) -> Refusal | None:
    engine = outcome.entries[0].sha256 if outcome.entries else None
    return Refusal(outcome.refusal, outcome.build, engine) if outcome.refusal else None
