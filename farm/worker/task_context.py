"""What one task has to work with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from farm.builder.process import Builder
from farm.builder.toolchain import Toolchain
from farm.graph.info import Source
from farm.graph.sources.resolve import materialise
from farm.records import Blob
from farm.store.backends.retry import patiently
from farm.store.layout import blob_key
from farm.store.store import Store, describe_file
from farm.system.cuda import Gpu
from farm.util.progress import Event, Progress
from farm.worker.tasks import RunSettings


@dataclass(frozen=True)
class TaskContext:
    """`folder` is the task's own. It calls `free` when it no longer needs the builder or the GPU."""

    settings: RunSettings
    store: Store
    builder: Builder
    toolchain: Toolchain
    gpu: Gpu | None
    folder: Path
    progress: Progress
    free: Callable[[], None]

    def graph(self, source: Source) -> Path:
        token = self.settings.token
        return patiently(lambda: materialise(source, token=token, store=self.store, progress=self.progress))

    def fetch(self, blob: Blob, name: str) -> Path:
        patiently(lambda: self.store.get_file(blob.sha256, self.folder / name))
        return self.folder / name

    def upload(self, path: Path, name: str) -> Blob:
        blob = describe_file(path)

        def attempt() -> Blob:
            done = 0

            def sent(count: int) -> None:
                nonlocal done
                done += count
                self.progress(Event("upload", name, done, blob.size))

            self.store.backend.adopt(blob_key(blob.sha256), path, sent)
            return blob

        return patiently(attempt)
