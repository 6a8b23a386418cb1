"""A stand-in for the CUDA driver, whose device memory is the host's and whose streams work at once.

`STANDIN_GPUS` lists the devices as NAME:CC or NAME:CC:MULTIPROCESSORS. If `STANDIN_TROUBLE` is the name of
a CUDA error, no context can be had. It is strict where the driver is: about contexts, the bounds of
memory, and waiting for a stream that is being captured.
"""

import ctypes
import hashlib
import itertools
import os
import threading
import types
from collections import namedtuple

Gpu = namedtuple("Gpu", "index name cc multiprocessors", defaults=["58"])
_ALIGNMENT = 256
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush", "cuDriver")


class CudaError(Exception):
    pass


class Driver:
    """The driver's functions, which return their results and raise their errors."""

    def __init__(self):
        gpus = [Gpu(n, *item.split(":")) for n, item in enumerate(os.environ["STANDIN_GPUS"].split(","))]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.gpus = gpus if visible is None else [gpus[int(index)] for index in visible.split(",") if index]
        self.blocks, self.captures, self.graphs, self.events = {}, {}, {}, {}
        self.milliseconds = 0.0
        self.handles, self.thread = itertools.count(16), threading.local()

    def call(self, function, *arguments):
        if not function.startswith(_NEED_NO_CONTEXT) and not getattr(self.thread, "contexts", 0):
            raise CudaError("CUDA_ERROR_INVALID_CONTEXT")
        return getattr(self, function)(*arguments)

    def submit(self, stream, work):
        if stream in self.captures:
            self.captures[stream].append(work)
        else:
            work()

    def on_device(self, address, size):
        """The address, if that many bytes from there lie in one allocation."""
        if not any(start <= address <= start + room - size for start, (room, _) in list(self.blocks.items())):
            raise CudaError("CUDA_ERROR_ILLEGAL_ADDRESS")
        return address

    def cuInit(self, flags):
        if not self.gpus:
            raise CudaError("CUDA_ERROR_NO_DEVICE")

    def cuDriverGetVersion(self):
        return 13000

    def cuDeviceGetCount(self):
        return len(self.gpus)

    def cuDeviceGet(self, index):
        return index

    def cuDeviceGetName(self, size, device):
        return self.gpus[device].name.encode()

    def cuDeviceGetAttribute(self, attribute, device):
        gpu = self.gpus[device]
        return int(gpu.multiprocessors if attribute == 16 else gpu.cc.split(".")[attribute - 75])

    def cuDeviceGetUuid(self, device):
        return hashlib.sha256(repr(self.gpus[device]).encode()).digest()[:16]

    def cuDeviceTotalMem(self, device):
        return 24 << 30

    def cuDevicePrimaryCtxRetain(self, device):
        if (trouble := os.environ.get("STANDIN_TROUBLE", "")).startswith("CUDA_"):
            raise CudaError(trouble)
        return device + 1

    def cuCtxPushCurrent(self, context):
        self.thread.contexts = getattr(self.thread, "contexts", 0) + 1

    def cuCtxPopCurrent(self):
        self.thread.contexts -= 1
        return 1

    def cuMemAlloc(self, size, flags=0):
        memory = ctypes.create_string_buffer(size + _ALIGNMENT)
        address = -(-ctypes.addressof(memory) // _ALIGNMENT) * _ALIGNMENT
        self.blocks[address] = size, memory
        return address

    def cuMemFree(self, address):
        del self.blocks[address]

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.submit(stream, lambda: ctypes.memmove(self.on_device(target, size), source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.submit(stream, lambda: ctypes.memmove(target, self.on_device(source, size), size))

    def cuMemsetD8Async(self, target, byte, size, stream):
        self.submit(stream, lambda: ctypes.memset(self.on_device(target, size), byte, size))

    def cuStreamCreate(self, flags):
        return next(self.handles)

    def cuStreamSynchronize(self, stream):
        if stream in self.captures:
            self.captures[stream].append(None)
            raise CudaError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")

    def cuStreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    def cuStreamEndCapture(self, stream):
        if None in (works := self.captures.pop(stream)):
            raise CudaError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")
        self.graphs[graph := next(self.handles)] = works
        return graph

    def cuGraphInstantiate(self, graph, flags):
        self.graphs[executable := next(self.handles)] = self.graphs[graph]
        return executable

    def cuGraphLaunch(self, executable, stream):
        for work in self.graphs[executable]:
            work()

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    def cuEventRecord(self, event, stream):
        self.events[event] = self.milliseconds

    def cuEventElapsedTime(self, start, end):
        return self.events[end] - self.events[start]

    def _nothing(self, *arguments):
        pass

    cuMemHostAlloc, cuMemFreeHost, cuEventCreate = cuMemAlloc, cuMemFree, cuStreamCreate
    cuGraphInstantiateWithFlags, cuGraphExecDestroy = cuGraphInstantiate, cuGraphDestroy
    cuStreamDestroy = cuStreamWaitEvent = cuEventSynchronize = cuEventDestroy = _nothing
    cuMemHostRegister = cuMemHostUnregister = _nothing


driver = Driver()
_errors = [None]


class CLibrary:
    """The driver as ctypes shows it: results go through pointers, and an error is a number."""

    def cuGetErrorName(self, status, name):
        name._obj.value = _errors[status].encode()

    def __getattr__(self, symbol):
        function = symbol.removesuffix("_v2")

        def call(*arguments):
            places = [each for each in arguments if hasattr(each, "_obj") or isinstance(each, ctypes.Array)]
            values = [getattr(each, "value", each) for each in arguments if each not in places]
            try:
                result = driver.call(function, *values)
            except CudaError as error:
                _errors.append(str(error))
                return len(_errors) - 1
            for place in places:
                getattr(place, "_obj", place).value = result
            return 0

        return call


class _Names:
    def __getattr__(self, name):
        return 0


def binding(name):
    """The driver as cuda-bindings shows it: a function returns its status and then its result."""

    def call(*arguments):
        try:
            return 0, driver.call(name, *arguments)
        except CudaError as error:
            return types.SimpleNamespace(name=str(error)), None

    return _Names() if name.startswith("CU") else call
