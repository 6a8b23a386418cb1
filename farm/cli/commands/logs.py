"""farm logs"""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from farm.api.channel import LogsResult, logs
from farm.cli.common import Outcome, Store, print_table, say


def command(
    name: Annotated[str, typer.Argument(metavar="MODEL|KEY", help="A model, or the start of a log's key.")],
    store: Store = None,
) -> Outcome:
    """Print the full log of a build or a check: for a model, its newest failure or else build."""
    found = logs(name, store=store)
    return Outcome(found.to_json(), lambda: _show(found))


def _show(found: LogsResult) -> None:
    """Only the log goes to stdout, so that it can be piped."""
    with redirect_stdout(sys.stderr):
        kind, status = "Check" if found.engine else "Build", found.status.removeprefix("check ")
        say(f"{kind} {found.key[:12]} of {found.model}: {status}, {found.time[:19]}Z")
    say(found.text.replace("\r\n", "\n").rstrip("\n"))
    if found.others:
        sys.stdout.flush()
        with redirect_stdout(sys.stderr):
            say("\nOther logs (farm logs KEY):")
            rows = ((log.key[:12], log.model, log.status, f"{log.time[:19]}Z") for log in found.others)
            print_table(("key", "model", "status", "time"), rows)
