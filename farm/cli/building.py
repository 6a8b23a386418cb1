"""The options that `models`, `plan`, `submit` and `build` share."""

import dataclasses
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from farm.cli import common, notes
from farm.cli.common import Outcome
from farm.driver.options import SubmitOptions


def _option(kind: Any, text: str, *names: str, **more: Any) -> Any:
    return Annotated[kind, Option(*names, help=text, **more)]


def _flag(name: str, text: str) -> Any:
    return _option(bool, text, name)


WHAT = {
    "models": _option(list[str], "all, names, globs, or an .onnx file or address.", "--models", "-m"),
    "jobs": common.Jobs,
    "precision": _option(list[str] | None, "Only these precisions, like fp16,fp8."),
    "batch_size": _option(int | None, "The batch size to optimise for."),
    "static_batch": _option(bool | None, "Fix the batch size, or not.", "--static-batch/--dynamic-batch"),
    "static_shape": _option(bool | None, "Fix the other sizes, or not.", "--static-shape/--dynamic-shape"),
    "settings": _option(list[str] | None, "A setting of a Python job file.", "--set", metavar="NAME=VALUE"),
    "dims": _option(list[str] | None, "The range of a named dimension.", "--dim", metavar="NAME=MIN,OPT,MAX"),
}
PLAN = {
    **WHAT,
    "targets": _option(list[str] | None, "Only these targets.", "--targets", "-t"),
    "variant": _option(str | None, "A name for these shapes. Default: one made from the options."),
    "store": common.Store,
    "channel": common.Channel,
    "api_key": common.ApiKey,
    "onnx_dir": _option(Path | None, "A folder that already holds the hub's or S3's graphs."),
    "trt_forward_compatible": _option(bool, "By default, build engines that later TensorRTs load."),
    "trt_same_cc_compatible": _option(bool, "By default, build engines for every GPU of the same CC."),
    "upgrade": _flag("--upgrade", "Move partial versions to the newest TensorRT found."),
    "rebuild": _flag("--rebuild", "Build even what is cached."),
    "tune": _option(
        bool | None, "Publish the fastest of several builds, or the plain one.", "--tune/--no-tune"
    ),
    "compilation_mode": _option(
        str, "auto takes a local toolchain, else an image.", metavar="auto|container|python"
    ),
    "image": _option(str | None, "The container image for targets that name none."),
    "use_local_images": _flag("--use-local-images", "Do not pull images."),
    "trust": common.Trust,
}
RUN = {
    "env_file_path": _option(Path | None, "A file of NAME=VALUE lines for the builder."),
    "timeout": _option(str, "The time limit of one task, such as a build with its download and upload."),
    "concurrency": _option(int | None, "At most this many builds at once."),
    "require_check": common.RequireCheck,
    "allow_partial": _flag("--allow-partial", "Publish a model's good builds even if others failed."),
    "prune": _flag("--prune", "Drop these models' slots that no job file asks for."),
    "allow": notes.Allow,
    "labels": notes.Labels,
    "message": notes.Message,
    "single_writer": common.SingleWriter,
    "sign_key": common.SignKey,
}
ADDRESS = {"address": _option(str | None, "A running Ray cluster: HEAD:6379, http://HEAD:8265, or auto.")}
CLUSTER = {
    **ADDRESS,
    "wait": _option(str, "How long to wait for a node that an autoscaler can supply."),
    "detach": _flag("--detach", "Let the cluster run the submit; --address is its dashboard."),
}


def with_options(*groups: dict[str, Any]) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    """Give a command that takes `**options` these options, with the defaults of `SubmitOptions`."""
    defaults = {field.name: field.default for field in dataclasses.fields(SubmitOptions)} | {
        "models": ["all"]
    }

    def decorate(command: Callable[..., Outcome]) -> Callable[..., Outcome]:
        keyword = inspect.Parameter.KEYWORD_ONLY
        command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(name, keyword, default=defaults.get(name), annotation=kind)
                for group in groups
                for name, kind in group.items()
            ]
        )
        return command

    return decorate


@contextmanager
def interruptible() -> Iterator[None]:
    """Tidy up after SIGTERM, as a CI system sends it, just as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
