"""Run an engine on given inputs in the toolchain that built it, and time it."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from farm.builder.child.gpu import CudaDevice
from farm.errors import EngineFault
from farm.system.engine_loader import Errors, LoadedEngine
from farm.system.tensors import describe_engine, numpy_name

_WARM_UP_SECONDS, _WARM_UP_RUNS = 0.2, 20
_TIMED_SECONDS, _TIMED_RUNS = 1.8, 1000
_errors = Errors()


def run_engine(request: dict[str, Any]) -> dict[str, Any]:
    """Run every case on device 0. Errors have TensorRT's or CUDA's words.

    request: {runtime, engine, host_code, plugins, cases: [{profile, inputs: {name: {path, shape}}}],
              timed_case, out, kernel_cache}
    result:  {cases: [{name: {path, shape, dtype}}], latency_ms: {median, p99}, device_memory, kernel_cache,
              signature: {inputs, outputs, profiles}}

    The files of tensors hold raw bytes in C order, in the engine's types.
    """
    out = Path(request["out"])
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        gpu = CudaDevice(resources)
        path, plugins = Path(request["engine"]), map(Path, request["plugins"])
        loaded = LoadedEngine(path, request["runtime"], plugins, request["host_code"], _errors, "WARNING")
        runner = _EngineRunner(loaded, gpu)
        resources.callback(runner.close)
        runner.prepare(path, resources)
        cases = []
        for index, case in enumerate(request["cases"]):
            with ExitStack() as buffers:
                runner.bind(case, buffers)
                runner.enqueue()
                cases.append(runner.save_outputs(out, index))
        cached = bool(request["kernel_cache"]) and runner.save_kernels(request["kernel_cache"])
        latency = None
        if cases:
            runner.bind(request["cases"][request["timed_case"]], resources)
            runner.enqueue()
            # A deploy host replays a repeated call as a CUDA graph, so that is what is timed.
            replay = gpu.capture(runner.enqueue) if runner.can_be_captured() else None
            latency = _latency(gpu, replay or runner.enqueue)
        return {
            "signature": runner.signature(),
            "cases": cases,
            "latency_ms": latency,
            "device_memory": runner.device_memory,
            "kernel_cache": cached,
        }


def _latency(gpu: CudaDevice, work: Callable[[], None]) -> dict[str, float]:
    def sample(seconds: float, runs: int) -> list[float]:
        deadline = time.monotonic() + seconds
        times = [gpu.milliseconds(work)]
        while len(times) < runs and time.monotonic() < deadline:
            times.append(gpu.milliseconds(work))
        return times

    times = sample(_WARM_UP_SECONDS, _WARM_UP_RUNS)
    if min(times) < _TIMED_SECONDS * 1000:
        times = sample(_TIMED_SECONDS, _TIMED_RUNS)
    return {"median": float(np.median(times)), "p99": float(np.percentile(times, 99))}


class _EngineRunner:
    """The only holder of the context, so that `close` frees it even while a traceback lives."""

    def __init__(self, loaded: LoadedEngine, gpu: CudaDevice) -> None:
        self._loaded, self._trt, self._gpu = loaded, loaded.trt, gpu
        self._context: Any = None
        self._on_host: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self.device_memory = 0

    @property
    def _engine(self) -> Any:
        return self._loaded.engine

    def prepare(self, path: Path, resources: ExitStack) -> None:
        self._expect(self._engine is not None, "load the engine")
        if not hasattr(self._engine, "device_memory_size_v2"):  # before TensorRT 10.1
            self._context = self._engine.create_execution_context()
            self._expect(self._context is not None, "prepare the engine")
            self.device_memory = self._weights_size(path) + self._engine.device_memory_size
            return
        if self._loaded.is_rtx:
            # Check, time and cache the kernels that `farm.load` runs: the general ones, for every shape.
            self._loaded.configure_rtx()
        self._context = self._loaded.bare_context()
        self._expect(self._context is not None, "prepare the engine")
        scratch = self._engine.device_memory_size_v2
        self._context.set_device_memory(self._gpu.allocate(scratch, resources), scratch)
        self.device_memory = self._weights_size(path) + scratch

    def _weights_size(self, path: Path) -> int:
        """Where TensorRT does not tell, the file is the nearest measure."""
        told = hasattr(self._engine, "get_engine_stat")
        size = self._engine.get_engine_stat(self._trt.EngineStat.TOTAL_WEIGHTS_SIZE) if told else 0
        return int(size) if size > 0 else path.stat().st_size

    def signature(self) -> dict[str, Any]:
        return describe_engine(self._trt, self._engine)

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
        output = _output(self._trt, self._gpu, buffers, tuple(self._context.get_tensor_shape(name)))
        if output.late:
            accepted = self._context.set_output_allocator(name, output)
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

    def can_be_captured(self) -> bool:
        if any(output.late or name in self._on_host for name, output in self._outputs.items()):
            return False
        return not self._loaded.is_rtx or bool(self._context.is_stream_capturable(self._gpu.stream))

    def save_outputs(self, folder: Path, case: int) -> dict[str, Any]:
        self._gpu.wait()
        saved = {}
        for index, (name, output) in enumerate(self._outputs.items()):
            if (data := self._on_host.get(name)) is None:
                data = np.empty(self._size(name, output.shape), np.uint8)
                self._gpu.download(output.address, data)
            path = folder / f"case{case}-output{index}.bin"  # a tensor's name may be no file name
            data.tofile(path)
            dtype = numpy_name(self._engine.get_tensor_dtype(name))
            saved[name] = {"path": str(path), "shape": list(output.shape), "dtype": dtype}
        return saved

    def save_kernels(self, path: str) -> bool:
        data = self._loaded.kernel_cache()
        if data is not None:
            Path(path).write_bytes(data)
        return data is not None

    def close(self) -> None:
        self._context = None
        self._loaded.close()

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


def _output(trt: Any, gpu: CudaDevice, buffers: ExitStack, known: tuple[int, ...]) -> Any:
    """An output's address and shape. If these depend on the data, TensorRT settles them as it runs."""

    class Output(trt.IOutputAllocator):  # type: ignore[misc]
        address, size, shape = 0, -1, known
        late = any(extent < 0 for extent in known)

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            if size > self.size:
                self.address, self.size = gpu.allocate(size, buffers), size
            return self.address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Output()
