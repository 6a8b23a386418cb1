"""Choosing a channel's models by name or pattern."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from farm.errors import BadInput
from farm.util.text import split_list, suggest


def matches(name: str, pattern: str) -> bool:
    return pattern in (name, "all") or fnmatchcase(name, pattern)


def select_models(patterns: str | Iterable[str], known: Iterable[str], where: str) -> set[str]:
    """The names that `a,b`, `glob*` or `all` choose. Each pattern has to choose one."""
    names, chosen = set(known), set[str]()
    if not (listed := split_list(patterns)):
        raise BadInput(f"No model was named. {suggest('', names)}")
    for pattern in listed:
        found = {name for name in names if matches(name, pattern)}
        if not found:
            raise BadInput(f'{where} has no model "{pattern}". {suggest(pattern, names)}')
        chosen |= found
    return chosen
