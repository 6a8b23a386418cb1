"""The back end that waits out an outage, over a real folder that fails when the test says so."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from farm.errors import StoreUnavailable
from farm.store.backends.folder import FolderBackend
from farm.store.backends.retry import RetryingBackend
from farm.util.hashing import CHUNK


class Breaking(FolderBackend):
    """Each transfer breaks after its first piece while `faults` last, and so does each write."""

    faults = 0

    def _fault(self):
        if self.faults:
            self.faults -= 1
            raise StoreUnavailable("down")

    def _broken(self, items):
        for item in items:
            yield item
            self._fault()

    def stream(self, *arguments):
        return self._broken(super().stream(*arguments))

    def list(self, prefix):
        return self._broken(super().list(prefix))

    def write(self, key, data):
        self._fault()
        super().write(key, data)

    def upload(self, key, path, sent=None):
        super().upload(key, path, lambda count: (sent(count), self._fault()))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in ("farm.store.backends.retry", "farm.util.backoff"):
        monkeypatch.setattr(f"{module}.time", clock)
    return clock


@pytest.fixture
def backend(clock):
    backend = RetryingBackend(Breaking(Path("store")))
    backend._patience.stop.wait = clock.sleep
    return backend


def test_transfers_go_on_where_they_broke_and_count_each_byte_once(backend):
    data, counts = bytes(range(251)) * (3 * CHUNK // 251), []
    Path("file").write_bytes(data)
    backend.inner.faults = 2
    backend.upload("a/big", Path("file"), counts.append)
    assert sum(counts) == len(data)
    backend.inner.faults = 3
    assert b"".join(backend.stream("a/big", 7, 2 * CHUNK + 5)) == data[7 : 2 * CHUNK + 12]
    backend.write("a/small", b"")
    backend.inner.faults = 2
    assert [info.key for info in backend.list("a/")] == ["a/big", "a/small"]


def test_patience_is_counted_for_the_outage_and_starts_anew_after_it(backend, clock):
    backend.inner.faults = 1000
    for _ in range(3):
        with pytest.raises(StoreUnavailable):
            backend.write("a/b", b"")
        assert 110 <= clock.now <= 121
    backend.inner.faults = 0
    backend.write("a/b", b"")
    backend.inner.faults = 5
    backend.write("a/b", b"new")
    assert backend.read("a/b").data == b"new"


def test_a_silent_store_is_not_asked_again_at_once_and_a_later_outage_gets_new_patience(backend, clock):
    fail, backend.inner.faults = backend.inner._fault, 1000
    backend.inner._fault = lambda: (clock.sleep(80), fail())
    for _ in range(3):
        with pytest.raises(StoreUnavailable):
            backend.write("a/b", b"")
    assert backend.inner.faults == 998
    clock.sleep(3600)
    backend.inner.faults = 1
    backend.write("a/b", b"")


def test_a_long_upload_that_breaks_gets_the_whole_patience(backend, clock):
    Path("file").write_bytes(b"x")
    backend.inner.faults = 1
    upload = backend.inner.upload
    backend.inner.upload = lambda *arguments: (clock.sleep(3600), upload(*arguments))
    backend.upload("a/b", Path("file"))
    assert backend.read("a/b").data == b"x"


@pytest.mark.parametrize("key", ["leases/mine.json", "hints/durations.json"])
def test_leases_and_hints_are_tried_once(backend, clock, key):
    backend.inner.faults = 1
    with pytest.raises(StoreUnavailable):
        backend.write(key, b"")
    assert clock.now == 1.0
