"""The user's commands around a swap. Names and paths reach them only through the environment."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from farm.deploy.results import PulledEngine, PullResult
from farm.errors import BadInput, FarmError
from farm.util.deadline import TICK, Stopped

# What a shell answers for a command that it cannot find or start. So does a program that lacks a symbol.
_NOT_STARTED = (9009,) if sys.platform == "win32" else (126, 127)
_STDERR = 2
_ENDING = (signal.SIGTERM,) if sys.platform == "win32" else (signal.SIGTERM, signal.SIGHUP)


class Unhealthy(FarmError):
    """A release has failed the health check."""


class HookNotStarted(BadInput):
    """A hook could not start. Its command may be at fault, so the release is not marked as bad."""


@dataclass(frozen=True)
class Hooks:
    """The commands of `--health-check` and `--on-change`, and the seconds that a run of either may take."""

    health_check: str | None = None
    on_change: str | None = None
    timeout: float = 300
    stop: threading.Event | None = None

    @contextmanager
    def stoppable(self) -> Iterator["Hooks"]:
        """Hooks that SIGTERM or SIGHUP cuts short. The signal ends the process after the block's clean-up.

        A watch has its own `stop`, and a program's own handlers are left alone.
        """
        if self.stop or threading.current_thread() is not threading.main_thread():
            yield self
            return
        stop, received = threading.Event(), []

        def note(number: int, frame: object) -> None:
            received.append(number)
            threading.Thread(target=stop.set).start()  # this may interrupt a wait that holds the event's lock

        unhandled = [number for number in _ENDING if signal.getsignal(number) == signal.SIG_DFL]
        for number in unhandled:
            signal.signal(number, note)
        try:
            yield replace(self, stop=stop)
        finally:
            for number in unhandled:
                signal.signal(number, signal.SIG_DFL)
            if received:
                signal.raise_signal(received[0])
                sys.exit(128 + received[0])  # in a container, process 1 ignores such a signal

    def check(self, result: PullResult, models: Sequence[str], root: Path | None) -> None:
        """Run the health check once for each of `models`. Their folders, if any, lie in `root`."""
        for pulled in result.pulled:
            if self.health_check and pulled.engine.model in models:
                variables = _variables(result, pulled, models, root)
                if fault := self._run("--health-check", self.health_check, variables):
                    raise Unhealthy(f'the health check of "{pulled.engine.model}" {fault}')

    def run_on_change(self, result: PullResult, models: Sequence[str], root: Path | None) -> str | None:
        """Run `on_change` once, and say what went wrong."""
        first = next(pulled for pulled in result.pulled if pulled.engine.model in models)
        variables = _variables(result, first, models, root)
        return self._run("--on-change", self.on_change, variables) if self.on_change else None

    def _run(self, option: str, command: str, variables: dict[str, str]) -> str | None:
        # Its output goes to stderr, since stdout may be JSON.
        process = subprocess.Popen(
            command,
            shell=True,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=_STDERR,
            start_new_session=True,
        )
        ends = time.monotonic() + self.timeout
        try:
            while process.poll() is None and time.monotonic() < ends and not self._stopping():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(TICK)
        finally:
            if (code := process.poll()) is None:
                _kill(process)
        # A service manager may signal the command along with farm. That must not mark the release as bad.
        if code != 0 and self._stopping(grace=2 * TICK):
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

    def _stopping(self, grace: float = 0) -> bool:
        return bool(self.stop and self.stop.wait(grace))


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """End the shell and all that it has started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # one that hangs in the GPU's driver cannot be ended
        process.wait(5)


def _variables(
    result: PullResult, pulled: PulledEngine, changed: Sequence[str], root: Path | None
) -> dict[str, str]:
    return {
        "FARM_MODEL": pulled.engine.model,
        "FARM_ENGINE": str(pulled.path),
        "FARM_FILES": json.dumps({name: str(path) for name, path in pulled.files.items()}),
        "FARM_MODEL_DIR": str(root / pulled.engine.model) if root else "",
        "FARM_ENGINES": json.dumps({each.engine.model: str(each.path) for each in result.pulled}),
        "FARM_CHANGED": ",".join(changed),
        "FARM_MANIFEST": result.manifest,
        "FARM_SEQUENCE": str(result.sequence or ""),
    }
