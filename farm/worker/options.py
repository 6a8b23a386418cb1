"""The options of a submit that its driver and its workers follow, wherever they run."""

from dataclasses import dataclass, fields
from typing import TypeVar, get_args

from farm.errors import BadInput
from farm.records import Level
from farm.store import layout
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.step_notes import Causes, Labels, StepNote, clean_causes
from farm.util.text import parse_duration, suggest

COMPILATION_MODES = ("auto", "container", "python")
T = TypeVar("T", bound=str)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a submit builds and publishes. It holds no secret and no path, so it can go to any node.

    Each field is the command-line option of its name; `labels` is `--label`.
    """

    channel: str = DEFAULT_CHANNEL
    trt_forward_compatible: bool = False
    trt_same_cc_compatible: bool = False
    upgrade: bool = False
    rebuild: bool = False
    tune: bool | None = None

    compilation_mode: str = "auto"
    image: str | None = None
    use_local_images: bool = False
    wait: str | float = "15m"
    timeout: str | float = "4h"
    concurrency: int | None = None

    allow_partial: bool = False
    prune: bool = False
    require_check: str | None = None
    single_writer: bool = False
    labels: Labels = None
    message: str | None = None
    allow: Causes = None

    def __post_init__(self) -> None:
        layout.channel_key(self.channel)
        if self.concurrency is not None and self.concurrency < 1:
            raise BadInput(f"--concurrency {self.concurrency}: must be 1 or more.")
        # Reading these refuses a wrong value before anything is downloaded.
        _ = self.check_level, self.mode, self.wait_seconds, self.timeout_seconds, self.note, self.allowed

    @property
    def mode(self) -> str:
        return _one_of("--compilation-mode", self.compilation_mode, COMPILATION_MODES)

    @property
    def check_level(self) -> Level | None:
        levels: tuple[Level, ...] = get_args(Level)
        return _one_of("--require-check", self.require_check, levels) if self.require_check else None

    @property
    def wait_seconds(self) -> float:
        return parse_duration(self.wait)

    @property
    def timeout_seconds(self) -> float:
        return parse_duration(self.timeout)

    @property
    def note(self) -> StepNote:
        return StepNote.parse(self.labels, self.message)

    @property
    def allowed(self) -> frozenset[str]:
        return clean_causes(self.allow)

    def for_nodes(self) -> "RunOptions":
        """These options alone, without the paths and secrets that a subclass adds."""
        return RunOptions(**{field.name: getattr(self, field.name) for field in fields(RunOptions)})


def _one_of(option: str, value: str, choices: tuple[T, ...]) -> T:
    for choice in choices:
        if value.lower() == choice:
            return choice
    raise BadInput(f'{option} "{value}" is not one of its choices. {suggest(value, choices)}')
