"""How promote, rollback and diff show what changed."""

from collections.abc import Sequence
from typing import Annotated

import typer

from farm.api.release import MoveResult
from farm.cli.common import print_table, say
from farm.releases.diff import Change
from farm.store.step_notes import describe_labels
from farm.util.text import format_size

Models = Annotated[
    list[str] | None,
    typer.Option(metavar="a,b|'glob*'", help="Move only these models, and leave the others as they are."),
]


def show_move(result: MoveResult) -> None:
    where = f"step {result.sequence}, manifest {result.manifest}"
    if result.changes:
        show_changes(result.changes)
    if result.checks.engines:
        say(result.checks.sentences())
    back = "" if result.restores is None else f" went back to step {result.restores} and"
    stands = f"{back} is now at" if result.moved else " holds this already:"
    say(f'Channel "{result.channel}"{stands} {where}')
    for other in result.still_held_by:
        say(f'Channel "{other}" did not move, and still holds what was undone.')


def show_changes(changes: Sequence[Change]) -> None:
    print_table(("model", "precision", "target", "change", "engine", "size", "latency"), map(_row, changes))
    for line in dict.fromkeys(filter(None, map(_labels, changes))):
        say(line)
    for line in dict.fromkeys(f"{change.model}: {each}" for change in changes for each in change.interface):
        say(f"Warning: another interface for {line}.")
    for line in dict.fromkeys(f"{change.model}: {each}" for change in changes for each in change.narrowed):
        say(f"Warning: fewer shapes for {line}.")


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
