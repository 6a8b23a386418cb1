"""Merging two timing caches, whose format only TensorRT knows."""

from pathlib import Path
from typing import Any

from polygraphy.backend.trt import get_trt_logger

from farm.system.tensorrt_version import import_runtime


def merge_timings(request: dict[str, Any]) -> dict[str, Any]:
    """Add the timings in the file `other` to the file `into`, if TensorRT takes them.

    request: {runtime, into, other}
    """
    builder = import_runtime(request["runtime"]).Builder(get_trt_logger())
    config, into = builder.create_builder_config(), Path(request["into"])
    ours, theirs = (config.create_timing_cache(path.read_bytes()) for path in (into, Path(request["other"])))
    if ours and theirs and ours.combine(theirs, False):
        into.write_bytes(bytes(ours.serialize()))
    return {}
