"""Pins: manifests that garbage collection keeps, however old."""

from farm.records import Digest, Record
from farm.store import layout
from farm.store.store import Store


class Pin(Record):
    """A record that keeps one manifest and its files from gc."""

    manifest: Digest
    time: str
    note: str = ""


def read_pins(store: Store) -> list[Pin]:
    pins = (store.get_record(Pin, info.key) for info in store.records(layout.PINS))
    return sorted(filter(None, pins), key=lambda pin: pin.time)
