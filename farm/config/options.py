"""The options that say where job files and graphs are read from."""

from typing import Annotated

from farm.config.registry import JobPaths
from farm.util.options import Option

Jobs = Annotated[
    JobPaths,
    Option("A job file or a folder of them; repeatable. Default: ./jobs.", metavar="PATH", many=True),
]
ApiKey = Annotated[
    str | None, Option("A model hub token. Default: the hub's usual one.", ("--api-key", "-a"))
]
