"""A full disk, and what a trim of the cache keeps."""

import errno
import gc
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import farm
from farm.deploy.eviction import trim
from farm.deploy.in_use import mark_in_use
from farm.errors import FarmError
from tests.support.deploy import DEVICE, signing_keys
from tests.support.releases import make_entry, publish

pull = partial(farm.pull, "m", device=DEVICE, store="store")


def cached():
    return sorted(path.read_bytes()[:1] for path in Path("cache/engines").glob("*/file/*"))


def abandon_download(size):
    partial_file = Path("cache/engines", "0" * 64, "partial")
    partial_file.parent.mkdir(parents=True)
    partial_file.write_bytes(bytes(size))
    return partial_file


def test_room_is_checked_first_and_broken_downloads_give_way(store, monkeypatch):
    def disk_usage(folder):
        used = sum(path.stat().st_size for path in Path("cache/engines").rglob("*") if path.is_file())
        return SimpleNamespace(total=25_000, free=25_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    keys, left = signing_keys(monkeypatch), abandon_download(20_000)
    publish(store, make_entry(store, b"a" * 10_000), keys=keys)
    pull()
    assert not left.exists()
    publish(store, make_entry(store, b"b" * 20_000), keys=keys)
    events = []
    with pytest.raises(FarmError, match=r"no room for 19\.5 KiB: 14\.\d KiB are free"):
        pull(progress=events.append)
    trim(0)
    assert not events and pull(offline=True).sequence == 1 and cached() == [b"a"]


def test_a_download_that_fills_the_disk_is_removed(store, monkeypatch):
    def fill(*arguments):
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    publish(store, make_entry(store))
    monkeypatch.setattr("farm.store.ranges.resumed_stream", fill)
    with pytest.raises(FarmError, match="no room"):
        pull()
    assert not list(Path("cache").rglob("partial"))


def test_a_trim_takes_partial_files_first_and_spares_the_loaded_and_the_last_good(store):
    entries = [make_entry(store, name * 100_000) for name in (b"a", b"b", b"c")]

    def server():
        """Stands for a loaded engine."""

    mark_in_use(entries[0], server)
    for entry in entries:
        publish(store, entry)
        pull()
    left = abandon_download(100_000)
    trim(350_000)
    assert not left.exists() and cached() == [b"a", b"b", b"c"]
    trim(0, older_than=0)
    assert cached() == [b"a", b"c"]
    del server
    gc.collect()
    trim(0)
    assert cached() == [b"c"] and pull(offline=True).sequence == 3
    trim(clear=True)
    assert cached() == []
