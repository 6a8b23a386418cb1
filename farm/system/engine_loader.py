"""Deserialising an engine, for checks and for deploy hosts alike.

Standard library only, for the builder process.
"""

import ctypes
import mmap
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from farm.errors import GpuError
from farm.system.tensorrt_version import import_runtime

_MAX_ERRORS = 8


class Errors:
    """The errors that TensorRT has reported.

    A logger would not do: a process has only one, perhaps another library's.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []

    def take(self) -> str:
        """All since the last time that this was asked."""
        text = " ".join(self.lines)
        self.lines.clear()
        return text or "see its log."


class LoadedEngine:
    """A deserialised engine, with the TensorRT objects that must live as long as it does.

    If TensorRT refuses the file, `engine` is None and `errors` say why.
    `severity` is the least that TensorRT prints, on stdout.
    """

    def __init__(
        self,
        path: Path,
        runtime: str,
        plugins: Iterable[Path],
        host_code: bool,
        errors: Errors,
        severity: str,
    ) -> None:
        self.trt, logger = import_runtime(runtime), _logger(runtime, severity)
        self.is_rtx = runtime == "tensorrt-rtx"
        self._config: Any = None
        self._kernels: Any = None
        for plugin in plugins:
            _load_plugin(runtime, plugin)
        errors.take()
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

    def bare_context(self) -> Any:
        """An execution context with no scratch memory, or None if TensorRT can make none."""
        return self.engine.create_execution_context(self._config or self._user_managed)

    @property
    def _user_managed(self) -> Any:
        return self.trt.ExecutionContextAllocationStrategy.USER_MANAGED

    def close(self) -> None:
        """Free everything, each object before the one that made it. Contexts must be closed first."""
        self._config = None
        self._kernels = None
        self.engine = None
        self._runtime = None


@cache
def _logger(runtime: str, severity: str) -> Any:
    """Kept for the life of the process, since TensorRT may hold on to it."""
    trt = import_runtime(runtime)
    logger = trt.Logger(getattr(trt.Logger, severity))
    if runtime == "tensorrt":
        trt.init_libnvinfer_plugins(logger, "")
    return logger


@cache
def _load_plugin(runtime: str, path: Path) -> ctypes.CDLL:
    """Load a library that registers its plugins itself, or lists them for the registry."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise GpuError(f"The plugin {path.name} cannot be loaded: {error}") from error
    if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
        import_runtime(runtime).get_plugin_registry().load_library(str(path))
    return library


@cache
def _recorder(runtime: str, errors: Errors) -> Any:
    """It is never freed, since TensorRT holds a bare pointer to it and has threads of its own."""
    trt = import_runtime(runtime)

    class Recorder(trt.IErrorRecorder):  # type: ignore[misc, name-defined]
        def report_error(self, code: Any, description: str) -> bool:
            if len(errors.lines) < _MAX_ERRORS:
                errors.lines.append(description.strip())
            return False

        def num_errors(self) -> int:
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
