"""The loop that runs the driver's coroutines, all in the caller's thread.

It is not asyncio's, because a submit must work where that one is running already, as in a notebook, and
because gathering look-ups needs the moment at which every coroutine is waiting.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
Work = Coroutine[Any, Any, T]

_THREADS = 8
# How long an interrupted run waits for its writes, such as the records of finished builds.
_LAST_WRITES = 15.0


class Promise(Future[T]):
    """A future that a coroutine can await."""

    def __await__(self) -> Generator["Promise[T]", None, T]:
        if not self.done():
            yield self
        return self.result()


def in_background(call: Callable[[], T]) -> Promise[T]:
    promise = Promise[T]()

    def work() -> None:
        try:
            promise.set_result(call())
        except BaseException as error:
            promise.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return promise


class Loop:
    """Coroutines that await each other, threads, and look-ups that are made in bulk.

    An exception that leaves a coroutine is raised by `advance`, and does not reach those who await it.
    """

    def __init__(self) -> None:
        self._unfinished: dict[Work[Any], Promise[Any]] = {}
        self._ready: SimpleQueue[Work[Any]] = SimpleQueue()
        self._shared: dict[Hashable, Promise[Any]] = {}
        self._wanted: dict[Callable[[Any], Any], list[Any]] = defaultdict(list)
        self._threads: set[Promise[Any]] = set()
        self._writes: set[Promise[Any]] = set()
        self._slots = threading.Semaphore(_THREADS)

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    @property
    def awaits_threads(self) -> bool:
        return bool(self._threads)

    def start(self, work: Work[T]) -> Promise[T]:
        promise = self._unfinished[work] = Promise[T]()
        self._ready.put(work)
        return promise

    async def gather(self, works: Iterable[Work[T]]) -> list[T]:
        return [await promise for promise in list(map(self.start, works))]

    def once(self, key: Hashable, work: Callable[[], Work[T]]) -> Promise[T]:
        """Start the work for a key, unless that was done before."""
        if key not in self._shared:
            self._shared[key] = self.start(work())
        return self._shared[key]

    def in_bulk(self, find: Callable[[list[K]], Mapping[K, T]], item: K) -> Promise[T | None]:
        """What `find` has for an item. It is called in a thread, with all that one turn asks of it."""
        if (find, item) not in self._shared:
            self._shared[find, item] = Promise()
            self._wanted[find].append(item)
        return self._shared[find, item]

    async def in_thread(self, call: Callable[[], T], *, writes: bool = False) -> T:
        """The thread does not hold up the exit after Ctrl-C, but one that `writes` gets a while to end."""

        def when_free() -> T:
            with self._slots:
                return call()

        promise = in_background(when_free)
        self._threads.add(promise)
        self._writes.update([promise] if writes else ())
        try:
            return await promise
        finally:
            self._threads.discard(promise)
            self._writes.discard(promise)

    def advance(self, *, block: bool = False) -> None:
        """One turn: run the coroutines until all are waiting. With `block`, first wait for one to go on."""
        if block:
            self._resume(self._next())
        while not self._ready.empty() or self._wanted:
            if self._ready.empty():
                self.start(self._look_up(*self._wanted.popitem()))
            self._resume(self._ready.get())

    def close(self) -> None:
        wait(self._writes, _LAST_WRITES)
        for work in self._unfinished:
            work.close()

    def _next(self) -> Work[Any]:
        """A Ctrl-C that reaches another thread does not wake this one, which has to look for it."""
        while True:
            with suppress(Empty):
                return self._ready.get(timeout=0.2)

    def _resume(self, work: Work[Any]) -> None:
        try:
            awaited = work.send(None)
        except StopIteration as end:
            self._unfinished.pop(work).set_result(end.value)
        else:
            awaited.add_done_callback(lambda _: self._ready.put(work))

    async def _look_up(self, find: Callable[[list[K]], Mapping[K, T]], items: list[K]) -> None:
        found = await self.in_thread(lambda: find(items))
        for item in items:
            self._shared[find, item].set_result(found.get(item))
