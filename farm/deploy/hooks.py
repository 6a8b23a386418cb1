"""The user's commands around a swap. Names and paths reach them only through the environment."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from farm.deploy.names import on_disk
from farm.deploy.results import PulledModel
from farm.errors import BadInput, FarmError
from farm.util.deadline import TICK, Stopped

_WINDOWS = sys.platform == "win32"
# What a shell answers for a command that it cannot find or start. So does a program that lacks a symbol.
_NOT_STARTED = (9009,) if _WINDOWS else (126, 127)
_LONGEST_VARIABLE = 32_000 if _WINDOWS else 131_000
_STDERR = 2
_ENDING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# The hook tells the guard its process group. The guard kills that if the pipe closes with no further line,
# as it does when farm is killed.
_GUARD = 'read group && { read done || kill -s KILL -- "-$group"; }'
_GUARDED = 'echo $$ >&0; exec /bin/sh -c "$0" </dev/null'


class Unhealthy(FarmError):
    """Some files have failed the health check. With an `engine`, it is that one which does not load."""

    def __init__(self, message: str, engine: str | None = None) -> None:
        super().__init__(message)
        self.engine = engine


class HookNotStarted(BadInput):
    """A hook could not start. Its command may be at fault, so the release is not marked as bad."""


@contextmanager
def stoppable(stop: threading.Event | None) -> Iterator[threading.Event]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into an event for the block. The signal takes effect after it.

    A watch has its own `stop`, and a program's own handlers are left alone.
    """
    event, received = stop or threading.Event(), []

    def note(number: int, frame: object) -> None:
        received.append(number)
        threading.Thread(target=event.set).start()  # this may interrupt a wait that holds the event's lock

    defaults = (signal.SIG_DFL, signal.default_int_handler)
    ending = _ENDING if threading.current_thread() is threading.main_thread() else ()
    before = {
        number: signal.signal(number, note) for number in ending if signal.getsignal(number) in defaults
    }
    try:
        yield event
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
            sys.exit(128 + received[0])  # in a container, process 1 ignores such a signal


@dataclass(frozen=True)
class Hooks:
    """The commands of `--health-check` and `--on-change`, and the seconds that a run of either may take."""

    health_check: str = ""
    on_change: str = ""
    timeout: float = 300

    def check(
        self, changed: Sequence[PulledModel], models: Sequence[PulledModel], stop: threading.Event
    ) -> None:
        """Run the health check once for each model that has changed."""
        common = _about_release(changed, models)
        for model in changed:
            if fault := self._run("--health-check", self.health_check, common | _about(model), stop):
                raise Unhealthy(f'the health check of "{model.chosen.name}" {fault}')

    def announce(
        self, changed: Sequence[PulledModel], models: Sequence[PulledModel], stop: threading.Event
    ) -> None:
        """Run `on_change` once."""
        variables = _about_release(changed, models) | _about(changed[0])
        done = f"The new files of {', '.join(model.chosen.name for model in changed)} are in place"
        try:
            fault = self._run("--on-change", self.on_change, variables, stop)
        except HookNotStarted as error:  # a watch must go on
            raise FarmError(f"{done}, but {error}") from None
        if fault:
            raise FarmError(f"{done}, but --on-change {fault}. The next pull runs it again.")

    def _run(self, option: str, command: str, variables: dict[str, str], stop: threading.Event) -> str | None:
        """Say what went wrong, if anything."""
        ends = time.monotonic() + self.timeout
        with _environment(variables) as environment, _started(command, environment) as process:
            while (code := process.poll()) is None and time.monotonic() < ends and not stop.is_set():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(TICK)
        # A service manager may signal the command along with farm. That must not mark the release as bad.
        if code != 0 and stop.wait(2 * TICK):
            raise Stopped
        if code is None:
            return f"did not end in {self.timeout:g} s (--hook-timeout)"
        if code in _NOT_STARTED:
            raise HookNotStarted(
                f"{option} exited with {code}: the shell cannot start `{command}`, or it lacks a library or "
                "a symbol. Check its path, its mode and its output."
            )
        if code < 0:
            return f"was ended by signal {-code}"
        return f"exited with {code}" if code else None


@contextmanager
def _started(command: str, environment: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """A shell that ends with the block, with all that it has started. Its output goes to stderr."""
    with ExitStack() as stack:
        if sys.platform == "win32":
            process = subprocess.Popen(
                command, shell=True, env=environment, stdin=subprocess.DEVNULL, stdout=_STDERR
            )
        else:
            guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, start_new_session=True)
            stack.callback(guard.communicate, b"\n")
            words = ["/bin/sh", "-c", _GUARDED, command]
            process = subprocess.Popen(
                words, env=environment, stdin=guard.stdin, stdout=_STDERR, start_new_session=True
            )
        stack.callback(_kill, process)
        yield process


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is not None:
        return
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # one that hangs in the GPU's driver cannot be ended
        process.wait(5)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """A value that is too long for the system goes into a file, which `NAME_FILE` names."""
    with ExitStack() as stack:
        environment = os.environ | variables
        for name, value in variables.items():
            environment.pop(f"{name}_FILE", None)  # this pull may run in a hook of another
            if len(data := os.fsencode(value)) > _LONGEST_VARIABLE:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), name)
                path.write_bytes(data)
                environment |= {name: "", f"{name}_FILE": str(path)}
        yield environment


def _paths(paths: Mapping[str, Path]) -> str:
    """With no escapes, a path has the same bytes here as on the disk, whatever the locale."""
    return json.dumps({on_disk(name): str(path) for name, path in paths.items()}, ensure_ascii=False)


def _about(model: PulledModel) -> dict[str, str]:
    origin = model.chosen.origin
    return {
        "FARM_MODEL": on_disk(model.chosen.name),
        "FARM_ENGINE": str(model.parts[0].path),
        "FARM_PARTS": _paths({p.engine.part_name: p.path for p in model.parts if model.chosen.has_parts}),
        "FARM_FILES": _paths(model.files),
        "FARM_MODEL_DIR": str(model.folder or ""),
        "FARM_MANIFEST": origin.manifest,
        "FARM_SEQUENCE": str(origin.sequence or ""),
    }


def _about_release(changed: Sequence[PulledModel], models: Sequence[PulledModel]) -> dict[str, str]:
    return {
        "FARM_ENGINES": _paths({part.engine.model: part.path for model in models for part in model.parts}),
        "FARM_CHANGED": on_disk(",".join(model.chosen.name for model in changed)),
    }
