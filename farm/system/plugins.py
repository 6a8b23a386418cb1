"""Loading plugin libraries, for builds and engines alike. Standard library only, for the builder process."""

import ctypes
from functools import cache
from pathlib import Path

from farm.errors import GpuError
from farm.system.tensorrt_version import import_runtime


@cache
def load_plugin(runtime: str, path: Path) -> bool:
    """Register a library's plugins. True if it lists them for TensorRT, False if it registers them itself."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise GpuError(f"The plugin {path.name} cannot be loaded: {error}") from error
    listed = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if listed:
        import_runtime(runtime).get_plugin_registry().load_library(str(path))
    return listed
