"""Keeping writers and garbage collection apart.

A writer announces a lease and then looks for the collector's lock; the collector takes the lock and
then looks for leases. One of them always sees the other. Both expire, so a killed holder blocks
nobody for long.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farm.errors import FarmError, IntegrityError, StoreUnavailable
from farm.records import Record, decode
from farm.store import layout
from farm.store.backends.retry import briefly
from farm.store.store import Store
from farm.util.progress import Event, Progress, silent

LIFETIME = 600.0
# How far the clocks of two machines may differ, and how long one request may take.
MARGIN = 120.0
_IF_KILLED = f"If it was killed, its claim runs out within {LIFETIME / 60:.0f} minutes."


class Claim(Record):
    """The stored form of a lease or of the gc lock: who holds it, and until when."""

    holder: str
    expires: float


def _is_live(data: bytes) -> bool:
    try:
        return decode(Claim, data, "A lease").expires > time.time()
    except IntegrityError:
        return False


class Lease:
    """A claim that this process renews while it works."""

    def __init__(self, store: Store, key: str) -> None:
        self.store, self.key = store, key
        self._holder = uuid.uuid4().hex
        self._expires = 0.0

    def claim(self) -> Claim:
        return Claim(holder=self._holder, expires=time.time() + LIFETIME)

    def is_held(self) -> bool:
        return time.time() < self._expires - MARGIN

    def require_held(self) -> None:
        if not self.is_held():
            raise StoreUnavailable(
                f"The lease on {self.store.url} ran out, as after a sleep or a long outage, so this run "
                "stopped short of changing anything further. Run the same command again."
            )

    def _not_renewed(self, error: Exception) -> str:
        minutes = max(0, self._expires - MARGIN - time.time()) / 60
        return (
            f"The lease on {self.store.url} could not be renewed. Unless that works within {minutes:.0f} "
            f"minutes, this run stops short of changing anything further.\n{error}"
        )

    @contextmanager
    def kept(self, claim: Claim, progress: Progress) -> Iterator["Lease"]:
        """Renew a claim that was just written, and withdraw it at the end."""
        self._expires, done = claim.expires, threading.Event()
        renewing = threading.Thread(target=self._renew, args=(done, progress), daemon=True)

        def withdraw() -> None:
            renewing.join()
            # A lock that ran out may be someone else's by now.
            if self.is_held() or self.key != layout.GC_LOCK:
                self.store.backend.delete(self.key)

        renewing.start()
        try:
            yield self
        finally:
            done.set()
            with suppress(FarmError):  # the claim then runs out by itself
                briefly(withdraw, self.store.url)

    def _renew(self, done: threading.Event, progress: Progress) -> None:
        failing = False
        while not done.wait(LIFETIME / 10) and self.is_held():
            renewed = self.claim()
            try:
                self.store.backend.write(self.key, renewed.encode())
            except (FarmError, OSError) as error:
                if not failing and not done.is_set():
                    progress(Event("warning", self._not_renewed(error)))
                failing = True
            else:
                failing = False
                if self.is_held():
                    self._expires = renewed.expires


@contextmanager
def writing(store: Store, progress: Progress = silent) -> Iterator[Lease]:
    """Hold off garbage collection: a blob seen from now on stays until the block ends."""
    store.require_safe_writes()
    lease = Lease(store, f"{layout.LEASES}{uuid.uuid4().hex}.json")
    claim = lease.claim()
    store.backend.write(lease.key, claim.encode())
    store.hide_from_git()
    with lease.kept(claim, progress):
        told = False
        while (lock := store.backend.read(layout.GC_LOCK)) and _is_live(lock.data):
            if not told:
                progress(Event("note", f"Waiting for farm gc or fsck to finish. {_IF_KILLED}"))
                told = True
            time.sleep(0.5)
        yield lease


@contextmanager
def collecting(store: Store, progress: Progress = silent) -> Iterator[Lease]:
    """Have the store to oneself, or refuse because a writer or another collector is at work."""
    store.require_safe_writes()
    lease = Lease(store, layout.GC_LOCK)
    claim, old = lease.claim(), store.backend.read(lease.key)
    if (old and _is_live(old.data)) or not store.swap(lease.key, claim.encode(), old.tag if old else None):
        # A write whose answer was lost is sent again, and then loses to its own first try.
        winner = store.backend.read(lease.key)
        if winner is None or winner.data != claim.encode():
            raise StoreUnavailable(
                f"Another clean-up is at work on {store.url}. Try again when it has ended. {_IF_KILLED}"
            )
    with lease.kept(claim, progress):
        for info in store.records(layout.LEASES):
            stored = store.backend.read(info.key)
            if stored and _is_live(stored.data):
                raise StoreUnavailable(
                    f"A writer is at work on {store.url}. Try again when it has ended. {_IF_KILLED}"
                )
            store.backend.delete(info.key)
        yield lease
