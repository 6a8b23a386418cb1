"""The runtime of the stand-in TensorRT. It runs an engine's graph with onnx.reference, so fp16 overflows.

If `STANDIN_TROUBLE` says "cannot load", "cannot run", "cannot be captured" or "profiled", that step fails.
An exact profile after the first takes half the time, and with "wrong when exact" it gives zeros; with "wrong
at an exact 2", only for that batch. So does an engine that is "wrong when captured", "wrong with dirty
scratch" or "wrong on its fifth run" of an input. A profiler hears that a MatMul takes three times as long as
other nodes.
"""

import ctypes
import json
import math
import os
import weakref
from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnx.reference
import tensorrt_rtx as trt
from standin_cuda import driver

_MILLISECONDS = 0.25
_runs = Counter()


def _trouble(step):
    return step in os.environ.get("STANDIN_TROUBLE", "")


def _numbers(version):
    return [int(number) for number in version.split(".")]


class Runtime:
    engine_host_code_allowed = False
    error_recorder = None

    def __init__(self, logger, lean):
        self.logger, self.lean = logger, lean

    def refuse(self, cause):
        self.error_recorder.report_error(trt.ErrorCodeTRT.INVALID_ARGUMENT, f"Error Code 3: {cause}")
        return False

    def deserialize_cuda_engine(self, data):
        try:
            plan = json.loads(bytes(data).removeprefix(b"ftrt"))
        except ValueError:
            return self.refuse("the plan is damaged.") or None
        forward = "VERSION_COMPATIBLE" in plan["flags"]
        built, own = _numbers(plan["version"]), _numbers(os.environ["STANDIN_TENSORRT"])
        if _trouble("cannot load"):
            return self.refuse(os.environ["STANDIN_TROUBLE"]) or None
        if built > own if forward else built != own or self.lean:
            return self.refuse("the plan is not compatible with this version of TensorRT.") or None
        if (forward or plan["plugins"]) and not self.engine_host_code_allowed:
            return self.refuse("IRuntime::getEngineHostCodeAllowed() is false.") or None
        if plan["hardware"] == "NONE" and plan["gpu"] != driver.gpus[0].name:
            self.logger.log(
                trt.ILogger.WARNING, "Using an engine plan file across different models of devices."
            )
        return Engine(self, plan)


class Engine:
    device_memory_size = device_memory_size_v2 = 4096

    def __init__(self, runtime, plan):
        self.refuse, self.tensors, self.profiles = runtime.refuse, plan["tensors"], plan["profiles"]
        self.model = onnx.load_from_string(bytes.fromhex(plan["graph"]))
        self.evaluator = onnx.reference.ReferenceEvaluator(self.model)
        self.outputs = [output.name for output in self.model.graph.output]
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(self.profiles)
        self.contexts, self.shares_profiles = weakref.WeakSet(), _numbers(plan["version"]) >= [10]

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, self.tensors[name][0])

    def get_tensor_shape(self, name):
        return trt.Dims(self.tensors[name][1])

    def get_tensor_location(self, name):
        return trt.TensorLocation.HOST if self.tensors[name][2] else trt.TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return self.tensors[name][2]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.OUTPUT if name in self.outputs else trt.TensorIOMode.INPUT

    def get_tensor_format(self, name):
        return trt.TensorFormat.LINEAR

    def get_tensor_format_desc(self, name):
        return "Row major linear format"

    def get_tensor_profile_shape(self, name, profile):
        return [trt.Dims(bound) for bound in self.profiles[profile][name]]

    def get_tensor_profile_values(self, profile, name):
        return self.profiles[profile][name]

    get_profile_shape_input = get_tensor_profile_values

    def get_engine_stat(self, stat):
        return self.model.ByteSize()

    def create_execution_context(self, strategy=None):
        return Context(self, has_scratch=strategy is None)

    def dtype(self, name):
        kind = self.tensors[name][0]
        kind = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN"}.get(kind, kind)
        return onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))

    def output_shapes(self, shapes, values):
        """By ONNX's inference; a size that depends on the data is -1."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.value_info[:]
        for value in model.graph.input:
            if value.name in values:
                model.graph.initializer.append(onnx.numpy_helper.from_array(values[value.name], value.name))
            elif value.name in shapes:
                kind = value.type.tensor_type.elem_type
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[value.name]))
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        found = {}
        for value in onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph.output:
            sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in value.type.tensor_type.shape.dim]
            found[value.name] = sizes or self.tensors[value.name][1]
        return found


class Context:
    profiler = None

    def __init__(self, engine, has_scratch):
        self.engine, self.has_scratch = engine, has_scratch
        self.inputs = [name for name in engine.tensors if name not in engine.outputs]
        self.shapes = {name: engine.tensors[name][1] for name in self.inputs}
        self.addresses, self.allocators, self.last, self.scratch = {}, {}, (None, None), None
        self.active_optimization_profile = -1 if self._is_taken(0) else 0
        engine.contexts.add(self)

    def set_device_memory(self, address, size):
        self.scratch = address
        self.has_scratch = size >= self.engine.device_memory_size_v2 and driver.on_device(address, size)

    def _is_taken(self, profile):
        others = {each.active_optimization_profile for each in self.engine.contexts if each is not self}
        return profile in others and not self.engine.shares_profiles

    def set_optimization_profile_async(self, profile, stream):
        if self._is_taken(profile):
            return self.engine.refuse(f"Profile {profile} has been chosen by another IExecutionContext.")
        self.active_optimization_profile = profile
        return profile < self.engine.num_optimization_profiles

    def set_input_shape(self, name, shape):
        if not self.engine.tensors[name][2]:
            low, _, high = self.engine.profiles[self.active_optimization_profile][name]
            if len(shape) != len(low) or not all(map(lambda a, b, c: a <= b <= c, low, shape, high)):
                return self.engine.refuse("IExecutionContext::setInputShape: outside the profile.")
        self.shapes[name] = list(shape)
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return self.engine.tensors[name][2] or address % 256 == 0 or self.engine.refuse("it is not aligned.")

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def infer_shapes(self):
        values = {
            n: self._read(n, self.shapes, self.addresses) for n in self.inputs if self.engine.tensors[n][2]
        }
        try:
            self.shapes |= self.engine.output_shapes(self.shapes, values)
        except onnx.shape_inference.InferenceError as error:
            self.engine.refuse(error)
            raise RuntimeError("infer_shapes failed") from error
        return []

    def get_tensor_shape(self, name):
        return trt.Dims(self.shapes[name])

    def execute_async_v3(self, stream):
        captured = stream in driver.captures
        if _trouble("cannot run") or (captured and _trouble("cannot be captured")):
            return self.engine.refuse(os.environ["STANDIN_TROUBLE"])
        if self.profiler and _trouble("cannot be profiled"):
            return self.engine.refuse(os.environ["STANDIN_TROUBLE"])
        if not self.has_scratch or (captured and self.allocators):
            return self.engine.refuse("the context has no memory, or must wait for the stream.")
        shapes, addresses = dict(self.shapes), dict(self.addresses)
        # The values of shape tensors are read now, and stay as they are in a captured graph.
        values = {n: self._read(n, shapes, addresses) for n in self.inputs if self.engine.tensors[n][2]}
        index = self.active_optimization_profile
        exact = index and all(low == high for low, _, high in self.engine.profiles[index].values())
        driver.submit(stream, partial(self._run, shapes, addresses, values, exact, captured))
        for node in self.engine.model.graph.node if self.profiler else ():
            self.profiler.report_layer_time(node.name or node.op_type, 3 if node.op_type == "MatMul" else 1)
        return True

    def _read(self, name, shapes, addresses):
        dtype = self.engine.dtype(name)
        size = math.prod(shapes[name]) * dtype.itemsize
        data = ctypes.string_at(self._checked(name, addresses[name], size), size)
        return np.frombuffer(data, dtype).reshape(shapes[name])

    def _checked(self, name, address, size):
        return address if self.engine.tensors[name][2] else driver.on_device(address, size)

    def _run(self, shapes, addresses, values, exact, captured):
        feeds = {n: values[n] if n in values else self._read(n, shapes, addresses) for n in self.inputs}
        # A check repeats one call a thousand times to time it.
        if (key := [(array.shape, array.tobytes()) for array in feeds.values()]) != self.last[0]:
            with np.errstate(all="ignore"):
                self.last = key, self.engine.evaluator.run(None, feeds)
        driver.milliseconds += _MILLISECONDS / 2 if exact else _MILLISECONDS
        _runs[inputs := hash(tuple(key))] += 1
        wrong = {
            "wrong when exact": exact,
            "wrong at an exact 2": exact and any(shapes[name][:1] == [2] for name in self.inputs),
            "wrong when captured": captured,
            "wrong with dirty scratch": self.scratch and any(ctypes.string_at(self.scratch, 16)),
            "wrong on its fifth run": _runs[inputs] == 5,
        }
        for name, array in zip(self.engine.outputs, self.last[1], strict=True):
            data = np.asarray(array, self.engine.dtype(name)).tobytes()
            data = bytes(len(data)) if any(_trouble(step) for step in wrong if wrong[step]) else data
            if -1 in shapes[name] or name not in addresses:
                allocator = self.allocators[name]
                address = allocator.reallocate_output(name, 0, len(data), 256)
                allocator.notify_shape(name, trt.Dims(np.shape(array)))
            else:
                address = addresses[name]
            ctypes.memmove(self._checked(name, address, len(data)), data, len(data))
