"""The commands that move a channel, or tell how it moved."""

import shlex
from collections.abc import Sequence

from farm.api.channel import RmResult, rm
from farm.api.history import DiffResult, HistoryResult, HistoryStep, diff, history
from farm.api.import_engine import import_engine
from farm.api.policy import PolicyResult, policy
from farm.api.release import KeyPair, MoveResult, keygen, promote, rollback
from farm.api.report import ReportResult, report
from farm.cli.command import runs
from farm.cli.display import print_table, say
from farm.deploy.check_summary import describe_scores
from farm.deploy.explain import describe_entry
from farm.records import Entry
from farm.releases.diff import Change
from farm.store.step_notes import StepNote, describe_labels
from farm.util.text import format_size


@runs(promote)
def promote_command(result: MoveResult) -> None:
    """Release engines to another channel, as in: farm promote latest prod"""
    _show_move(result)


@runs(rollback)
def rollback_command(result: MoveResult) -> None:
    """Undo a channel's last release. A second rollback goes further back."""
    _show_move(result)


@runs(diff)
def diff_command(result: DiffResult, before: str, after: str) -> None:
    """Compare the engines, interfaces, sizes and latencies of two releases, as in: farm diff prod latest"""
    if result.changes:
        _show_changes(result.changes)
    else:
        say(f"{before} and {after} hold the same engines.")
    for name, rollout in result.rollouts.items():
        say(f"That is the stable release of {name}, which rolls {rollout.manifest} out to {rollout.share}.")


@runs(rm)
def rm_command(result: RmResult, engine: list[str] | None, store: str | None) -> None:
    """Drop models, or some of their engines, from a channel. A rollback brings them back."""
    names = sorted({entry.model for entry in result.removed})
    what = ", ".join((entry.title for entry in result.removed) if engine else names)
    say(f'Removed {what} from channel "{result.channel}", which is now at step {result.sequence}.')
    undo = ["farm", "rollback", "--channel", result.channel, "--models", ",".join(names)]
    say(f"To undo:  {shlex.join([*undo, '--store', store] if store else undo)}")


@runs(import_engine)
def import_command(entry: Entry, channel: str) -> None:
    """Adopt an engine that was built elsewhere, as by trtexec or on a Jetson."""
    say(f'Channel "{channel}" has "{entry.model}" in {describe_entry(entry)}, imported.')


@runs(policy)
def policy_command(result: PolicyResult) -> None:
    """Show or add to the gates that every promotion, submit and import into a channel must pass."""
    has = f"the policy:  {result.policy.options()}" if result.policy else "no policy."
    since = f" is now at step {result.sequence}, and" if result.moved else ""
    say(f'Channel "{result.channel}"{since} has {has}')


@runs(keygen)
def keygen_command(pair: KeyPair) -> None:
    """Write an Ed25519 signing key to PATH, and its public half to PATH.pub."""
    say(f"Wrote key {pair.id[:12]}.")
    say(f"Keep this one secret, and sign with it:  --sign-key {pair.private_key}")
    say(f"Give this one to devices:                --trust {pair.public_key}")


@runs(report)
def report_command(result: ReportResult) -> None:
    """Write one HTML page: models against targets, gaps in coverage, and failed builds."""
    counts = f"engines: {result.engines}, gaps: {len(result.gaps)}, failed builds: {len(result.failed)}"
    say(f"Wrote {result.path} ({counts})")


@runs(history)
def history_command(result: HistoryResult) -> None:
    """Show a channel's steps, newest first."""
    headings = ("step", "time (utc)", "action", "labels and message", "signed by", "manifest")
    print_table(headings, map(_step_row, result.steps))


def _step_row(step: HistoryStep) -> tuple[object, ...]:
    action = step.action
    if models := step.models:
        more = f" and {len(models) - 3} more" if len(models) > 3 else ""
        action += f" {', '.join(models[:3])}{more}"
    if step.source:
        action += f" from {step.source}"
    if step.rollout:
        action += f" (rollout of {step.rollout.manifest[:12]} at {step.rollout.percent:g}%)"
    if step.restores is not None:
        action += f" to {step.restores}"
    if step.action == "policy":
        action += f" {step.policy.options()}" if step.policy else " --clear"
    if step.allowed:
        action += f", allowing {', '.join(step.allowed)}"
    subject = step.message.partition("\n")[0]
    note = StepNote(labels=step.labels, message=subject).describe()
    signers = ", ".join(signature.key[:12] for signature in step.signatures)
    verdict = {True: "trusted", False: "NOT trusted", None: "not checked"}[step.trusted]
    signed = f"{signers} ({verdict})" if signers else "nobody"
    return step.sequence, step.time[:19].replace("T", " "), action, note or "-", signed, step.manifest


def _show_move(result: MoveResult) -> None:
    where = f"step {result.sequence}, manifest {result.manifest}"
    if result.changes:
        _show_changes(result.changes)
    if result.checks.engines:
        say(result.checks.sentences())
    back = "" if result.restores is None else f" went back to step {result.restores} and"
    stands = f"{back} is now at" if result.moved else " holds this already:"
    say(f'Channel "{result.channel}"{stands} {where}')
    if result.rollout:
        say(f"That stays the stable release, while {result.rollout.manifest} goes to {result.rollout.share}.")
    for other in result.still_held_by:
        say(f'Channel "{other}" did not move, and still holds what was undone.')


def _show_changes(changes: Sequence[Change]) -> None:
    print_table(("model", "precision", "target", "change", "engine", "size", "latency"), map(_row, changes))
    for line in dict.fromkeys(filter(None, (*map(_labels, changes), *map(_scores, changes)))):
        say(line)
    for line in dict.fromkeys(f"{change.model}: {each}" for change in changes for each in change.interface):
        say(f"Warning: another interface for {line}.")
    for line in dict.fromkeys(f"{change.model}: {each}" for change in changes for each in change.narrowed):
        say(f"Warning: fewer shapes for {line}.")


def _scores(change: Change) -> str:
    sides = [describe_scores(side.scores) for side in (change.before, change.after) if side]
    name = f"{change.model} {change.precision} for {change.target}"
    return f"Scores of {name}: {_arrow([side or 'none' for side in sides])}" if any(sides) else ""


def _labels(change: Change) -> str:
    sides = [describe_labels(side.labels) for side in (change.before, change.after) if side]
    return f"Labels of {change.model}: {_arrow([side or 'none' for side in sides])}" if any(sides) else ""


def _row(change: Change) -> tuple[str, ...]:
    sides = [side for side in (change.before, change.after) if side]
    gpus = sorted({gpu for side in sides for gpu in side.latency_ms})
    timings = (
        f"{_arrow([f'{s.latency_ms[gpu]:.3g}' if gpu in s.latency_ms else '?' for s in sides])} ms on {gpu}"
        for gpu in gpus
    )
    return (
        f"{change.model} {change.variant}".strip(),
        change.precision,
        change.target,
        ", ".join(change.what) or change.change,
        _arrow([side.sha256[:12] for side in sides]),
        _arrow([format_size(side.size) for side in sides]),
        ", ".join(timings) or "-",
    )


def _arrow(values: list[str]) -> str:
    return " -> ".join(dict.fromkeys(values))
