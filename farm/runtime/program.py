"""An engine's weights and kernels on the GPU."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.compat.versions import LEAN
from farm.errors import GpuError
from farm.records import CLASSIC, RTX, Entry, Range, Tensor
from farm.runtime.signature import EngineSignature
from farm.system.engine_loader import Errors, LoadedEngine
from farm.system.tensorrt_version import MODULES, installed_runtimes
from farm.util.extras import require

log = logging.getLogger(__name__)

_PACKED = ("int4", "float4_e2m1fn")


class _ErrorsByThread(Errors, threading.local):
    """Engines that run in different threads must not get each other's errors."""


_errors = _ErrorsByThread()
last_errors = _errors.take


class Program(LoadedEngine):
    """A deserialised engine, from which execution contexts are made."""

    def __init__(
        self,
        path: Path,
        runtime: str,
        *,
        plugins: Sequence[Path],
        allow_host_code: bool,
        built_by: str | None,
    ) -> None:
        if runtime == CLASSIC and LEAN in installed_runtimes():
            runtime = LEAN
        require("rtx" if runtime == RTX else "tensorrt", MODULES[runtime])
        # TensorRT prints on stdout, which belongs to the application.
        super().__init__(path, runtime, plugins, allow_host_code, _errors, "ERROR", built_by)
        if self.engine is None:
            raise GpuError(f"TensorRT cannot load {path}: {last_errors()}")
        for warning in self.warnings:
            log.warning("%s: TensorRT warns: %s", path, warning)

    def signature(self, model: str, entry: Entry | None) -> EngineSignature:
        """The tensors as the engine reports them, with the graph's types where `entry` has them."""
        source = {t.name: t.source_dtype for t in (*entry.inputs, *entry.outputs)} if entry else {}
        found = self.describe(entry.model_dump(include={"profiles"})["profiles"] if entry else ())
        inputs, outputs = (
            tuple(
                Tensor(**each, source_dtype=source.get(each["name"], each["dtype"])) for each in found[kind]
            )
            for kind in ("inputs", "outputs")
        )
        for tensor in (*inputs, *outputs):
            if tensor.dtype in _PACKED or not self._is_linear(tensor.name):
                raise GpuError(
                    f'"{tensor.name}" has a packed or vectorised layout, which no array can stand for.'
                )
        profiles = tuple({name: Range(**sizes) for name, sizes in each.items()} for each in found["profiles"])
        return EngineSignature(model, inputs, outputs, profiles)

    def _is_linear(self, name: str) -> bool:
        if hasattr(self.trt, "TensorFormat"):
            return bool(self.engine.get_tensor_format(name) == self.trt.TensorFormat.LINEAR)
        # The lean bindings lack that type.
        return "linear" in self.engine.get_tensor_format_desc(name).lower()

    def configure_rtx(self, kernel_cache: bytes | None = None, specialize: bool = False) -> bool:
        accepted = super().configure_rtx(kernel_cache, specialize)
        if kernel_cache and not accepted:
            log.warning("The kernel cache does not fit here, so kernels are compiled: %s", last_errors())
        return accepted

    def create_context(self, scratch: tuple[int, int]) -> Any:
        context = self.new_context(scratch)
        if context is None:
            raise GpuError(f"TensorRT cannot prepare the engine: {last_errors()}")
        return context
