"""One checked call, from its arguments to its results."""

import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm.errors import errors_at
from farm.records import Tensor
from farm.runtime.arrays import Library, numpy_dtype
from farm.runtime.context import ExecutionContext, Sizes
from farm.runtime.cuda import CudaEvent, api, call, create_stream
from farm.runtime.cuda_graphs import CudaGraphs
from farm.runtime.program import Program
from farm.runtime.scratch import Scratch
from farm.runtime.signature import Call, EngineSignature, Shape
from farm.runtime.staging import Place, Staging

MAX_PLANS = 256


@dataclass(frozen=True)
class _Plan:
    """The layout of calls with these sizes. Staged inputs lie before `split`, staged outputs after it."""

    sizes: Sizes
    outputs: dict[str, Shape | None]
    staged: dict[str, Place]
    on_host: dict[str, Any]  # the outputs that TensorRT writes to the host
    split: int
    end: int


class Executor:
    """The runner of an engine's calls. It needs the GPU's context to be current, and one caller at a time.

    The work goes to a stream that nobody else uses, since capturing a CUDA graph would take in
    whatever another thread put there, and is impossible on the default stream. Events give it its
    place in the order of the caller's streams.
    """

    def __init__(
        self, program: Program, signature: EngineSignature, gpu: int, scratch: Scratch, *, cuda_graphs: bool
    ) -> None:
        self._program = program
        self._signature = signature
        self._scratch = scratch
        self._scratch_block = (0, 0)
        self._contexts: dict[int, ExecutionContext] = {}
        self._plans: dict[Hashable, _Plan] = {}
        with ExitStack() as resources:
            self._stream = create_stream()
            resources.callback(api().cuStreamDestroy, self._stream)
            resources.callback(scratch._detach, self._stream)
            scratch._attach(self._stream, gpu, program.scratch_size if program.borrows_scratch else 0)
            self._event = CudaEvent()
            resources.callback(self._event.close)
            self._staging = Staging(self._stream)
            resources.callback(self._staging.close)
            # Each graph keeps a context, which costs too much where each has scratch memory of its own.
            self._graphs = CudaGraphs(self._stream, enabled=cuda_graphs and program.borrows_scratch)
            resources.callback(self._drop_contexts)
            self._resources = resources.pop_all()

    def warm(self) -> None:
        """Have every profile ready, unless each context would take scratch memory of its own."""
        count = len(self._signature.profiles) if self._program.borrows_scratch else 1
        with self._turn():
            for profile in range(count or 1):
                self._context(profile)

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def close(self) -> None:
        self._resources.close()

    def run(self, checked: Call, stream: int | None) -> dict[str, Any]:
        library = checked.library
        peers = {peer for peer in (stream, library.stream() if library else None) if peer is not None}
        with self._turn():
            plan = self._plan(checked)
            self._staging.reserve(plan.end)
            arrays = self._device_arrays(checked, plan)
            addresses = {name: self._staging.address(place) for name, place in plan.staged.items()}
            addresses.update({name: array.ctypes.data for name, array in plan.on_host.items()})
            if library:
                addresses.update({name: library.address(array) for name, array in arrays.items()})
            with self._in_order_with(peers):
                self._upload(checked, plan)
                self._enqueue(plan, addresses)
        if not library:
            return self._host_results(plan)
        for tensor in self._signature.outputs:
            if tensor.name not in arrays:
                arrays[tensor.name] = self._copy_to_device(plan, tensor, library, peers)
        return {t.name: library.dense(arrays[t.name], t.source_dtype) for t in self._signature.outputs}

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._scratch._turn(self._stream) as block:
            if block != self._scratch_block:  # it grew, and captured graphs hold the old address
                self._drop_contexts()
                self._scratch_block = block
            yield

    @contextmanager
    def _in_order_with(self, peers: set[int]) -> Iterator[None]:
        """The block's work comes after all that `peers` hold now, and before all that they get later."""
        for peer in peers:
            self._event.record(peer)
            self._event.hold(self._stream)
        try:
            yield
        finally:
            for peer in peers:
                self._event.record(self._stream)
                self._event.hold(peer)

    def _context(self, profile: int) -> ExecutionContext:
        if profile not in self._contexts:
            self._contexts[profile] = ExecutionContext(
                self._program, profile, self._stream, self._scratch_block
            )
        return self._contexts[profile]

    def _drop_contexts(self) -> None:
        api().cuStreamSynchronize(self._stream)
        self._graphs.clear()
        self._plans.clear()
        while self._contexts:
            self._contexts.popitem()[1].close()

    def _plan(self, checked: Call) -> _Plan:
        key = (checked.library is None, *((a.sizes, a.on_device) for a in checked.arguments))
        plan = self._plans.pop(key, None) or self._make_plan(checked)
        self._plans[key] = plan
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _make_plan(self, checked: Call) -> _Plan:
        signature = self._signature
        given = list(zip(signature.inputs, checked.arguments, strict=True))
        sizes = Sizes(
            signature.profile_for(checked.arguments),
            shapes={t.name: argument.sizes for t, argument in given if not t.shape_tensor},
            values={t.name: argument.array for t, argument in given if t.shape_tensor},
        )
        context = self._context(sizes.profile)
        with errors_at(signature.model):
            context.resize(sizes)
        outputs = {tensor.name: context.output_shape(tensor.name) for tensor in signature.outputs}

        # An empty device array has no address, so it is staged too.
        staged, on_host, end = {}, {}, 0
        for tensor, argument in given:
            if not tensor.shape_tensor and (not argument.on_device or 0 in argument.sizes):
                staged[tensor.name] = Place(end, argument.sizes, tensor.dtype)
                end = staged[tensor.name].end
        split = end
        for tensor in signature.outputs:
            if (shape := outputs[tensor.name]) is None:
                continue
            if tensor.shape_tensor:
                on_host[tensor.name] = np.empty(shape, numpy_dtype(tensor.dtype))
            elif checked.library is None or 0 in shape:
                staged[tensor.name] = Place(end, shape, tensor.dtype)
                end = staged[tensor.name].end
        return _Plan(sizes, outputs, staged, on_host, split, end)

    def _device_arrays(self, checked: Call, plan: _Plan) -> dict[str, Any]:
        """The caller's library's arrays that TensorRT reads and writes in place."""
        if not (library := checked.library):
            return {}
        arrays = {
            tensor.name: library.dense(argument.array, tensor.dtype)
            for tensor, argument in zip(self._signature.inputs, checked.arguments, strict=True)
            if argument.on_device and tensor.name not in plan.staged
        }
        for tensor in self._signature.outputs:
            shape = plan.outputs[tensor.name]
            if shape is not None and 0 not in shape and not tensor.shape_tensor:
                arrays[tensor.name] = library.empty(shape, tensor.dtype)
        return arrays

    def _upload(self, checked: Call, plan: _Plan) -> None:
        for tensor, argument in zip(self._signature.inputs, checked.arguments, strict=True):
            if not argument.on_device and (place := plan.staged.get(tensor.name)):
                np.copyto(self._staging.view(place), argument.array, casting="unsafe")
        if plan.split:
            self._staging.upload(plan.split)

    def _enqueue(self, plan: _Plan, addresses: dict[str, int]) -> None:
        if self._graphs.launch(plan.sizes, addresses):
            return
        context = self._context(plan.sizes.profile)
        context.enqueue(plan.sizes, addresses)
        if (
            not plan.on_host
            and self._graphs.should_capture(plan.sizes, addresses)
            and context.can_be_captured()
        ):
            self._graphs.adopt(self._contexts.pop(plan.sizes.profile), plan.sizes, addresses)

    def _host_results(self, plan: _Plan) -> dict[str, Any]:
        arrays = self._staging.download({n: plan.staged[n] for n in plan.outputs if n in plan.staged})
        results = {}
        for tensor in self._signature.outputs:
            array = arrays[tensor.name] if tensor.name in arrays else self._copy_to_host(plan, tensor)
            results[tensor.name] = array.astype(numpy_dtype(tensor.source_dtype), copy=False)
        return results

    def _copy_to_host(self, plan: _Plan, tensor: Tensor) -> Any:
        """An output that was not staged: on the host already, or of a data-dependent shape."""
        if tensor.name in plan.on_host:
            return plan.on_host[tensor.name].copy()
        late = self._context(plan.sizes.profile).late[tensor.name]
        array = np.empty(late.shape, numpy_dtype(tensor.dtype))
        if array.size:
            call("cuMemcpyDtoHAsync", array.ctypes.data, late.memory.address, array.nbytes, self._stream)
            call("cuStreamSynchronize", self._stream)
        return array

    def _copy_to_device(self, plan: _Plan, tensor: Tensor, library: Library, peers: set[int]) -> Any:
        """An output that could not be written in place: empty, on the host, or of a data-dependent shape."""
        if place := plan.staged.get(tensor.name):
            return library.empty(place.shape, tensor.dtype)
        call("cuStreamSynchronize", self._stream)
        if (host := plan.on_host.get(tensor.name)) is not None:
            copy, shape, source = "cuMemcpyHtoDAsync", host.shape, host.ctypes.data
        else:
            late = self._context(plan.sizes.profile).late[tensor.name]
            copy, shape, source = "cuMemcpyDtoDAsync", late.shape, late.memory.address
        array = library.empty(shape, tensor.dtype)
        if size := math.prod(shape) * numpy_dtype(tensor.dtype).itemsize:
            with self._in_order_with(peers):
                call(copy, library.address(array), source, size, self._stream)
            call("cuStreamSynchronize", self._stream)
        return array
