"""What every command shares: `--json`, `--debug`, errors, exit codes and the common options."""

import functools
import inspect
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from farm.errors import FarmError

Store = Annotated[
    str | None,
    typer.Option(help="A folder or s3://bucket/prefix. Default: FARM_STORE, else ./.farm/store."),
]
Channel = Annotated[str, typer.Option(help="The channel to use.")]
NamedChannel = Annotated[
    str | None, typer.Option(help="The channel to move. Needed unless the store has none but latest.")
]
Jobs = Annotated[
    list[Path] | None, typer.Option(help="A job file or a folder of them; repeatable. Default: ./jobs.")
]
SingleWriter = Annotated[
    bool,
    typer.Option("--single-writer", help="Promise that nothing else writes to the store meanwhile."),
]
SignKey = Annotated[Path | None, typer.Option(help="Sign with this private key (farm keygen).")]
Trust = Annotated[
    list[Path] | None, typer.Option(help="A public key to trust; repeatable. Default: FARM_TRUST.")
]
RequireCheck = Annotated[
    str | None, typer.Option(metavar="loaded|compared", help="Accept only engines checked this far.")
]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", "-a", help="A model hub token. Default: the hub's usual one.")
]

_SHARED = {
    "as_json": typer.Option("--json", help="Print one JSON document on stdout, and all else on stderr."),
    "debug": typer.Option("--debug", help="Show tracebacks."),
}


@dataclass(frozen=True)
class Outcome:
    """What a command returns: the document for `--json`, how to show it to a person, and the exit code."""

    document: object
    show: Callable[[], None]
    exit_code: int = 0


def plain(text: object) -> str:
    """Text from files and stores, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(text))


def say(text: object = "") -> None:
    print(plain(text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut or wrapped, so that they can be searched and copied."""
    table = [[heading.upper() for heading in headings], *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def guarded(command: Callable[..., Outcome]) -> Callable[..., None]:
    """Give a command the shared flags, print its outcome, and turn errors into messages."""

    @functools.wraps(command)
    def run(*, as_json: bool, debug: bool, **options: Any) -> None:
        try:
            with redirect_stdout(sys.stderr):
                outcome = command(**options)
        except KeyboardInterrupt:
            outcome = _failure("Interrupted.", 130, debug)
        except FarmError as error:
            outcome = _failure(str(error), error.exit_code, debug, getattr(error, "document", {}))
        except OSError as error:
            outcome = _failure(str(error), 1, debug)
        except Exception as error:
            outcome = _failure(f"Unexpected {error!r}. Add --debug to see where.", 1, debug)
        if as_json:
            print(json.dumps(outcome.document, indent=2))
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            if not as_json or outcome.exit_code:
                outcome.show()
        raise typer.Exit(outcome.exit_code)

    own = inspect.signature(command, eval_str=True)
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, flag]
        )
        for name, flag in _SHARED.items()
    ]
    parameters = [*own.parameters.values(), *shared]
    run.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _failure(message: str, code: int, debug: bool, fields: dict[str, object] | None = None) -> Outcome:
    if debug:
        traceback.print_exc()
    document = {**(fields or {}), "error": message, "exit_code": code}
    return Outcome(document, lambda: print(plain(message), file=sys.stderr), code)
