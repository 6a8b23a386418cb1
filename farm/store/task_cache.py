"""The results of tasks, kept in the store so that no task is run twice."""

from collections.abc import Iterable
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

    def find(self, kind: type[R], places: Iterable[str]) -> dict[str, R]:
        """The records at those of `places` that have one."""
        wanted = list(dict.fromkeys(places))
        folders = {place.partition("/")[0] + "/" for place in wanted}
        there = {key for f in folders for key in self.store.sizes(f, (p for p in wanted if p.startswith(f)))}
        return self.read(kind, (place for place in wanted if place in there))

    def read(self, kind: type[R], places: Iterable[str]) -> dict[str, R]:
        """`find`, for places that are likely to have a record."""
        wanted = list(places)
        with ThreadPoolExecutor(16) as pool:
            read = zip(wanted, pool.map(lambda place: self._read(kind, place), wanted), strict=True)
            records = {place: record for place, record in read if record}
        gone = self.store.missing(blob for record in records.values() for blob in record.needs())
        return {
            place: record
            for place, record in records.items()
            if not any(blob.sha256 in gone for blob in record.needs())
        }

    def _read(self, kind: type[R], place: str) -> R | None:
        try:
            record = self.store.get_record(kind, place)
        except IntegrityError:
            return None
        names = place.removesuffix(".json").split("/")[1:]
        return record if record and record.is_named(names) and self._keys.is_trusted(record) else None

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
