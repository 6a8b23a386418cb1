"""One context of an engine, run through the CUDA driver alone, as any toolchain can."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from farm.builder.child.gpu import CudaDevice
from farm.errors import EngineFault
from farm.system.engine_loader import Errors, LoadedEngine, output_allocator
from farm.system.tensors import numpy_name

# Memory full of this byte is NaN in every float type.
DIRT = 0xFF
# By output, its shape, the name of its type and its bytes.
Answer = dict[str, tuple[list[int], str, bytes]]
_errors = Errors()


def load_engine(request: dict[str, Any], host_code: bool) -> LoadedEngine:
    built_for = request.get("built_for", {})
    plugins = [] if built_for.get("embeds_plugins") else list(map(Path, request["plugins"]))
    path, version = Path(request["engine"]), built_for.get("version")
    return LoadedEngine(path, request["runtime"], plugins, host_code, _errors, "WARNING", version)


@dataclass
class _Output:
    """An output's place. If its shape depends on the data, an allocator fills this in as the engine runs."""

    shape: tuple[int, ...]
    address: int = 0
    size: int = -1
    allocator: Any = None


class EngineRunner:
    """The only holder of one context of an engine, so that `close` frees it even while a traceback lives."""

    def __init__(self, loaded: LoadedEngine, gpu: CudaDevice) -> None:
        self._loaded, self._trt, self._gpu = loaded, loaded.trt, gpu
        self._context: Any = None
        self._on_host: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}
        self._scratch = (0, 0)
        self.device_memory = 0

    @property
    def _engine(self) -> Any:
        return self._loaded.engine

    def prepare(self, path: Path, resources: ExitStack, kernels: bytes | None = None) -> None:
        self._expect(self._engine is not None, "load the engine")
        if self._loaded.is_rtx:
            # Check, time and cache the kernels that `farm.load` runs: the general ones, for every shape.
            self._loaded.configure_rtx(kernels)
        size = self._loaded.scratch_size
        if self._loaded.borrows_scratch:
            self._scratch = self._gpu.allocate(size, resources), size
        self.renew_context()
        # Where TensorRT does not tell the size of the weights, the file is the nearest measure.
        self.device_memory = (self._loaded.weights_size() or path.stat().st_size) + size

    def with_new_context(self) -> "EngineRunner":
        """Another runner of the engine, which shares this one's scratch memory."""
        other = EngineRunner(self._loaded, self._gpu)
        other._scratch = self._scratch
        other.renew_context()
        return other

    def renew_context(self) -> None:
        self.close()  # TensorRT 8.6 gives a profile to one context at a time
        self._context = self._loaded.new_context(self._scratch)
        self._expect(self._context is not None, "prepare the engine")

    def bind(self, case: dict[str, Any], buffers: ExitStack) -> None:
        if (profile := case["profile"]) != self._context.active_optimization_profile:
            selected = self._context.set_optimization_profile_async(profile, self._gpu.stream)
            self._expect(selected, f"select profile {profile}")
        inputs, outputs = (
            self._names(self._trt.TensorIOMode.INPUT),
            self._names(self._trt.TensorIOMode.OUTPUT),
        )
        if set(inputs) != set(case["inputs"]):
            raise RuntimeError(f"The engine takes {inputs}, and was given {list(case['inputs'])}.")
        for name, given in case["inputs"].items():
            self._bind_input(name, Path(given["path"]), tuple(given["shape"]), buffers)
        try:
            inferred = not self._context.infer_shapes()
        except RuntimeError:
            inferred = False
        self._expect(inferred, "work out the shapes of the outputs")
        for name in outputs:
            self._bind_output(name, buffers)

    def _bind_input(self, name: str, path: Path, shape: tuple[int, ...], buffers: ExitStack) -> None:
        data, size = np.fromfile(path, np.uint8), self._size(name, shape)
        if data.nbytes != size:
            raise RuntimeError(f'Input "{name}" {list(shape)} takes {size} bytes, not {data.nbytes}.')
        self._expect(self._context.set_input_shape(name, shape), f'take {list(shape)} for input "{name}"')
        if self._lives_on_host(name):
            self._on_host[name], address = data, data.ctypes.data
        else:
            address = self._gpu.allocate(size, buffers)
            self._gpu.upload(address, data)
        self._expect(self._context.set_tensor_address(name, address), f'take input "{name}"')

    def _bind_output(self, name: str, buffers: ExitStack) -> None:
        output = _Output(tuple(self._context.get_tensor_shape(name)))

        def reserve(size: int) -> int:
            if size > output.size:
                output.address, output.size = self._gpu.allocate(size, buffers), size
            return output.address

        if any(extent < 0 for extent in output.shape):
            output.allocator = output_allocator(self._trt, reserve, partial(setattr, output, "shape"))
            accepted = self._context.set_output_allocator(name, output.allocator)
        else:
            size = self._size(name, output.shape)
            if self._lives_on_host(name):
                self._on_host[name] = np.empty(size, np.uint8)
                output.address = self._on_host[name].ctypes.data
            else:
                output.address = self._gpu.allocate(size, buffers)
            accepted = self._context.set_tensor_address(name, output.address)
        self._outputs[name] = output
        self._expect(accepted, f'place output "{name}"')

    def enqueue(self) -> None:
        self._expect(self._context.execute_async_v3(self._gpu.stream), "run the engine")

    def replay(self, case: dict[str, Any], buffers: ExitStack) -> Callable[[], None]:
        """A function that runs `case` as a deploy host runs a repeated call: if it can, as a CUDA graph."""
        self.bind(case, buffers)
        self.enqueue()
        if not self._may_be_captured():
            return self.enqueue
        replay = self._gpu.capture(self.enqueue)
        if replay is None:  # the attempt may have left the context half-way through a call
            self.renew_context()
            self.bind(case, buffers)
            self.enqueue()
        return replay or self.enqueue

    def _may_be_captured(self) -> bool:
        if any(output.allocator or name in self._on_host for name, output in self._outputs.items()):
            return False
        if self._loaded.is_rtx:
            return bool(self._context.is_stream_capturable(self._gpu.stream))
        return self._loaded.borrows_scratch

    def layer_times(self, runs: int) -> dict[str, list[float]]:
        """Each layer's milliseconds in each run of the bound case. The context is closed afterwards."""
        times: dict[str, list[float]] = defaultdict(list)

        class Profiler(self._trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times[name].append(milliseconds)

        self._context.profiler = profiler = Profiler()
        try:
            for _ in range(runs):
                self.enqueue()
                self._gpu.wait()
        finally:
            self.close()
            del profiler  # TensorRT holds a bare pointer to it
        return times

    def soil(self) -> None:
        """Fill the scratch memory and the outputs, as another engine or an earlier call may have."""
        self._gpu.fill(*self._scratch, DIRT)
        for name, output in self._outputs.items():
            if not output.allocator and name not in self._on_host:
                self._gpu.fill(output.address, self._size(name, output.shape), DIRT)

    def answer(self) -> Answer:
        self._gpu.wait()
        answer = {}
        for name, output in self._outputs.items():
            if (data := self._on_host.get(name)) is None:
                data = np.empty(self._size(name, output.shape), np.uint8)
                self._gpu.download(output.address, data)
            answer[name] = (
                list(output.shape),
                numpy_name(self._engine.get_tensor_dtype(name)),
                data.tobytes(),
            )
        return answer

    def save_kernels(self, path: str) -> bool:
        data = self._loaded.kernel_cache()
        if data is not None:
            Path(path).write_bytes(data)
        return data is not None

    def close(self) -> None:
        self._context = None

    def _names(self, mode: Any) -> list[str]:
        names = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        return [name for name in names if self._engine.get_tensor_mode(name) == mode]

    def _size(self, name: str, shape: tuple[int, ...]) -> int:
        return math.ceil(math.prod(shape) * float(self._engine.get_tensor_dtype(name).itemsize))

    def _lives_on_host(self, name: str) -> bool:
        return bool(self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST)

    def _expect(self, done: bool, action: str) -> None:
        if not done:
            raise EngineFault(f"TensorRT cannot {action}: {_errors.take()}")
