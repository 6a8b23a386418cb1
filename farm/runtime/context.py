"""A TensorRT execution context, which is told only what changed since the last call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farm.errors import BadInput, GpuError
from farm.runtime.cuda import Memory, aligned
from farm.runtime.program import Program, last_errors
from farm.runtime.signature import Shape
from farm.system.engine_loader import output_allocator


@dataclass(frozen=True, eq=False)
class Sizes:
    """The shapes of a call's inputs, and the values of its shape tensors as arrays on the host."""

    profile: int
    shapes: Mapping[str, Shape]
    values: Mapping[str, Any]


class DataDependentOutput:
    """An output whose shape depends on the data, so that TensorRT asks for its memory as it runs."""

    def __init__(self) -> None:
        self.memory = Memory()
        self.shape: Shape = ()

    def reserve(self, size: int) -> int:
        self.memory.reserve(aligned(size))
        return self.memory.address

    def notify(self, shape: Shape) -> None:
        self.shape = shape


class ExecutionContext:
    """A TensorRT execution context that runs one profile of an engine on one stream."""

    def __init__(self, program: Program, profile: int, stream: int, scratch: tuple[int, int]) -> None:
        self.late: dict[str, DataDependentOutput] = {}
        self._allocators: list[Any] = []
        self._program = program
        self._stream = stream
        self._sizes: Sizes | None = None
        self._addresses: dict[str, int] = {}
        self._context = program.create_context(scratch)
        active = self._context.active_optimization_profile
        if profile != active and not self._context.set_optimization_profile_async(profile, stream):
            self.close()
            raise GpuError(f"TensorRT cannot select profile {profile}: {last_errors()}")

    def resize(self, sizes: Sizes) -> None:
        if sizes is self._sizes:
            return
        self._sizes = None
        accepted = all(self._context.set_input_shape(name, shape) for name, shape in sizes.shapes.items())
        self._point({name: array.ctypes.data for name, array in sizes.values.items()})
        try:
            accepted = accepted and not self._context.infer_shapes()
        except RuntimeError:
            accepted = False
        if not accepted:
            shapes = ", ".join(f'"{name}" {list(shape)}' for name, shape in sizes.shapes.items())
            raise BadInput(f"the inputs {shapes} do not go together: {last_errors()}")
        self._sizes = sizes

    def output_shape(self, name: str) -> Shape | None:
        """None if the shape depends on the data. The run then leaves the output in `late`."""
        if name not in self.late:
            shape = tuple(self._context.get_tensor_shape(name))
            if all(size >= 0 for size in shape):
                return shape
            late = self.late[name] = DataDependentOutput()
            self._allocators.append(output_allocator(self._program.trt, late.reserve, late.notify))
            self._context.set_output_allocator(name, self._allocators[-1])
        return None

    def enqueue(self, sizes: Sizes, addresses: Mapping[str, int]) -> None:
        self.resize(sizes)
        self._point(addresses)
        if not self._context.execute_async_v3(self._stream):
            raise GpuError(f"TensorRT cannot run the engine: {last_errors()}")

    def can_be_captured(self) -> bool:
        """Classic TensorRT has no such query, so there the capture is simply tried."""
        return not self.late and (
            not self._program.is_rtx or self._context.is_stream_capturable(self._stream)
        )

    def _point(self, addresses: Mapping[str, int]) -> None:
        for name, address in addresses.items():
            if self._addresses.get(name) != address:
                if not self._context.set_tensor_address(name, address):
                    raise GpuError(f'TensorRT refuses the address of "{name}": {last_errors()}')
                self._addresses[name] = address

    def close(self) -> None:
        self._context = None
        for output in self.late.values():
            output.memory.free()
