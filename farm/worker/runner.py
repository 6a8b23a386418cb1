"""The loop that opens seats, hands them tasks, and tries again after passing faults."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from farm.compat.cuda import Gpu
from farm.planner.demand import Demand, Node
from farm.planner.dispatch import Dispatcher, Ticket
from farm.util.progress import Event, Progress
from farm.worker.errands import Errands
from farm.worker.pool import LEAST_WAIT, TICK, Pool
from farm.worker.seat import Done, Freed, Lost, Message, Ready
from farm.worker.supply import may_come, no_node_for
from farm.worker.tasks import Result, Task

ATTEMPTS = 3
# How long an interrupted run waits for the records of its finished builds.
_LAST_WRITES = 15.0
# A seat that takes longer than this to open is probably held by another job: look elsewhere too.
_OPENS_WITHIN = 15.0


@dataclass
class _Seat:
    """`working` is the task that has the builder; `tickets` also has those that are uploading."""

    node: Node
    with_gpu: bool
    opened: float
    ready: bool = False
    gpu: Gpu | None = None
    working: str | None = None
    tickets: dict[str, Ticket[Task]] = field(default_factory=dict)
    last_graph: str = ""


class Runner:
    """`finished` hears each task's last result, and may add further tasks, at once or after `errands`."""

    def __init__(
        self,
        pool: Pool,
        finished: Callable[[Task, Result], None],
        *,
        wait: float,
        most: int | None,
        progress: Progress,
    ) -> None:
        self._pool, self._finished, self._progress = pool, finished, progress
        self._wait, self._most = wait, most
        self._dispatcher: Dispatcher[Task] = Dispatcher()
        self._seats: dict[int, _Seat] = {}
        self._numbers = count()
        self.errands = Errands()
        # Faults in a row on each node, why seats there did not open, and since when a demand has had none.
        self._strikes: Counter[str] = Counter()
        self._broken: dict[tuple[str, bool], list[str]] = {}
        self._starving: dict[Demand, float] = {}

    def add(self, ticket: Ticket[Task]) -> None:
        self._dispatcher.add(ticket)

    def run(self) -> None:
        try:
            self._loop()
        finally:
            self.errands.finish(_LAST_WRITES)

    def _loop(self) -> None:
        while self._is_busy() or self.errands.pending:
            nodes = self._pool.nodes()
            alive = {node.id for node in nodes}
            for number in [number for number, seat in self._seats.items() if seat.node.id not in alive]:
                self._hear(number, Lost("Its node left the cluster."))
            usable = self._usable(nodes)
            self._assign({node.id for node in usable})
            self._give_up(nodes)
            self._release_idle({node.id for node in usable})
            self._open_seats(usable)
            for number, message in self._pool.messages(TICK) if self._is_busy() else ():
                if number in self._seats:
                    self._hear(number, message)
            self.errands.collect(0 if self._is_busy() else TICK)

    def _is_busy(self) -> bool:
        return bool(self._dispatcher.waiting()) or any(seat.tickets for seat in self._seats.values())

    def _could_take(self, demand: Demand, node: Node, with_gpu: bool) -> bool:
        if len(self._broken.get((node.id, with_gpu), ())) >= ATTEMPTS:
            return False
        return any(self._dispatcher.fits(demand, node, gpu) for gpu in (node.gpus if with_gpu else [None]))

    def _takers(self, demand: Demand, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if self._could_take(demand, node, bool(demand.ccs))]

    def _usable(self, nodes: list[Node]) -> list[Node]:
        """A node that keeps failing, as with a full disk, rests while sounder ones can do its work."""

        def needed(node: Node) -> bool:
            sounder = [other for other in nodes if self._strikes[other.id] < self._strikes[node.id]]
            return any(
                self._takers(d, [node]) and not self._takers(d, sounder) for d in self._dispatcher.waiting()
            )

        return [node for node in nodes if self._strikes[node.id] < ATTEMPTS - 1 or needed(node)]

    def _assign(self, usable: set[str]) -> None:
        for number, seat in self._seats.items():
            # One task may upload while the next builds; more would only fill the disk.
            free = seat.ready and seat.working is None and len(seat.tickets) < 2 and seat.node.id in usable
            if free and (ticket := self._dispatcher.take(seat.node, seat.gpu, seat.last_graph)):
                toolchain = ticket.demand.toolchain_on(seat.node)
                assert toolchain is not None
                ticket.attempts += 1
                seat.working, seat.last_graph = ticket.task.id, ticket.graph
                seat.tickets[ticket.task.id] = ticket
                self._pool.start(number, ticket.task, toolchain, min(ticket.memory, seat.node.memory))

    def _give_up(self, nodes: list[Node]) -> None:
        now, waiting = time.monotonic(), self._dispatcher.waiting()
        self._starving = {demand: since for demand, since in self._starving.items() if demand in waiting}
        for demand in waiting:
            if any(s.ready and self._dispatcher.fits(demand, s.node, s.gpu) for s in self._seats.values()):
                self._starving.pop(demand, None)
                continue
            takers, coming = self._takers(demand, nodes), may_come(demand, self._pool)
            if (takers or coming) and not self._has_room() and any(s.tickets for s in self._seats.values()):
                self._starving.pop(demand, None)
                continue
            if coming and demand not in self._starving:
                self._progress(Event("note", f"Waiting for the autoscaler: {demand.describe()}."))
            waited = now - self._starving.setdefault(demand, now)
            if takers and waited > max(self._wait, LEAST_WAIT):
                cause = f"Other jobs held every seat with {demand.describe()}. To wait longer:  --wait"
                self._abandon(demand, Result(error=cause, unschedulable=True))
            elif not takers and not (coming and waited < self._wait):
                self._abandon(demand, self._why_not(demand, nodes))

    def _why_not(self, demand: Demand, nodes: list[Node]) -> Result:
        for node, _ in demand.offers(nodes):
            if causes := self._broken.get((node.id, bool(demand.ccs))):
                return Result(error=f"No seat could be opened on {node.name}: {causes[-1]}")
        return no_node_for(demand, self._pool)

    def _abandon(self, demand: Demand, result: Result) -> None:
        self._starving.pop(demand, None)
        for ticket in self._dispatcher.drop(demand):
            self._finished(ticket.task, result)

    def _release_idle(self, usable: set[str]) -> None:
        """On a host with mixed GPUs a seat on the wrong one is kept, so that the next gets another."""
        waiting = self._dispatcher.waiting()
        for number, seat in list(self._seats.items()):
            if seat.tickets or (seat.with_gpu and self.errands.pending):  # a check may be about to come
                continue
            wanted = (self._could_take(demand, seat.node, seat.with_gpu) for demand in waiting)
            if seat.node.id not in usable or not any(wanted):
                self._pool.release(number)
                del self._seats[number]

    def _open_seats(self, nodes: Sequence[Node]) -> None:
        unmet, now = Counter(self._dispatcher.waiting()), time.monotonic()
        taken = Counter((seat.node.id, seat.with_gpu) for seat in self._seats.values())

        def claim(node: Node, with_gpu: bool) -> bool:
            demand = next((d for d in +unmet if self._could_take(d, node, with_gpu)), None)
            unmet.subtract([demand] if demand else [])
            return demand is not None

        for seat in self._seats.values():
            if not seat.ready and now - seat.opened < _OPENS_WITHIN:
                claim(seat.node, seat.with_gpu)
            elif seat.ready and seat.working is None:
                unmet.subtract([d for d in +unmet if self._dispatcher.fits(d, seat.node, seat.gpu)][:1])
        # The node with the fewest seats gets the next.
        kinds = {bool(demand.ccs) for demand in +unmet}
        places = sorted((taken[n.id, g], index, g) for g in kinds for index, n in enumerate(nodes))
        while places and self._has_room():
            seats, index, with_gpu = heapq.heappop(places)
            node = nodes[index]
            if seats < self._pool.seats_on(node, with_gpu) and claim(node, with_gpu):
                number = next(self._numbers)
                self._seats[number] = _Seat(node, with_gpu, now)
                self._pool.open(number, node, with_gpu)
                heapq.heappush(places, (seats + 1, index, with_gpu))
        self._pool.ask_for(+unmet if self._has_room() else {})

    def _has_room(self) -> bool:
        """`most` counts seats that work or may; one that sits on the wrong GPU does not count."""
        waiting = self._dispatcher.waiting()
        return self._most is None or self._most > sum(
            bool(seat.tickets)
            or not seat.ready
            or any(self._dispatcher.fits(d, seat.node, seat.gpu) for d in waiting)
            for seat in self._seats.values()
        )

    def _hear(self, number: int, message: Message) -> None:
        seat = self._seats[number]
        if isinstance(message, Event):
            self._progress(message)
        elif isinstance(message, Ready):
            seat.ready, seat.gpu = True, message.gpu
            self._broken.pop((seat.node.id, seat.with_gpu), None)
        elif isinstance(message, Freed):
            self._free(seat, message.task)
        elif isinstance(message, Done):
            self._end(seat, message.task, message.result)
        else:
            if not seat.ready:
                self._broken.setdefault((seat.node.id, seat.with_gpu), []).append(message.cause)
            self._pool.release(number)
            del self._seats[number]
            for task in list(seat.tickets):
                self._end(seat, task, Result(error=message.cause, retry=True))

    def _free(self, seat: _Seat, task: str) -> None:
        if seat.working == task:
            seat.working = None
            self._dispatcher.release(seat.node, seat.tickets[task])

    def _end(self, seat: _Seat, task: str, result: Result) -> None:
        self._free(seat, task)
        ticket = seat.tickets.pop(task)
        self._strikes[seat.node.id] = self._strikes[seat.node.id] + 1 if result.retry else 0
        if not result.retry:
            self._finished(ticket.task, result)
        elif ticket.attempts < ATTEMPTS:
            self._progress(Event("warning", f"{ticket.task.name}: {result.error} Trying again."))
            self._dispatcher.add(ticket)
        else:
            self._finished(ticket.task, replace(result, error=f"{result.error} (tried {ATTEMPTS} times)"))
