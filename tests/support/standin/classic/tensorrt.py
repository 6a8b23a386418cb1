"""A stand-in for classic TensorRT, which needs a GPU, as version `STANDIN_TENSORRT`.

The ONNX parser, the network and the plugin registry are TensorRT-RTX's real ones. The "engine" is JSON that
holds the graph, what the builder was told and which GPU it saw; `standin_engines` runs it. A timing cache
has a line for each `STANDIN_NOTE`. `STANDIN_BINDINGS` holds every call against NVIDIA's real bindings.
"""

import ctypes
import enum
import json
import os
import sys
import types
import uuid
from pathlib import Path

import tensorrt_rtx as _rtx
from tensorrt_rtx import *  # noqa: F403

__version__ = os.environ["STANDIN_TENSORRT"]
_MAJOR = int(__version__.split(".")[0])
_WEAK = ["FP16", "BF16", "INT8", "FP8"] if _MAJOR < 11 else []
BuilderFlag = enum.IntEnum("BuilderFlag", [*_rtx.BuilderFlag.__members__, *_WEAK])
_TYPED = 1 << int(_rtx.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
if _MAJOR < 10:
    NetworkDefinitionCreationFlag = types.SimpleNamespace(EXPLICIT_BATCH=8, __members__={})
_parsed = {}


class _Bytes(bytes):
    def __enter__(self):
        return self

    def __exit__(self, *details):
        pass


class _TimingCache:
    def __init__(self, data):
        self.lines = set(bytes(data).splitlines())

    def combine(self, other, ignore_mismatch):
        if fits := all(line.startswith(b"timed") for line in other.lines):
            self.lines |= other.lines
        return fits

    def serialize(self):
        return _Bytes(b"".join(line + b"\n" for line in sorted(self.lines)))


class _Config:
    hardware_compatibility_level = _rtx.HardwareCompatibilityLevel.NONE
    runtime_platform = _rtx.RuntimePlatform.SAME_AS_BUILD
    plugins_to_serialize = ()
    create_timing_cache = _TimingCache

    def __init__(self, real):
        self.real, self.chosen, self.profiles = real, set(), []

    def __getattr__(self, name):
        return getattr(self.real, name)

    def set_flag(self, flag):
        self.chosen.add(flag.name)

    def clear_flag(self, flag):
        self.chosen.discard(flag.name)

    def get_flag(self, flag):
        return flag.name in self.chosen

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return self.real.add_optimization_profile(profile)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.cache = cache

    def get_timing_cache(self):
        return self.cache


class OnnxParser(_rtx.OnnxParser):
    def parse_from_file(self, path):
        _parsed["graph"] = Path(path).read_bytes()
        return super().parse_from_file(path)


class Builder(_rtx.Builder):
    def create_network(self, flags=0):
        _parsed["strongly_typed"] = flags & _TYPED != 0
        return super().create_network(_TYPED)

    def create_builder_config(self):
        return _Config(super().create_builder_config())

    def build_serialized_network(self, network, config):
        from standin_cuda import driver

        if not all(line.startswith(b"timed") for line in config.cache.lines):
            return None
        if "VERSION_COMPATIBLE" in config.chosen:
            ctypes.CDLL(f"libnvinfer_lean.so.{_MAJOR}")
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        engine = {
            "gpu": driver.gpus[0].name,
            "version": __version__,
            "flags": sorted(config.chosen),
            "strongly_typed": _parsed["strongly_typed"],
            "hardware": config.hardware_compatibility_level.name,
            "platform": config.runtime_platform.name,
            "aux_streams": config.max_aux_streams,
            "environment": os.environ.get("STANDIN_NOTE"),
            "plugins": [Path(path).name for path in config.plugins_to_serialize],
            "timings": len(config.cache.lines),
            "tensors": {
                tensor.name: [tensor.dtype.name, list(tensor.shape), tensor.is_shape_tensor]
                for tensor in (*inputs, *outputs)
            },
            "profiles": [{t.name: _range(profile, t) for t in inputs} for profile in config.profiles],
            "graph": _parsed["graph"].hex(),
            "never_the_same": uuid.uuid4().hex,
        }
        config.cache.lines.add(f"timed{engine['environment'] or ''}".encode())
        return _Bytes(json.dumps(engine).encode())


def _range(profile, tensor):
    bounds = (profile.get_shape_input if tensor.is_shape_tensor else profile.get_shape)(tensor.name)
    return [list(bound) for bound in bounds] or [list(tensor.shape)] * 3


def Runtime(logger):
    import standin_engines

    return standin_engines.Runtime(logger, lean=__name__ == "standin_lean")


if os.environ.get("STANDIN_BINDINGS"):
    import standin_bindings

    sys.modules[__name__] = standin_bindings.CheckedModule(sys.modules[__name__])
