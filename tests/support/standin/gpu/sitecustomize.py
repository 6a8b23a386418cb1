"""Puts the stand-in CUDA driver in the place of libcuda and of cuda-bindings, where `STANDIN_GPUS` is set."""

import ctypes
import os
import sys
import types


class Library(ctypes.CDLL):
    # By name, the libraries that stand-in packages have loaded.
    loaded = {}

    def __new__(cls, name, *args, **kwargs):
        if name == "libcuda.so.1" and os.environ.get("STANDIN_GPUS"):
            import standin_cuda

            return standin_cuda.CLibrary()
        return cls.loaded.get(name) or super().__new__(cls)


def _binding(name):
    if name.startswith("__"):
        raise AttributeError(name)
    import standin_cuda

    return standin_cuda.binding(name)


ctypes.CDLL = Library
if os.environ.get("STANDIN_GPUS"):
    sys.modules["cuda.bindings.driver"] = types.ModuleType("cuda.bindings.driver")
    sys.modules["cuda.bindings.driver"].__getattr__ = _binding
