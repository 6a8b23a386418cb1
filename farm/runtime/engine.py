"""An engine that is called like a function."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.errors import BadInput
from farm.records import CLASSIC, RTX, Entry, Profile, Tensor
from farm.runtime.cuda import current, stream_handle
from farm.runtime.scratch import Scratch
from farm.store.metadata import read_metadata
from farm.util.extras import require

if TYPE_CHECKING:
    from farm.runtime.executor import Executor
    from farm.runtime.program import Program

log = logging.getLogger(__name__)

_RTX_MAGIC = b"vtrt"


class Engine:
    """An engine file, loaded on a GPU. `farm.load` makes one from a store.

    `entry` tells the graph's own types; all else is read from the engine. Calls take their place in
    the order of `stream`. With `warm=False`, RTX compiles its kernels at the first call, not here;
    with `specialize`, it compiles more for each new shape. Any thread may call it; calls take turns.
    """

    def __init__(
        self,
        path: str | Path,
        entry: Entry | None = None,
        *,
        gpu: int = 0,
        stream: object = None,
        scratch: Scratch | None = None,
        kernel_cache: str | Path | None = None,
        plugins: Sequence[str | Path] = (),
        files: Mapping[str, Path] | None = None,
        allow_host_code: bool = False,
        cuda_graphs: bool = True,
        specialize: bool = False,
        warm: bool = True,
    ) -> None:
        require("runtime", "numpy", "ml_dtypes", "cuda")
        self.path = Path(path).absolute()
        self.entry = entry
        self.name = entry.model if entry else self.path.name
        if not allow_host_code and (plugins or (entry and entry.built_for.host_code)):
            raise BadInput(
                f"{self.name}: loading this engine runs native code that came with it. "
                "If you trust its source, pass allow_host_code=True."
            )
        if scratch is not None and not isinstance(scratch, Scratch):
            raise BadInput(f"scratch={scratch!r} is no scratch buffer. Pass a farm.Scratch().")
        self.gpu = gpu
        self.stream = stream
        self.scratch = scratch or Scratch()
        self.files = dict(files or {})
        self.used_kernel_cache = False
        self._stream_handle = None if stream is None else stream_handle(stream)
        self._runtime = entry.built_for.runtime if entry else _runtime_of(self.path)
        embedded = entry is not None and entry.built_for.embeds_plugins
        self._plugins = [] if embedded else [Path(plugin).absolute() for plugin in plugins]
        self._kernel_cache = _read_kernel_cache(kernel_cache)
        self._allow_host_code = allow_host_code
        self._cuda_graphs = cuda_graphs
        self._specialize = specialize
        self._warm = warm
        self._lock = threading.Lock()
        self._loaded: tuple[Program, Executor] | None = None
        self.load()

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._signature.outputs

    @property
    def profiles(self) -> tuple[Profile, ...]:
        return self._signature.profiles

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What the graph says of itself, like its class names."""
        return read_metadata(self.entry, self.files)

    @property
    def loaded(self) -> bool:
        return self._loaded is not None

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Run on inputs given by name, and return new arrays by name.

        If any input is a torch or CuPy array on the GPU, so are the outputs; else they are NumPy's.
        """
        if inputs is not None:
            if not isinstance(inputs, Mapping):
                example = ", ".join(f'"{tensor.name}": ...' for tensor in self.inputs)
                raise BadInput(f"{self.name}: inputs go by name, as keywords or like engine({{{example}}}).")
            if twice := named.keys() & inputs.keys():
                raise BadInput(f'{self.name}: input "{min(twice)}" is given twice.')
            named.update(inputs)
        checked = self._signature.check(named, self.gpu)
        with self._lock, current(self.gpu):
            if self._loaded is None:
                raise BadInput(f"{self.name}: the engine is unloaded. Call its load() first.")
            return self._loaded[1].run(checked, self._stream_handle)

    def __getitem__(self, part: str) -> "Engine":
        raise BadInput(f'"{self.name}" is one graph, and has no part "{part}". Call it as it is.')

    def _until_replayed(
        self, inputs: Mapping[str, Any], soil: Callable[[int, int], None]
    ) -> Iterator[dict[str, Any]]:
        """For a check: each answer up to one from a CUDA graph. `soil` gets the scratch before each."""
        from farm.runtime.cuda_graphs import CAPTURE_AT_CALL

        assert self._loaded is not None
        with current(self.gpu):
            self._loaded[1].forget_graphs()
        for _ in range(CAPTURE_AT_CALL + 1):
            soil(self.scratch._memory.address, self.scratch.size)
            yield self(inputs)

    def hold(self) -> AbstractContextManager["Engine"]:
        """A block in which the engine stays on one release. Only with `watch=True` does it ever change."""
        return nullcontext(self)

    def load(self) -> None:
        """Put the engine on the GPU, unless it is there."""
        from farm.runtime.executor import Executor
        from farm.runtime.program import Program

        with self._lock, current(self.gpu), ExitStack() as resources:
            if self._loaded:
                return
            program = Program(
                self.path,
                self._runtime,
                plugins=self._plugins,
                allow_host_code=self._allow_host_code,
                built_by=self.entry.built_for.version if self.entry else None,
            )
            resources.callback(program.close)
            self._signature = program.signature(self.name, self.entry)
            if program.is_rtx:
                self.used_kernel_cache = program.configure_rtx(self._kernel_cache, self._specialize)
            executor = Executor(
                program, self._signature, self.gpu, self.scratch, cuda_graphs=self._cuda_graphs
            )
            resources.callback(executor.close)
            if self._warm:
                executor.warm()
            self._release = weakref.finalize(self, _release, resources.pop_all(), self.gpu, os.getpid())
            self._loaded = program, executor

    def unload(self) -> None:
        """Wait for the calls under way and free the GPU's memory. Compiled kernels stay, for `load`."""
        with self._lock, current(self.gpu):
            if self._loaded:
                program, executor = self._loaded
                self._loaded = None
                executor.close()
                self._kernel_cache = program.kernel_cache()
                self._release()

    def __enter__(self) -> "Engine":
        self.load()
        return self

    def __exit__(self, *exception: object) -> None:
        self.unload()

    def __repr__(self) -> str:
        return f"<Engine {self.name}, {f'on GPU {self.gpu}' if self.loaded else 'unloaded'}>"


def _release(resources: ExitStack, gpu: int, owner: int) -> None:
    if os.getpid() == owner:  # CUDA cannot be used after a fork
        with current(gpu):
            resources.close()


def _runtime_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return RTX if file.read(len(_RTX_MAGIC)) == _RTX_MAGIC else CLASSIC
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}.") from error


def _read_kernel_cache(path: str | Path | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        log.warning("The kernel cache %s cannot be read, so kernels are compiled: %s", path, error.strerror)
        return None
