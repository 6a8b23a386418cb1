"""A command that says how to spell a model or a channel that was given in another command's way."""

import shlex
from typing import Any

from typer.core import TyperCommand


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
