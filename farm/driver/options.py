"""The options of plan, submit and build."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from farm.config.registry import JobPaths
from farm.config.shapes import Assignments
from farm.store.channels import DEFAULT_CHANNEL
from farm.store.signing import KeyPath
from farm.util.progress import Progress, silent

Names = str | Iterable[str] | None
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class SubmitOptions:
    """Each field is the command-line option of its name; `settings` is `--set` and `dims` is `--dim`."""

    models: Names | os.PathLike[str] = "all"
    jobs: JobPaths = None
    targets: Names = None
    precision: Names = None
    store: PathLike | None = None
    channel: str = DEFAULT_CHANNEL
    address: str | None = None
    api_key: str | None = field(default=None, repr=False)
    onnx_dir: PathLike | None = None

    batch_size: int | None = None
    static_batch: bool | None = None
    static_shape: bool | None = None
    settings: Assignments = None
    dims: Assignments = None
    variant: str | None = None

    trt_forward_compatible: bool = False
    trt_same_cc_compatible: bool = False
    upgrade: bool = False
    rebuild: bool = False

    compilation_mode: str = "auto"
    image: str | None = None
    use_local_images: bool = False
    env_file_path: PathLike | None = None
    wait: str | float = "15m"
    timeout: str | float = "4h"
    concurrency: int | None = None
    detach: bool = False

    allow_partial: bool = False
    prune: bool = False
    require_check: str | None = None
    single_writer: bool = False
    sign_key: KeyPath | None = None
    trust: KeyPath | Iterable[KeyPath] | None = None
    progress: Progress = silent
