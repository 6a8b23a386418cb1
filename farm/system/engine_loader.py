"""Deserialising an engine, for checks and for deploy hosts alike.

Standard library only, for the builder process.
"""

import mmap
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from farm.errors import GpuError
from farm.system.plugins import load_plugin
from farm.system.tensorrt_version import import_runtime
from farm.system.tensors import describe_engine

_MAX_ERRORS = 8
_OTHER_DEVICE = re.compile(r"different models of devices|multiprocessors|deadlock", re.IGNORECASE)
_OLDEST_API = (8, 6)
_SIZED_SCRATCH_SINCE = (10, 1)
# In these releases the bindings began to read a shape tensor's range through a new function.
_SHAPE_VALUES_CHANGED = ((9, 0), (10, 11))


class Errors:
    """The errors that TensorRT has reported, and its warnings that an engine was built on another GPU.

    A logger would not do for errors: a process has only one, perhaps another library's.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.warnings: list[str] = []

    def take(self) -> str:
        """The errors since the last call, as one text."""
        text = " ".join(self.lines)
        self.lines.clear()
        return text or "see its log."


class LoadedEngine:
    """A deserialised engine, with the TensorRT objects that must live as long as it does.

    If TensorRT refuses the file, `engine` is None and `errors` say why. `severity` is the least that
    TensorRT prints, on stdout. An engine with `host_code` may run in a runtime that it embeds, which
    has only the functions of the version that it was `built_by`. If that is unknown, the oldest is assumed.
    """

    def __init__(
        self,
        path: Path,
        runtime: str,
        plugins: Iterable[Path],
        host_code: bool,
        errors: Errors,
        severity: str,
        built_by: str | None = None,
    ) -> None:
        self.trt = import_runtime(runtime)
        self.is_rtx = runtime == "tensorrt-rtx"
        self._installed = self._api = _release(self.trt.__version__)
        if not self.is_rtx and self._installed < _OLDEST_API:
            raise GpuError(
                f"farm runs engines with TensorRT 8.6 or newer, and this is {self.trt.__version__}. "
                "Get the file with farm.pull, and load it with TensorRT's own API."
            )
        if host_code and not self.is_rtx:
            self._api = min(self._installed, _release(built_by) if built_by else _OLDEST_API)
        self._config: Any = None
        self._kernels: Any = None
        logger = _logger(runtime, severity, errors)
        for plugin in plugins:
            load_plugin(runtime, plugin)
        errors.take()
        errors.warnings.clear()
        try:
            self._runtime = self.trt.Runtime(logger)
        except TypeError as error:  # how the bindings report a null result
            raise GpuError(f"{runtime} cannot start on this GPU and driver.") from error
        self._runtime.error_recorder = _recorder(runtime, errors)
        if host_code:
            self._runtime.engine_host_code_allowed = True
        try:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                self.engine = self._runtime.deserialize_cuda_engine(data)
        except (OSError, ValueError) as error:
            raise GpuError(f"{path} cannot be read: {error}") from error
        self.warnings = list(dict.fromkeys(errors.warnings))

    @property
    def borrows_scratch(self) -> bool:
        """Whether contexts work in memory that they are given. Before TensorRT 10.1, each has its own."""
        return self.is_rtx or self._api >= _SIZED_SCRATCH_SINCE

    @property
    def scratch_size(self) -> int:
        """The bytes of a context's scratch memory; 0 if the bindings cannot ask the embedded runtime."""
        if self.borrows_scratch:
            return int(self.engine.device_memory_size_v2)
        return int(getattr(self.engine, "device_memory_size", 0))

    def weights_size(self) -> int | None:
        """None where TensorRT does not tell."""
        if self._api != self._installed or not hasattr(self.engine, "get_engine_stat"):
            return None
        return max(int(self.engine.get_engine_stat(self.trt.EngineStat.TOTAL_WEIGHTS_SIZE)), 0) or None

    def describe(self, profiles: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
        """Its tensors and profiles. Recorded `profiles` supply ranges that an older runtime cannot give."""
        same = bisect(_SHAPE_VALUES_CHANGED, self._api) == bisect(_SHAPE_VALUES_CHANGED, self._installed)
        return describe_engine(self.trt, self.engine, None if same else profiles)

    def configure_rtx(self, kernel_cache: bytes | None = None, specialize: bool = False) -> bool:
        """Give RTX a cache for the kernels of all contexts. Tells whether it accepted `kernel_cache`."""
        self._config = self.engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(self._user_managed)
        # RTX's own default, LAZY, specialises kernels on background threads, where 1.4 can crash. With
        # either way of specialising, 1.4 can also reuse a kernel made for sizes of 1 on larger ones.
        strategies = self.trt.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.EAGER if specialize else strategies.NONE
        self._config.dynamic_shapes_kernel_specialization_strategy = strategy
        self._kernels = self._config.create_runtime_cache()
        accepted = bool(kernel_cache and self._kernels.deserialize(kernel_cache))
        if kernel_cache and not accepted:
            self._kernels.reset()
        self._config.set_runtime_cache(self._kernels)
        return accepted

    def kernel_cache(self) -> bytes | None:
        """The kernels that RTX has been given or has compiled so far."""
        data = None if self._kernels is None else self._kernels.serialize()
        return None if data is None else bytes(data)

    def new_context(self, scratch: tuple[int, int]) -> Any:
        """An execution context, or None if TensorRT can make none. `scratch` is an address and a size."""
        arguments = [self._config or self._user_managed] if self.borrows_scratch else []
        context = self.engine.create_execution_context(*arguments)
        if context is not None and self.borrows_scratch:
            context.set_device_memory(*scratch)
        if context is not None and not self.is_rtx:
            # Polygraphy builds with detailed profiling, which would slow every call.
            context.nvtx_verbosity = self.trt.ProfilingVerbosity.NONE
        return context

    @property
    def _user_managed(self) -> Any:
        return self.trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def close(self) -> None:
        """Free everything, each object before the one that made it. Contexts must be closed first."""
        self._config = None
        self._kernels = None
        self.engine = None
        self._runtime = None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


@cache
def _logger(runtime: str, severity: str, errors: Errors) -> Any:
    """Kept for the life of the process, since TensorRT may hold on to it."""
    trt = import_runtime(runtime)
    printer = trt.Logger(getattr(trt.Logger, severity))
    if runtime == "tensorrt-rtx":
        return printer

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, level: Any, text: str) -> None:
            if level == trt.ILogger.WARNING and _OTHER_DEVICE.search(text):
                errors.warnings.append(text.strip())
            printer.log(level, text)

    logger = Logger()
    if runtime == "tensorrt":  # the lean runtime has no plugins of its own
        trt.init_libnvinfer_plugins(logger, "")
    return logger


@cache
def _recorder(runtime: str, errors: Errors) -> Any:
    """It is never freed, since TensorRT holds a bare pointer to it and has threads of its own."""
    trt = import_runtime(runtime)

    class Recorder(trt.IErrorRecorder):  # type: ignore[misc, name-defined]
        def report_error(self, code: Any, description: str) -> bool:
            if len(errors.lines) < _MAX_ERRORS:
                errors.lines.append(description.strip())
            return False

        def get_num_errors(self) -> int:
            return len(errors.lines)

        def get_error_code(self, index: int) -> Any:
            return trt.ErrorCodeTRT.UNSPECIFIED_ERROR

        def get_error_desc(self, index: int) -> str:
            return errors.lines[index]

        def has_overflowed(self) -> bool:
            return False

        def clear(self) -> None:
            errors.lines.clear()

    return Recorder()


def output_allocator(
    trt: Any, reserve: Callable[[int], int], notify: Callable[[tuple[int, ...]], None]
) -> Any:
    """For an output whose shape depends on the data: `reserve` gives the address of so many bytes."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return reserve(size)

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            notify(tuple(shape))

    return Allocator()
