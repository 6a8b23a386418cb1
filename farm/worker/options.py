"""The options of a submit that its driver and its workers follow, wherever they run."""

from dataclasses import dataclass
from typing import Annotated

from farm.errors import BadInput
from farm.store import layout
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.options import Channel, Noting, RequiringCheck, SingleWriter, Waiving
from farm.util.options import Option, one_of, values_of
from farm.util.text import parse_duration

COMPILATION_MODES = ("auto", "container", "python")
DEFAULT_WAIT = "15m"
Wait = Annotated[str | float, Option("How long to wait for a node that an autoscaler can supply.")]


def _switch(name: str) -> tuple[str]:
    return (f"--{name}/--no-{name}",)


@dataclass(frozen=True, kw_only=True)
class RunOptions(RequiringCheck, Waiving, Noting):
    """How a submit builds and publishes. It holds no secret and no path, so it can go to any node."""

    channel: Channel = DEFAULT_CHANNEL
    trt_forward_compatible: Annotated[
        bool,
        Option("By default, build engines that later TensorRTs load.", _switch("trt-forward-compatible")),
    ] = False
    trt_same_cc_compatible: Annotated[
        bool,
        Option("By default, build engines for every GPU of the same CC.", _switch("trt-same-cc-compatible")),
    ] = False
    upgrade: Annotated[bool, Option("Move partial versions to the newest TensorRT found.")] = False
    rebuild: Annotated[bool, Option("Build even what is cached.")] = False
    tune: Annotated[
        bool | None, Option("Publish the fastest of several builds, or the plain one.", _switch("tune"))
    ] = None

    compilation_mode: Annotated[
        str, Option("auto takes a local toolchain, else an image.", metavar="|".join(COMPILATION_MODES))
    ] = "auto"
    image: Annotated[str | None, Option("The container image for targets that name none.")] = None
    use_local_images: Annotated[bool, Option("Do not pull images.")] = False
    wait: Wait = DEFAULT_WAIT
    timeout: Annotated[
        str | float, Option("The time limit of one task, such as a build with its download and upload.")
    ] = "4h"
    concurrency: Annotated[int | None, Option("At most this many builds at once.")] = None

    allow_partial: Annotated[bool, Option("Publish a model's good builds even if others failed.")] = False
    prune: Annotated[bool, Option("Drop these models' slots that no job file asks for.")] = False
    single_writer: SingleWriter = False

    def __post_init__(self) -> None:
        layout.channel_key(self.channel)
        if self.concurrency is not None and self.concurrency < 1:
            raise BadInput(f"--concurrency {self.concurrency}: must be 1 or more.")
        # Reading these refuses a wrong value before anything is downloaded.
        _ = self.check_level, self.mode, self.wait_seconds, self.timeout_seconds, self.note, self.allowed

    @property
    def mode(self) -> str:
        return one_of("--compilation-mode", self.compilation_mode, COMPILATION_MODES)

    @property
    def wait_seconds(self) -> float:
        return parse_duration(self.wait)

    @property
    def timeout_seconds(self) -> float:
        return parse_duration(self.timeout)

    def for_nodes(self) -> "RunOptions":
        """These options alone, without the paths and secrets that a subclass adds."""
        return RunOptions(**values_of(self, RunOptions))
