"""What each kind of pull on this machine last gave, and which releases failed its health check."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from farm.deploy.cache import lock
from farm.deploy.channel_state import CHANNELS
from farm.deploy.results import HeldBack
from farm.records import Entry, Value
from farm.util.files import cache_root, write_atomic
from farm.util.hashing import canonical, hash_value

_SUFFIX = ".served.json"


def content_of(entry: Entry) -> str:
    """A hash of the engine and its side files. A new check or label leaves it as it is."""
    return hash_value([entry.sha256, sorted((file.name, file.sha256) for file in entry.files)])


class ServedEngine(Value):
    """An engine that a pull gave, and its release. `step` has only the fields that were signed."""

    entry: Entry
    manifest: str
    step: dict[str, Any] | None = None


class PullMemory(Value):
    """A pull's last good engine of each model, and why each bad release is bad, by a hash of its content.

    `held_back` is set while the newest release is a bad one. `unannounced` are the models whose `on_change`
    has yet to run. `unplaced` are those whose newer release a pull began to put in place, and did not finish.
    """

    good: dict[str, ServedEngine] = {}
    bad: dict[str, str] = {}
    held_back: HeldBack | None = None
    unannounced: tuple[str, ...] = ()
    unplaced: tuple[str, ...] = ()


class LastGood:
    """The file that holds the `PullMemory` of one kind of pull, named after its `scope`."""

    def __init__(self, scope: object) -> None:
        self._path = cache_root() / CHANNELS / f"{hash_value(scope)}{_SUFFIX}"

    def read(self) -> PullMemory:
        return _read(self._path)

    def update(self, change: Callable[[PullMemory], dict[str, object]]) -> None:
        """`change` gives the fields to replace. A cache that cannot be written remembers nothing."""

        def changed() -> PullMemory | None:
            before = self.read()
            after = before.model_copy(update=change(before))
            return after if after.to_json() != before.to_json() else None

        if changed():  # most pulls change nothing, and need no lock
            with suppress(OSError), lock(self._path.name):
                if after := changed():
                    write_atomic(self._path, canonical(after.to_json()), durable=True)


def last_good_digests() -> Iterable[str]:
    """The hashes of all that a start in an outage needs."""
    for path in (cache_root() / CHANNELS).glob(f"*{_SUFFIX}"):
        for served in _read(path).good.values():
            yield served.manifest
            yield from (blob.sha256 for blob in served.entry.blobs())


def _read(path: Path) -> PullMemory:
    with suppress(OSError, ValueError):
        return PullMemory.model_validate_json(path.read_bytes())
    return PullMemory()
