"""How a function of the API becomes a command: its options, `--json`, errors and exit codes."""

import inspect
import json
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand

from farm.cli.display import showing_progress, warn
from farm.errors import FarmError
from farm.util.options import Argument, Option


def _everywhere(
    as_json: Annotated[
        bool, Option("Print one JSON document on stdout, and all else on stderr.", ("--json",))
    ] = False,
    debug: Annotated[bool, Option("Show tracebacks.")] = False,
) -> None:
    """The options of every command."""


def runs(
    function: Callable[..., Any],
    *,
    without: Collection[str] = (),
    document: Callable[[Any], object] = lambda result: result.to_json(),
    exit_code: Callable[..., int] = lambda result: int(not getattr(result, "ok", True)),
    own_signals: bool = False,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Make a command of `function`, with its options but those `without`.

    The decorated function shows the result to a person, and its docstring is the command's help. It and
    `exit_code` get the result, and any option that they name as a further parameter. With `own_signals`,
    SIGTERM is left to `function`.
    """

    def decorate(show: Callable[..., None]) -> Callable[..., None]:
        def command(**options: Any) -> None:
            with _reporting_errors(options["as_json"], options["debug"]), redirect_stdout(sys.stderr):
                with nullcontext() if own_signals else interruptible(), showing_progress() as progress:
                    result = _call(function, **options, progress=progress)
                code = _call(exit_code, result, **options)
            if options["as_json"]:
                print(json.dumps(document(result), indent=2))
            if code or not options["as_json"]:
                with redirect_stdout(sys.stderr if options["as_json"] else sys.stdout):
                    _call(show, result, **options)
            raise typer.Exit(code)

        declared = inspect.signature(function).parameters | inspect.signature(_everywhere).parameters
        parameters = [
            _for_typer(parameter, option)
            for name, parameter in declared.items()
            for option in getattr(parameter.annotation, "__metadata__", ())
            if isinstance(option, Option) and name not in without
        ]
        command.__doc__ = show.__doc__
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _call(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    names = list(inspect.signature(function).parameters)[len(arguments) :]
    return function(*arguments, **{name: options[name] for name in names if name in options})


def _for_typer(parameter: inspect.Parameter, option: Option) -> inspect.Parameter:
    """A command line has flags, numbers and words, where Python also takes paths, mappings and objects."""
    python, default = parameter.annotation.__origin__, parameter.default
    kind: Any = next((each for each in (bool, int) if each in (python, *get_args(python))), str)
    if option.many:
        kind, default = list[str], [default] if isinstance(default, str) else default
    if isinstance(option, Argument):
        spelling = typer.Argument(help=option.help, metavar=option.metavar)
    else:
        # Typer adds `--no-x` to a flag that is not spelt out, which only one that is on by default needs.
        flag = () if default is True else (f"--{parameter.name.replace('_', '-')}",)
        spelling = typer.Option(*(option.flags or flag), help=option.help, metavar=option.metavar)
    annotation = Annotated[kind | None, spelling]
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation, default=default)


@contextmanager
def _reporting_errors(as_json: bool, debug: bool) -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        message, code = str(error), error.exit_code if isinstance(error, FarmError) else 1
        if isinstance(error, KeyboardInterrupt):
            message, code = "Interrupted.", 130
        elif not isinstance(error, FarmError | OSError):
            message = f"Unexpected {error!r}. Add --debug to see where."
        if debug:
            traceback.print_exc()
        if as_json:
            print(
                json.dumps({**getattr(error, "document", {}), "error": message, "exit_code": code}, indent=2)
            )
        warn(message)
        raise typer.Exit(code) from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Tidy up after SIGTERM, as a CI system sends it, just as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


class Command(TyperCommand):
    """A command whose errors of usage offer the right spelling."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name for parameter in self.params for name in parameter.opts}
        typed = {word.partition("=")[0] for word in args}
        if "models" in options and ({"--models", "--model"} - options) & typed:
            ctx.fail(f"Name the models with no option before them:  {ctx.command_path} MODEL...")
        extra = super().parse_args(ctx, args)
        if extra:
            order = ("--channel",) if self.name == "rollback" else ("--models", "--channel")
            takes_words = any(not name.startswith("-") for name in options)
            option = None if takes_words else next((name for name in order if name in options), None)
            advice = f" Did you mean:  {option} {shlex.quote(','.join(extra))}" if option else ""
            ctx.fail(f"This command takes no argument {shlex.join(extra)}.{advice}")
        return extra
