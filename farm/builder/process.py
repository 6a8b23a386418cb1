"""The builder process, seen from its parent: kept warm, and replaced after any failure."""

import json
import signal
import subprocess
import threading
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from farm.builder import containers
from farm.builder.allocator import allocator_settings
from farm.builder.cleanup import CleanupProcess
from farm.builder.log_parser import cause_in, is_transient
from farm.builder.toolchain import CHILD, Toolchain, environment_for
from farm.errors import EngineFault, FarmError, Transient
from farm.records import RTX
from farm.system.cuda import Gpu
from farm.util.masking import mask

GRAPH_FILE = "model.onnx"
ENGINE_FILE = "model.engine"
LOG_FILE = "log.txt"
_SENT_FROM_OUTSIDE = (1, 2, 9, 15)


class Builder:
    """A handle on the builder process, which runs one build or check at a time.

    `environment` holds the user's variables, and `visible` those that select the worker's GPU.
    """

    def __init__(
        self, folder: Path, gpu: Gpu | None, environment: Mapping[str, str], visible: Mapping[str, str]
    ) -> None:
        self._folder, self._gpu, self._environment, self._visible = folder, gpu, environment, visible
        self._process: subprocess.Popen[str] | None = None
        self._toolchain: Toolchain | None = None
        self._container: tuple[list[str], CleanupProcess] | None = None
        self._variables: list[tuple[str, str]] = []
        self._lock = threading.RLock()
        self._closed = False

    def call(
        self,
        toolchain: Toolchain,
        request: dict[str, Any],
        folder: Path,
        *,
        reads: Iterable[Path] = (),
        keep_warm: bool = True,
        environment: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Work in `folder`, logging to its log file. A container also sees the files in `reads`.

        A process that has failed once goes on to give different engines, so it is never used again.
        Without `keep_warm`, or with an `environment`, the request gets a new process that ends after it.
        There is no time limit here: the worker has one for the whole task, and `close` ends a call.
        """
        log = folder / LOG_FILE
        keep_warm = keep_warm and toolchain.image is None and not environment
        request = request | {
            "runtime": toolchain.runtime,
            "version": toolchain.version,
            "gpu": asdict(self._gpu) if self._gpu else None,
            "log": str(log),
        }
        with self._lock:
            running = self._process is not None and self._process.poll() is None
            if not (running and keep_warm and toolchain == self._toolchain):
                self.stop()
                self._start(toolchain, log, reads, keep_warm, environment or {})
            process = self._process
        assert process is not None
        try:
            answer = self._exchange(process, request, log)
            if "error" in answer:
                cause, transient = self._cause(log, answer["error"])
                own = answer.get("engine_fault") and "driver" not in cause.lower()
                kind = Transient if transient else EngineFault if own else FarmError
                raise kind(cause or "Polygraphy failed.")
        except BaseException:
            self.stop()
            raise
        if not keep_warm:
            self.stop()
        return dict(answer["result"])

    def _exchange(self, process: "subprocess.Popen[str]", request: object, log: Path) -> Any:
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):
            process.stdin.write(json.dumps(request) + "\n")
            process.stdin.flush()
            for line in process.stdout:
                # An interpreter's own start-up may print before the builder takes over.
                if line.startswith(('{"result"', '{"error"')):
                    return json.loads(line)
        raise self._death(process.wait(), log)

    def _cause(self, log: Path, said: str = "") -> tuple[str, bool]:
        """Why the builder failed, and whether another try may succeed.

        The log is masked first, because a secret in a line that has been shortened would be missed.
        """
        text = log.read_text(errors="replace") if log.exists() else ""
        return said or cause_in(mask(text, self._variables)), is_transient(said or cause_in(text))

    def _death(self, code: int, log: Path) -> FarmError:
        number = -code if code < 0 else code - 128 if self._container else 0
        last, transient = self._cause(log)
        if number in _SENT_FROM_OUTSIDE:
            return Transient("The builder was killed, perhaps for want of memory.")
        if number in set(signal.Signals):
            return FarmError(f"The builder crashed with {signal.Signals(number).name}. {last}".strip())
        what = "container" if self._container else "builder"
        return (Transient if transient else FarmError)(f"The {what} ended with code {code}. {last}".strip())

    def _start(
        self, toolchain: Toolchain, log: Path, reads: Iterable[Path], keep_warm: bool, own: Mapping[str, str]
    ) -> None:
        if self._closed:
            raise Transient("The worker was closed.")
        self._variables = [*self._environment.items(), *own.items()]
        settings = {
            **(allocator_settings(self._gpu is not None, self._environment) if keep_warm else {}),
            "OPENBLAS_NUM_THREADS": "1",
            **self._environment,
            **own,
            "POLYGRAPHY_USE_TENSORRT_RTX": "1" if toolchain.runtime == RTX else "0",
            "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
        }
        inherited = environment_for(toolchain.python)
        for variables in (inherited, settings):
            # It would outweigh builder.tf32, and so change the engine but not its key.
            variables.pop("NVIDIA_TF32_OVERRIDE", None)
        if toolchain.image_id:
            command, environment = self._in_container(toolchain.image_id, settings, reads), None
        else:
            command = [toolchain.python, CHILD, "serve"]
            environment = {**inherited, **settings, **self._visible}
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self._toolchain = toolchain

    def _in_container(self, image_id: str, settings: Mapping[str, str], reads: Iterable[Path]) -> list[str]:
        """Settings go through a private file, since a command line is there for all to read."""
        file, name = self._folder / "environment", f"trt-farm-{uuid.uuid4().hex[:12]}"
        file.touch(mode=0o600)
        kept = {key: value for key, value in settings.items() if key != "CUDA_VISIBLE_DEVICES"}
        file.write_text("".join(f"{key}={value}\n" for key, value in kept.items()), encoding="utf-8")
        removal = containers.removal_command(name)
        self._container = removal, CleanupProcess(removal)
        return containers.run_command(
            image_id,
            ["serve"],
            gpu=self._gpu,
            options=["--name", name, "--env-file", str(file)],
            mounts={self._folder: True} | dict.fromkeys(reads, False),
        )

    def stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()
                process.wait()
                for pipe in filter(None, (process.stdin, process.stdout)):
                    with suppress(OSError):
                        pipe.close()
            if self._container:
                (removal, cleanup), self._container = self._container, None
                subprocess.run(removal, capture_output=True, check=False)
                cleanup.dismiss()

    def close(self) -> None:
        self._closed = True
        self.stop()
