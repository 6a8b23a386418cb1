"""farm cache"""

from datetime import datetime
from typing import Annotated

from farm.cli.command import runs
from farm.cli.display import print_table, say
from farm.deploy.cache import ENGINES
from farm.deploy.eviction import CacheItem, CacheState, trim
from farm.util.options import Option
from farm.util.text import format_size, parse_duration, parse_size, require_unit


def _trim(
    max_size: Annotated[
        str | None, Option("Remove the least recently used, down to this size.", metavar="SIZE")
    ] = None,
    older_than: Annotated[
        str | None, Option("Remove what was not used for this long, like 30d.", metavar="AGE")
    ] = None,
    clear: Annotated[bool, Option("Remove all, also the last good engines.")] = False,
) -> CacheState:
    require_unit("--max-size", max_size, "GiB")
    require_unit("--older-than", older_than, "d")
    size = None if max_size is None else parse_size(max_size)
    return trim(size, None if older_than is None else parse_duration(older_than), clear=clear)


def _total(items: tuple[CacheItem, ...]) -> str:
    return format_size(sum(item.size for item in items))


@runs(_trim)
def cache_command(state: CacheState) -> None:
    """Show or trim this machine's cache of engines and graphs."""
    groups: dict[tuple[str, str], tuple[CacheItem, ...]] = {}
    for item in sorted(state.items, key=lambda item: (item.kind, -item.used)):
        key = (item.kind, item.path.name if item.kind == ENGINES else "")
        groups[key] = (*groups.get(key, ()), item)
    rows = [
        (
            kind,
            (items[0].name or digest[:12]) if digest else f"{len(items)} in all",
            _total(items),
            f"{datetime.fromtimestamp(items[0].used):%Y-%m-%d %H:%M}",
        )
        for (kind, digest), items in groups.items()
    ]
    if rows:
        print_table(("kind", "what", "size", "last used"), rows)
    if state.removed:
        say(f"Removed {_total(state.removed)}.")
    if state.busy:
        say(f"Kept {_total(state.busy)} that is in use, is a last good pull, or that you may not remove.")
    say(f"{state.path} holds {_total(state.items)}.")
