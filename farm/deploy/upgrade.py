"""What trt-farm 0.2 left in the cache: the newest steps of a channel, and what each pull last gave."""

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

_SERVED, _STEPS, _SIGNED = ".served.json", ".steps.json", ".trusted"


def _channel_file(store: str, channel: str, suffix: str) -> Path:
    return cache_root() / CHANNELS / f"{hash_value([store, channel])}{suffix}"


def forget(store: str, channel: str) -> None:
    for suffix in (_STEPS, _SIGNED):
        _channel_file(store, channel, suffix).unlink(missing_ok=True)


def last_step(store: str, channel: str) -> Step | None:
    with suppress(OSError, ValueError, LookupError):
        return Step.model_validate(json.loads(_channel_file(store, channel, _STEPS).read_bytes())[0])
    return None


def signed_step(store: str, channel: str) -> int:
    path = _channel_file(store, channel, _SIGNED)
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


def served_models(path: Path, store: str = "", keys: Keys | None = None) -> Iterator[ChosenModel]:
    with suppress(OSError, ValueError, KeyError):
        memory = json.loads(path.read_bytes())
        for name, good in memory["good"].items():
            origin = Origin(store=store, manifest=good["manifest"])
            if step := good["step"] and Step.model_validate(good["step"]):
                trust = public_texts(keys) if keys and keys.is_trusted(step) else ()
                came = {"channel": step.channel, "sequence": step.sequence, "trust": trust}
                origin = origin.model_copy(update=came)
            owed = name in memory["unannounced"]
            yield ChosenModel(name=name, entries=[good["entry"]], origin=origin, unannounced=owed)


def followed_channel(scope: Callable[[str], object]) -> str | None:
    """The channel of a folder's latest pull. The name of its file is a hash that covers the channel."""
    for path in served_files():
        for channel in filter(None, {model.origin.channel for model in served_models(path)}):
            if path == served_file(scope(channel)):
                return channel
    return None
