"""A back end that lets a test act, or crash the caller, before any call."""

import threading

from farm.errors import StoreUnavailable
from farm.store.backends.base import Backend
from farm.store.store import Store

WRITES = ("write", "swap", "upload", "delete", "move", "sweep")
CLAIMS = ("leases/", "locks/")


class Killed(BaseException):
    """The process died: no handler of the product may swallow this."""


class Watched(Backend):
    """Calls `before(method, key)` ahead of every call to the back end that it wraps."""

    def __init__(self, inner, before):
        self.inner, self.before, self.url = inner, before, inner.url

    def _passed_on(name):
        def call(self, first, *args, **options):
            try:
                self.before(name, first)
            except Killed:
                # A lease is withdrawn on a thread of its own, which has nobody to tell of the death.
                if name == "delete" and first.startswith(CLAIMS):
                    raise StoreUnavailable("killed") from None
                raise
            return getattr(self.inner, name)(first, *args, **options)

        return call

    read, stream, stat, list = map(_passed_on, ("read", "stream", "stat", "list"))
    write, swap, upload, delete, move, sweep = map(_passed_on, WRITES)

    def honours_conditions(self):
        return self.inner.honours_conditions()


def watched(store, before):
    return Store(Watched(store.backend, before))


def dying(store, after):
    """A store whose process is killed after that many calls, and so cleans nothing up."""
    left, lock = [after], threading.Lock()

    def count(method, key):
        with lock:
            left[0] -= 1
            if left[0] < 0:
                # The thread that withdraws a claim has no caller to tell.
                withdrawing = method == "delete" and key.startswith(("leases/", "locks/"))
                raise StoreUnavailable("killed") if withdrawing else Killed

    return watched(store, count)


def interrupted(store, method, prefix, action):
    """A store in which `action` runs once, just before the first such call."""
    pending = [action]

    def before(called, key):
        if pending and called == method and key.startswith(prefix):
            pending.pop()()

    return watched(store, before)


def expire_claims(store):
    """What time does to the leases and the lock of killed processes."""
    for prefix in CLAIMS:
        for info in store.records(prefix):
            store.backend.write(info.key, b'{"format":1,"holder":"killed","expires":1.0}')


def snapshot(store):
    return {info.key: store.backend.read(info.key).data for info in store.backend.list("")}
