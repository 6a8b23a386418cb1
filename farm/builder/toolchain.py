"""The TensorRT installations and GPUs that a machine offers, as the builder process finds them."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.compat.versions import runtime_title
from farm.errors import FarmError
from farm.records import CLASSIC, RTX
from farm.system.cuda import Gpu

CHILD = str(Path(__file__).absolute().parent / "child" / "__main__.py")
RUNTIMES = (CLASSIC, RTX)
_PROBE_SECONDS = 300


@dataclass(frozen=True)
class Toolchain:
    """An installation of TensorRT and Polygraphy, in an interpreter or in an image that `image_id` pins.

    `lean` tells whether it has the lean runtime, without which it builds nothing forward-compatible.
    """

    runtime: str
    version: str
    cuda: int | None = None
    python: str = "python3"
    image: str | None = None
    image_id: str | None = None
    lean: bool = False

    @property
    def title(self) -> str:
        return f"{runtime_title(self.runtime)} {self.version}{f' in {self.image}' if self.image else ''}"


def interpreters() -> list[str]:
    """This one, and those that `FARM_TOOLCHAINS` lists, each as a program or a virtual environment."""
    found = [sys.executable]
    for text in os.environ.get("FARM_TOOLCHAINS", "").replace(",", os.pathsep).split(os.pathsep):
        if text.strip():
            path = Path(text.strip()).expanduser()
            if path.is_dir():
                path /= "Scripts/python.exe" if sys.platform == "win32" else "bin/python"
            found.append(str(path.absolute()) if path.exists() else str(path))
    return list(dict.fromkeys(found))


def environment_for(python: str) -> dict[str, str]:
    """Another interpreter must not see this one's packages."""
    own = python == sys.executable
    return {
        name: value for name, value in os.environ.items() if own or name not in ("PYTHONPATH", "PYTHONHOME")
    }


def run_to_end(
    command: Sequence[str], seconds: int, environment: Mapping[str, str] | None = None
) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except OSError as error:
        raise FarmError(f"{command[0]} cannot be run ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise FarmError(f"{command[0]} gave no answer in {seconds} s") from error


def failure_of(done: "subprocess.CompletedProcess[str]") -> FarmError:
    last = done.stderr.strip().rpartition("\n")[2]
    return FarmError(last or f"{done.args[0]} ended with code {done.returncode}")


def ask(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Any:
    """Run a short command of the builder process and read its answer."""
    done = run_to_end(command, _PROBE_SECONDS, environment)
    try:
        return json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError) as error:
        raise failure_of(done) from error


def find_gpus(environment: Mapping[str, str] | None = None) -> tuple[Gpu, ...]:
    """Asked of a new process, since CUDA reads `CUDA_VISIBLE_DEVICES` only once."""
    return tuple(
        Gpu(**gpu) for gpu in ask([sys.executable, CHILD, "gpus"], {**os.environ, **(environment or {})})
    )


def find_toolchains() -> tuple[list[Toolchain], dict[str, str]]:
    """This machine's toolchains, and by interpreter what is wrong with the broken ones."""
    problems: dict[str, str] = {}

    def probe(python: str, runtime: str) -> Toolchain | None:
        try:
            found = ask([python, CHILD, "describe", runtime], environment_for(python))
        except FarmError as error:
            problems[python] = str(error)
            return None
        return Toolchain(runtime, python=python, **found) if found else None

    pythons = interpreters()
    with ThreadPoolExecutor(4) as pool:
        probes = [pool.submit(probe, python, runtime) for python in pythons for runtime in RUNTIMES]
    toolchains = [toolchain for probe in probes if (toolchain := probe.result())]
    for python in set(pythons[1:]) - {toolchain.python for toolchain in toolchains}:
        problems.setdefault(python, "it has no TensorRT")
    return toolchains, problems
