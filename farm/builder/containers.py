"""Running the builder process in an image, through Docker or Podman."""

import csv
import io
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from farm.builder.toolchain import CHILD, RUNTIMES, Toolchain, ask, failure_of, run_to_end
from farm.compat.gpus import JETSON_CCS
from farm.errors import FarmError
from farm.system.cuda import Gpu

_PULL_SECONDS = 3600
_PACKAGE = Path(CHILD).parents[2]
_PACKAGE_INSIDE = "/opt/trt-farm-package/farm"
_CHILD_INSIDE = f"{_PACKAGE_INSIDE}/builder/child/__main__.py"


def container_engine() -> list[str]:
    """`FARM_CONTAINER_ENGINE`, a command with any options; else the first of the two that answers."""
    return shlex.split(os.environ.get("FARM_CONTAINER_ENGINE", "")) or [_working_engine()]


@cache
def _working_engine() -> str:
    for name in ("docker", "podman"):
        if (
            shutil.which(name)
            and subprocess.run([name, "info"], capture_output=True, check=False).returncode == 0
        ):
            return name
    raise FarmError("neither Docker nor Podman works here")


def _engine_says(*arguments: str) -> str:
    done = run_to_end([*container_engine(), *arguments], _PULL_SECONDS)
    if done.returncode:
        raise failure_of(done)
    return done.stdout.strip()


def image_toolchains(image: str, *, local_only: bool, gpu: Gpu | None) -> list[Toolchain]:
    """What an image holds. It is pulled once, and from then on known by its id."""
    if not local_only:
        try:
            _engine_says("pull", "--quiet", "--", image)
        except FarmError as error:
            raise FarmError(f"{error}. For an image that was built here, add --use-local-images") from error
    image_id = _engine_says("image", "inspect", "--format", "{{.Id}}", "--", image)
    answers = {runtime: ask(run_command(image_id, ["describe", runtime], gpu=gpu)) for runtime in RUNTIMES}
    if not any(answers.values()):
        raise FarmError("its python3 has no TensorRT")
    return [
        Toolchain(runtime, image=image, image_id=image_id, **found)
        for runtime, found in answers.items()
        if found
    ]


def run_command(
    image_id: str,
    arguments: Iterable[str],
    *,
    gpu: Gpu | None = None,
    options: Iterable[str] = (),
    mounts: Mapping[Path, bool] | None = None,
) -> list[str]:
    """The container has no network, and sees `mounts` (writable where true) at their own paths."""
    engine = container_engine()
    command = [*engine, "run", "--rm", "--interactive", "--pull", "never", "--network", "none", "--user", "0"]
    command += ["--security-opt", "label=disable", *options, *_mount(_PACKAGE, _PACKAGE_INSIDE, False)]
    for path, writable in (mounts or {}).items():
        command += _mount(path, str(path), writable)
    if gpu and "podman" in Path(engine[0]).name:
        command += ["--device", f"nvidia.com/gpu={'all' if gpu.cc in JETSON_CCS else gpu.uuid}"]
    elif gpu:
        command += (
            ["--runtime", "nvidia", "--env", "NVIDIA_VISIBLE_DEVICES=all"]
            if gpu.cc in JETSON_CCS
            else ["--gpus", f"device={gpu.uuid}"]
        )
    return [*command, "--entrypoint", "python3", image_id, _CHILD_INSIDE, *arguments]


def _mount(source: Path, target: str, writable: bool) -> list[str]:
    """The value is a line of CSV, so that a path may hold commas and quotes."""
    fields = [
        "type=bind",
        f"source={source.resolve()}",
        f"target={target}",
        *([] if writable else ["readonly"]),
    ]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return ["--mount", line.getvalue()]


def removal_command(name: str) -> list[str]:
    engine = container_engine()
    return [*engine, "rm", "--force", *(["--time", "0"] if "podman" in Path(engine[0]).name else []), name]
