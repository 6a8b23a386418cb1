"""The files that an item of a model's `files` stands for, on this machine, the hub or S3."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from farm.errors import BadInput, Transient
from farm.graph.info import SourceFile
from farm.graph.sources.downloads import Remote, holds, loose_path
from farm.graph.sources.hub import HubFolder, HubOffline, repository_of
from farm.graph.sources.metadata_cache import recall, remember
from farm.graph.sources.resolve import pin_file
from farm.graph.sources.s3 import BucketFolder
from farm.util.progress import Progress

_WILDCARD = re.compile(r"[*?[]")
# Devices may read side files, and a graph is private: only its own name ships one.
_GRAPH = re.compile(r"\.onnx([._]data(_\d+)?)?$", re.IGNORECASE)


@dataclass(frozen=True)
class _Fetched:
    files: tuple[SourceFile, ...]


def find_files(
    address: str, commits: dict[str, str], token: str | None, progress: Progress
) -> dict[str, Path]:
    """Each file by the name that it is shipped under: its path from the first step with a wildcard on.

    `commits` has, and gets, the commit of each `repository_of`, so that one model reads only one.
    """
    if "://" not in address:
        return _local(address)
    steps = address.removesuffix("/").split("/") + ["**"] * address.endswith("/")
    first = next((index for index, step in enumerate(steps) if _WILDCARD.search(step)), len(steps) - 1)
    # A folder keeps its name, unless it is the bucket or the repository.
    first -= address.endswith("/") and first == len(steps) - 1 > (3 if address.startswith("s3") else 4)
    place, pattern = "/".join(steps[: first + 1]), steps[first:]

    def fetch(remote: Remote) -> _Fetched:
        names = pattern
        if _WILDCARD.search("".join(pattern)):
            names = _shipped((name for name in remote.names() if _matches(name.split("/"), pattern)), address)
        elif isinstance(remote, HubFolder):
            remote.pin()
        return _Fetched(tuple(pin_file(remote, name, progress, fetch=True) for name in names))

    if address.startswith("s3://"):
        return {file.name: loose_path(file) for file in fetch(BucketFolder(place)).files}
    hub = HubFolder(place, token, commits.get(repository_of(place)))
    asked, is_pinned = (hub.identity, pattern), hub.is_pinned
    known = recall(_Fetched, asked)
    if known and not all(holds(loose_path(file), file) for file in known.files):
        known = None
    try:
        found = known if known and is_pinned else fetch(hub)
        commits[repository_of(place)] = hub.revision
        remember(found, (hub.identity, pattern))
    except Transient as error:
        if not (known and isinstance(error, HubOffline)):
            raise
        found = known
    return {file.name: loose_path(file) for file in remember(found, asked).files}


def _local(address: str) -> dict[str, Path]:
    """What exists under its very name is no pattern, whatever brackets that name has."""
    path = Path(address)
    if path.is_dir():
        root, pattern = path.parent, os.path.join(glob.escape(path.name), "**")
    elif path.exists() or not _WILDCARD.search(address):
        return {path.name: path}
    else:
        root = next(parent for parent in path.parents if parent.is_dir() or not _WILDCARD.search(str(parent)))
        pattern = str(path.relative_to(root))
    found = (Path(name).as_posix() for name in glob.glob(pattern, root_dir=root, recursive=True))
    return {name: root / name for name in _shipped((n for n in found if not (root / n).is_dir()), address)}


def _shipped(names: Iterable[str], address: str) -> list[str]:
    if not (found := sorted(name for name in names if not _GRAPH.search(name))):
        raise BadInput(f"files: {address} matches no file, graphs and hidden files aside.")
    return found


def _matches(steps: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob` matches on a disk: only `**` crosses folders, and no wildcard stands for a leading dot."""
    if not steps or not pattern:
        return not steps and not pattern
    if steps[0].startswith(".") and not pattern[0].startswith("."):
        return False
    if pattern[0] == "**":
        return any(
            _matches(*rest) for rest in ((steps, pattern[1:]), (steps[1:], pattern), (steps[1:], pattern[1:]))
        )
    return fnmatchcase(steps[0], pattern[0]) and _matches(steps[1:], pattern[1:])
