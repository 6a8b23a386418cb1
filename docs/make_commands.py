"""Write docs/commands.md from the command line's own definitions. `make docs` runs this."""

import re
from collections import defaultdict
from pathlib import Path

import typer.main

from farm.cli.main import COMMANDS, make_app

PAGE = Path(__file__).with_name("commands.md")
HEAD = """\
# Commands

<!-- `make docs` writes this page from the code. -->

`farm COMMAND --help` prints the same. All commands have the same
[exit codes](reference.md#when-something-fails).
"""


def page():
    commands = typer.main.get_command(make_app()).commands
    takers = defaultdict(list)
    for name, command in commands.items():
        for option in (each for each in command.params if not _is_argument(each)):
            takers[_row(option)].append(name)
    shared = {row: names for row, names in takers.items() if len(names) > 1}
    groups = [
        (title, ", ".join(f"[{name}](#farm-{name})" for name in names)) for title, names in COMMANDS.items()
    ]
    parts = [HEAD, _table(("to", "use"), groups)]
    for title, names in COMMANDS.items():
        parts += [f"## {title}\n", *(_section(name, commands[name], shared) for name in names)]
    rows = [
        (*row, "all" if len(names) == len(commands) else ", ".join(names))
        for row, names in sorted(shared.items())
    ]
    return "\n".join([*parts, "## Shared options\n", _table(("option", "meaning", "commands"), rows)])


def _section(name, command, shared):
    needed = (_spelling(each) for each in command.params if _is_argument(each) or each.required)
    usage = " ".join(("farm", name, *needed, "[OPTIONS]"))
    own = [row for row in map(_row, command.params) if row not in shared]
    table = f"{_table(('argument or option', 'meaning'), own)}\n" if own else ""
    flags = ", ".join(f"`{each.opts[0]}`" for each in command.params if _row(each) in shared)
    return (
        f"### farm {name}\n\n{_text(command.help)}\n\n    {usage}\n\n{table}"
        f"[Shared options](#shared-options): {flags}.\n"
    )


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _spelling(parameter):
    if _is_argument(parameter):
        word = (parameter.metavar or parameter.name.upper()) + ("..." if parameter.nargs < 0 else "")
        return word if parameter.required else f"[{word}]"
    names = ", ".join((*parameter.opts, *parameter.secondary_opts))
    value = parameter.metavar or parameter.opts[0].removeprefix("--").upper().replace("-", "_")
    return names if parameter.is_flag else f"{names} {value}"


def _row(parameter):
    text, default = _text(parameter.help or ""), parameter.default
    if isinstance(default, bool):
        chosen = parameter.opts if default else parameter.secondary_opts
        default = chosen[0] if parameter.secondary_opts else None
    elif isinstance(default, list | tuple):
        default = ",".join(map(str, default))
    if default not in (None, "") and "Default" not in text:
        text += f" Default: `{default}`."
    return f"`{_spelling(parameter)}`", text


def _text(text):
    """Help on one line, with what Markdown would take for markup escaped."""
    return re.sub(r"([*<$])", r"\\\1", " ".join(text.split()))


def _table(headings, rows):
    lines = (headings, ["---"] * len(headings), *rows)
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
