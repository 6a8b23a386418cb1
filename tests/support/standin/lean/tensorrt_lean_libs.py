"""A stand-in for pip's package of the lean runtime, whose import loads the library."""

import ctypes
import os
import types

_version = os.environ.get("STANDIN_LEAN") or os.environ["STANDIN_TENSORRT"]
_numbers = [int(number) for number in _version.split(".")]
# Only from TensorRT 10 on does a library tell its version.
_parts = zip(("Major", "Minor", "Patch", "Build"), _numbers, strict=False) if len(_numbers) == 4 else ()
ctypes.CDLL.loaded[f"libnvinfer_lean.so.{_numbers[0]}"] = types.SimpleNamespace(
    **{f"getInferLib{part}Version": number.__int__ for part, number in _parts}
)
