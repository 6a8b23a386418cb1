"""The entry point. Only the command that was asked for is imported, so that a pull starts fast."""

import atexit
import gc
import io
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

import farm
from farm.cli.command import Command

# The groups of the help. Each command is the function `NAME_command` in the module that it is listed with.
COMMANDS = {
    "Describe": dict.fromkeys(("init", "inspect", "models", "schema"), "jobs"),
    "Build": dict.fromkeys(("plan", "submit", "build", "status"), "submit")
    | {"analyze": "analyze", "verify": "verify", "logs": "channel", "worker": "worker"},
    "Deploy": {
        "ls": "channel",
        "device": "device",
        "pull": "pull",
        "coverage": "device",
        "cache": "cache",
        "import": "release",
    },
    "Release": dict.fromkeys(
        ("promote", "policy", "rollback", "history", "diff", "rm", "keygen", "report"), "release"
    )
    | {"fleet": "fleet"},
    "Look after a store": dict.fromkeys(("fsck", "gc", "pin", "mirror"), "store") | {"doctor": "doctor"},
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trt-farm {farm.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Build TensorRT engines for a whole fleet, and pull the one that fits."""


def make_app(only: str | None = None) -> typer.Typer:
    panels = {name: panel for panel, names in COMMANDS.items() for name in names}
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        # Rich groups the list of commands well, but cuts off the names of long options.
        rich_markup_mode=None if only in panels else "rich",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [only] if only and only in panels else panels:
        module = import_module(f"farm.cli.commands.{COMMANDS[panels[name]][name]}")
        app.command(name, cls=Command, rich_help_panel=panels[name])(getattr(module, f"{name}_command"))
    return app


def _abandon_threads(code: int | str | None) -> None:
    """Skip Python's shutdown, which aborts the process if it ends a thread inside ONNX Runtime.

    A task's thread cannot be stopped, so it outlives Ctrl-C and its time limit.
    """
    if isinstance(code, int) and threading.active_count() > 1:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                stream.flush()
        os._exit(code)


def main() -> None:
    # A short run spends much of its time in the collector, going over modules that never go away.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the locale
    code: int | str | None = None
    # Registered before the command runs, so that it follows the exit handlers of all that this imports.
    atexit.register(lambda: _abandon_threads(code))
    try:
        make_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="farm")
    except KeyboardInterrupt:  # before the command began
        code = 130
    except SystemExit as end:
        code = end.code
    sys.exit(code)
