"""A model's metadata. Small values stand in the manifest, and large ones in a side file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.records import Entry
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import canonical, hash_bytes

METADATA_FILE = "farm-metadata.json"
MAX_INLINE_BYTES = 4096


def split_metadata(metadata: Mapping[str, Any]) -> tuple[dict[str, Any], Path | None]:
    """The values that fit into an entry, smallest first, and a file to ship with the rest, if any."""
    small, room = {}, MAX_INLINE_BYTES
    for size, key in sorted((len(canonical({key: value})), key) for key, value in metadata.items()):
        if (room := room - size) >= 0:
            small[key] = metadata[key]
    if len(small) == len(metadata):
        return dict(metadata), None
    data = canonical({key: value for key, value in metadata.items() if key not in small})
    path = cache_root() / "graphs" / hash_bytes(data) / METADATA_FILE
    try:
        if not path.is_file():
            write_atomic(path, data)
    except OSError as error:
        raise FarmError(
            f"{path}: cannot be written: {error.strerror}. FARM_CACHE chooses that folder."
        ) from error
    return small, path


def read_metadata(entry: Entry | None, files: Mapping[str, Path]) -> dict[str, Any]:
    """All of an entry's metadata. `files` are its side files, as pulled."""
    large = json.loads(files[METADATA_FILE].read_bytes()) if METADATA_FILE in files else {}
    return {**(entry.metadata if entry else {}), **large}
