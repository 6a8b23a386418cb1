"""The two ways from a driver to its gateway: pipes to a child process, and a cluster's dashboard."""

import itertools
import pickle
import queue
import shlex
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import farm
from farm.cluster.connection import host_and_port, joining_environment, own_runtime_env, python_calling, route
from farm.cluster.jobs import HEAD_SILENCE, JobServer
from farm.cluster.protocol import HEARTBEAT_SECONDS, Command, Ended, Joined, Report, from_line
from farm.errors import FarmError, Transient
from farm.util.backoff import Backoff
from farm.worker.worker import drain

_GATEWAY = python_calling("farm.cluster.gateway", "*sys.argv[1:]")
_CLOSE_SECONDS = 15.0
_JOB_STARTS_WITHIN = 180.0
_CHILD_SILENCE = 300
# How long to try to join from a machine that may not be a node. Ray itself would try for a minute.
_UNSURE_JOIN = 7
_RESUME = "Finished builds are cached, and the same command goes on from them."


class Link(ABC):
    """A driver's line to its gateway. The last of its `reports` is always an `Ended`."""

    def __init__(self) -> None:
        self.reports: queue.SimpleQueue[Report] = queue.SimpleQueue()
        self._joined, self._ended = threading.Event(), threading.Event()
        self._next = 0

    @abstractmethod
    def send(self, command: Command) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Return when the workers have stopped, or have had their time to."""

    def _report(self, report: Report) -> None:
        if not self._ended.is_set():
            self.reports.put(report)
        if isinstance(report, Joined | Ended):
            (self._joined if isinstance(report, Joined) else self._ended).set()

    def _read(self, line: bytes) -> bool:
        """Whether the line was a new one of the gateway's."""
        parsed = from_line(line)
        if parsed is None or parsed[0] < self._next:
            return False
        self._next = parsed[0] + 1
        for report in parsed[1]:
            self._report(report)
        return True

    def _in_background(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._report(Ended(str(error) if isinstance(error, FarmError) else f"Ray failed: {error!r}"))

        threading.Thread(target=guarded, daemon=True).start()


class ProcessLink(Link):
    """Pipes to a gateway on this machine, which ends when they close. `title` names its Ray in errors."""

    def __init__(
        self,
        arguments: Iterable[str],
        environment: Mapping[str, str],
        title: str,
        join_error: str | None = None,
    ) -> None:
        super().__init__()
        self._join_error = join_error
        self._title, self._log = title, tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *_GATEWAY, *arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        self._in_background(self._listen)
        self._in_background(self._watch)

    def _watch(self) -> None:
        """It counts seconds and reads no clock, so a suspended driver loses no time."""
        seen, silent = self._next, 0
        while not self._ended.wait(1):
            seen, silent = self._next, silent + 1 if seen == self._next else 0
            join_error = None if self._joined.is_set() else self._join_error
            if silent >= (_UNSURE_JOIN if join_error else _CHILD_SILENCE):
                self._report(
                    Ended(join_error or f"No message has come from {self._title} for {silent} s.\n{_RESUME}")
                )
                self._process.kill()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines, self._log:
            for line in lines:
                self._read(line)
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        if self._joined.is_set():
            self._report(
                Ended(f"The connection to {self._title} was lost, as when its head node ends.\n{_RESUME}")
            )
        else:
            self._report(Ended(f"Ray ended before it had joined {self._title}: {last}"))

    def send(self, command: Command) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(pickle.dumps([command]))
            self._process.stdin.flush()

    def close(self) -> None:
        assert self._process.stdin
        # Closing the pipe is not enough, since a process that the caller has forked holds it open too.
        self.send(("close", ()))
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(2 * _CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class JobLink(Link):
    """A gateway that runs as a job on the head node. Commands are uploaded to it, and its log is its reports.

    Secrets travel among the commands, which the job removes as it reads them, and never in its settings.
    """

    def __init__(self, dashboard: str, head: str | None) -> None:
        super().__init__()
        self._server, self._head = JobServer(dashboard), head
        self._name = f"farm-gateway-{uuid.uuid4().hex[:12]}"
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._last_call, self._started = time.monotonic(), threading.Event()
        self._in_background(self._listen)
        self._in_background(self._upload)

    def _report(self, report: Report) -> None:
        joined = isinstance(report, Joined) and report.address
        if joined and self._head and host_and_port(joined)[1] != host_and_port(self._head)[1]:
            report = Ended(
                f"The dashboard at {self._server.address} belongs to the cluster at {joined}, not to "
                f"{self._head}.\nGive that cluster's dashboard:  --address http://HEAD:PORT",
                bad_input=True,
            )
        super()._report(report)

    def _listen(self) -> None:
        command = ["python", *_GATEWAY, "job", self._name, farm.__version__]
        try:
            self._server.start(self._name, shlex.join(command))
        finally:
            self._started.set()
        while not self._ended.is_set():
            with suppress(Transient):
                self._follow()
            if time.monotonic() - self._last_call > (
                HEAD_SILENCE if self._joined.is_set() else _JOB_STARTS_WITHIN
            ):
                raise FarmError(
                    f"The connection to the cluster at {self._server.address} was lost, as when its head "
                    f"node ends.\n{_RESUME}"
                )
            self._ended.wait(0.2)

    def _follow(self) -> None:
        """A stream gives no sign when its job has ended, so it is opened only once the gateway has joined.

        Before that, and whenever the stream fails, the whole log is fetched.
        """
        state = self._server.state(self._name)
        if self._joined.is_set() and not state.ended:
            with suppress(FarmError):
                self._read_log(self._server.follow(self._name, state.node))
        if state.status == "pending" or self._ended.is_set():
            return
        output = self._server.output(self._name)
        self._read_log(output.encode().splitlines(keepends=True))
        if state.ended and self._joined.is_set():
            raise FarmError(f"The job {self._name} was ended on the cluster ({state.status}).\n{_RESUME}")
        if state.ended:
            last = (output.strip() or state.message).rpartition("\n")[2]
            raise FarmError(
                f"The head node could not run farm: {last}\n"
                f"Install trt-farm[cluster] {farm.__version__} in the `python` with which it started Ray."
            )

    def _read_log(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if self._read(line):
                self._last_call = time.monotonic()
            if self._ended.is_set():
                return

    def _upload(self) -> None:
        """An empty batch tells the job that its driver is alive.

        Settings and tasks hold secrets, which must not stay on the head if the job ends before it reads them.
        """
        self._joined.wait()
        for number in itertools.count():
            batch = drain(self._commands, HEARTBEAT_SECONDS)
            if self._ended.is_set():
                return
            package = f"{self._name}-{number}.zip"
            # Until the link ends, which `_listen` sees to when the head stays silent.
            for _ in Backoff(sys.maxsize, stop=self._ended):
                with suppress(Transient):
                    if any(name in ("configure", "start") for name, _ in batch):
                        self._server.let_expire(package)
                    self._server.upload(package, pickle.dumps(batch, protocol=5))
                    break
            if ("close", ()) in batch:
                return

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def close(self) -> None:
        self.send(("close", ()))
        closed = self._joined.is_set() and not self._ended.is_set() and self._ended.wait(_CLOSE_SECONDS)
        self._ended.set()
        self._joined.set()
        if not closed and self._started.wait(_CLOSE_SECONDS):
            with suppress(FarmError):
                self._server.stop(self._name, HEARTBEAT_SECONDS)


def connect(address: str) -> Link:
    way = route(address)
    if way.dashboard:
        return JobLink(way.dashboard, way.head)
    environment = joining_environment() | own_runtime_env(str(way.head))
    return ProcessLink(["node", str(way.head)], environment, f"the cluster at {address}", way.join_error)
