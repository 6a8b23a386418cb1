"""What commands print: text, tables, and on stderr progress, as live bars in a terminal or else as lines."""

import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from farm.util.progress import Event, Progress
from farm.util.text import format_size, one_line

# Messages put names in quotes, so a line break within quotes is a name's. Other breaks and tabs are layout.
_ONE_LINE = re.compile(r'(?<!\S)"[^"]{1,255}"(?!\w)|[^\t\n -~]')


def plain(text: object) -> str:
    """Text from files and stores, without the control characters that a terminal would obey."""
    return _ONE_LINE.sub(lambda found: one_line(found[0]), str(text))


def say(text: object = "") -> None:
    print(plain(text))


def warn(text: object) -> None:
    """On stderr, after all that went to stdout."""
    sys.stdout.flush()
    print(plain(text), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut or wrapped, so that they can be searched and copied."""
    table = [[heading.upper() for heading in headings], *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _line(event: Event) -> str:
    if event.activity == "note":
        return plain(event.name)
    if event.activity == "warning":
        return plain(f"Warning: {event.name}")
    detail = event.detail or ("done" if event.finished else format_size(event.total) if event.total else "")
    return plain(f"{event.activity:<10}{event.name}{': ' if detail else ''}{detail}")


class _Lines:
    """One line when a task begins an activity, and one when it ends."""

    def __init__(self) -> None:
        self._doing: dict[str, str] = {}

    def show(self, event: Event) -> None:
        if event.finished or event.activity in ("note", "warning"):
            self._doing.pop(event.name, None)
        elif self._doing.get(event.name) == event.activity:
            return
        else:
            self._doing[event.name] = event.activity
        print(_line(event), file=sys.stderr, flush=True)

    def close(self) -> None:
        self._doing.clear()


class _Bars:
    """A row for each running task, with finished ones scrolling away above."""

    def __init__(self) -> None:
        self._tasks: dict[str, tuple[str, Any]] = {}
        self._bars: Any = None

    def _started(self) -> Any:
        if self._bars is None:
            from rich import console, progress

            self._bars = progress.Progress(
                progress.SpinnerColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=24),
                progress.TextColumn("{task.fields[amount]}", markup=False),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True, markup=False, highlight=False, emoji=False),
                transient=True,
            )
            self._bars.start()
        return self._bars

    def show(self, event: Event) -> None:
        bars = self._started()
        activity, task = self._tasks.get(event.name, ("", None))
        if task is not None and (event.finished or activity != event.activity):
            bars.remove_task(self._tasks.pop(event.name)[1])
        if event.finished or event.activity in ("note", "warning"):
            bars.console.print(_line(event), soft_wrap=True)
            return
        if event.name not in self._tasks:
            title = plain(f"{event.activity:<10}{event.name}")
            self._tasks[event.name] = (event.activity, bars.add_task(title, total=event.total, amount=""))
        amount = f"{format_size(event.done)} of {format_size(event.total)}" if event.total else event.detail
        bars.update(self._tasks[event.name][1], completed=event.done, total=event.total, amount=plain(amount))

    def close(self) -> None:
        if self._bars is not None:
            self._bars.stop()


@contextmanager
def showing_progress() -> Iterator[Progress]:
    display, lock = _Bars() if sys.stderr.isatty() else _Lines(), threading.Lock()

    def listen(event: Event) -> None:
        if event.activity != "inspect":  # It is too brief for a line.
            with lock:
                display.show(event)

    try:
        yield listen
    finally:
        display.close()
