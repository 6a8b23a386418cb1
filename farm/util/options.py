"""How an option is declared once, for Python and for the command line.

A parameter or field that is annotated with an `Option` or an `Argument` is also part of its command.
Options that several functions share are dataclasses, which those functions' own options inherit from.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, ParamSpec, TypeVar

from farm.errors import BadInput
from farm.util.text import suggest

P = ParamSpec("P")
R = TypeVar("R")
Options = TypeVar("Options")
Choice = TypeVar("Choice", bound=str)


@dataclass(frozen=True)
class Option:
    """An option's help, and its `flags` if its name does not give them. With `many` it may be repeated."""

    help: str
    flags: tuple[str, ...] = ()
    metavar: str | None = None
    many: bool = False


class Argument(Option):
    """A word on the command line with no flag before it."""


def takes(options: Callable[P, Options]) -> Callable[[Callable[[Options], R]], Callable[P, R]]:
    """Give a function of one dataclass that class's signature, for callers, editors and commands."""

    def decorate(function: Callable[[Options], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def public(*args: P.args, **keywords: P.kwargs) -> R:
            # An option may be read twice, which an iterator would not survive.
            keywords.update({name: tuple(v) for name, v in keywords.items() if isinstance(v, Iterator)})
            return function(options(*args, **keywords))

        declared = inspect.signature(options).parameters
        # Help reads best with a command's own options before those that it shares.
        order = [name for group in inspect.getmro(options) for name in inspect.get_annotations(group)]  # type: ignore[arg-type]
        parameters = sorted(declared.values(), key=lambda each: (each.kind, order.index(each.name)))
        returned = function.__annotations__["return"]
        public.__signature__ = inspect.Signature(parameters, return_annotation=returned)  # type: ignore[attr-defined]
        public.__annotations__ = {each.name: each.annotation for each in parameters} | {"return": returned}
        return public

    return decorate


def values_of(options: object, group: Any) -> dict[str, Any]:
    """The part of `options` that is declared by the dataclass `group`."""
    return {field.name: getattr(options, field.name) for field in fields(group)}


def one_of(flag: str, value: str, choices: tuple[Choice, ...]) -> Choice:
    for choice in choices:
        if value.strip().lower() == choice:
            return choice
    raise BadInput(f'{flag} "{value}" is not one of its choices. {suggest(value, choices)}')
