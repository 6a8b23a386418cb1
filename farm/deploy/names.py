"""The one rule for the names of models and side files: each must be a file name on every system."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence

from farm.errors import IntegrityError
from farm.records import Entry

ENGINE = "model.engine"
ENTRY = "entry.json"
KERNEL_CACHE = "kernel.cache"

_FORBIDDEN = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|]|[. ]$')
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def _objection(name: str, portable: bool) -> str | None:
    """Why `name` cannot be the name of a file or a folder."""
    if found := _FORBIDDEN.search(name):
        return f"ends in {found[0]!r}" if found[0] in ". " else f"holds {found[0]!r}"
    if not 0 < len(name.encode()) <= 255:
        return "is empty or longer than 255 bytes"
    return "is a device's name on Windows" if portable and _WINDOWS_DEVICES.match(name) else None


def naming_problem(model: str, files: Iterable[str], *, portable: bool = True) -> str | None:
    """Why a device could not write a model's folder. With `portable`, Windows counts too."""
    if why := _objection(model, portable):
        return f"the name {model!r} {why}, so it cannot name a folder on every device"
    taken = {ENGINE, ENTRY, KERNEL_CACHE}
    for file in files:
        name = unicodedata.normalize("NFC", file).casefold()
        for why in filter(None, (_objection(step, portable) for step in file.split("/"))):
            return f"the name {file!r} {why}, so it cannot name a file on every device"
        if any(f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/") for other in taken):
            return f'the name "{file}" is taken in the folder that a pull writes'
        taken.add(name)
    return None


def require_plain_names(model: str, entries: Sequence[Entry]) -> None:
    """Refuse a model whose files would lead out of its folder, or fall on each other in it."""
    portable = sys.platform == "win32"
    problems = [naming_problem(e.model, (f.name for f in e.files), portable=portable) for e in entries]
    if (whole := entries[0].whole) and whole.name == model:
        paths = {(file.name, file.sha256) for file in whole.files}
        for entry in entries:
            own = [(file.name, file.sha256) for file in entry.files if file not in whole.files]
            own += [(name, "") for name in (ENGINE, ENTRY, KERNEL_CACHE)]
            paths |= {(f"{entry.part_name}/{name}", sha256) for name, sha256 in own}
        problems.append(naming_problem(model, (name for name, _ in sorted(paths)), portable=portable))
    for problem in filter(None, problems):
        raise IntegrityError(
            f"In the manifest's model {model!r}, {problem}. Rename it in the job file and submit again."
        )


def on_disk(name: str) -> str:
    """A name as the system takes it. Its bytes are UTF-8, whatever the locale."""
    return os.fsdecode(name.encode())


def as_typed(argument: str) -> str:
    """A name from the command line, whose UTF-8 bytes an ASCII locale has left undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")
