"""What a promotion and a submit ask of a store depends on their own size, and not on the store's."""

from collections import Counter

import pytest

import farm
from farm.store import layout
from farm.store import store as store_module
from farm.store.backends.base import ObjectInfo
from farm.store.store import Store
from tests.support import graphs
from tests.support.faults import Watched
from tests.support.jobs import model, write_jobs
from tests.support.releases import make_entry, publish

_PAGE = 1000
# A rollback looks into every channel, to say which still hold what it undid.
_CROWDED = set(layout.FOLDERS) - {layout.CHANNELS}


class Crowded(Watched):
    """Counts requests as S3 would, and lists `others` more objects in each of the store's own folders."""

    def __init__(self, store, others):
        self.requests, self.others = Counter(), others
        super().__init__(store.backend, lambda method, key: self.requests.update([method]))

    def list(self, prefix):
        self.requests["list"] += 1
        for number in range(1, self.others + 1 if prefix in _CROWDED else 0):
            self.requests["list"] += number % _PAGE == 0
            yield ObjectInfo(f"{prefix}{number:064}/other.json", 1, 0)
        yield from self.inner.list(prefix)


def requests(store, others, act):
    backend = Crowded(store, others)
    act(Store(backend))
    return backend.requests


def test_a_promotion_and_a_rollback_ask_the_same_of_a_large_store(store):
    for release in b"12":
        publish(store, *(make_entry(store, bytes([release, n]), model=f"m{n}") for n in range(60)))
    for channel in ("small", "large"):
        farm.policy(channel, store=store, same_interface=True, no_rolled_back=True, max_slowdown="10%")

    def release(channel):
        def act(counted):
            for source in ("latest@1", "latest"):
                farm.promote(source, channel, store=counted)
            assert farm.rollback(store=counted, channel=channel).still_held_by == ("latest",)

        return act

    assert requests(store, 0, release("small")) == requests(store, 100_000, release("large"))


def test_a_submit_asks_the_same_of_a_large_store(store):
    write_jobs({f"m{n}": model(graphs.relu(f"{n}.onnx"), dims={"n": [1, 1, n + 1]}) for n in range(17)})
    assert farm.build(store=store).ok

    def submit(channel):
        def act(counted):
            assert {build.status for build in farm.build(store=counted, channel=channel).builds} == {"cached"}

        return act

    assert requests(store, 0, submit("small")) == requests(store, 100_000, submit("large"))


@pytest.mark.parametrize(("others", "most"), [(0, 2), (10**9, 2 * (60 + 2))])
def test_many_things_are_listed_but_never_to_the_end_of_a_large_store(store, monkeypatch, others, most):
    monkeypatch.setattr(store_module, "_FEW", 10)
    blobs = [store.put_bytes(bytes([n])) for n in range(60)]
    store.backend.delete(layout.blob_key(blobs[0].sha256))
    for folder in ("0", "59", "60"):
        store.backend.write(layout.check_key(folder, "c"), b"{}")

    def act(counted):
        assert counted.missing(blobs) == {blobs[0].sha256}
        found = counted.records_in(layout.CHECKS, map(str, range(60)))
        assert sorted(info.key for info in found) == ["checks/0/c.json", "checks/59/c.json"]

    assert requests(store, others, act).total() <= most
