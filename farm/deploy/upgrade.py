"""What trt-farm 0.2 left in the cache: the newest signed step of a channel, and what each pull last gave."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from farm.deploy.record import CHANNELS, ChosenModel, Origin
from farm.errors import IntegrityError
from farm.records import Step
from farm.store.signing import Keys, public_texts
from farm.util.files import cache_root
from farm.util.hashing import hash_value

_SERVED = ".served.json"


def signed_step_file(store: str, channel: str) -> Path:
    return cache_root() / CHANNELS / f"{hash_value([store, channel])}.trusted"


def signed_step(store: str, channel: str) -> int:
    path = signed_step_file(store, channel)
    try:
        return int(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except ValueError:
        raise IntegrityError(
            f"{path} is damaged, so an old step could pass for the newest. To go on, add:  --forget"
        ) from None


def served_files() -> list[Path]:
    """The latest first."""
    with suppress(OSError):
        return sorted((cache_root() / CHANNELS).glob(f"*{_SERVED}"), key=lambda path: -path.stat().st_mtime)
    return []


def served_file(scope: object) -> Path:
    return cache_root() / CHANNELS / f"{hash_value(scope)}{_SERVED}"


def served_models(
    path: Path, store: str = "", keys: Keys | None = None
) -> Iterator[tuple[ChosenModel, Step | None]]:
    with suppress(OSError, ValueError, KeyError):
        memory = json.loads(path.read_bytes())
        for name, good in memory["good"].items():
            origin = Origin(store=store, manifest=good["manifest"])
            if step := good["step"] and Step.model_validate(good["step"]):
                trust = public_texts(keys) if keys and keys.is_trusted(step) else ()
                came = {"channel": step.channel, "sequence": step.sequence, "trust": trust}
                origin = origin.model_copy(update=came)
            owed = name in memory["unannounced"]
            yield ChosenModel(name=name, entries=[good["entry"]], origin=origin, unannounced=owed), step


def followed_channel(scope: Callable[[str], object]) -> str | None:
    """The channel of a folder's latest pull. The name of its file is a hash that covers the channel."""
    for path in served_files():
        for channel in filter(None, {model.origin.channel for model, _ in served_models(path)}):
            if path == served_file(scope(channel)):
                return channel
    return None
