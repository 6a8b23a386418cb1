"""The process that is connected to Ray for a driver, and does there what the driver tells it.

Ray ends a process that loses its head node, reads its settings only once, and joins one cluster at a
time. So the user's own program never joins: this runs as its child, or as a job on the cluster.

Its arguments are `local FOLDER HOME`, `node ADDRESS` or `job NAME VERSION`.
"""

import itertools
import json
import logging
import os
import pickle
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import farm
from farm.cluster import local_head
from farm.cluster.autoscaler import Bundle, NodeRequests
from farm.cluster.connection import RUNTIME_ENV, explain_refusal
from farm.cluster.nodes import NodeRegistry
from farm.cluster.protocol import (
    HEARTBEAT_SECONDS,
    ClusterView,
    Command,
    Ended,
    Joined,
    Relayed,
    Report,
    to_line,
)
from farm.cluster.ray_internals import take_package
from farm.cluster.workers import ActorSet
from farm.errors import BadInput, FarmError
from farm.planner.requirements import Requirements
from farm.scheduler.pool import TICK
from farm.worker.settings import RunSettings
from farm.worker.worker import drain

# A job ends when its driver has sent nothing for this long, since the driver may have been killed.
_DRIVER_SILENCE = 120.0
_CLOSE_SECONDS = 12.0


class Gateway:
    """Carries out a driver's commands, which are its public methods and those of its `ActorSet`."""

    def __init__(self, ray: Any, home: str | None, wake: Callable[[], None]) -> None:
        self._ray, self._wake = ray, wake
        self._actors, self._requests = ActorSet(ray, home, wake), NodeRequests(ray)
        self._registry: NodeRegistry | None = None
        self._view, self._reports = ClusterView(), list[Report]()

    def obey(self, command: Command) -> None:
        name, arguments = command
        getattr(self if hasattr(self, name) else self._actors, name)(*arguments)

    def configure(self, settings: RunSettings) -> None:
        self._settings = settings

    def open(self, worker: int, node: str | None, cpus: int, gpus: int) -> None:
        self._actors.open(worker, self._settings, node, cpus, gpus)

    def probe(self, needs: list[Requirements]) -> None:
        self._registry = self._registry or NodeRegistry(
            self._ray, self._settings, lambda event: self._reports.append(Relayed(None, event)), self._wake
        )
        self._registry.expect(needs)

    def ask_for(self, wanted: Mapping[Bundle, int]) -> None:
        self._requests.wanted = wanted

    def reports(self) -> list[Report]:
        """What has happened since the last call."""
        self._requests.update()
        if self._registry and (view := self._registry.view()) != self._view:
            self._view = view
            self._reports.append(view)
        reports, self._reports = self._reports, []
        return [*reports, *(Relayed(worker, message) for worker, message in self._actors.messages())]

    def shut_down(self) -> None:
        self._actors.close()
        self.ask_for({})
        self._requests.update()


def _from_pipe() -> Iterator[list[Command]]:
    """Through a file of its own, which the processes that Ray starts do not inherit."""
    with os.fdopen(os.dup(0), "rb") as pipe, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def _from_packages(job: str) -> Iterator[list[Command]]:
    for number in itertools.count():
        deadline = time.monotonic() + _DRIVER_SILENCE
        while (data := take_package(f"{job}-{number}.zip")) is None:
            if time.monotonic() > deadline:
                raise FarmError(
                    f"The cluster stopped this run after {_DRIVER_SILENCE:g} s with no message from this "
                    "machine, as when it sleeps or loses its network.\n"
                    "Finished builds are cached, and the same command goes on from them. "
                    "A submit that does not need this machine:  --detach"
                )
            time.sleep(0.05)
        yield pickle.loads(data)


class _Session:
    """One run of the gateway's process, from joining Ray to its exit."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._inbox: queue.SimpleQueue[Command | Exception | None] = queue.SimpleQueue()
        self._joined = False
        # Whatever Ray prints goes to the log.
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def send(self, reports: list[Report]) -> None:
        with suppress(OSError):
            self._out.write(to_line(next(self._numbers), reports))
            self._out.flush()

    def listen(self, batches: Iterator[list[Command]]) -> None:
        def read() -> None:
            try:
                for command in itertools.takewhile(
                    lambda c: c[0] != "close", itertools.chain.from_iterable(batches)
                ):
                    self._inbox.put(command)
                self._inbox.put(EOFError())
            except Exception as error:
                self._inbox.put(error)
            # With the head gone, a call to Ray can hold the main thread for a minute.
            time.sleep(_CLOSE_SECONDS if self._joined else 0)
            self.exit()

        threading.Thread(target=read, daemon=True).start()

    def join(self, address: str) -> Any:
        import ray

        runtime_env = json.loads(os.environ.pop(RUNTIME_ENV, "null"))
        try:
            ray.init(
                address=address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR
            )
        except Exception as error:
            raise explain_refusal(address, error) from error
        self._joined = True
        self.send([Joined(ray.get_runtime_context().gcs_address)])
        return ray

    def serve(self, ray: Any, home: str | None) -> None:
        gateway, sent = Gateway(ray, home, lambda: self._inbox.put(None)), time.monotonic()
        try:
            while True:
                for item in filter(None, drain(self._inbox, TICK)):
                    if isinstance(item, Exception):
                        raise item
                    gateway.obey(item)
                if (reports := gateway.reports()) or time.monotonic() - sent > HEARTBEAT_SECONDS:
                    self.send(reports)
                    sent = time.monotonic()
        except EOFError:
            return
        finally:
            with suppress(Exception):
                gateway.shut_down()

    def exit(self) -> NoReturn:
        if self._folder:
            local_head.stop(self._folder)
        os._exit(0)


def main(mode: str, *arguments: str) -> NoReturn:
    session, ended = _Session(arguments[0] if mode == "local" else None), Ended()
    try:
        if mode == "job":
            name, version = arguments
            if version != farm.__version__:
                raise BadInput(
                    f"The cluster has trt-farm {farm.__version__}, and this machine has {version}.\n"
                    "Install the same release on both."
                )
            ray = session.join("auto")
            session.listen(_from_packages(name))
        else:
            # Listening first, so that the end of the driver also ends a slow start.
            session.listen(_from_pipe())
            ray = session.join(local_head.start() if mode == "local" else arguments[0])
        session.serve(ray, home=arguments[1] if mode == "local" else None)
    except FarmError as error:
        ended = Ended(str(error), isinstance(error, BadInput))
    except Exception as error:
        traceback.print_exc()
        ended = Ended(f"Ray failed: {type(error).__name__}: {error}".strip())
    session.send([ended])
    session.exit()
