"""A stand-in for the bindings of the lean runtime, on a host that has no other TensorRT."""

import importlib.util
import sys
from pathlib import Path

_folder = Path(__file__).parents[1] / "classic"
sys.path.append(str(_folder))
_spec = importlib.util.spec_from_file_location("standin_lean", _folder / "tensorrt.py")
_full = sys.modules["standin_lean"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_full)
importlib.import_module("standin_engines")
sys.path.remove(str(_folder))


def __getattr__(name):
    if name in ("Builder", "OnnxParser", "init_libnvinfer_plugins", "TensorFormat"):
        raise AttributeError(name)
    return getattr(sys.modules["standin_lean"], name)
