"""The results of tasks, kept in the store so that no task is run twice."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from farm.errors import IntegrityError
from farm.records import TaskRecord
from farm.store.signing import Keys
from farm.store.store import Store

R = TypeVar("R", bound=TaskRecord)


class TaskCache:
    """Signed records of finished tasks, each at a place in the store that is made from the task's key.

    A record that is damaged, out of its place, not trusted or short of a blob is as good as none.
    """

    def __init__(self, store: Store, keys: Keys) -> None:
        self.store, self._keys = store, keys

    def find(self, wanted: Collection[tuple[type[R], str]]) -> dict[tuple[type[R], str], R]:
        """The records at those places that have one. Each place comes with the kind of its record."""
        found: dict[tuple[type[R], str], R] = {}
        for kind in {kind for kind, _ in wanted}:
            places = [place for each, place in wanted if each is kind]
            there = self.store.sizes(places[0].partition("/")[0] + "/", places)
            found |= {(kind, place): record for place, record in self.read(kind, there).items()}
        return found

    def read(self, kind: type[R], places: Collection[str]) -> dict[str, R]:
        """`find`, for places that are likely to have a record."""
        with ThreadPoolExecutor(16) as pool:
            read = zip(places, pool.map(lambda place: self._read(kind, place), places), strict=True)
            return self.whole({place: record for place, record in read if record})

    def whole(self, records: dict[str, R]) -> dict[str, R]:
        """Those whose blobs are all in the store."""
        for private in (False, True):
            needs = {place: record.needs(private) for place, record in records.items()}
            gone = self.store.missing((blob for blobs in needs.values() for blob in blobs), private=private)
            records = {p: r for p, r in records.items() if gone.isdisjoint(b.sha256 for b in needs[p])}
        return records

    def _read(self, kind: type[R], place: str) -> R | None:
        try:
            record = self.store.get_record(kind, place)
        except IntegrityError:
            return None
        names = place.removesuffix(".json").split("/")[1:]
        sound = record and record.is_named(names) and record.is_reusable() and self._keys.is_trusted(record)
        return record if sound else None

    def put(self, place: str, record: R, *, replace: bool = False) -> R:
        """The first writer wins and later ones get its record, so that a key has one result."""
        signed = self._keys.sign(record)
        if not replace:
            if self.store.swap(place, signed.encode(), None):
                return signed
            if first := self.read(type(record), [place]).get(place):
                return first
        self.store.backend.write(place, signed.encode())
        return signed
