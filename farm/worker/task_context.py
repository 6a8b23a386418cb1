"""What one task has to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from farm.builder.process import Builder
from farm.builder.toolchain import Toolchain
from farm.errors import Transient
from farm.graph.info import Source
from farm.graph.sources.resolve import materialise
from farm.records import Blob
from farm.store.layout import blob_key
from farm.store.store import Store, describe_file
from farm.system.cuda import Gpu
from farm.util.progress import Progress
from farm.worker.settings import RunSettings


@dataclass(frozen=True)
class Upload:
    """A file that is to be stored at `key`. Its progress is shown under `name`, if it has one."""

    key: str
    path: str
    blob: Blob
    name: str | None


@dataclass(frozen=True)
class TaskContext:
    """What a worker lends to one task: the store, its builder process, its GPU and a folder.

    `chosen` is the toolchain, for a task that requires one. The task calls `free` when it no longer
    needs the builder or the GPU, so that the next one can start while it uploads.
    """

    settings: RunSettings
    store: Store
    builder: Builder
    chosen: Toolchain | None
    gpu: Gpu | None
    folder: Path
    progress: Progress
    free: Callable[[], None]
    uploads: list[Upload] = field(default_factory=list)

    @property
    def toolchain(self) -> Toolchain:
        assert self.chosen is not None, "the task requires no runtime"
        return self.chosen

    def graph(self, source: Source) -> Path:
        return materialise(source, token=self.settings.token, store=self.store, progress=self.progress)

    def require_unchanged(self, source: Source, graph: Path) -> None:
        """A result from other bytes must not be kept under this source's hash."""
        if source.is_local and self.graph(source) != graph:
            raise Transient(f"{source.address} changed while it was being read.")

    def fetch(self, blob: Blob, name: str, *, private: bool = False) -> Path:
        self.store.get_file(blob.sha256, self.folder / name, private=private)
        return self.folder / name

    def upload(self, path: Path, name: str | None, *, private: bool = False) -> Blob:
        """Have a file of the task's folder uploaded when `run` has returned, and before its record counts."""
        blob = describe_file(path)
        self.uploads.append(Upload(blob_key(blob.sha256, private=private), str(path), blob, name))
        return blob
